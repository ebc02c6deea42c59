"""Observations as the bare env gives them, turned into those that SB3's wrappers would have made of them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_per._core import Field
from sb3_per._store.layout import cast, subspaces
from sb3_per._store.store import Store
from sb3_per._util import checks


class Form(NamedTuple):
    """A stored observation is ``depth`` frames of ``shape``, joined along ``axis``."""

    shape: tuple[int, ...]
    is_channel_last: bool = False
    depth: int = 1
    axis: int = 0
    lacks_axis: bool = False


def form_of(given: tuple[int, ...], stored: tuple[int, ...], depth: int) -> Form | None:
    if given == stored or (math.prod(stored) == 1 and given in ((), (1,))):
        return Form(stored)
    lacks_axis = len(given) < len(stored)
    whole = (1,) * (len(stored) - len(given)) + given
    # Each way has the axes that a stack may take: the env's first, and for VecFrameStack its last.
    ways = [(whole, False, (0, len(whole) - 1))]
    if len(whole) == 3:
        ways.append(((whole[2], *whole[:2]), True, (1, 0)))
    for shape, is_channel_last, axes in ways:
        if shape == stored and not lacks_axis:
            return Form(shape, is_channel_last)
        for axis in axes[:1] if lacks_axis else axes:
            if depth > 1 and (*shape[:axis], shape[axis] * depth, *shape[axis + 1 :]) == stored:
                return Form(shape, is_channel_last, depth, axis, lacks_axis)
    return None


def unboxed(value: Any) -> Any:
    """pandas keeps lists, dicts and columns of mixed types in arrays of objects."""
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value


class Frames:
    """One key of a log's observations. They are converted as they are read, so a large log is never copied whole."""

    def __init__(self, name: str, value: Any, count: int, space: spaces.Space, field: Field, depth: int) -> None:
        array = value if hasattr(value, "chunks") else checks.numeric_array(name, unboxed(value))  # HDF5 stays on disk
        if (count == 1 and array.shape in (field.shape, ())) or (count == 0 and array.shape == (0,)):
            array = np.reshape(array, (count, *(array.shape if count else field.shape)))
        form = form_of(array.shape[1:], field.shape, depth) if array.shape[:1] == (count,) else None
        if form is None:
            frames = f", or be single frames of which {depth} make that" if depth > 1 else ""
            could_stack = depth == 1 and array.shape[:1] == (count,) and array.size < count * math.prod(field.shape)
            hint = ". If these are single frames, give the buffer the env's frame_stack" * could_stack
            if array.ndim and len(array) > count:
                hint += ". Give one for each reward: leave each episode's last out, or put it in next_observations"
            raise ValueError(f"{name} must have shape {(count, *field.shape)}{frames}, got {array.shape}{hint}")
        self.name, self.array, self.space, self.dtype, self.form = name, array, space, field.dtype, form

    def read(self, rows: slice | np.ndarray) -> np.ndarray:
        """Rows in ascending order, with the store's dtype and order of axes."""
        span = rows if isinstance(rows, slice) else slice(rows[0], rows[-1] + 1)
        given = checks.numeric_array(self.name, self.array[span])
        frames = cast(given, self.dtype, self.name, truncates=isinstance(self.space, spaces.Box))
        if not isinstance(rows, slice):
            frames = frames.take(rows - rows[0], axis=0)
        if self.form.is_channel_last:
            return np.moveaxis(frames.reshape(len(frames), *self.form.shape[1:], self.form.shape[0]), -1, 1)
        return frames.reshape(len(frames), *self.form.shape)

    def split(self, stack: np.ndarray) -> np.ndarray:
        """The frames of one stored observation, oldest first."""
        return np.stack(np.split(stack, self.form.depth, self.form.axis)) if self.form.depth > 1 else stack[None]

    def stacks(
        self, frames: np.ndarray, next_frames: np.ndarray, is_first: np.ndarray, before: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """obs and next_obs. ``before`` is the stack that the first row continues, unless that starts an episode."""
        shape, _, depth, axis, lacks_axis = self.form
        if depth == 1:
            return frames, next_frames
        older = np.zeros((depth - 1, *shape), self.dtype) if before is None else self.split(before)[:-1]
        pool = np.concatenate([older, frames, next_frames, np.zeros_like(older[:1])])
        places = np.arange(len(frames)) + depth - 1
        firsts = np.maximum.accumulate(np.where(is_first, places, 0))[:, None]
        # VecFrameStack, which takes only Boxes, starts from zeros. FrameStackObservation repeats the first frame.
        padding = -1 if isinstance(self.space, spaces.Box) and not lacks_axis else firsts
        window = places[:, None] + np.arange(1 - depth, 1)
        window = np.where(window < firsts, padding, window)
        next_window = np.column_stack([window[:, 1:], places + len(frames)])
        obs, next_obs = (np.moveaxis(pool.take(one, axis=0), 1, axis + 1) for one in (window, next_window))
        stacked = (len(frames), *shape[:axis], depth * shape[axis], *shape[axis + 1 :])
        return obs.reshape(stacked), next_obs.reshape(stacked)


def frames_by_key(target: Store, name: str, value: Any, count: int) -> list[Frames]:
    """From an array, or for a Dict space from a mapping of arrays, a DataFrame or a sequence of dicts."""
    keys, named = target.layout.keys, {name: value}
    if keys is not None:
        value = {key: value[key] for key in value.columns} if hasattr(value, "columns") else unboxed(value)
        is_sequence = isinstance(value, (list, tuple))
        rows = []
        for row, one in enumerate(value if is_sequence else [value]):
            label = f"{name}[{row}]" if is_sequence else name
            if not (isinstance(one, Mapping) and set(one) == set(keys)):
                one = _flattened(label, one, keys)
            rows.append(one)
        named = {f"{name}[{key!r}]": [one[key] for one in rows] if is_sequence else rows[0][key] for key in keys}
    parts = subspaces(target.blueprint.observation_space).values()
    described = zip(named, parts, target.layout.observations, target.depths, strict=True)
    return [Frames(label, named[label], count, space, field, depth) for label, space, field, depth in described]


def _flattened(label: str, obs: Any, keys: tuple[Any, ...]) -> dict[Any, Any]:
    if not isinstance(obs, (Mapping, tuple)):
        raise TypeError(f"{label} must be a dict with the keys {list(keys)}, got {type(obs).__name__}")
    parts = flat_parts(obs, keys)
    if set(parts) != set(keys):
        raise ValueError(f"{label} must have the keys {list(keys)}, got {list(parts)}")
    return parts


def flat_parts(nested: Any, keys: Collection[Any], prefix: str = "") -> dict[Any, Any]:
    """The parts of nested observations, or of their space, under the names that ``FlattenNesting`` gives them.

    :param keys: the names that are looked for. What has one of them is not taken apart.
    """
    parts: dict[Any, Any] = {}
    for key, part in nested.items() if isinstance(nested, Mapping) else enumerate(nested):
        # An .npz has no nesting, so its keys are paths.
        name = key if not prefix and key in keys else f"{prefix}{key}".replace("/", "__")
        if name not in keys and isinstance(part, (Mapping, tuple, spaces.Tuple)):
            parts |= flat_parts(part, keys, f"{name}__")
        else:
            parts[name] = part
    return parts


def differing_rows(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """By their bytes, as the core compares them, so that a NaN equals itself."""
    differs = one.view(f"u{one.itemsize}") != other.view(f"u{one.itemsize}")
    if np.count_nonzero(differs) > len(differs):
        return differs.any(axis=tuple(range(1, differs.ndim)))
    # NumPy is slow to reduce short rows, and in a sorted log few differ.
    rows = np.zeros(len(differs), bool)
    rows[np.flatnonzero(differs) // max(math.prod(differs.shape[1:]), 1)] = True
    return rows
