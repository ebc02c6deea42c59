"""The Bellman backup of one batch, in the pieces from which each head makes its targets."""

from __future__ import annotations

from typing import NamedTuple

import torch as th

_SLOPE = 0.001


def rescaled(returns: th.Tensor) -> th.Tensor:
    """``sign(x) * (sqrt(abs(x) + 1) - 1) + 0.001 * x`` (Pohlen et al. 2018), written so that nothing cancels."""
    return returns * (1 / ((returns.abs() + 1).sqrt() + 1) + _SLOPE)


def unscaled(values: th.Tensor) -> th.Tensor:
    """The inverse. With ``root = sqrt(abs(x) + 1) - 1`` it is a quadratic equation, solved without a subtraction."""
    linear = 1 + 2 * _SLOPE
    root = 2 * values / (linear + (linear**2 + 4 * _SLOPE * values.abs()).sqrt())
    return th.where(values.isinf(), values, root * (root.abs() + 2))


class Backup(NamedTuple):
    """A row bootstraps from ``M`` next choices: the best of each branch, or all, each with its probability."""

    rewards: th.Tensor  # (B, 1)
    discounts: th.Tensor  # (B, 1): 0 at a termination
    is_rescaled: bool
    weights: th.Tensor | None = None  # (B, M), summing to 1; by default equal
    bonuses: th.Tensor | None = None  # (B, M), added to the choices' values

    def raw(self, values: th.Tensor) -> th.Tensor:
        """``(B, M)`` or ``(B, M, size)`` values of a network in the rewards' units, with their bonuses."""
        values = unscaled(values) if self.is_rescaled else values
        return values if self.bonuses is None else values + _like(values, self.bonuses)

    def mixed(self, per_choice: th.Tensor) -> th.Tensor:
        """The weighted mean over the choices: ``(B, M)`` to ``(B, 1)``, or ``(B, M, size)`` to ``(B, size)``."""
        is_flat = per_choice.ndim == 2
        if self.weights is not None:
            weights = _like(per_choice, self.weights)
            return (per_choice * weights).where(weights != 0, 0).sum(dim=1, keepdim=is_flat)  # 0 times infinity is 0
        if per_choice.shape[1] > 1:
            return per_choice.mean(dim=1, keepdim=is_flat)
        return per_choice if is_flat else per_choice.squeeze(1)

    def returns(self, raw_values: th.Tensor) -> th.Tensor:
        """In the network's units, from any number of columns."""
        returns = th.addcmul(self.rewards, raw_values, self.discounts)
        return rescaled(returns) if self.is_rescaled else returns


def _like(values: th.Tensor, per_choice: th.Tensor) -> th.Tensor:
    return per_choice if values.ndim == 2 else per_choice.unsqueeze(2)
