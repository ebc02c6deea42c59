"""Several decisions per step, each with its own branch of a network's outputs (Tavakoli et al. 2018).

``B`` is the number of rows, ``K`` that of the branches, and ``N`` that of all their choices together, which lie side by
side along the second axis. A ``Discrete`` space is one branch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

ACTION_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
MOST_OUTPUTS = 2**22


class _Places(NamedTuple):
    groups: list[th.Tensor]  # the outputs of all branches of one size, a row for each
    order: th.Tensor  # (K,): where each branch is among the groups' rows
    offsets: th.Tensor  # (K,): where each branch begins
    starts: th.Tensor  # (K,): the env's value for each branch's first choice
    owners: th.Tensor  # (N,): each output's branch


def branches_of(space: Any) -> Branches:
    if isinstance(space, spaces.Discrete):
        return branches_with((int(space.n),), (int(space.start),), is_scalar=True)
    if len(space.shape) != 1:
        raise ValueError(
            f"the action space {space} must have one axis: wrap the env in gymnasium.wrappers.TransformAction, "
            "with a flat space and a function that reshapes its actions"
        )
    if isinstance(space, spaces.MultiBinary):
        return branches_with((2,) * space.shape[0])
    return branches_with(tuple(space.nvec.tolist()), tuple(space.start.tolist()))


_MADE: dict[tuple, Branches] = {}  # torch.compile warns about functools.cache


def branches_with(sizes: tuple[int, ...], starts: tuple[int, ...] = (), is_scalar: bool = False) -> Branches:
    if sum(sizes) > MOST_OUTPUTS:
        raise ValueError(
            f"the action space has {sum(sizes):,} choices, and a network can have outputs for at most "
            f"{MOST_OUTPUTS:,}: split a large decision into several smaller ones, in a MultiDiscrete space"
        )
    if (key := (sizes, starts or (0,) * len(sizes), is_scalar)) not in _MADE:
        _MADE[key] = Branches(*key)
    return _MADE[key]


class Branches:
    def __init__(self, sizes: tuple[int, ...], starts: tuple[int, ...], is_scalar: bool) -> None:
        self.sizes, self.count, self.n_outputs = sizes, len(sizes), sum(sizes)
        self.offsets, self.starts, self._is_scalar = np.cumsum((0, *sizes[:-1])), np.array(starts), is_scalar
        self.is_plain = is_scalar and starts == (0,)  # the only kind that SB3's DQN serves
        self._by_device: dict[th.device, _Places] = {}

    def _on(self, device: th.device) -> _Places:
        if device not in self._by_device:
            sizes = np.array(self.sizes)
            groups = [self.offsets[sizes == size, None] + np.arange(size) for size in np.unique(sizes)]
            owners, order = np.repeat(np.arange(self.count), sizes), sizes.argsort(kind="stable").argsort()
            with th.inference_mode(False):  # they will be used with gradients too
                place = functools.partial(th.tensor, dtype=th.long, device=device)
                places = _Places([*map(place, groups)], *map(place, (order, self.offsets, self.starts, owners)))
            self._by_device[device] = places
        return self._by_device[device]

    def reduce(self, reduction: Callable[..., th.Tensor], per_choice: th.Tensor) -> th.Tensor:
        """``(B, N, ...)`` to ``(B, K, ...)``, with a function such as ``th.amax``. No branch is padded."""
        if self.count == 1:
            return reduction(per_choice, 1, keepdim=True)
        places = self._on(per_choice.device)
        if len(places.groups) == 1:
            return reduction(per_choice.unflatten(1, (self.count, -1)), 2)
        return th.cat([reduction(per_choice[:, group], 2) for group in places.groups], 1)[:, places.order]

    def spread(self, per_branch: th.Tensor) -> th.Tensor:
        """``(B, K, ...)`` to a shape that broadcasts with ``(B, N, ...)``."""
        return per_branch if self.count == 1 else per_branch.index_select(1, self._on(per_branch.device).owners)

    def positions(self, choices: th.Tensor) -> th.Tensor:
        """Where ``(B, K)`` choices, each counted from 0, are among the outputs."""
        return choices.long() if self.count == 1 else choices.long() + self._on(choices.device).offsets

    def taken(self, per_choice: th.Tensor, choices: th.Tensor) -> th.Tensor:
        """``(B, K)`` from ``(B, N)``, or ``(B, K, size)`` from ``(B, N, size)``."""
        positions = self.positions(choices)
        if per_choice.ndim == 3:
            positions = positions.unsqueeze(2).expand(-1, -1, per_choice.shape[2])
        return per_choice.gather(1, positions)

    def mean(self, per_branch: th.Tensor) -> th.Tensor:
        """``(B, K)`` to ``(B, 1)``."""
        return per_branch if self.count == 1 else per_branch.mean(dim=1, keepdim=True)

    def without_forbidden(self, values: th.Tensor, allowed: th.Tensor) -> th.Tensor:
        """``(B, N)``, in which no forbidden choice is the best. A branch that allows none allows all."""
        forbidden = ~allowed.bool() & self.spread(self.reduce(th.any, allowed.bool()))
        return values.clamp(min=th.finfo(values.dtype).min).masked_fill_(forbidden, -th.inf)

    def choices_in(self, stored_actions: th.Tensor) -> th.Tensor:
        """``(B, K)`` counted from 0, from the env's own values."""
        return stored_actions.long() - self._on(stored_actions.device).starts

    def actions_of(self, choices: np.ndarray, dtype: Any) -> np.ndarray:
        """The inverse, in the shape that a ``VecEnv`` takes."""
        if self.is_plain:
            return choices[:, 0]
        actions = (choices + self.starts).astype(dtype)
        return actions[:, 0] if self._is_scalar else actions

    def count_allowed(self, masks: np.ndarray) -> np.ndarray:
        """``(B, K)``, from ``(B, N)`` booleans."""
        return np.add.reduceat(masks, self.offsets, axis=1, dtype=np.int64)

    def random_choices(self, generator: np.random.Generator, count: int, masks: np.ndarray | None) -> np.ndarray:
        """``(count, K)``. For one branch these are the draws of a ``Discrete`` space with the same generator."""
        if masks is None:
            return generator.integers(self.sizes, size=(count, self.count))
        counts = self.count_allowed(masks)
        firsts = counts.cumsum().reshape(counts.shape) - counts
        return masks.nonzero()[1][firsts + generator.integers(counts)] - self.offsets
