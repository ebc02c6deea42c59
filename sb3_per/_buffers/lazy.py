"""An array whose rows are fetched when they are asked for, and whose changes are handed back."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

_ITERATED_BYTES = 2**20


class LazyArray(NDArrayOperatorsMixin, abc.ABC):
    """Indexed ``[row, env, ...]``. A *slot* numbers a row's env, and a *cell* one number, both in C order."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape, self.dtype, self.ndim = shape, np.dtype(dtype), len(shape)
        self.size = int(np.prod(shape, dtype=object))
        self.nbytes = self.size * self.dtype.itemsize
        self.cells_per_slot = self.size // (shape[0] * shape[1])

    @abc.abstractmethod
    def read_slots(self, slots: np.ndarray) -> np.ndarray:
        """A new array, of shape ``(*slots.shape, *self.shape[2:])``."""

    @abc.abstractmethod
    def write_cells(self, cells: Callable[[], np.ndarray], value: Any) -> None:
        """As ``array.flat[cells()] = value``, with broadcasting. A refusal need not ask which cells."""

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<lazy array of shape {self.shape} and dtype {self.dtype}>"

    def _narrowed(self, key: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        """The slots of the rows and envs that a key names, and the key that has the same effect on just those."""
        keys = list(key) if isinstance(key, tuple) else [key]
        if keys and np.ndim(keys[0]) > 1 and np.asarray(keys[0]).dtype == bool:
            if np.shape(keys[0]) != self.shape[: np.ndim(keys[0])]:
                raise IndexError(f"a mask of shape {np.shape(keys[0])} does not fit an array of shape {self.shape}")
            keys[:1] = np.nonzero(keys[0])
        wanted: list[np.ndarray] = []
        for axis, part in enumerate(keys[:2]):
            if part is Ellipsis or part is None:
                break
            positions, keys[axis] = _narrow(part, self.shape[axis])
            wanted.append(positions)
        rows, envs = wanted + [np.arange(size) for size in self.shape[len(wanted) : 2]]
        return rows[:, None] * self.shape[1] + envs, tuple(keys)

    def _cells(self, key: Any) -> np.ndarray:
        slots, narrowed = self._narrowed(key)
        cells = slots[..., None] * self.cells_per_slot + np.arange(self.cells_per_slot)
        return np.asarray(cells.reshape(*slots.shape, *self.shape[2:])[narrowed])

    def __getitem__(self, key: Any) -> Any:
        slots, narrowed = self._narrowed(key)
        return Part.of(self.read_slots(slots), narrowed, self, lambda: self._cells(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.write_cells(lambda: self._cells(key), value)

    def __iter__(self) -> Iterator[Any]:
        rows = max(_ITERATED_BYTES * len(self) // max(self.nbytes, 1), 1)
        for start in range(0, len(self), rows):
            yield from self[start : start + rows]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        array = np.asarray(self.read_slots(self._narrowed(...)[0]), dtype)
        # Where NumPy would share a real array's memory, a write must not seem to be stored.
        array.flags.writeable = bool(copy) or array.dtype != self.dtype
        return array

    def __dlpack__(self, **options: Any) -> Any:
        """Without this, torch would fetch the rows one by one."""
        if options.get("copy") is False:
            raise BufferError("the replay buffer's arrays cannot share their memory: leave out copy=False")
        return np.array(self).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _apply(ufunc, method, inputs, kwargs)

    def fill(self, value: Any) -> None:
        self[...] = value

    @property
    def flat(self) -> Any:
        """A property, so that an assignment to it is an error."""
        return self[...].flat

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[...], name)


class Part(np.ndarray):
    """Where NumPy would give a view. Its memory is read-only, so that no change can pass its source by."""

    source: LazyArray | None = None  # None in whatever NumPy derives from a part
    cells: Callable[[], np.ndarray]
    values: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray, key: Any, source: LazyArray, cells: Callable[[], np.ndarray]) -> Any:
        values = array[key]
        if not (isinstance(values, np.ndarray) and np.may_share_memory(values, array)):
            return values
        part = values.view(cls)
        part.source, part.cells, part.values = source, cells, values
        part.flags.writeable = False
        return part

    def __getitem__(self, key: Any) -> Any:
        if self.source is None:
            return super().__getitem__(key)
        return Part.of(self.values, key, self.source, lambda: np.asarray(self.cells()[key]))

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.source is not None:
            self.source.write_cells(lambda: np.asarray(self.cells()[key]), value)
            self.values[key] = value
        elif self.flags.writeable:
            super().__setitem__(key, value)
        else:
            raise ValueError("this array is read-only: index the buffer's array itself, or use edit()")

    def fill(self, value: Any) -> None:
        self[...] = value

    def current(self) -> np.ndarray:
        """What the source holds now, which may have changed since this was taken."""
        assert self.source is not None
        slots, within = np.divmod(self.cells().reshape(-1), self.source.cells_per_slot)
        distinct, places = np.unique(slots, return_inverse=True)
        return self.source.read_slots(distinct).reshape(len(distinct), -1)[places, within].reshape(self.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _apply(ufunc, method, inputs, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _apply(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An operation in place works on a copy, which is then assigned."""
    targets = inputs[:1] if method == "at" else kwargs.get("out", ())
    copies = {
        id(one): one.current() if isinstance(one, Part) and one.source is not None else np.array(one)
        for one in targets
        if isinstance(one, (LazyArray, Part))
    }

    def plain(one: Any) -> Any:
        if id(one) in copies:
            return copies[id(one)]
        return np.asarray(one) if isinstance(one, (LazyArray, Part)) else one

    kwargs = {name: tuple(map(plain, given)) if name == "out" else plain(given) for name, given in kwargs.items()}
    result = getattr(ufunc, method)(*map(plain, inputs), **kwargs)
    for one in targets:
        if id(one) in copies:
            one[...] = copies[id(one)]
    return targets[0] if method != "at" and len(targets) == 1 else result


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
