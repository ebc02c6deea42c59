"""Whole training, env included: stock DQN with uniform replay beside PrioritizedDQN, at RL Zoo's settings."""

import functools
from collections.abc import Callable
from typing import Any

import ale_py
import gymnasium as gym
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from benchmarks.learning.settings import ZOO_DQN
from benchmarks.report import hardware, publish, table
from benchmarks.timing import microseconds
from sb3_per import PrioritizedDQN
from sb3_per._training.logs import log_stats

# The exploration rate has reached its end, as in most of a run, so the network chooses the actions.
STEADY = {"learning_starts": 500, "exploration_fraction": 1e-9, "seed": 0, "device": "cpu"}
ATARI = {"buffer_size": 100_000, "learning_rate": 1e-4, "target_update_interval": 1_000, "exploration_final_eps": 0.01}
LOG_INTERVAL = 4  # SB3's default, in episodes


def measure(policy: str, make_env: Callable[[], VecEnv], settings: dict[str, Any], block: int) -> list[str]:
    settings = {**settings, **STEADY}
    models = {
        "stock": DQN(policy, make_env(), **settings),
        "ours": PrioritizedDQN(policy, make_env(), double_q=False, **settings),
        "double": PrioritizedDQN(policy, make_env(), **settings),
    }
    for model in models.values():
        model.learn(1_024)
    calls = {name: functools.partial(model.learn, block, reset_num_timesteps=False) for name, model in models.items()}
    times = {name: time / block for name, time in microseconds(calls, rounds=11).items()}

    ours = models["ours"]
    logging = microseconds({"stats": lambda: log_stats(ours.logger, ours.replay_buffer)}, rounds=3)["stats"]
    logs_per_step = 2 * ours._episode_num / LOG_INTERVAL / ours.num_timesteps  # once before a write, once after
    return [
        *(f"{1e6 / time:,.0f}" for time in times.values()),
        f"{times['stock'] / times['ours']:.2f}",
        f"{logging * logs_per_step / times['ours']:.3%}",
    ]


def main() -> None:
    th.set_num_threads(1)
    gym.register_envs(ale_py)
    cartpole = measure("MlpPolicy", lambda: make_vec_env("CartPole-v1"), ZOO_DQN["CartPole-v1"][1], 1_024)
    pong = measure("CnnPolicy", lambda: VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4), ATARI, 200)
    header = ("env steps per second", "stock DQN", "`double_q=False`", "`double_q=True`", "`double_q=False` / stock")
    rows = [("CartPole", *cartpole), ("Pong", *pong)]
    publish("performance.md", "training", f"{table((*header, 'time in `stats()`'), rows)}\n\n{hardware()}.")


if __name__ == "__main__":
    main()
