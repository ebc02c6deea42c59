"""Seeded runs of the stock algorithms. A release recorded them with PrioritizedReplayCallback."""

import gymnasium as gym
from sb3_contrib import QRDQN, TQC, CrossQ
from snapshots import cart_pole
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_per import PrioritizedReplayBuffer, Resumable

SETTINGS = {"buffer_size": 200, "learning_starts": 20, "batch_size": 12, "train_freq": 2, "gamma": 0.9, "n_steps": 3}
SETTINGS |= {"learning_rate": 1e-3, "seed": 0, "device": "cpu", "replay_buffer_class": PrioritizedReplayBuffer}

ALGORITHMS = (DQN, QRDQN, SAC, TD3, DDPG, TQC, CrossQ)
STOCK_RUNS = {cls.__name__: (cls, {}) for cls in ALGORITHMS}
STOCK_RUNS |= {"DQN, rank": (DQN, {"prioritization": "rank"}), "TD3, lap": (TD3, {"prioritization": "lap"})}


def short_pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=15)


def resumable(make_env):
    return make_vec_env(make_env, 2, wrapper_class=Resumable)


def numbers_of(model):
    buffer = model.replay_buffer
    indices = buffer.stored_indices()
    batch = buffer.get(indices)
    return {
        "actions": batch.actions.numpy(),
        "discounts": batch.discounts.numpy(),
        "priorities": buffer.get_priorities(indices),
        "weights": model.policy.parameters_to_vector(),
    }


def stock_outcome(name, make_callback):
    """The second call of learn() resets the env."""
    cls, replay = STOCK_RUNS[name]
    make_env = cart_pole if cls in (DQN, QRDQN) else short_pendulum
    env = VecNormalize(VecFrameStack(make_vec_env(make_env, 2), 2))
    model = cls("MlpPolicy", env, replay_buffer_kwargs=dict(replay), policy_kwargs={"net_arch": [4]}, **SETTINGS)
    model.learn(80, make_callback())
    model.learn(60, make_callback())
    return numbers_of(model)
