"""Puts a stand-in for a stock model's ``train`` in place, for exactly the call that ``learn()`` is about to make.

SB3 tells no callback about an exception. So the model is changed only between the moment when all callbacks
have finished with a rollout and the call of ``train()`` that follows at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_per._training.stock.places import place_of

Train = Callable[..., None]
Wrapper = Callable[..., None]  # takes a ``Train``, and then the arguments to call it with


def disarm(model: object) -> None:
    if isinstance(vars(model).get("train"), ArmedTraining):
        del vars(model)["train"]


def armed_training(callback: BaseCallback) -> ArmedTraining:
    """The one that all callbacks share, in the call of ``learn()`` that is starting."""
    found = getattr(vars(callback.locals["callback"]).get("on_rollout_end"), "__self__", None)
    return found if isinstance(found, ArmedTraining) and found.is_current() else ArmedTraining(callback)


class ArmedTraining:
    """A callback may give it a ``replacement`` for the model's ``train``, or a wrapper around whichever runs."""

    def __init__(self, callback: BaseCallback) -> None:
        self.replacement: Train | None = None
        self.wrappers: dict[BaseCallback, Wrapper] = {}
        self._model: Any = callback.model
        self._root, self._name = callback.locals["callback"], type(callback).__name__
        self._start_time, self._n_updates = self._model.start_time, self._model._n_updates
        self._is_offline = (place := place_of(self._model)) is not None and place.is_offline()
        self._check_train_is_stock()
        vars(self._root)["on_rollout_end"] = self._end_rollout_and_arm

    def is_current(self) -> bool:
        """One that is not is left over from a ``learn()`` that raised."""
        return self._root.model is self._model and self._model.start_time == self._start_time

    def _end_rollout_and_arm(self) -> None:
        root, model = self._root, self._model
        type(root).on_rollout_end(root)
        if not self.is_current():
            return self.detach()
        if model._n_updates != self._n_updates:
            raise RuntimeError(
                f"{type(model).__name__} took gradient steps that {self._name} could not weight or change: "
                "something calls train() other than learn() does after a rollout"
            )
        if self._is_offline or (model.num_timesteps > model.learning_starts and model.gradient_steps != 0):
            self._check_train_is_stock()
            vars(model)["train"] = self

    def _check_train_is_stock(self) -> None:
        if "train" in vars(self._model):
            raise TypeError(
                f"{self._name} cannot serve this {type(self._model).__name__}: its train() has been "
                "replaced, as RL Zoo's ParallelTrainCallback does. Use only one of them"
            )

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        disarm(self._model)
        train = self.replacement or self._model.train
        for wrapper in self.wrappers.values():
            train = functools.partial(wrapper, train)
        train(*args, **kwargs)
        self._n_updates = self._model._n_updates

    def detach(self) -> None:
        if vars(self._root).get("on_rollout_end") == self._end_rollout_and_arm:
            del vars(self._root)["on_rollout_end"]
