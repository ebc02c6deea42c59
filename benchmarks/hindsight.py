"""A hindsight sample, beside SB3's."""

import functools

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.report import at_least, at_most, publish, show_targets, table
from benchmarks.timing import Call, microseconds
from sb3_per import HindsightReplayBuffer

SIZE = 1_000_000
BATCH_SIZE = 256
N_ENVS = 4
WIDTHS = {"observation": 10, "achieved_goal": 3, "desired_goal": 3}

SB3 = "SB3's `HerReplayBuffer`"
OURS = "`HindsightReplayBuffer`"
N_STEP = "`HindsightReplayBuffer`, `n_steps=3`"


class Reach(gym.Env):
    """FetchReach's spaces and reward."""

    observation_space = spaces.Dict({key: spaces.Box(-9, 9, (width,), np.float64) for key, width in WIDTHS.items()})
    action_space = spaces.Box(-1, 1, (4,))

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, infos: object) -> np.ndarray:
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def sampling_when_full(buffer_class: type, episode_length: int = 50, **options: object) -> Call:
    env = DummyVecEnv([Reach] * N_ENVS)
    buffer = buffer_class(SIZE, env.observation_space, env.action_space, env, "cpu", N_ENVS, **options)
    rng = np.random.default_rng(0)
    states = [{key: rng.random((N_ENVS, width)) for key, width in WIDTHS.items()} for _ in range(episode_length + 1)]
    actions = np.zeros((N_ENVS, 4), np.float32)
    rewards = np.zeros(N_ENVS, np.float32)
    for step in range(SIZE // N_ENVS):
        t = step % episode_length
        ends = t == episode_length - 1
        infos = [{"TimeLimit.truncated": ends}] * N_ENVS
        buffer.add(states[t], states[t + 1], actions, rewards, np.full(N_ENVS, ends), infos)
    return functools.partial(buffer.sample, BATCH_SIZE)


def main() -> None:
    th.set_num_threads(1)
    calls = {
        SB3: sampling_when_full(HerReplayBuffer),
        OURS: sampling_when_full(HindsightReplayBuffer),
        N_STEP: sampling_when_full(HindsightReplayBuffer, n_steps=3, gamma=0.95),
        "long episodes": sampling_when_full(HindsightReplayBuffer, episode_length=2_000),
    }
    times = microseconds(calls)
    rows = [(name, f"{times[name]:,.0f}") for name in (SB3, OURS, N_STEP)]
    publish("performance.md", "hindsight", table(("buffer", "µs per sample"), rows))
    show_targets(
        at_least("SB3 / ours", times[SB3] / times[OURS], 4),
        at_most("episodes of 2,000 / of 50", times["long episodes"] / times[OURS], 1.5),
    )


if __name__ == "__main__":
    main()
