"""Real Atari steps under a random policy, recorded once and replayed as SB3 would hand them over."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ale_py
import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

CACHE = Path(__file__).parents[1] / "build" / "frames"
N_RECORDED = 10_000
OBSERVATION_SPACE = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
ACTION_SPACE = gym.spaces.Discrete(18)

Recording = dict[str, np.ndarray]


class Step(NamedTuple):
    """The arguments of a buffer's `add`."""

    obs: np.ndarray
    next_obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    infos: list[dict[str, Any]]


def pong(n_envs: int = 1) -> VecEnv:
    gym.register_envs(ale_py)
    return VecFrameStack(make_atari_env("PongNoFrameskip-v4", n_envs, seed=0), 4)


def _play(game: str) -> Recording:
    gym.register_envs(ale_py)
    env = make_atari_env(f"{game}NoFrameskip-v4", seed=0)
    columns = defaultdict(list)
    obs = env.reset()
    for action in np.random.default_rng(0).integers(env.action_space.n, size=(N_RECORDED, 1)):
        new_obs, reward, done, infos = env.step(action)
        columns["frames"].append(obs[0])
        columns["next_frames"].append(infos[0].get("terminal_observation", new_obs[0]))
        columns["actions"].append(action)
        columns["rewards"].append(reward)
        columns["dones"].append(done)
        obs = new_obs
    return {name: np.array(column) for name, column in columns.items()}


def recording(game: str) -> Recording:
    path = CACHE / f"{game}.npz"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, **_play(game))
    with np.load(path) as file:
        return dict(file)


def steps(recorded: Recording, count: int) -> Iterator[Step]:
    """Yield steps as they come from VecFrameStack and VecTransposeImage. The recording repeats if need be."""
    stack = np.zeros((1, 84, 84, 4), np.uint8)
    for number in range(count):
        at = number % N_RECORDED
        if at == 0 or recorded["dones"][at - 1, 0]:
            stack = np.zeros_like(stack)
            stack[0, ..., 3:] = recorded["frames"][at]
        # Shifting whole pixels is much faster than np.roll, and gives the same bytes.
        next_stack = (stack.view("<u4") >> 8 | recorded["next_frames"][at].astype("<u4") << 24).view(np.uint8)
        yield Step(
            obs=stack.transpose(0, 3, 1, 2),
            next_obs=next_stack.transpose(0, 3, 1, 2),
            action=recorded["actions"][at],
            reward=recorded["rewards"][at],
            done=recorded["dones"][at] | (at == N_RECORDED - 1),
            infos=[{"TimeLimit.truncated": False}],
        )
        stack = next_stack
