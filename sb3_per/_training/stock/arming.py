"""Puts a stand-in for a stock model's ``train`` in place, for exactly the call that ``learn()`` is about to make.

SB3 tells no callback about an exception. So the model is changed only between the moment when all callbacks
have finished with a rollout and the call of ``train()`` that follows at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def disarm(model: object) -> None:
    if isinstance(vars(model).get("train"), ArmedTraining):
        del vars(model)["train"]


class ArmedTraining:
    """Serves one call of ``learn()``, whose outermost callback is ``root``."""

    def __init__(self, model: OffPolicyAlgorithm, root: BaseCallback, train: Callable[..., None]) -> None:
        self._model, self._root, self._train = model, root, train
        self._start_time, self._n_updates = model.start_time, model._n_updates
        self._check_train_is_stock()
        vars(root)["on_rollout_end"] = self._end_rollout_and_arm

    def _end_rollout_and_arm(self) -> None:
        root, model = self._root, self._model
        type(root).on_rollout_end(root)
        if root.model is not model or model.start_time != self._start_time:  # left over from a learn() that raised
            self.detach()
            return
        if model._n_updates != self._n_updates:
            raise RuntimeError(
                f"{type(model).__name__} took gradient steps that PrioritizedReplayCallback could not weight: "
                "something calls train() other than learn() does after a rollout"
            )
        if model.num_timesteps > model.learning_starts and model.gradient_steps != 0:
            self._check_train_is_stock()
            vars(model)["train"] = self

    def _check_train_is_stock(self) -> None:
        if "train" in vars(self._model):
            raise TypeError(
                f"PrioritizedReplayCallback cannot weight this {type(self._model).__name__}: its train() has been "
                "replaced, as RL Zoo's ParallelTrainCallback does. Use only one of them"
            )

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        disarm(self._model)
        self._train(*args, **kwargs)
        self._n_updates = self._model._n_updates

    def detach(self) -> None:
        if vars(self._root).get("on_rollout_end") == self._end_rollout_and_arm:
            del vars(self._root)["on_rollout_end"]
