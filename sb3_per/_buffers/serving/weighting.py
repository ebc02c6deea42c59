"""Gives a stock model's loss its importance weights, and feeds its TD errors back to the buffer.

As in Schaul et al. 2016, "Prioritized Experience Replay", the loss should be ``mean(weights * row_losses)``.
Each row's loss depends on its own values alone, so multiplying the values' gradient by the weights has that effect.
With weights of 1, every bit stays as in the stock algorithm. ``marks.py`` finds the values.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch.nn import functional

from sb3_per._buffers.serving.axes import TorchFunction
from sb3_per._util import checks


@dataclasses.dataclass
class Comparison:
    """One meeting of a target with values, in a subtraction or a loss."""

    difference: th.Tensor | None  # None if the meeting turned out to be a step in making a target
    row_axis: int
    quantile_axes: tuple[int, ...]
    is_bootstrapped: bool  # whether the target is more than the rewards

    def errors(self) -> np.ndarray:
        """Return each row's largest absolute error, as ``(B,)``. That of quantiles is the error of their means."""
        difference = self.difference
        assert difference is not None
        if self.quantile_axes:
            difference = difference.mean(dim=self.quantile_axes, keepdim=True)
        sizes = np.abs(checks.numeric_array("errors", difference))  # on so few numbers, NumPy is quicker than torch
        n_rows = sizes.shape[self.row_axis]
        if sizes.size == n_rows:
            return sizes.reshape(n_rows)
        sizes_by_row = np.moveaxis(sizes, self.row_axis, 0).reshape(n_rows, -1)
        return sizes_by_row.max(axis=1)


@dataclasses.dataclass
class Habits:
    """What all of a model's batches have shown of its ``train()``."""

    bootstraps: bool = False  # if so, the rewards alone are no target: some other network predicts them


@dataclasses.dataclass(eq=False)
class Draw:
    """One batch of a ``train()``, for as long as that computes with it."""

    weights: th.Tensor
    n_rows: int
    huber_threshold: float | None  # with LAP
    habits: Habits
    feed_back: Callable[[np.ndarray], None]  # takes one error for each row
    is_training: Callable[[], bool]  # whether a train() of the model is running now

    is_open: bool = True  # once this is false, the batch's marks mean nothing
    is_left_alone: bool = False  # whether the train() has turned out to call update_priorities itself
    is_weighted_by_train: bool = False  # whether the train() multiplies by batch.weights itself
    is_compared: bool = False  # whether its target has met values
    has_bare_subtraction: bool = False  # which LAP cannot turn into Huber's loss
    compared_by: TorchFunction | None = None  # the function of the comparison whose errors came in first
    _reached: list[Comparison] = dataclasses.field(default_factory=list)  # those that a gradient has come through
    _is_feed_queued: bool = False

    def with_weighted_gradient(
        self, values: th.Tensor, comparison: Comparison, weights: th.Tensor, function: TorchFunction
    ) -> th.Tensor:
        """Return the same values, with a hook that weights their gradient and has the errors fed back.

        A comparison that no gradient reaches has no effect.

        :param weights: the batch's, in a shape that broadcasts along the rows of ``values``
        :param function: the subtraction or the loss that compares the values with their target
        """

        def weight_gradient(gradient: th.Tensor) -> th.Tensor:
            if not self.is_td_error(comparison):
                return gradient
            self.compared_by = function
            self._reached.append(comparison)
            if not self._is_feed_queued:
                self._is_feed_queued = True
                # This runs when the backward pass ends, and so before the optimiser's step.
                th.autograd.Variable._execution_engine.queue_callback(self._feed_errors_back)
            if self.is_weighted_by_train:
                return gradient
            weighted = gradient * weights
            return weighted if weighted.dtype is gradient.dtype else weighted.to(gradient.dtype)

        view = values.view_as(values)  # other losses may use the values too, and must not pass through the hook
        view.register_hook(weight_gradient)
        return view

    def loss(
        self, function: TorchFunction, pair: list[th.Tensor], kwargs: dict[str, Any], weights: th.Tensor
    ) -> th.Tensor:
        """Return the loss of a pair whose gradient is weighted already. Its value is weighted too, for the log.

        LAP takes Huber's loss in place of any other (Fujimoto et al. 2020, "An Equivalence between Loss Functions and
        Non-Uniform Sampling in Experience Replay").
        """
        reduction = kwargs.get("reduction", "mean")
        if self.huber_threshold is not None:
            function = functional.huber_loss
            kwargs = {"reduction": reduction, "delta": self.huber_threshold}
        loss = function(*pair, **kwargs)
        if loss.ndim == 0 and not self.is_weighted_by_train:
            unreduced = kwargs | {"reduction": "none"}
            with th.no_grad():
                row_losses = function(*pair, **unreduced) * weights
                loss.copy_(row_losses.sum() if reduction == "sum" else row_losses.mean())
        return loss

    def accepts(self, function: TorchFunction) -> bool:
        """Return whether a call of ``function`` may still be a comparison of this batch.

        Once the errors are in, only another critic's call of the same function is one, and an actor's loss is not.
        """
        return self.compared_by is None or (function is self.compared_by and self.is_training())

    def is_td_error(self, comparison: Comparison) -> bool:
        """Return whether a comparison is a TD error that the buffer should weight and read."""
        if comparison.difference is None or self.is_left_alone:
            return False
        return comparison.is_bootstrapped or not self.habits.bootstraps

    def _feed_errors_back(self) -> None:
        """Give the buffer each row's largest error among all critics."""
        self._is_feed_queued = False
        errors = [comparison.errors() for comparison in self._reached if self.is_td_error(comparison)]
        largest = errors[0] if len(errors) == 1 else np.max(errors, axis=0)
        largest[largest == np.inf] = 0  # an infinite value marks a forbidden action, and teaches nothing
        self.feed_back(largest)
