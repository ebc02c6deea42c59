"""Runs a stock ``train()`` with importance weights, without copying or patching it.

The stock function's code is bound to a private copy of its globals, in which the name of the
critic's loss means a weighted version. Everything else that it does stays as SB3 wrote it.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch.nn import functional

from sb3_per._buffers.batches import ReplaySamples, check_has_weights
from sb3_per._buffers.buffer import SumTreeReplayBuffer, lap_threshold
from sb3_per._util.patching import Overlay, names_in, temporarily, with_globals

_QUANTILE_LOSS = "quantile_huber_loss"


@dataclasses.dataclass(frozen=True)
class _Recipe:
    loss: str
    once_per_critic: bool


# By the class that defines train(). DDPG inherits TD3's. Names spare us importing sb3-contrib.
_RECIPES = {
    ("stable_baselines3", "DQN"): _Recipe("smooth_l1_loss", once_per_critic=False),
    ("stable_baselines3", "SAC"): _Recipe("mse_loss", once_per_critic=True),
    ("stable_baselines3", "TD3"): _Recipe("mse_loss", once_per_critic=True),
    ("sb3_contrib", "CrossQ"): _Recipe("mse_loss", once_per_critic=True),
    ("sb3_contrib", "QRDQN"): _Recipe(_QUANTILE_LOSS, once_per_critic=False),
    ("sb3_contrib", "TQC"): _Recipe(_QUANTILE_LOSS, once_per_critic=False),
}


def _find_stock_class(model: Any) -> tuple[type, _Recipe]:
    name = type(model).__name__
    for cls in type(model).__mro__:
        recipe = _RECIPES.get((cls.__module__.partition(".")[0], cls.__name__))
        if recipe is not None:
            return cls, recipe
        if "train" in vars(cls) and not {"super", "train"} <= names_in(inspect.unwrap(vars(cls)["train"])):
            break
    raise TypeError(
        f"PrioritizedReplayCallback cannot weight the loss of {name}. It serves DQN, QR-DQN, SAC, TD3, DDPG, TQC and "
        "CrossQ, and subclasses whose train() calls super().train(). In a train() of your own, multiply each row's "
        "loss by batch.weights and call update_priorities()"
    )


class WeightedTraining:
    """Stands in for one model's ``train``. Raises rather than train without weights."""

    def __init__(self, model: OffPolicyAlgorithm) -> None:
        self._model = model
        stock_class, self._recipe = _find_stock_class(model)
        self._is_quantile = self._recipe.loss == _QUANTILE_LOSS
        self._n_losses = len(model.critic.q_networks) if self._recipe.once_per_critic else 1  # type: ignore[attr-defined]
        self._stock_train = self._rebound(vars(stock_class).get("train"))
        self._batch: ReplaySamples | None = None
        self._errors: list[th.Tensor] = []
        self._n_steps = 0

        # A subclass's train() reaches ours through super(), by way of a class just above the stock one.
        self._subclass: type | None = None
        if type(model).train is not stock_class.train:  # type: ignore[attr-defined]
            weighted = type(stock_class.__name__, (stock_class,), {"train": staticmethod(self._run_stock_train)})
            self._subclass = type(type(model).__name__, (type(model), weighted), {})

    def _unexpected(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"PrioritizedReplayCallback cannot weight this {type(self._model).__name__}: its train() {what}. "
            "A subclass, or a newer SB3 than this sb3-per knows, has changed it."
        )

    def _rebound(self, train: Any) -> Callable[..., None]:
        loss, names = self._recipe.loss, names_in(train)
        provider = loss if self._is_quantile else "F"
        if not {"replay_buffer", "sample", provider, loss} <= names or provider not in train.__globals__:
            raise self._unexpected(f"no longer samples its replay buffer and calls {loss}")
        original = train.__globals__[provider]
        self._stock_loss = original if self._is_quantile else getattr(original, loss)
        replacement = self._loss if self._is_quantile else Overlay(original, **{loss: self._loss})
        return with_globals(train, **{provider: replacement})

    def check_buffer(self) -> SumTreeReplayBuffer:
        buffer = self._model.replay_buffer
        if not isinstance(buffer, SumTreeReplayBuffer):
            raise TypeError(
                f"PrioritizedReplayCallback needs one of sb3-per's buffers, not a {type(buffer).__name__}: "
                "pass replay_buffer_class=sb3_per.PrioritizedReplayBuffer"
            )
        if self._is_quantile and lap_threshold(buffer) is not None:
            raise ValueError(
                f"prioritization='lap' needs a Huber loss on one value, and {type(self._model).__name__} learns "
                "quantiles: use 'proportional' or 'rank'"
            )
        return buffer

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model, own_class = self._model, type(self._model)
        self._buffer = self.check_buffer()
        self._buffer.set_progress(model._current_progress_remaining)
        self._n_steps, updates_before = 0, model._n_updates
        if self._subclass is None:
            self._run_stock_train(*args, **kwargs)
        else:
            model.__class__ = self._subclass
            try:
                model.train(*args, **kwargs)
            finally:
                model.__class__ = own_class
        if model._n_updates - updates_before != self._n_steps:
            raise self._unexpected("took gradient steps that did not go through the stock loss")

    def _run_stock_train(self, *args: Any, **kwargs: Any) -> None:
        self._batch = None
        with temporarily(self._model, replay_buffer=Overlay(self._buffer, sample=self._sample)):
            self._stock_train(self._model, *args, **kwargs)
        self._check_batch_is_done()

    def _check_batch_is_done(self) -> None:
        if self._batch is not None:
            raise self._unexpected(f"did not call {self._recipe.loss} {self._n_losses} time(s) for a batch")

    def _sample(self, *args: Any, **kwargs: Any) -> ReplaySamples:
        self._check_batch_is_done()
        self._batch, self._errors = self._buffer.sample(*args, **kwargs), []
        check_has_weights(self._batch, self._buffer)
        return self._batch

    def _loss(self, current: th.Tensor, target: th.Tensor, *args: Any, **kwargs: Any) -> th.Tensor:
        batch = self._batch
        if batch is None or not current.requires_grad or target.requires_grad or len(current) != len(batch.weights):
            raise self._unexpected(f"called {self._recipe.loss} on something other than a batch's values and targets")
        if not self._is_quantile and (args or kwargs or not current.shape == target.shape == batch.weights.shape):
            raise self._unexpected(f"called {self._recipe.loss} with other shapes or arguments")
        self._feed_back(batch, current.detach(), target)

        # Each row's loss depends on its own values alone, so scaling their gradient weights it. Unlike a
        # weighted mean, this leaves every bit as in the stock algorithm when the weights are 1.
        weights = batch.weights.reshape(-1, *[1] * (current.ndim - 1))
        current = current.view_as(current)
        current.register_hook(lambda gradient: gradient * weights)
        if self._is_quantile:
            value = self._stock_loss(current, target, *args, **kwargs)
            by_row = th.vmap(lambda one, other: self._stock_loss(one[None], other[None], *args, **kwargs))
        else:
            threshold = lap_threshold(self._buffer)
            loss = self._stock_loss if threshold is None else functools.partial(functional.huber_loss, delta=threshold)
            value, by_row = loss(current, target), functools.partial(loss, reduction="none")
        # The second term has no gradient: it makes the logged value the weighted one.
        return value + (by_row(current.detach(), target).flatten() * (batch.weights.flatten() - 1)).mean().nan_to_num(
            0, 0, 0
        )

    def _feed_back(self, batch: ReplaySamples, current: th.Tensor, target: th.Tensor) -> None:
        if self._is_quantile:
            current, target = current.mean(dim=-1), target.mean(dim=-1)
        self._errors.append((current - target).reshape(len(current), -1))
        if len(self._errors) == self._n_losses:
            errors = th.cat(self._errors, dim=1).abs().amax(dim=1)
            # An infinite value marks a forbidden action, and teaches nothing.
            self._buffer.update_priorities(batch.indices, errors.masked_fill(errors.isinf(), 0))
            self._batch = None
            self._n_steps += 1
