"""The mask of an episode's last state, from ``action_masks()``. A ``VecEnv`` resets an env before we can ask it."""

from __future__ import annotations

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

LAST_MASK = "last_action_mask"  # in the info of a step that timed out


class _StepWithLastMask:
    """Stands for the ``step`` of an env's outermost wrapper."""

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.replaced = vars(env).get("step")

    def __call__(self, action: Any) -> Any:
        result = self.replaced(action) if self.replaced else type(self.env).step(self.env, action)
        obs, reward, terminated, truncated, info = result
        if terminated or not truncated:
            return result
        mask = self.env.get_wrapper_attr("action_masks")()
        parts = mask if isinstance(mask, (list, tuple)) else [mask]
        return obs, reward, terminated, truncated, {**info, LAST_MASK: np.concatenate(parts, axis=None)}


def _install(env: gym.Env) -> None:
    if not isinstance(vars(env).get("step"), _StepWithLastMask):
        vars(env)["step"] = _StepWithLastMask(env)


class _Installs(type):
    def __instancecheck__(cls, env: Any) -> bool:
        _install(env)
        return True


class _Installer(metaclass=_Installs):
    """``env_is_wrapped`` is the one call that hands a worker's env to code of ours."""


def report_last_masks(base: VecEnv) -> None:
    """From now on, each env puts that mask into its info, if it can be reached."""
    if isinstance(base, DummyVecEnv):
        for env in base.envs:
            _install(env)
        return
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError):  # a third-party VecEnv need not answer
        base.env_is_wrapped(_Installer)  # type: ignore[arg-type]
