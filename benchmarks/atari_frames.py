"""Real Atari steps under a random policy, recorded once and replayed as SB3 would hand them over."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_atari_env

CACHE = Path(__file__).parents[1] / "build" / "frames"
N_RECORDED = 10_000
OBSERVATION_SPACE = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
ACTION_SPACE = gym.spaces.Discrete(18)

Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]


def recording(game: str) -> dict[str, np.ndarray]:
    path = CACHE / f"{game}.npz"
    if not path.exists():
        gym.register_envs(ale_py)
        env, rng = make_atari_env(f"{game}NoFrameskip-v4", seed=0), np.random.default_rng(0)
        obs, rows = env.reset(), []
        for action in rng.integers(env.action_space.n, size=(N_RECORDED, 1)):
            new_obs, reward, done, infos = env.step(action)
            rows.append((obs[0], infos[0].get("terminal_observation", new_obs[0]), action, reward, done))
            obs = new_obs
        CACHE.mkdir(parents=True, exist_ok=True)
        names = ("frames", "next_frames", "actions", "rewards", "dones")
        np.savez_compressed(path, **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    with np.load(path) as file:
        return dict(file)


def steps(recorded: dict[str, np.ndarray], count: int) -> Iterator[Step]:
    """Arguments for `add`, as from VecFrameStack and VecTransposeImage. The recording repeats if need be."""
    stack = np.zeros((1, 84, 84, 4), np.uint8)
    for number in range(count):
        at = number % N_RECORDED
        if at == 0 or recorded["dones"][at - 1, 0]:
            stack = np.zeros_like(stack)
            stack[0, ..., 3:] = recorded["frames"][at]
        # Shifting whole pixels is much faster than np.roll, and gives the same bytes.
        moved = (stack.view("<u4") >> 8 | recorded["next_frames"][at].astype("<u4") << 24).view(np.uint8)
        done = recorded["dones"][at] | (at == N_RECORDED - 1)
        obs, next_obs = stack.transpose(0, 3, 1, 2), moved.transpose(0, 3, 1, 2)
        yield obs, next_obs, recorded["actions"][at], recorded["rewards"][at], done, [{"TimeLimit.truncated": False}]
        stack = moved
