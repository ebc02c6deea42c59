"""Heads: what a network's last layer says about each action, and how that is learned.

``B`` is the number of rows, and ``K`` that of the decisions in a step. A head holds no state, so it is made whenever it
is needed and never saved.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch as th
from torch.nn import functional

from sb3_per._networks.backup import Backup

FRACTIONS, NEXT_FRACTIONS = "quantile_fractions", "next_quantile_fractions"  # among a batch's extras


class Head:
    """The contract. ``outputs`` are the last layer's, as ``(B, n_actions, size)``."""

    size: int  # how many numbers the network gives for each action
    drawn_fractions: th.Tensor | None = None  # (B, size), for a network that takes them

    def with_draws(self, batch: Any) -> Any:
        """The batch of a gradient step, with whatever this head draws at random for it."""
        return batch

    def at(self, batch: Any, name: str = FRACTIONS) -> Head:
        """This head, with what it has drawn for that batch."""
        return self

    def shaped(self, last_layer: th.Tensor) -> th.Tensor:
        """``outputs``, from a last layer that may be flat."""
        return last_layer if last_layer.ndim == 3 else last_layer.unflatten(1, (-1, self.size))

    def values(self, outputs: th.Tensor) -> th.Tensor:
        """``(B, n_actions)``: the expected returns, by which actions are chosen. It takes predictions too."""
        raise NotImplementedError

    def predictions(self, outputs: th.Tensor) -> th.Tensor:
        """What the hooks get as ``q_values``, in the shape of ``outputs``."""
        return outputs

    def target(self, next_outputs: th.Tensor, backup: Backup) -> th.Tensor:
        """``(B, size)``, from the ``(B, M, size)`` outputs for the next choices."""
        return backup.returns(backup.mixed(backup.raw(next_outputs)))

    def loss(self, predictions: th.Tensor, targets: th.Tensor, huber_threshold: float) -> th.Tensor:
        """``(B, K)``, from the ``(B, K, size)`` predictions for the choices taken, and ``(B, size)`` targets."""
        raise NotImplementedError

    def error(self, predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """``(B, K)``, from the same. Its size becomes the row's priority."""
        raise NotImplementedError


class ScalarHead(Head):
    """One Q-value for each action. Its outputs have no third axis, so it serves any of SB3's networks."""

    size = 1

    def shaped(self, last_layer: th.Tensor) -> th.Tensor:
        return last_layer

    def values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs

    def loss(self, predictions: th.Tensor, targets: th.Tensor, huber_threshold: float) -> th.Tensor:
        targets = targets if predictions.shape[1] == 1 else targets.expand_as(predictions)
        return functional.huber_loss(predictions, targets, reduction="none", delta=huber_threshold)

    def error(self, predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return targets - predictions


SCALAR = ScalarHead()


@dataclasses.dataclass
class CategoricalHead(Head):
    """A probability for each of some evenly spaced returns, the atoms (Bellemare et al. 2017)."""

    size: int
    support: th.Tensor
    v_min: float
    v_max: float
    on_targets: Callable[[th.Tensor], None] | None = None  # gets their ``(B,)`` means, before they are clipped

    def values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.softmax(dim=2) @ self.support

    def predictions(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.log_softmax(dim=2)

    def target(self, next_outputs: th.Tensor, backup: Backup) -> th.Tensor:
        probabilities, atoms = next_outputs.softmax(dim=2), backup.raw(self.support[None, None])
        if backup.weights is None:  # all choices have the same atoms
            probabilities = backup.mixed(probabilities)
        else:
            probabilities = (probabilities * backup.weights.unsqueeze(2)).flatten(1)
        returns = backup.returns(atoms.flatten(1))
        if self.on_targets is not None:
            self.on_targets((returns * probabilities).sum(dim=1))
        return project(returns, probabilities, self.size, self.v_min, self.v_max)

    def loss(self, predictions: th.Tensor, targets: th.Tensor, huber_threshold: float) -> th.Tensor:
        """The cross-entropy."""
        return -(targets.unsqueeze(1) * predictions).sum(dim=2)

    def error(self, predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """The KL divergence."""
        targets = targets.unsqueeze(1)
        return (th.xlogy(targets, targets) - targets * predictions).sum(dim=2).clamp_(min=0)


def project(returns: th.Tensor, probabilities: th.Tensor, n_atoms: int, v_min: float, v_max: float) -> th.Tensor:
    """``(B, n_atoms)``. Each of a row's returns gives its probability to the two atoms around it, by nearness."""
    last = n_atoms - 1
    places = ((returns - v_min) * (last / (v_max - v_min))).clamp_(0, last)
    # The upper atom is the lower one plus 1, not a ceiling, which would lose the mass that falls on an atom.
    lower = places.nan_to_num().long().clamp_(max=last - 1)
    upper_parts = probabilities * (places - lower)
    projected = probabilities.new_zeros(len(returns), n_atoms).scatter_add_(1, lower, probabilities - upper_parts)
    return projected.scatter_add_(1, lower + 1, upper_parts)


@dataclasses.dataclass
class QuantileHead(Head):
    """The return's quantiles at fixed fractions (Dabney et al. 2018a)."""

    size: int
    fixed_fractions: th.Tensor
    drawn_fractions: th.Tensor | None = None

    def values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.mean(dim=2)

    def loss(self, predictions: th.Tensor, targets: th.Tensor, huber_threshold: float) -> th.Tensor:
        fractions = self.fixed_fractions if self.drawn_fractions is None else self.drawn_fractions.unsqueeze(1)
        return quantile_huber_loss(predictions, targets, fractions)

    def error(self, predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return _pairwise_errors(predictions, targets).abs_().mean(dim=0).mean(dim=2)


class ImplicitHead(QuantileHead):
    """The same at fractions that are drawn for each row, and that the network takes (Dabney et al. 2018b)."""

    def with_draws(self, batch: Any) -> Any:
        own, following = th.rand(2, len(batch.rewards), self.size, device=batch.rewards.device)
        return batch._replace(extras={**batch.extras, FRACTIONS: own, NEXT_FRACTIONS: following})

    def at(self, batch: Any, name: str = FRACTIONS) -> Head:
        return ImplicitHead(self.size, self.fixed_fractions, batch.extras.get(name))


def _pairwise_errors(predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """``(the targets' size, B, K, size)``. A mean over the first axis is the quickest."""
    return targets.T.contiguous()[:, :, None, None] - predictions


def quantile_huber_loss(predictions: th.Tensor, targets: th.Tensor, fractions: th.Tensor) -> th.Tensor:
    """``(B, K)``, with a threshold of 1: summed over the predictions, and averaged over the targets.

    With ``c`` the error clipped to [-1, 1], a pair's loss is ``slope * (error - c / 2)``, and its derivative is
    ``slope = abs(fraction - (error < 0)) * c``. Giving autograd that spares it a pass back through all pairs.
    """
    fixed = predictions.detach()
    errors = _pairwise_errors(fixed, targets.detach())
    clipped = errors.clamp(-1, 1)
    slopes = clipped.abs().mul_((fractions - 0.5).expand_as(fixed).contiguous()).add_(clipped, alpha=0.5)
    losses = errors.sub_(clipped, alpha=0.5).mul_(slopes).mean(dim=0)
    return th.addcmul(losses, slopes.mean(dim=0), fixed - predictions).sum(dim=2)
