"""Several decisions per step, each with its own branch of a network's outputs (Tavakoli et al. 2018).

``B`` is the number of rows, ``K`` that of the branches, and ``N`` that of all their choices together, which lie side by
side along the second axis. A ``Discrete`` space is one branch. A *choice* is counted from 0 within its branch, whereas
an *action* is counted as the env counts it, from the space's ``start``.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch as th
from gymnasium import spaces

from sb3_per._networks import tracing

ACTION_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
MOST_OUTPUTS = 2**22


class _Places(NamedTuple):
    """Index tensors that say where the branches lie among a network's outputs."""

    groups: list[th.Tensor]  # the outputs of all branches of one size, a row for each
    order: th.Tensor  # (K,): where each branch is among the groups' rows
    offsets: th.Tensor  # (K,): where each branch begins
    starts: th.Tensor  # (K,): the env's action for each branch's first choice
    owners: th.Tensor  # (N,): each output's branch


class Branches:
    """The decisions of a discrete action space, and the arithmetic between outputs, choices and actions.

    :param sizes: the number of choices in each branch
    :param starts: the env's action for each branch's first choice
    :param is_scalar: whether an action is a single number, as in a ``Discrete`` space
    """

    def __init__(self, sizes: tuple[int, ...], starts: tuple[int, ...], is_scalar: bool) -> None:
        self.sizes = sizes
        self.count = len(sizes)
        self.n_outputs = sum(sizes)
        self.offsets = np.array(_offsets_of(sizes))
        self.starts = np.array(starts)
        self.is_plain = is_scalar and starts == (0,)  # the only kind that SB3's DQN serves
        self._is_scalar = is_scalar
        self._by_device: dict[th.device, _Places] = {}

    def _places_for(self, tensor: th.Tensor) -> _Places:
        """Return the index tensors on that tensor's device."""
        if tracing.is_captured(tensor):
            return self._new_places(tensor.device)
        if tensor.device not in self._by_device:
            with th.inference_mode(False):  # they will be used with gradients too
                self._by_device[tensor.device] = self._new_places(tensor.device)
        return self._by_device[tensor.device]

    def _new_places(self, device: th.device) -> _Places:
        offsets = _offsets_of(self.sizes)
        outputs_by_size: dict[int, list[list[int]]] = {size: [] for size in sorted(set(self.sizes))}
        owners = []
        for branch, size in enumerate(self.sizes):
            outputs_by_size[size].append(list(range(offsets[branch], offsets[branch] + size)))
            owners.extend([branch] * size)

        order = [0] * self.count
        for row, branch in enumerate(sorted(range(self.count), key=lambda branch: self.sizes[branch])):
            order[branch] = row

        return _Places(
            groups=[th.tensor(outputs, device=device) for outputs in outputs_by_size.values()],
            order=th.tensor(order, device=device),
            offsets=th.tensor(offsets, device=device),
            starts=th.tensor(self.starts, dtype=th.long, device=device),
            owners=th.tensor(owners, device=device),
        )

    def reduce(self, reduction: Callable[..., th.Tensor], per_choice: th.Tensor) -> th.Tensor:
        """Reduce ``(B, N, ...)`` to ``(B, K, ...)``, with a function such as ``th.amax``. No branch is padded."""
        if self.count == 1:
            return reduction(per_choice, 1, keepdim=True)
        places = self._places_for(per_choice)
        if len(places.groups) == 1:
            return reduction(per_choice.unflatten(1, (self.count, -1)), 2)
        per_group = [reduction(per_choice[:, group], 2) for group in places.groups]
        return th.cat(per_group, dim=1)[:, places.order]

    def spread(self, per_branch: th.Tensor) -> th.Tensor:
        """Give ``(B, K, ...)`` a shape that broadcasts with ``(B, N, ...)``."""
        if self.count == 1:
            return per_branch
        return per_branch.index_select(1, self._places_for(per_branch).owners)

    def positions(self, choices: th.Tensor) -> th.Tensor:
        """Return where ``(B, K)`` choices are among the ``N`` outputs."""
        if self.count == 1:
            return choices.long()
        return choices.long() + self._places_for(choices).offsets

    def taken(self, per_choice: th.Tensor, choices: th.Tensor) -> th.Tensor:
        """Pick the entries of ``(B, K)`` choices: ``(B, K)`` from ``(B, N)``, or ``(B, K, size)`` from three axes."""
        positions = self.positions(choices)
        if per_choice.ndim == 3:
            positions = positions.unsqueeze(2).expand(-1, -1, per_choice.shape[2])
        return per_choice.gather(1, positions)

    def mean(self, per_branch: th.Tensor) -> th.Tensor:
        """Average ``(B, K)`` over the branches, to ``(B, 1)``."""
        if self.count == 1:
            return per_branch
        return per_branch.mean(dim=1, keepdim=True)

    def without_forbidden(self, values: th.Tensor, allowed: th.Tensor) -> th.Tensor:
        """Return ``(B, N)`` values whose best is no forbidden choice. A branch that allows none allows all."""
        allowed = allowed.bool()
        allows_some = self.spread(self.reduce(th.any, allowed))
        # An allowed value of minus infinity must still beat the forbidden ones.
        finite_values = values.clamp(min=th.finfo(values.dtype).min)
        return finite_values.masked_fill_(~allowed & allows_some, -th.inf)

    def best_actions(self, values: th.Tensor, dtype: npt.DTypeLike | None) -> th.Tensor:
        """Return the actions with the highest of ``(B, N)`` values, as ``actions_of`` would, but in torch alone."""
        actions = self.reduce(th.argmax, values)
        if not self.is_plain:
            actions = actions + self._places_for(values).starts
            actions = actions.to(getattr(th, np.dtype(dtype).name))
        return actions[:, 0] if self._is_scalar else actions

    def choices_in(self, stored_actions: th.Tensor) -> th.Tensor:
        """Turn ``(B, K)`` actions into choices."""
        return stored_actions.long() - self._places_for(stored_actions).starts

    def actions_of(self, choices: np.ndarray, dtype: npt.DTypeLike | None) -> np.ndarray:
        """Turn ``(B, K)`` choices into actions, in the shape that a ``VecEnv`` takes."""
        if self.is_plain:
            return choices[:, 0]
        actions = (choices + self.starts).astype(dtype)
        return actions[:, 0] if self._is_scalar else actions

    def count_allowed(self, masks: np.ndarray) -> np.ndarray:
        """Count the choices that ``(B, N)`` booleans allow in each branch, as ``(B, K)``."""
        return np.add.reduceat(masks, self.offsets, axis=1, dtype=np.int64)

    def random_choices(self, generator: np.random.Generator, count: int, masks: np.ndarray | None) -> np.ndarray:
        """Draw ``(count, K)`` allowed choices. With one branch, these are the draws of a ``Discrete`` space."""
        if masks is None:
            return generator.integers(self.sizes, size=(count, self.count))
        n_allowed = self.count_allowed(masks)
        allowed_outputs = masks.nonzero()[1]  # row after row, and within a row branch after branch
        firsts = n_allowed.cumsum().reshape(n_allowed.shape) - n_allowed
        return allowed_outputs[firsts + generator.integers(n_allowed)] - self.offsets


def _offsets_of(sizes: tuple[int, ...]) -> list[int]:
    return [0, *itertools.accumulate(sizes[:-1])]


def branches_of(space: spaces.Space) -> Branches:
    """Return the branches of one of the ``ACTION_SPACES``."""
    if isinstance(space, spaces.Discrete):
        return branches_with((int(space.n),), (int(space.start),), is_scalar=True)
    if space.shape is None or len(space.shape) != 1:
        raise ValueError(
            f"the action space {space} must have one axis: wrap the env in gymnasium.wrappers.TransformAction, "
            "with a flat space and a function that reshapes its actions"
        )
    if isinstance(space, spaces.MultiDiscrete):
        return branches_with(tuple(space.nvec.tolist()), tuple(space.start.tolist()))
    return branches_with((2,) * space.shape[0])


_MADE: dict[tuple[tuple[int, ...], tuple[int, ...], bool], Branches] = {}  # torch.compile warns about functools.cache


def branches_with(sizes: tuple[int, ...], starts: tuple[int, ...] = (), is_scalar: bool = False) -> Branches:
    """Return branches of these sizes, which all callers share. Without ``starts``, actions are counted from 0."""
    if sum(sizes) > MOST_OUTPUTS:
        raise ValueError(
            f"the action space has {sum(sizes):,} choices, and a network can have outputs for at most "
            f"{MOST_OUTPUTS:,}: split a large decision into several smaller ones, in a MultiDiscrete space"
        )
    starts = starts or (0,) * len(sizes)
    if th.compiler.is_compiling():  # which would leave fakes in place of their arrays
        return Branches(sizes, starts, is_scalar)
    key = (sizes, starts, is_scalar)
    if key not in _MADE:
        _MADE[key] = Branches(sizes, starts, is_scalar)
    return _MADE[key]
