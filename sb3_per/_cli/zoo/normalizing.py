"""Where ``VecNormalize`` goes among an env's wrappers.

The Zoo puts it inside the frame stack. SB3 fills a replay buffer with what ``VecNormalize`` saw, so an off-policy
algorithm needs it outermost. In this file, ``statistics`` is a pickled ``VecNormalize``.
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
    """Say whether the env's observations have the shape that the saved ``VecNormalize`` saw."""
    return fits_around(pickle.loads(statistics), env)


def restored(statistics: bytes, env: VecEnv, is_training: bool) -> VecNormalize:
    """Wrap the env in the saved ``VecNormalize``."""
    normalizer = pickle.loads(statistics)
    normalizer.set_venv(env)
    if not is_training:
        normalizer.training = False
        normalizer.norm_reward = False
    return normalizer


def sparing_images(space: spaces.Space) -> dict[str, Any]:
    """Return the keywords with which ``VecNormalize`` leaves images alone.

    A policy scales images itself, and its CNN would not know normalised ones.
    """
    parts = subspaces(space)
    if not any(is_image_space(part) for part in parts.values()):
        return {}
    others = [key for key, part in parts.items() if isinstance(part, spaces.Box) and not is_image_space(part)]
    return {"norm_obs_keys": others} if others else {"norm_obs": False}


def wrapped_to_play(env: VecEnv, statistics: bytes, frame_stack: int | None) -> VecEnv:
    """Add the frame stack and the saved ``VecNormalize`` to an env, in the order that they had in training."""
    if belongs_around(statistics, env):
        env = restored(statistics, env, is_training=False)
        return VecFrameStack(env, frame_stack) if frame_stack else env
    if frame_stack:
        env = VecFrameStack(env, frame_stack)
    if any(_is_image_with_channels_last(part) for part in subspaces(env.observation_space).values()):
        env = VecTransposeImage(env)
    return restored(statistics, env, is_training=False)


def _is_image_with_channels_last(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space)
