"""The attributes that code written for SB3's buffer reads and writes, over a store."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer

from sb3_per._buffers import arrays
from sb3_per._store.store import Store


def _view(make: Callable[[Store], Any]) -> property:
    return property(lambda buffer: make(buffer._store), lambda buffer, value: arrays.assign(make(buffer._store), value))


class StockAttributes(ReplayBuffer):
    _store: Store

    def _attach(self, store: Store, device: th.device | str, optimize_memory_usage: bool) -> None:
        blueprint = store.blueprint
        vars(self).pop("_store", None)
        # ReplayBuffer's constructor would allocate SB3's arrays.
        actions = blueprint.action_space
        if isinstance(actions, spaces.MultiBinary) and len(actions.shape) == 1:  # SB3 refuses a length in a tuple
            actions = spaces.MultiBinary(actions.shape[0])
        BaseBuffer.__init__(self, arrays.n_rows(store), blueprint.observation_space, actions, device, store.n_envs)
        self.action_space = blueprint.action_space
        self.optimize_memory_usage, self._store = optimize_memory_usage, store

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
        return arrays.is_full(self._store)

    @full.setter
    def full(self, value: bool) -> None:
        _refuse_assignment(self, "full")

    @property
    def pos(self) -> int:
        """The row, of ``n_envs`` transitions, that SB3's buffer would write next."""
        return arrays.next_row(self._store)

    @pos.setter
    def pos(self, value: int) -> None:
        _refuse_assignment(self, "pos")

    observations: Any = _view(arrays.observations)
    next_observations: Any = _view(functools.partial(arrays.observations, following=True))
    actions: Any = _view(arrays.Actions)
    rewards: Any = _view(arrays.Rewards)
    dones: Any = _view(arrays.Dones)
    timeouts: Any = _view(arrays.Timeouts)


def _refuse_assignment(buffer: StockAttributes, name: str) -> None:
    if hasattr(buffer, "_store"):  # before that, it is BaseBuffer's constructor
        raise AttributeError(f"{name} follows from what the buffer holds and cannot be set: use reset() to empty it")
