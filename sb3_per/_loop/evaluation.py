"""Gives a model the action masks of the env that it is evaluated on. SB3's ``evaluate_policy`` passes none."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_per._buffers.stacking import layers_of
from sb3_per._envs.masks import MaskReader
from sb3_per._loop.callback_tree import depth_first
from sb3_per._util.patching import temporarily


class Follower:
    """Watches an env's resets and steps, to find the masks for the prediction that follows each."""

    def __init__(self, env: VecEnv) -> None:
        self._reader = MaskReader(env)
        # The layer whose methods are replaced. A VecNormalize will not do: it may be saved with all its attributes.
        self.layer = next(layer for layer in layers_of(env) if not isinstance(layer, VecNormalize))
        self._reset = self.layer.reset
        self._step_wait = self.layer.step_wait
        self._has_unread_masks = False
        self._last_step: tuple[np.ndarray, Sequence[dict[str, Any]]] | None = None  # dones and infos; None at a reset

    def reset(self) -> VecEnvObs:
        obs = self._reset()
        self._last_step = None
        self._has_unread_masks = True
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self._step_wait()
        self._last_step = (dones, infos)
        self._has_unread_masks = True
        return obs, rewards, dones, infos

    def masks_for(self, obs: VecEnvObs) -> np.ndarray | None:
        """Return the masks of the env's newest observations, once. A second prediction may be for another env."""
        if not self._has_unread_masks:
            return None
        self._has_unread_masks = False
        if self._last_step is None:
            return self._reader.read_after_reset(obs)
        dones, infos = self._last_step
        return self._reader.read_after_step(obs, dones, infos)


def _uses_masks(model: BaseAlgorithm) -> bool:
    return getattr(model, "action_masking", False)


@contextlib.contextmanager
def giving_masks(model: BaseAlgorithm, env: VecEnv) -> Iterator[None]:
    """Let the model's ``predict`` find the masks of ``env`` for the length of a ``with`` block."""
    if not _uses_masks(model):
        yield
        return
    follower = Follower(env)
    with (
        temporarily(follower.layer, reset=follower.reset, step_wait=follower.step_wait),
        temporarily(model, _follower=follower),
    ):
        yield


def give_masks_to_evaluations(root: BaseCallback) -> None:
    """Make each ``EvalCallback`` in a tree of callbacks evaluate with the masks of its env."""
    for callback in depth_first(root):
        if isinstance(callback, EvalCallback):
            vars(callback)["on_step"] = functools.partial(_on_step_with_masks, callback)


def _on_step_with_masks(callback: EvalCallback) -> bool:
    on_step = type(callback).on_step
    is_due = callback.eval_freq > 0 and (callback.n_calls + 1) % callback.eval_freq == 0
    is_subclass = type(callback) not in (EvalCallback, MaskedEvalCallback)  # which may evaluate at any step
    if not (is_due or is_subclass):
        return on_step(callback)
    with giving_masks(callback.model, callback.eval_env):
        return on_step(callback)


class MaskedEvalCallback(EvalCallback):
    """Evaluates a model that has ``action_masking=True``, with the masks of the evaluation's env.

    In ``learn()``, any ``EvalCallback`` gets the masks. This one also gets them when you call it yourself.

    ```python
    import gymnasium as gym
    from stable_baselines3.common.monitor import Monitor

    from sb3_per import MaskedEvalCallback, PrioritizedDQN

    taxi = next(name for name in gym.registry if name.startswith("Taxi"))  # its infos hold an "action_mask"
    model = PrioritizedDQN("MlpPolicy", taxi, action_masking=True)
    model.learn(1_000, MaskedEvalCallback(Monitor(gym.make(taxi)), eval_freq=500))
    ```

    The arguments are those of SB3's ``EvalCallback``.

    :param eval_env: the env to evaluate on, which gives masks in the same way as the training env
    :param callback_on_new_best: is called when the mean return is the best so far
    :param callback_after_eval: is called after each evaluation
    :param n_eval_episodes: how many episodes an evaluation plays
    :param eval_freq: evaluate after every so many calls of the training env's ``step()``
    :param log_path: a folder for ``evaluations.npz``
    :param best_model_save_path: a folder for ``best_model.zip``
    :param deterministic: whether the model plays without exploring
    :param render: whether the env is shown
    :param verbose: 1 prints each result
    :param warn: whether to warn of an env that has no ``Monitor``
    """

    def _init_callback(self) -> None:
        super()._init_callback()
        if _uses_masks(self.model):
            give_masks_to_evaluations(self)
