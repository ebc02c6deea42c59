"""What recording gains with each feature: whole training beside the same without recordings, for two networks."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.report import at_least, show_targets
from benchmarks.training import SB3_DQN, STEADY, in_turn
from sb3_per import PrioritizedDQN, Rainbow, learn_offline
from sb3_per._dqn.stepper import recorder

NETWORKS: dict[str, dict[str, Any]] = {
    "small": {"batch_size": 128, "policy_kwargs": None},  # the default network
    "large": {"batch_size": 128, "policy_kwargs": {"net_arch": [1024, 1024]}},
}
BLOCKS = {"small": 128, "large": 8}  # gradient steps timed at a time
TARGETS = {"small": 1.25, "large": 0.97}


def with_three_decisions() -> gym.Env:
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformAction(env, lambda action: int(action.sum() % 2), spaces.MultiDiscrete([4, 4, 3]))


def with_a_dict() -> gym.Env:
    env = gym.make("CartPole-v1")
    half = spaces.Box(-10, 10, (2,))
    return gym.wrappers.TransformObservation(
        env, lambda obs: {"cart": obs[:2], "pole": obs[2:]}, spaces.Dict(cart=half, pole=half)
    )


TAXI = next(name for name in gym.registry if name.startswith("Taxi"))
FEATURES: dict[str, dict[str, Any]] = {
    "plain": {},
    "Rainbow": {"cls": Rainbow, "v_min": 0, "v_max": 100},
    "quantiles": {"cls": Rainbow, "distribution": "quantile", "n_atoms": 25, "noisy": False},
    "masks": {"env": TAXI, "action_masking": True},
    "branches": {"env": with_three_decisions},
    "Dict observations": {"env": with_a_dict, "policy": "MultiInputPolicy"},
    "16 envs": {"n_envs": 16, "train_freq": 1},
    "learn_offline": {},
}


@functools.cache
def block_of(feature: str, network: str, is_recorded: bool) -> Callable[[], object]:
    th.set_num_threads(1)
    if not is_recorded:
        recorder.PATIENCE = sys.maxsize
    settings = SB3_DQN | STEADY | NETWORKS[network] | FEATURES[feature]
    env = make_vec_env(settings.pop("env", "CartPole-v1"), settings.pop("n_envs", 1))
    model = settings.pop("cls", PrioritizedDQN)(settings.pop("policy", "MlpPolicy"), env, **settings)
    steps_per_update = env.num_envs * settings["train_freq"]
    model.learn(model.learning_starts + 50 * steps_per_update)
    if feature == "learn_offline":
        return functools.partial(learn_offline, model, BLOCKS[network])
    return functools.partial(model.learn, BLOCKS[network] * steps_per_update, reset_num_timesteps=False)


def learn_block(feature: str, network: str, is_recorded: bool) -> None:
    block_of(feature, network, is_recorded)()


def main() -> None:
    rows = []
    for network, target in TARGETS.items():
        for feature in FEATURES:
            cases = {"recorded": (feature, network, True), "not recorded": (feature, network, False)}
            times = in_turn(learn_block, cases, rounds=7)
            rows.append(at_least(f"{feature}, {network} network", times["not recorded"] / times["recorded"], target))
    show_targets(*rows)


if __name__ == "__main__":
    main()
