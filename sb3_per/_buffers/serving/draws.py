"""Weights the comparisons of one batch's targets with values, and feeds their errors back.

Each row's loss depends on its own values alone, so scaling their gradient weights it. With weights of 1, every bit
stays as in the stock algorithm.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_per._util import checks


@dataclasses.dataclass
class Comparison:
    """One meeting of a target with values."""

    difference: th.Tensor | None  # None if it turned out to be a step in making a target
    row_axis: int
    quantile_axes: tuple[int, ...]
    is_bootstrapped: bool  # whether the target is more than the rewards

    def errors(self) -> np.ndarray:
        """Each row's largest absolute error. That of quantiles is the error of their means."""
        difference = self.difference
        assert difference is not None
        if self.quantile_axes:
            difference = difference.mean(dim=self.quantile_axes, keepdim=True)
        sizes = np.abs(checks.numeric_array("errors", difference))  # on so few numbers, NumPy is the quicker
        n_rows = sizes.shape[self.row_axis]
        if sizes.size == n_rows:
            return sizes.reshape(n_rows)
        return np.moveaxis(sizes, self.row_axis, 0).reshape(n_rows, -1).max(axis=1)


@dataclasses.dataclass
class Habits:
    """What all of a model's batches have shown."""

    bootstraps: bool = False  # if so, the rewards alone are no target: some other network predicts them


@dataclasses.dataclass(eq=False)
class Draw:
    """One batch of a ``train()``, while that computes with it."""

    weights: th.Tensor
    n_rows: int
    huber_threshold: float | None  # with LAP
    habits: Habits
    feed_back: Callable[[np.ndarray], None]
    is_training: Callable[[], bool]
    is_open: bool = True
    is_left_alone: bool = False
    is_weighted_by_train: bool = False
    is_compared: bool = False
    has_bare_subtraction: bool = False  # which LAP cannot turn into Huber's loss
    function: Any = None  # that of the comparison whose errors came in first
    _learned: list[Comparison] = dataclasses.field(default_factory=list)
    _is_feed_queued: bool = False

    def accepts(self, function: Any) -> bool:
        """Once the errors are in, only another critic's like comparison counts, and not an actor's loss."""
        return self.function is None or (function is self.function and self.is_training())

    def counts(self, comparison: Comparison) -> bool:
        if comparison.difference is None or self.is_left_alone:
            return False
        return comparison.is_bootstrapped or not self.habits.bootstraps

    def watched(self, values: th.Tensor, comparison: Comparison, weights: th.Tensor, function: Any) -> th.Tensor:
        """The same values, whose gradient will be weighted. A comparison that no gradient reaches has no effect."""

        def on_gradient(gradient: th.Tensor) -> th.Tensor:
            if not self.counts(comparison):
                return gradient
            self.function = function
            self._learned.append(comparison)
            if not self._is_feed_queued:
                self._is_feed_queued = True
                # This runs when the backward pass ends, and so before the optimiser's step.
                th.autograd.Variable._execution_engine.queue_callback(self._feed)
            if self.is_weighted_by_train:
                return gradient
            weighted = gradient * weights
            return weighted if weighted.dtype is gradient.dtype else weighted.to(gradient.dtype)

        view = values.view_as(values)  # other losses may use the values too
        view.register_hook(on_gradient)
        return view

    def _feed(self) -> None:
        self._is_feed_queued = False
        errors = [comparison.errors() for comparison in self._learned if self.counts(comparison)]
        largest = errors[0] if len(errors) == 1 else np.max(errors, axis=0)
        largest[largest == np.inf] = 0  # an infinite value marks a forbidden action, and teaches nothing
        self.feed_back(largest)
