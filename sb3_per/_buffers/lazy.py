"""An array whose rows are fetched when they are asked for, and whose changes are handed back."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

Key = Any  # whatever NumPy takes between brackets
FindCells = Callable[[], np.ndarray]  # it is called only for a write, since the cells of many images take much memory

_BYTES_FETCHED_WHILE_ITERATING = 2**20


class LazyArray(NDArrayOperatorsMixin, abc.ABC):
    """An array that is indexed ``[row, env, ...]``, and holds no data of its own.

    A *slot* numbers one env of one row, and a *cell* numbers one element. Both count in C order.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.cells_per_slot = math.prod(shape[2:])

    @abc.abstractmethod
    def read_slots(self, slots: np.ndarray) -> np.ndarray:
        """Return a new array of shape ``(*slots.shape, *self.shape[2:])``."""

    @abc.abstractmethod
    def write_cells(self, find_cells: FindCells, value: ArrayLike) -> None:
        """Do what ``array.flat[find_cells()] = value`` would, with broadcasting."""

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<lazy array of shape {self.shape} and dtype {self.dtype}>"

    def _narrowed(self, key: Key) -> tuple[np.ndarray, Key]:
        """Return the grid of slots that a key touches, and the key that has the same effect on just that grid."""
        parts = list(key) if isinstance(key, tuple) else [key]
        if parts and _is_mask_of_several_axes(parts[0]):
            mask_shape = np.shape(parts[0])
            if mask_shape != self.shape[: len(mask_shape)]:
                raise IndexError(f"a mask of shape {mask_shape} does not fit an array of shape {self.shape}")
            parts[:1] = np.nonzero(parts[0])

        positions: list[np.ndarray] = []
        for axis, part in enumerate(parts[:2]):
            if part is Ellipsis or part is None:
                break
            touched, narrowed_part = _narrow(part, self.shape[axis])
            positions.append(touched)
            parts[axis] = narrowed_part
        for axis in range(len(positions), 2):  # an axis that the key does not name is taken whole
            positions.append(np.arange(self.shape[axis]))
        rows, envs = positions
        return rows[:, None] * self.shape[1] + envs, tuple(parts)

    def _cells(self, key: Key) -> np.ndarray:
        """Return the number of each cell of ``self[key]``, in the same shape."""
        slots, narrowed = self._narrowed(key)
        cells = slots[..., None] * self.cells_per_slot + np.arange(self.cells_per_slot)
        cells = cells.reshape(*slots.shape, *self.shape[2:])
        return np.asarray(cells[narrowed])

    def __getitem__(self, key: Key) -> Any:
        slots, narrowed = self._narrowed(key)
        return Part.of(self.read_slots(slots), narrowed, source=self, find_cells=lambda: self._cells(key))

    def __setitem__(self, key: Key, value: ArrayLike) -> None:
        self.write_cells(lambda: self._cells(key), value)

    def __iter__(self) -> Iterator[np.ndarray]:
        bytes_per_row = max(self.nbytes // len(self), 1)
        rows_per_fetch = max(_BYTES_FETCHED_WHILE_ITERATING // bytes_per_row, 1)
        for start in range(0, len(self), rows_per_fetch):
            yield from self[start : start + rows_per_fetch]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        all_slots, _ = self._narrowed(...)
        array = np.asarray(self.read_slots(all_slots), dtype)
        # Where NumPy would share a real array's memory, a write must not seem to be stored.
        array.flags.writeable = bool(copy) or array.dtype != self.dtype
        return array

    def __dlpack__(self, **options: Any) -> object:
        """Hand torch a copy of the whole array. Without this method, torch would fetch the rows one by one."""
        if options.get("copy") is False:
            raise BufferError("the replay buffer's arrays cannot share their memory: leave out copy=False")
        return np.array(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
        return _apply(ufunc, method, inputs, kwargs)

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    @property
    def flat(self) -> np.flatiter:
        """NumPy's flat iterator. This is a property so that an assignment to it is an error."""
        return self[...].flat

    def __getattr__(self, name: str) -> Any:
        """Serve the rest of NumPy's attributes, such as ``mean``, from the whole array."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[...], name)


class Part(np.ndarray):
    """What indexing a lazy array gives where NumPy would give a view. An assignment to it reaches its source.

    Its memory is read-only, so that no change can pass the source by.
    """

    source: LazyArray | None = None  # None in whatever NumPy derives from a part
    find_cells: FindCells
    values: np.ndarray  # the same memory, but writeable

    @classmethod
    def of(cls, array: np.ndarray, key: Key, source: LazyArray, find_cells: FindCells) -> np.ndarray | np.generic:
        """Return ``array[key]``, as a part of ``source`` if that is a view."""
        values = array[key]
        is_view = isinstance(values, np.ndarray) and np.may_share_memory(values, array)
        if not is_view:
            return values
        part = values.view(cls)
        part.source = source
        part.find_cells = find_cells
        part.values = values
        part.flags.writeable = False
        return part

    def _cells(self, key: Key) -> np.ndarray:
        return np.asarray(self.find_cells()[key])

    def __getitem__(self, key: Key) -> Any:
        if self.source is None:
            return super().__getitem__(key)
        return Part.of(self.values, key, source=self.source, find_cells=lambda: self._cells(key))

    def __setitem__(self, key: Key, value: Any) -> None:
        if self.source is not None:
            self.source.write_cells(lambda: self._cells(key), value)
            self.values[key] = value
        elif self.flags.writeable:
            super().__setitem__(key, value)
        else:
            raise ValueError("this array is read-only: index the buffer's array itself, or use edit()")

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    def current(self) -> np.ndarray:
        """Return a copy of what the source holds now, which may have changed since this part was taken."""
        if self.source is None:
            return np.array(self)
        slot_of_cell, place_in_slot = np.divmod(self.find_cells().reshape(-1), self.source.cells_per_slot)
        slots, place_in_block = np.unique(slot_of_cell, return_inverse=True)
        cells_by_slot = self.source.read_slots(slots).reshape(len(slots), -1)
        return cells_by_slot[place_in_block, place_in_slot].reshape(self.shape)

    def __array_ufunc__(  # type: ignore[override, unused-ignore]  # NumPy 2.6 has another signature
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> object:
        return _apply(ufunc, method, inputs, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return np.array(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _apply(ufunc: np.ufunc, method: str, inputs: tuple[object, ...], kwargs: dict[str, Any]) -> object:
    """Run a ufunc on plain arrays. An operation in place works on a copy, which is then assigned."""
    outputs = inputs[:1] if method == "at" else kwargs.get("out", ())
    lazy_outputs = [output for output in outputs if isinstance(output, (LazyArray, Part))]
    copies = {id(output): output.current() if isinstance(output, Part) else np.array(output) for output in lazy_outputs}

    def plain(operand: object) -> object:
        if id(operand) in copies:
            return copies[id(operand)]
        if isinstance(operand, (LazyArray, Part)):
            return np.asarray(operand)
        return operand

    plain_kwargs = {name: plain(value) for name, value in kwargs.items()}
    if "out" in kwargs:
        plain_kwargs["out"] = tuple(plain(output) for output in kwargs["out"])
    result = getattr(ufunc, method)(*map(plain, inputs), **plain_kwargs)

    for output in lazy_outputs:
        output[...] = copies[id(output)]
    if method != "at" and len(outputs) == 1:
        return outputs[0]
    return result


def _is_mask_of_several_axes(key: Key) -> bool:
    return np.ndim(key) > 1 and np.asarray(key).dtype == bool


def _narrow(key: Key, size: int) -> tuple[np.ndarray, Key]:
    """Return the positions that ``key`` names on one axis, and the key that has the same effect on just those."""
    if isinstance(key, slice):
        return np.arange(*key.indices(size)), slice(None)
    array = np.asarray(key)
    if array.dtype == bool and array.shape == (size,):
        array = np.flatnonzero(array)
    if array.size and (array.dtype.kind not in "iu" or array.min() < -size or array.max() >= size):
        raise IndexError(f"{key!r} is no valid index for an axis of size {size}")
    positions, places = np.unique(array.astype(np.int64) % size, return_inverse=True)
    return positions, places.reshape(array.shape)[()]  # one index stays a number, and so gives a view
