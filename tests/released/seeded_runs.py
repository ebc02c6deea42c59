"""Short seeded runs whose actions and weights a release recorded, and which every later one must repeat."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from snapshots import cart_pole, taxi
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import DataEfficientCNN, DQfD, PrioritizedDQN, Rainbow

PICTURE = spaces.Box(0, 255, (1, 25, 25), np.uint8)
SETTINGS = {"buffer_size": 100, "learning_starts": 20, "batch_size": 8, "target_update_interval": 16, "train_freq": 2}
SETTINGS |= {"learning_rate": 1e-3, "seed": 0, "device": "cpu"}
# The changelog's arguments that bring the defaults of 0.2.0 back, as far as those above do not replace them
OLD_DEFAULTS = {"exploration_fraction": 0.1}
OLD_NETWORK = {"net_arch": [64, 64]}
OLD_RANGE = {"v_min": -10, "v_max": 10}
SMALL = {"net_arch": [4]}
CONVOLUTIONAL = SMALL | {"features_extractor_class": DataEfficientCNN}


def pictures():
    """CartPole's four numbers, as the brightness of stripes."""

    def draw(obs):
        return np.resize(np.uint8(127 + 100 * np.tanh(obs)), PICTURE.shape)

    return gym.wrappers.TransformObservation(cart_pole(), draw, PICTURE)


def normalized():
    return VecNormalize(make_vec_env(cart_pole, 2))


RUNS = {
    "dqn": (PrioritizedDQN, cart_pole, {"n_steps": 3, "policy_kwargs": SMALL | {"dueling": True}}),
    "dqn, max": (PrioritizedDQN, normalized, {"double_q": False, "priority_signal": "reducible", "gradient_steps": -1}),
    "dqn, masks": (PrioritizedDQN, taxi, {"action_masking": True, "replay_buffer_kwargs": {"prioritization": "lap"}}),
    "rainbow": (Rainbow, cart_pole, {"n_atoms": 11}),
    "rainbow, max": (Rainbow, normalized, {"double_q": False, "noisy": False, "priority_signal": "reducible"}),
    "rainbow, masks": (Rainbow, taxi, {"action_masking": True, "n_atoms": 5, "v_min": -99, "v_max": 99}),
    "rainbow, images": (Rainbow, pictures, {"n_atoms": 1, "augment_images": True, "policy_kwargs": CONVOLUTIONAL}),
    "dqfd": (DQfD, cart_pole, {"demo_size": 100, "n_step_weight": 0.5, "margin_weight": 2, "l2_weight": 0.01}),
}


def outcome(name):
    cls, make_env, settings = RUNS[name]
    common = OLD_DEFAULTS | SETTINGS
    teacher = None
    if cls is DQfD:
        teacher = PrioritizedDQN("MlpPolicy", cart_pole(), policy_kwargs=OLD_NETWORK, **common).learn(20)
    if cls is Rainbow:
        common |= OLD_RANGE
    model = cls("MlpPolicy", make_env(), **common | {"policy_kwargs": SMALL} | settings)
    if teacher is not None:
        model.replay_buffer.add_from(teacher.replay_buffer, stream="demonstrations")
        model.pretrain(20)
    buffer = model.learn(120).replay_buffer
    indices = buffer.stored_indices()
    weights = model.policy.parameters_to_vector()
    return {
        "actions": buffer.get(indices).actions.numpy(),
        "priorities": buffer.get_priorities(indices),
        "weights": weights[:: len(weights) // 500 + 1],  # a sample of both networks keeps the file small
    }
