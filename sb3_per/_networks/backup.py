"""The Bellman backup of one batch, in the pieces from which each head makes its targets.

``B`` is the number of rows, ``M`` that of the next choices that a row bootstraps from, and ``size`` that of the numbers
that a head gives for each choice.
"""

from __future__ import annotations

from typing import NamedTuple

import torch as th

_SLOPE = 0.001


def rescaled(returns: th.Tensor) -> th.Tensor:
    """Squash returns of any shape to ``sign(x) * (sqrt(abs(x) + 1) - 1) + 0.001 * x`` (Pohlen et al. 2018).

    The formula is rearranged to have no subtraction, in which small returns would lose their digits.
    """
    root = (returns.abs() + 1).sqrt()
    return returns * (1 / (root + 1) + _SLOPE)


def unscaled(values: th.Tensor) -> th.Tensor:
    """Undo ``rescaled``.

    In terms of ``root = sqrt(abs(x) + 1) - 1`` that is a quadratic equation, which is solved without a subtraction too.
    """
    linear = 1 + 2 * _SLOPE
    signed_root = 2 * values / (linear + (linear**2 + 4 * _SLOPE * values.abs()).sqrt())
    return th.where(values.isinf(), values, signed_root * (signed_root.abs() + 2))


class Backup(NamedTuple):
    """What turns the next state's values into targets. A head calls ``raw``, ``mixed`` and ``returns``.

    The ``M`` choices are either the best of each branch, or all of them, each with its probability.
    """

    rewards: th.Tensor  # (B, 1)
    discounts: th.Tensor  # (B, 1): 0 at a termination
    is_rescaled: bool  # whether the network learns rescaled returns
    weights: th.Tensor | None = None  # (B, M), summing to 1; by default equal
    bonuses: th.Tensor | None = None  # (B, M), added to the choices' values

    def raw(self, values: th.Tensor) -> th.Tensor:
        """Put a network's ``(B, M)`` or ``(B, M, size)`` values into the rewards' units, and add their bonuses."""
        if self.is_rescaled:
            values = unscaled(values)
        if self.bonuses is not None:
            values = values + _broadcastable(self.bonuses, values)
        return values

    def mixed(self, per_choice: th.Tensor) -> th.Tensor:
        """Take the weighted mean over the choices: ``(B, M)`` to ``(B, 1)``, or ``(B, M, size)`` to ``(B, size)``."""
        is_flat = per_choice.ndim == 2
        if self.weights is not None:
            weights = _broadcastable(self.weights, per_choice)
            weighted = (per_choice * weights).where(weights != 0, 0)  # a weight of 0 cancels an infinite value too
            return weighted.sum(dim=1, keepdim=is_flat)
        if per_choice.shape[1] > 1:
            return per_choice.mean(dim=1, keepdim=is_flat)
        return per_choice if is_flat else per_choice.squeeze(1)

    def returns(self, raw_values: th.Tensor) -> th.Tensor:
        """Discount ``(B, columns)`` values from ``raw``, add the rewards, and give the sums in the network's units."""
        returns = th.addcmul(self.rewards, raw_values, self.discounts)
        return rescaled(returns) if self.is_rescaled else returns


def _broadcastable(per_choice: th.Tensor, values: th.Tensor) -> th.Tensor:
    """Give ``(B, M)`` numbers a third axis if ``values`` have one."""
    return per_choice if values.ndim == 2 else per_choice.unsqueeze(2)
