"""Where ``VecNormalize`` goes among an env's wrappers.

The Zoo puts it inside the frame stack. SB3 fills a replay buffer with what ``VecNormalize`` saw, so an off-policy
algorithm needs it outermost.
"""

from __future__ import annotations

import pickle
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_per._envs.normalizers import fits_around
from sb3_per._store.layout import subspaces


def belongs_around(statistics: bytes, env: VecEnv) -> bool:
    """A saved ``VecNormalize`` goes back to where observations have the shape that it saw."""
    return fits_around(pickle.loads(statistics), env)


def restored(statistics: bytes, env: VecEnv, is_training: bool) -> VecNormalize:
    normalizer = pickle.loads(statistics)
    normalizer.set_venv(env)
    if not is_training:
        normalizer.training = False
        normalizer.norm_reward = False
    return normalizer


def sparing_images(space: spaces.Space) -> dict[str, Any]:
    """Keywords for ``VecNormalize``. A policy scales images itself, and its CNN would not know normalised ones."""
    parts = subspaces(space)
    if not any(map(is_image_space, parts.values())):
        return {}
    others = [key for key, part in parts.items() if isinstance(part, spaces.Box) and not is_image_space(part)]
    return {"norm_obs_keys": others} if others else {"norm_obs": False}


def wrapped_to_play(env: VecEnv, statistics: bytes | None, frame_stack: int | None) -> VecEnv:
    if statistics is not None and belongs_around(statistics, env):
        env = restored(statistics, env, is_training=False)
        statistics = None
    if frame_stack:
        env = VecFrameStack(env, frame_stack)
    if statistics is None:
        return env
    images: list[Any] = list(filter(is_image_space, subspaces(env.observation_space).values()))
    if not all(map(is_image_space_channels_first, images)):
        env = VecTransposeImage(env)
    return restored(statistics, env, is_training=False)
