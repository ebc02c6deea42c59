"""A hindsight sample, beside SB3's."""

import functools

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.report import at_least, at_most, publish, show_targets, table
from benchmarks.timing import microseconds
from sb3_per import HindsightReplayBuffer

SIZE, BATCH_SIZE, N_ENVS = 1_000_000, 256, 4
WIDTHS = {"observation": 10, "achieved_goal": 3, "desired_goal": 3}


class Reach(gym.Env):
    """FetchReach's spaces and reward."""

    observation_space = spaces.Dict({key: spaces.Box(-9, 9, (width,), np.float64) for key, width in WIDTHS.items()})
    action_space = spaces.Box(-1, 1, (4,))

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, infos: object) -> np.ndarray:
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def filled(cls: type, episode_length: int, **options: object) -> HerReplayBuffer:
    env, rng = DummyVecEnv([Reach] * N_ENVS), np.random.default_rng(0)
    buffer = cls(SIZE, env.observation_space, env.action_space, env, "cpu", N_ENVS, **options)
    states = [{key: rng.random((N_ENVS, width)) for key, width in WIDTHS.items()} for _ in range(episode_length + 1)]
    actions, rewards = np.zeros((N_ENVS, 4), np.float32), np.zeros(N_ENVS, np.float32)
    for step in range(SIZE // N_ENVS):
        t = step % episode_length
        ends = t == episode_length - 1
        infos = [{"TimeLimit.truncated": ends}] * N_ENVS
        buffer.add(states[t], states[t + 1], actions, rewards, np.full(N_ENVS, ends), infos)
    return buffer


def main() -> None:
    th.set_num_threads(1)
    buffers = {
        "SB3's `HerReplayBuffer`": filled(HerReplayBuffer, 50),
        "ours": filled(HindsightReplayBuffer, 50),
        "ours, episodes of 2,000": filled(HindsightReplayBuffer, 2_000),
        'ours, `compute_terminated="success"`': filled(HindsightReplayBuffer, 50, compute_terminated="success"),
        "ours, `n_steps=3`": filled(HindsightReplayBuffer, 50, n_steps=3, gamma=0.95),
        "ours, `n_sampled_goal=0`": filled(HindsightReplayBuffer, 50, n_sampled_goal=0),
    }
    calls = {name: functools.partial(buffer.sample, BATCH_SIZE) for name, buffer in buffers.items()}
    goals = np.random.default_rng(0).random((2, BATCH_SIZE * 4 // 5, 3))
    asking = functools.partial(buffers["ours"].env.env_method, "compute_reward", *goals, [], indices=[0])
    times = microseconds({**calls, "the env's `compute_reward` alone": asking})
    stock, ours, long, *_ = times.values()
    show_targets(at_least("SB3 / ours", stock / ours, 4), at_most("long episodes / short", long / ours, 1.5))
    publish(
        "performance.md", "hindsight", table(("sample", "µs"), [(name, f"{time:,.0f}") for name, time in times.items()])
    )


if __name__ == "__main__":
    main()
