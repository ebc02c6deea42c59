"""SB3's ``[row, env]`` arrays, such as ``buffer.rewards``, as lazy views of a store."""

from __future__ import annotations

import abc
import numbers
from collections.abc import Callable
from typing import NoReturn, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sb3_per._buffers.lazy import FindCells, Key, LazyArray
from sb3_per._buffers.rows import indices_at, n_rows, next_row
from sb3_per._core import Ending, Field, Transitions
from sb3_per._store.layout import flags
from sb3_per._store.store import Store
from sb3_per._util import checks

_TRUNCATIONS = (Ending.TIMED_OUT, Ending.CUT)
_REMEDY = "To store other values, build a new buffer and load the changed data with add_rollout()"
_READ_ONLY = f"this array of the replay buffer is read-only. {_REMEDY}"


class StoreArray(LazyArray):
    """A read-only view of one field of a store. Unused slots are zeros."""

    def __init__(
        self, store: Store, shape: tuple[int, ...], dtype: DTypeLike, read: Callable[[Transitions], np.ndarray]
    ) -> None:
        super().__init__((n_rows(store), store.n_envs, *shape), dtype)
        self._store = store
        self._read = read

    def read_slots(self, slots: np.ndarray) -> np.ndarray:
        block = np.zeros((*slots.shape, *self.shape[2:]), self.dtype)
        with self._store.lock:
            used, indices = indices_at(self._store, slots)
            with self._store.locating(indices) as transitions:
                block[used] = self._read(transitions)
        return block

    def write_cells(self, find_cells: FindCells, value: ArrayLike) -> None:
        raise ValueError(_READ_ONLY)


class _Editable(StoreArray):
    """A view whose changes go through the store's ``edit``."""

    name: str  # the keyword of edit

    def write_cells(self, find_cells: FindCells, value: ArrayLike) -> None:
        cells = find_cells()
        given = checks.numeric_array(self.name, value)
        values = np.empty(cells.shape, np.promote_types(self.dtype, given.dtype))  # edit must see what was given
        values[...] = given

        # An edit replaces whole slots, so the cells that stay are read first.
        slot_of_cell, place_in_slot = np.divmod(cells.reshape(-1), self.cells_per_slot)
        slots, place_in_block = np.unique(slot_of_cell, return_inverse=True)
        with self._store.lock:
            block = self.read_slots(slots).astype(values.dtype)
            cells_by_slot = block.reshape(len(slots), self.cells_per_slot)
            cells_by_slot[place_in_block, place_in_slot] = values.reshape(-1)
            used, indices = indices_at(self._store, slots)
            self._store.edit(indices, **{self.name: block[used]})


class Actions(_Editable):
    name = "actions"

    def __init__(self, store: Store) -> None:
        field = store.layout.columns[0]
        super().__init__(store, field.shape, field.dtype, read=lambda steps: steps.column(0))


class Rewards(_Editable):
    name = "rewards"

    def __init__(self, store: Store) -> None:
        super().__init__(store, (), np.float32, read=lambda steps: steps.rewards()[:, 0])


def _endings_of(steps: Transitions) -> np.ndarray:
    _, _, endings = steps.episodes()
    return endings


class _Flags(StoreArray):
    """A view of one flag for each step, which follows from the step's ending."""

    name: str
    raised_by: tuple[Ending, ...]

    def __init__(self, store: Store) -> None:
        raised_by = self.raised_by  # a cycle through self would keep the store alive
        super().__init__(store, (), np.float32, read=lambda steps: np.isin(_endings_of(steps), raised_by))

    def write_cells(self, find_cells: FindCells, value: ArrayLike) -> None:
        cells = find_cells()
        given = np.empty(cells.shape)
        given[...] = checks.numeric_array(self.name, value)
        wanted = flags(given.reshape(-1), given.size, self.name)
        with self._store.lock:
            used, indices = indices_at(self._store, cells.reshape(-1))
            with self._store.locating(indices) as steps:
                endings = _endings_of(steps)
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

    def __setitem__(self, key: Key, value: ArrayLike) -> None:
        newest = (next_row(self._store) - 1) % len(self)
        is_newest_row = isinstance(key, numbers.Integral) and key in (newest, newest - len(self))
        if is_newest_row and np.all(np.asarray(value) == 1):  # this is how SB3 ends the open episodes
            self._store.end_episodes()
        else:
            super().__setitem__(key, value)

    def flip(self, steps: Transitions, endings: np.ndarray) -> None:
        if (endings != Ending.GOES_ON).any():
            raise ValueError(
                "an episode that has ended cannot go on. To bootstrap from its last step, assign "
                f"timeouts[row, env] = True. {_REMEDY}"
            )
        steps.end_episodes(Ending.TERMINATED)


class _ReadOnlyDict(dict[str, StoreArray]):
    """The views of a Dict space. It is a real dict, since code that is written for SB3 checks for one."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(f"the replay buffer's observations are read-only. {_REMEDY}")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type, tuple[dict[str, StoreArray]]]:
        return dict, (dict(self),)


View = StoreArray | dict[str, StoreArray]


def observations(store: Store, following: bool = False) -> View:
    """Return the view of the observations, or with ``following`` that of the next observations."""

    def view(number: int, field: Field) -> StoreArray:
        return StoreArray(store, field.shape, field.dtype, read=lambda steps: steps.observation(number, following))

    views = [view(number, field) for number, field in enumerate(store.layout.observations)]
    if store.layout.keys is None:
        return views[0]
    return _ReadOnlyDict(zip(store.layout.keys, views, strict=True))


def assign(view: View, value: ArrayLike) -> None:
    """Carry out ``buffer.name = value``, which is also how ``buffer.name += 1`` ends."""
    if not isinstance(view, (_Editable, _Flags)):
        raise AttributeError(_READ_ONLY)
    view[...] = value
