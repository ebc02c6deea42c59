"""Evaluating a model that needs its env's action masks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_per._buffers.stacking import layers_of
from sb3_per._envs.masks import MaskReader
from sb3_per._loop.callback_tree import depth_first
from sb3_per._util.patching import temporarily


class Follower:
    """Notes what an env gave last, to find the masks for the prediction that follows."""

    def __init__(self, env: VecEnv) -> None:
        self._reader = MaskReader(env)
        # A VecNormalize may be saved meanwhile, with all of its attributes.
        self.layer = next(layer for layer in layers_of(env) if not isinstance(layer, VecNormalize))
        self._reset = self.layer.reset
        self._step_wait = self.layer.step_wait
        self._last: tuple[Any, ...] | None = None  # the dones and infos of a step, or nothing after a reset

    def reset(self) -> Any:
        obs = self._reset()
        self._last = ()
        return obs

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self._step_wait()
        self._last = dones, infos
        return obs, rewards, dones, infos

    def masks_for(self, obs: Any) -> np.ndarray | None:
        """They serve one prediction, since another may be for some other env."""
        last, self._last = self._last, None
        if last is None:
            return None
        return self._reader.read_after_step(obs, *last) if last else self._reader.read_after_reset(obs)


@contextlib.contextmanager
def giving_masks(model: Any, env: VecEnv) -> Iterator[None]:
    """Meanwhile, the model's ``predict`` has the masks of this env."""
    if not getattr(model, "action_masking", False):
        yield
        return
    follower = Follower(env)
    following = temporarily(follower.layer, reset=follower.reset, step_wait=follower.step_wait)
    with following, temporarily(model, _follower=follower):
        yield


def give_masks_to_evaluations(root: BaseCallback) -> None:
    """To each ``EvalCallback`` among these callbacks, whatever its class does in a step."""
    for callback in depth_first(root):
        if isinstance(callback, EvalCallback):
            vars(callback)["on_step"] = functools.partial(_on_step_with_masks, callback)


def _on_step_with_masks(callback: EvalCallback) -> bool:
    is_due = callback.eval_freq > 0 and (callback.n_calls + 1) % callback.eval_freq == 0
    if not is_due and type(callback) in (EvalCallback, MaskedEvalCallback):
        return type(callback).on_step(callback)
    with giving_masks(callback.model, callback.eval_env):
        return type(callback).on_step(callback)


class MaskedEvalCallback(EvalCallback):
    """SB3's ``EvalCallback``, with the same arguments, for a model with ``action_masking``.

    In ``learn()``, any ``EvalCallback`` gets the masks. This one also gets them when you call it yourself.
    """

    def _init_callback(self) -> None:
        super()._init_callback()
        if getattr(self.model, "action_masking", False):
            give_masks_to_evaluations(self)
