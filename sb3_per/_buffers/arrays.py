"""SB3's ``[row, env]`` arrays, and its counters of rows."""

from __future__ import annotations

import abc
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sb3_per._buffers.lazy import LazyArray
from sb3_per._core import Ending, Field, Transitions
from sb3_per._store.layout import flags
from sb3_per._store.store import Fill, Store
from sb3_per._util import checks

_TRUNCATIONS = (Ending.TIMED_OUT, Ending.CUT)


def n_rows(store: Store) -> int:
    return max(sum(store.capacities) // store.n_envs, 1)


def is_full(store: Store) -> bool:
    return store.n_transitions == sum(store.capacities)


def next_row(store: Store) -> int:
    with store.lock:
        if not is_full(store):
            return store.n_transitions // store.n_envs
        return sum(fill.evicted for fill in store.fills()) % store.n_transitions // store.n_envs % n_rows(store)


def _only_fill(store: Store) -> Fill:
    fill, *others = store.fills()
    if others:
        raise ValueError(
            "SB3's rows exist only with one stream: use get() and edit() with indices from stored_indices(stream)"
        )
    return fill


def indices_at(store: Store, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of these slots, ``row * n_envs + env``, are in use, and the indices of their transitions."""
    fill = _only_fill(store)
    used = slots < fill.held
    return used, fill.first_index + (slots[used] - fill.evicted) % fill.capacity


def rows_of(store: Store, indices: np.ndarray) -> np.ndarray:
    fill = _only_fill(store)
    return (indices - fill.first_index + fill.evicted) % fill.capacity // store.n_envs


def steps_in_rows(
    store: Store, rows: Any, drawn: tuple[np.ndarray, Transitions] | None
) -> tuple[np.ndarray, np.ndarray]:
    """The index and the weight of a transition in each row: the one that was drawn there, or else a random env's."""
    rows, fill = checks.column("batch_inds", rows, np.int64), _only_fill(store)
    rows = np.where(rows < 0, rows + n_rows(store), rows)
    starts = rows * store.n_envs
    if ((starts < 0) | (starts >= fill.held)).any():
        raise IndexError(f"batch_inds must be stored rows, of which there are {-(-fill.held // store.n_envs)}")
    indices = indices_at(store, starts + store.random.integers(np.minimum(fill.held - starts, store.n_envs)))[1]
    weights = np.ones((len(rows), 1), np.float32)
    if drawn is not None:
        kept = (places := _places_among(rows, drawn[0])) >= 0
        weights[kept], indices[kept], _ = (column[places[kept]] for column in drawn[1].identities())
    return indices, weights


def _places_among(rows: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Where each row was in the draw, or -1. Each place counts once, and first for a row that has stayed in it."""
    places, shared = np.full(len(rows), -1), min(len(rows), len(drawn))
    stayed = np.flatnonzero(rows[:shared] == drawn[:shared])
    places[stayed] = stayed
    free: dict[int, list[int]] = {}
    for place in np.delete(np.arange(len(drawn)), stayed)[::-1]:
        free.setdefault(drawn[place], []).append(place)
    for position in np.flatnonzero(places < 0):
        if left := free.get(rows[position]):
            places[position] = left.pop()
    return places


class _Array(LazyArray):
    """Unused slots are zeros."""

    remedy = "To store other values, build a new buffer and load the changed data with add_rollout()"

    def __init__(
        self, store: Store, shape: tuple[int, ...], dtype: DTypeLike, read: Callable[[Transitions], Any]
    ) -> None:
        super().__init__((n_rows(store), store.n_envs, *shape), dtype)
        self._store, self._read = store, read

    def read_slots(self, slots: np.ndarray) -> np.ndarray:
        block = np.zeros((*slots.shape, *self.shape[2:]), self.dtype)
        with self._store.lock:
            used, indices = indices_at(self._store, slots)
            with self._store.locating(indices) as transitions:
                block[used] = self._read(transitions)
        return block

    def write_cells(self, cells: Callable[[], np.ndarray], value: Any) -> None:
        raise ValueError(f"this array of the replay buffer is read-only. {self.remedy}")


class _Editable(_Array):
    name: str

    def write_cells(self, cells: Callable[[], np.ndarray], value: Any) -> None:
        chosen, value = cells(), checks.numeric_array(self.name, value)
        values = np.empty(chosen.shape, np.promote_types(self.dtype, value.dtype))  # edit must see what was given
        values[...] = value
        slots, within = np.divmod(chosen.reshape(-1), self.cells_per_slot)
        slots, places = np.unique(slots, return_inverse=True)
        with self._store.lock:
            block = self.read_slots(slots).astype(values.dtype)
            block.reshape(len(slots), self.cells_per_slot)[places, within] = values.reshape(-1)
            used, indices = indices_at(self._store, slots)
            self._store.edit(indices, **{self.name: block[used]})


class Actions(_Editable):
    name = "actions"

    def __init__(self, store: Store) -> None:
        field = store.layout.columns[0]
        super().__init__(store, field.shape, field.dtype, lambda steps: steps.column(0))


class Rewards(_Editable):
    name = "rewards"

    def __init__(self, store: Store) -> None:
        super().__init__(store, (), np.float32, lambda steps: steps.rewards()[:, 0])


class _Flags(_Array):
    """One flag for each step, which follows from its ending."""

    name: str
    raised_by: tuple[Ending, ...]

    def __init__(self, store: Store) -> None:
        raised_by = self.raised_by  # a cycle through self would keep the store alive
        super().__init__(store, (), np.float32, lambda steps: np.isin(steps.episodes()[2], raised_by))

    def write_cells(self, cells: Callable[[], np.ndarray], value: Any) -> None:
        chosen = cells()
        given = np.empty(chosen.shape)
        given[...] = checks.numeric_array(self.name, value)
        wanted = flags(given.reshape(-1), given.size, self.name)
        with self._store.lock:
            used, indices = indices_at(self._store, chosen.reshape(-1))
            with self._store.locating(indices) as steps:
                endings = steps.episodes()[2]
                changed = np.flatnonzero(wanted[used] != np.isin(endings, self.raised_by))
                self.flip(steps.take(changed), endings[changed])

    @abc.abstractmethod
    def flip(self, steps: Transitions, endings: np.ndarray) -> None:
        """Give these steps the other value, or raise before any is changed."""


class Timeouts(_Flags):
    name = "timeouts"
    raised_by = _TRUNCATIONS

    def flip(self, steps: Transitions, endings: np.ndarray) -> None:
        if Ending.GOES_ON in endings:
            raise ValueError(
                "timeouts can be set only where dones is: assign dones[row, env] = True first, or call end_episodes()"
            )
        was_terminal = endings == Ending.TERMINATED
        steps.take(np.flatnonzero(was_terminal)).end_episodes(Ending.TIMED_OUT)
        steps.take(np.flatnonzero(~was_terminal)).end_episodes(Ending.TERMINATED)


class Dones(_Flags):
    name = "dones"
    raised_by = (Ending.TERMINATED, *_TRUNCATIONS)

    def __setitem__(self, key: Any, value: Any) -> None:
        # This is how SB3 ends the open episodes.
        newest = (next_row(self._store) - 1) % len(self)
        if isinstance(key, numbers.Integral) and key in (newest, newest - len(self)) and np.all(np.equal(value, 1)):
            self._store.end_episodes()
        else:
            super().__setitem__(key, value)

    def flip(self, steps: Transitions, endings: np.ndarray) -> None:
        if endings.any():
            raise ValueError(
                "an episode that has ended cannot go on. To bootstrap from its last step, assign "
                f"timeouts[row, env] = True. {self.remedy}"
            )
        steps.end_episodes(Ending.TERMINATED)


class _ReadOnlyDict(dict[Any, _Array]):
    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(f"the replay buffer's observations are read-only. {_Array.remedy}")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


def observations(store: Store, following: bool = False) -> Any:
    def view(key: int, field: Field) -> _Array:
        return _Array(store, field.shape, field.dtype, lambda steps: steps.observation(key, following))

    keys, views = store.layout.keys, [view(*numbered) for numbered in enumerate(store.layout.observations)]
    return views[0] if keys is None else _ReadOnlyDict(zip(keys, views, strict=True))


def assign(array: Any, value: Any) -> None:
    """``buffer.name = value``, which is also how ``buffer.name += 1`` ends."""
    if not isinstance(array, (_Editable, _Flags)):
        raise AttributeError(f"this array of the replay buffer is read-only. {getattr(array, 'remedy', _Array.remedy)}")
    array[...] = value
