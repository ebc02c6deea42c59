"""Loss terms. A term takes what ``compute_loss`` takes, and gives ``(B, 1)`` to add to the rows' losses.

Rainbow's ``q_values`` have a third axis, and the shape of ``targets`` depends on the algorithm.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch as th

from sb3_per._buffers.batches import ReplaySamples
from sb3_per._envs import masks
from sb3_per._networks.branches import Branches
from sb3_per._networks.heads import Head

Term = Callable[[ReplaySamples, th.Tensor, th.Tensor], th.Tensor]


@dataclasses.dataclass
class OnTarget:
    """Another term, weighted, on one of several targets that stand side by side."""

    term: Term
    column: int
    weight: float

    def __call__(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        losses = self.term(batch, q_values, targets[:, self.column : self.column + 1])
        return losses if self.weight == 1 else self.weight * losses


@dataclasses.dataclass
class LargeMargin:
    """By how much the action taken falls short of beating all others by ``margin`` (Hester et al. 2018).

    The term is 0 for rows outside ``stream``.
    """

    branches: Branches
    stream: int
    margin: float
    weight: float

    def __call__(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        branches = self.branches
        margins = th.full_like(q_values, self.margin).scatter(1, branches.positions(batch.actions), 0.0)
        shortfall = branches.reduce(th.amax, q_values + margins) - branches.taken(q_values, batch.actions)
        is_in_stream = th.as_tensor(batch.streams[:, None] == self.stream, device=q_values.device)
        return self.weight * branches.mean(shortfall).where(is_in_stream, 0)


@dataclasses.dataclass
class Conservative:
    """CQL (Kumar et al. 2020): it lowers the values of the allowed actions that the data does not take."""

    head: Head
    branches: Branches
    is_masked: bool
    weight: float

    def __call__(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        branches = self.branches
        values = self.head.values(q_values)
        taken = branches.taken(values, batch.actions)
        if self.is_masked:  # an action that was taken counts as allowed, or its value would rise without end
            allowed = batch.extras[masks.CURRENT].scatter(1, branches.positions(batch.actions), 1)
            values = values.masked_fill(allowed == 0, -th.inf)
        return self.weight * branches.mean(branches.reduce(th.logsumexp, values) - taken)
