"""Makes an env with ``action_masks()`` report the mask of the state in which its episode has timed out.

A ``VecEnv`` resets an env in the step that ends an episode, so afterwards it is too late to ask.
"""

from __future__ import annotations

import contextlib
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

LAST_MASK = "last_action_mask"  # the key in the info of a step that has timed out


def report_last_masks(base: VecEnv) -> None:
    """Make each env of an unwrapped ``VecEnv`` put its last mask into its info, if the envs can be reached."""
    if isinstance(base, DummyVecEnv):
        for env in base.envs:
            _install(env)
        return
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError):  # a third-party VecEnv need not answer
        base.env_is_wrapped(_Installer)  # type: ignore[arg-type]


class _StepWithLastMask:
    """Stands in for the ``step`` of an env's outermost wrapper."""

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.replaced = vars(env).get("step")  # a patch of the user's

    def __call__(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.replaced(action) if self.replaced else type(self.env).step(self.env, action)
        obs, reward, terminated, truncated, info = result
        if terminated or not truncated:
            return result
        mask = self.env.get_wrapper_attr("action_masks")()
        parts = mask if isinstance(mask, (list, tuple)) else [mask]  # each decision may have a mask of its own
        flat_mask = np.concatenate(parts, axis=None)
        return obs, reward, terminated, truncated, {**info, LAST_MASK: flat_mask}


def _install(env: gym.Env) -> None:
    if not isinstance(vars(env).get("step"), _StepWithLastMask):
        vars(env)["step"] = _StepWithLastMask(env)


class _InstallsWhenAsked(type):
    def __instancecheck__(cls, env: gym.Env) -> bool:
        _install(env)
        return True


class _Installer(metaclass=_InstallsWhenAsked):
    """Installs the stand-in on any ``env`` for which ``isinstance(env, _Installer)`` is asked.

    A ``VecEnv`` has no call that runs a function on an env in a worker's process. But ``env_is_wrapped`` sends a class
    there, and the worker asks ``isinstance`` of its outermost wrapper.
    """
