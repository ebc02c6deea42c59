"""An env that is no more than its spaces."""

from __future__ import annotations

import contextlib
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

_NO_SIMULATOR = (
    "a PlaceholderEnv has only spaces, and cannot take a step. Train on the buffer's data with "
    "sb3_per.learn_offline(model, ...), or give the model a real env with model.set_env(env)"
)


class PlaceholderEnv(gym.Env):
    """For building a model, wrappers included, where there is no simulator.

    :param observation_space: as the real env would have it
    :param action_space: likewise
    """

    is_sb3_per_placeholder = True  # a VecEnv can ask for this through any wrapper, and across processes

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, spaces.Space):
                raise TypeError(f"{name} must be a Gymnasium space, such as a Box or a Discrete, got {space!r}")
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Always gives the same valid observation."""
        super().reset(seed=seed)
        return _fixed_value(self.observation_space), {}

    def step(self, action: Any) -> NoReturn:
        """Raises ``RuntimeError``."""
        raise RuntimeError(_NO_SIMULATOR)


def _fixed_value(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _fixed_value(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_fixed_value, space))
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return space.start.copy()
    zeros = np.zeros(space.shape, space.dtype)
    return zeros.clip(space.low, space.high) if isinstance(space, spaces.Box) else zeros


def check_can_step(env: VecEnv | None) -> None:
    """Before a reset, which would let a placeholder's observation into ``VecNormalize``'s statistics."""
    is_placeholder = False
    with contextlib.suppress(AttributeError, NotImplementedError):  # a third-party VecEnv need not answer
        is_placeholder = env is not None and env.has_attr("is_sb3_per_placeholder") is True
    if is_placeholder:
        raise RuntimeError(_NO_SIMULATOR)
