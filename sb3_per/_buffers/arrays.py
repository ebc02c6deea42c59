"""SB3's ``[row, env]`` arrays, read on demand."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from sb3_per._core import Ending, Transitions
from sb3_per._store.store import Store


def n_rows(store: Store) -> int:
    return max(sum(store.capacities) // store.n_envs, 1)


def is_full(store: Store) -> bool:
    return store.n_transitions == sum(store.capacities)


def next_row(store: Store) -> int:
    with store.lock:
        if not is_full(store):
            return store.n_transitions // store.n_envs
        return sum(fill.evicted for fill in store.fills()) % store.n_transitions // store.n_envs % n_rows(store)


class ArrayView(NDArrayOperatorsMixin):
    """Acts like a read-only array, but fetches only the rows and envs asked for. Unused slots are zeros."""

    def __init__(
        self,
        store: Store,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        read: Callable[[Transitions], np.ndarray],
    ) -> None:
        self._store, self._read = store, read
        self.shape = (n_rows(store), store.n_envs, *shape)
        self.dtype = np.dtype(dtype)
        self.ndim = len(self.shape)
        self.size = int(np.prod(self.shape, dtype=object))
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<lazy read-only array of shape {self.shape} and dtype {self.dtype}>"

    def __getitem__(self, key: Any) -> Any:
        keys = list(key) if isinstance(key, tuple) else [key]
        if keys and np.ndim(keys[0]) == 2 and np.asarray(keys[0]).dtype == bool:
            keys[:1] = np.nonzero(keys[0])
        # Fetch the rows and envs that the key names, then let NumPy apply it to that block.
        wanted: list[np.ndarray] = []
        for axis, part in enumerate(keys[:2]):
            if part is Ellipsis or part is None:
                break
            positions, keys[axis] = _narrow(part, self.shape[axis])
            wanted.append(positions)
        wanted += [np.arange(size) for size in self.shape[len(wanted) : 2]]
        return self._block(*wanted)[tuple(keys)]

    def _block(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        slots = rows[:, None] * self.shape[1] + envs
        block = np.zeros((*slots.shape, *self.shape[2:]), self.dtype)
        with self._store.lock:
            fill, *others = self._store.fills()
            if others:
                raise ValueError("SB3's arrays can be read only with one stream: use get(stored_indices(stream))")
            used = slots < fill.held
            with self._store.locating(fill.first_index + (slots[used] - fill.evicted) % fill.capacity) as transitions:
                block[used] = self._read(transitions)
        block.flags.writeable = False
        return block

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ValueError("this array is a read-only view of the replay buffer: change the buffer through its methods")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype) if copy else np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(out, ArrayView) for out in kwargs.get("out", ())):
            self[...] = None
        return getattr(ufunc, method)(*(x[:] if isinstance(x, ArrayView) else x for x in inputs), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[:], name)


class DonesView(ArrayView):
    """SB3 ends the open episodes by writing ``dones[newest row] = True``."""

    def __setitem__(self, key: Any, value: Any) -> None:
        rows = self.shape[0]
        newest = (next_row(self._store) - 1) % rows
        if isinstance(key, numbers.Integral) and key in (newest, newest - rows) and np.all(np.equal(value, 1)):
            self._store.end_episodes()
        else:
            super().__setitem__(key, value)


def _narrow(key: Any, size: int) -> tuple[np.ndarray, Any]:
    """The positions that ``key`` names on one axis, and the key that has the same effect on just those."""
    if isinstance(key, slice):
        return np.arange(*key.indices(size)), slice(None)
    array = np.asarray(key)
    if array.dtype == bool and array.shape == (size,):
        array = np.flatnonzero(array)
    if array.size and (array.dtype.kind not in "iu" or array.min() < -size or array.max() >= size):
        raise IndexError(f"{key!r} is no valid index for an axis of size {size}")
    positions, inverse = np.unique(array.astype(np.int64) % size, return_inverse=True)
    return positions, inverse.reshape(array.shape)[()]


def next_observations(store: Store) -> Any:
    return observations(store, following=True)


def observations(store: Store, following: bool = False) -> Any:
    layout = store.layout

    def view(key: Any, shape: tuple[int, ...], dtype: np.dtype) -> ArrayView:
        def read(transitions: Transitions) -> np.ndarray:
            obs = transitions.observations(transitions)[following]
            return obs if key is None else obs[key]

        return ArrayView(store, shape, dtype, read)

    views = {
        key: view(key, field.shape, field.dtype)
        for key, field in zip(layout.keys or (None,), layout.observations, strict=True)
    }
    return views if layout.keys else views[None]


def actions(store: Store) -> ArrayView:
    field = store.layout.columns[0]
    return ArrayView(store, field.shape, field.dtype, lambda transitions: transitions.column(0))


def rewards(store: Store) -> ArrayView:
    return ArrayView(store, (), np.float32, lambda transitions: transitions.rewards()[:, 0])


def dones(store: Store) -> ArrayView:
    return DonesView(store, (), np.float32, lambda transitions: transitions.episodes()[2] != Ending.GOES_ON)


def timeouts(store: Store) -> ArrayView:
    return ArrayView(
        store, (), np.float32, lambda transitions: np.isin(transitions.episodes()[2], (Ending.TIMED_OUT, Ending.CUT))
    )
