"""Heads: what a network's last layer says about each action, and how that is learned.

``B`` is the number of rows, and ``K`` that of the decisions in a step. A head holds no state, so it is made whenever it
is needed and never saved.
"""

from __future__ import annotations

import dataclasses

import torch as th
from torch.nn import functional

from sb3_per._buffers.batches import ReplaySamples
from sb3_per._networks.backup import Backup

# Among a batch's extras
FRACTIONS = "quantile_fractions"
NEXT_FRACTIONS = "next_quantile_fractions"


class Head:
    """What every head offers. ``outputs`` are those of a network's last layer, as ``(B, n_actions, size)``."""

    size: int  # how many numbers the network gives for each action
    drawn_fractions: th.Tensor | None = None  # (B, size), for a network that takes them

    def with_draws(self, batch: ReplaySamples) -> ReplaySamples:
        """Add to the batch of a gradient step whatever this head draws at random for it."""
        return batch

    def at(self, batch: ReplaySamples, name: str = FRACTIONS) -> Head:
        """Give this head with what it has drawn for that batch."""
        return self

    def shaped(self, last_layer: th.Tensor) -> th.Tensor:
        """Give ``outputs``, from a last layer that may be flat."""
        if last_layer.ndim == 3:
            return last_layer
        return last_layer.unflatten(1, (-1, self.size))

    def values(self, outputs: th.Tensor) -> th.Tensor:
        """Give the ``(B, n_actions)`` expected returns, which choose the actions, from outputs or predictions."""
        raise NotImplementedError

    def predictions(self, outputs: th.Tensor) -> th.Tensor:
        """Give what the hooks get as ``q_values``, in the shape of ``outputs``."""
        return outputs

    def target(self, next_outputs: th.Tensor, backup: Backup) -> th.Tensor:
        """Give the ``(B, size)`` targets, from the ``(B, M, size)`` outputs for the next choices."""
        next_values = backup.mixed(backup.raw(next_outputs))
        return backup.returns(next_values)

    def loss(self, predictions: th.Tensor, targets: th.Tensor, huber_threshold: float) -> th.Tensor:
        """Give ``(B, K)`` losses, from ``(B, K, size)`` predictions for the choices taken and ``(B, size)`` targets."""
        raise NotImplementedError

    def error(self, predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Give ``(B, K)`` errors from the same arguments. An error's size becomes its row's priority."""
        raise NotImplementedError


class ScalarHead(Head):
    """One Q-value for each action. Its outputs have no third axis, so it serves any of SB3's networks."""

    size = 1

    def shaped(self, last_layer: th.Tensor) -> th.Tensor:
        return last_layer

    def values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs

    def loss(self, predictions: th.Tensor, targets: th.Tensor, huber_threshold: float) -> th.Tensor:
        if predictions.shape[1] > 1:
            targets = targets.expand_as(predictions)
        return functional.huber_loss(predictions, targets, reduction="none", delta=huber_threshold)

    def error(self, predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return targets - predictions


SCALAR = ScalarHead()


@dataclasses.dataclass
class CategoricalHead(Head):
    """A probability for each of some evenly spaced returns, the atoms (Bellemare et al. 2017)."""

    size: int
    support: th.Tensor  # the atoms

    def values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.softmax(dim=2) @ self.support

    def predictions(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.log_softmax(dim=2)

    def target(self, next_outputs: th.Tensor, backup: Backup) -> th.Tensor:
        probabilities = next_outputs.softmax(dim=2)
        atoms = backup.raw(self.support[None, None])
        if backup.weights is None:  # all choices have the same atoms
            probabilities = backup.mixed(probabilities)
        else:
            probabilities = (probabilities * backup.weights.unsqueeze(2)).flatten(1)
        returns = backup.returns(atoms.flatten(1))
        return project(returns, probabilities, self.support)

    def loss(self, predictions: th.Tensor, targets: th.Tensor, huber_threshold: float) -> th.Tensor:
        """Give the cross-entropy."""
        return -(targets.unsqueeze(1) * predictions).sum(dim=2)

    def error(self, predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Give the KL divergence."""
        targets = targets.unsqueeze(1)
        return (th.xlogy(targets, targets) - targets * predictions).sum(dim=2).clamp_(min=0)


def project(returns: th.Tensor, probabilities: th.Tensor, support: th.Tensor) -> th.Tensor:
    """Share each return's probability between the two atoms around it, by nearness (Bellemare et al. 2017).

    ``returns`` and ``probabilities`` are ``(B, any number)``, and the result is ``(B, n_atoms)``.
    """
    n_atoms = len(support)
    last = n_atoms - 1
    width = support[-1] - support[0]
    atoms_per_unit = th.full_like(width, last) / width  # with a plain number, torch would round twice
    places = ((returns - support[0]) * atoms_per_unit).clamp_(0, last)
    # The upper atom is the lower one plus 1, not a ceiling, which would lose the mass that falls on an atom.
    lower = places.nan_to_num().long().clamp_(max=last - 1)
    upper_parts = probabilities * (places - lower)
    projected = probabilities.new_zeros(len(returns), n_atoms)
    projected.scatter_add_(1, lower, probabilities - upper_parts)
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
        if self.drawn_fractions is None:
            return quantile_huber_loss(predictions, targets, self.fixed_fractions)
        return quantile_huber_loss(predictions, targets, self.drawn_fractions.unsqueeze(1))

    def error(self, predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return _pairwise_errors(predictions, targets).abs_().mean(dim=0).mean(dim=2)


class ImplicitHead(QuantileHead):
    """The quantiles at fractions that are drawn for each row, and that the network takes (Dabney et al. 2018b)."""

    def with_draws(self, batch: ReplaySamples) -> ReplaySamples:
        own, following = th.rand(2, len(batch.rewards), self.size, device=batch.rewards.device)
        return batch._replace(extras={**batch.extras, FRACTIONS: own, NEXT_FRACTIONS: following})

    def at(self, batch: ReplaySamples, name: str = FRACTIONS) -> Head:
        return ImplicitHead(self.size, self.fixed_fractions, batch.extras.get(name))


def _pairwise_errors(predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """Give each target less each prediction, as ``(size, B, K, size)``. A mean over the first axis is the quickest."""
    return targets.T.contiguous()[:, :, None, None] - predictions


def quantile_huber_loss(predictions: th.Tensor, targets: th.Tensor, fractions: th.Tensor) -> th.Tensor:
    """Give the ``(B, K)`` quantile Huber losses with a threshold of 1 (Dabney et al. 2018a).

    They are summed over the predictions, and averaged over the targets.
    With ``c`` the error clipped to [-1, 1], a pair's loss is ``slope * (error - c / 2)``, and its derivative is
    ``slope = abs(fraction - (error < 0)) * c``. Giving autograd that spares it a pass back through all pairs.
    """
    fixed = predictions.detach()
    errors = _pairwise_errors(fixed, targets.detach())
    clipped = errors.clamp(-1, 1)
    tilts = (fractions - 0.5).expand_as(fixed).contiguous()
    slopes = clipped.abs().mul_(tilts).add_(clipped, alpha=0.5)
    losses = errors.sub_(clipped, alpha=0.5).mul_(slopes).mean(dim=0)
    return th.addcmul(losses, slopes.mean(dim=0), fixed - predictions).sum(dim=2)
