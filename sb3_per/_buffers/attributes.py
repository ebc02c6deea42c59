"""The attributes that code written for SB3's buffer reads and writes, over a store."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer

from sb3_per._buffers import arrays, rows
from sb3_per._store.store import Store


def _array(view_of: Callable[[Store], arrays.View]) -> property:
    """Return a property that stands for one of SB3's arrays."""

    def read(buffer: StockAttributes) -> arrays.View:
        return view_of(buffer._store)

    def assign(buffer: StockAttributes, value: ArrayLike) -> None:
        arrays.assign(view_of(buffer._store), value)

    return property(read, assign)


class StockAttributes(ReplayBuffer):
    """The base of our buffers. It derives the attributes of SB3's ``ReplayBuffer`` from a store."""

    _store: Store

    def _attach(self, store: Store, device: th.device | str, optimize_memory_usage: bool) -> None:
        """Make this the buffer of ``store``, whether it is new or has had another."""
        blueprint = store.blueprint
        action_space = blueprint.action_space
        if isinstance(action_space, spaces.MultiBinary) and len(action_space.shape) == 1:
            action_space = spaces.MultiBinary(action_space.shape[0])  # SB3 refuses a length in a tuple

        vars(self).pop("_store", None)  # so that BaseBuffer may assign pos and full
        # This passes over ReplayBuffer's constructor, which would allocate SB3's arrays.
        BaseBuffer.__init__(self, rows.n_rows(store), blueprint.observation_space, action_space, device, store.n_envs)
        self.action_space = blueprint.action_space
        self.optimize_memory_usage = optimize_memory_usage
        self._store = store

    @property
    def handle_timeout_termination(self) -> bool:
        """Whether steps added from now on have ``dones`` of 0 at a timeout."""
        return self._store.blueprint.handle_timeout_termination

    @handle_timeout_termination.setter
    def handle_timeout_termination(self, value: bool) -> None:
        self._store.blueprint.handle_timeout_termination = value

    @property
    def full(self) -> bool:
        """Whether every stream is full."""
        return rows.is_full(self._store)

    @full.setter
    def full(self, value: bool) -> None:
        _refuse_assignment(self, "full")

    @property
    def pos(self) -> int:
        """The row, of ``n_envs`` transitions, that SB3's buffer would write next."""
        return rows.next_row(self._store)

    @pos.setter
    def pos(self, value: int) -> None:
        _refuse_assignment(self, "pos")

    # These are not real arrays, but code that is written for SB3's may use them as such.
    observations: Any = _array(arrays.observations)
    next_observations: Any = _array(functools.partial(arrays.observations, following=True))
    actions: Any = _array(arrays.Actions)
    rewards: Any = _array(arrays.Rewards)
    dones: Any = _array(arrays.Dones)
    timeouts: Any = _array(arrays.Timeouts)


def _refuse_assignment(buffer: StockAttributes, name: str) -> None:
    if hasattr(buffer, "_store"):  # without one, the caller is BaseBuffer's constructor
        raise AttributeError(f"{name} follows from what the buffer holds and cannot be set: use reset() to empty it")
