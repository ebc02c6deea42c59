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

Shape = tuple[int, ...]


class Form(NamedTuple):
    """How given frames become a stored observation, which is ``depth`` frames of ``shape`` joined along ``axis``."""

    shape: Shape
    is_channel_last: bool = False  # whether the given frames are, while the stored ones are channel-first
    depth: int = 1
    axis: int = 0
    lacks_axis: bool = False  # whether the given frames lack the axis of the stack

    def stacks_like(self, other: Form) -> bool:
        return self.depth == other.depth and self.axis == other.axis and self.lacks_axis == other.lacks_axis

    @property
    def stacked_shape(self) -> Shape:
        sizes = list(self.shape)
        sizes[self.axis] *= self.depth
        return tuple(sizes)


def form_of(given: Shape, stored: Shape, depth: int) -> Form | None:
    """Find how frames of the given shape make a stored observation, or return None if they cannot.

    :param depth: the number of frames in a stored observation
    """
    if given == stored or (math.prod(stored) == 1 and given in ((), (1,))):
        return Form(stored)
    lacks_axis = len(given) < len(stored)
    padded = (1,) * (len(stored) - len(given)) + given
    # Each way has the axes that a stack may take: the env's first, and for VecFrameStack its last.
    ways = [(padded, False, (0, len(padded) - 1))]
    if len(padded) == 3:
        height, width, channels = padded
        ways.append(((channels, height, width), True, (1, 0)))
    for shape, is_channel_last, axes in ways:
        if shape == stored and not lacks_axis:
            return Form(shape, is_channel_last)
        possible_axes = axes[:1] if lacks_axis else axes
        for axis in possible_axes:
            form = Form(shape, is_channel_last, depth, axis, lacks_axis)
            if depth > 1 and form.stacked_shape == stored:
                return form
    return None


def unboxed(value: Any) -> Any:
    """Take a value out of pandas, which keeps lists, dicts and columns of mixed types in arrays of objects."""
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.tolist()
    return value


def is_on_disk(value: object) -> bool:
    """Tell whether a value is an array like HDF5's, which is read only where it is indexed."""
    return hasattr(value, "chunks")


class Frames:
    """One key of a log's observations. They are converted as they are read, so a large log is never copied whole."""

    def __init__(self, name: str, value: Any, count: int, space: spaces.Space, field: Field, depth: int) -> None:
        array = value if is_on_disk(value) else checks.numeric_array(name, unboxed(value))
        if count == 1 and array.shape in (field.shape, ()):
            array = np.reshape(array, (1, *array.shape))
        elif count == 0 and array.shape == (0,):
            array = np.reshape(array, (0, *field.shape))
        form = form_of(array.shape[1:], field.shape, depth) if array.shape[:1] == (count,) else None
        if form is None:
            raise ValueError(_misfit(name, array.shape, (count, *field.shape), depth))
        self.name = name
        self.array = array
        self.space = space
        self.dtype = field.dtype
        self.form = form

    def read(self, rows: slice | np.ndarray) -> np.ndarray:
        """Read rows, which must be in ascending order, with the store's dtype and order of axes."""
        span = rows if isinstance(rows, slice) else slice(rows[0], rows[-1] + 1)
        given = checks.numeric_array(self.name, self.array[span])
        frames = cast(given, self.dtype, self.name, truncates=isinstance(self.space, spaces.Box))
        if not isinstance(rows, slice):
            frames = frames.take(rows - rows[0], axis=0)
        if self.form.is_channel_last:
            channels, height, width = self.form.shape
            return np.moveaxis(frames.reshape(len(frames), height, width, channels), -1, 1)
        return frames.reshape(len(frames), *self.form.shape)

    def split(self, stack: np.ndarray) -> np.ndarray:
        """Take one stored observation apart into its frames, oldest first."""
        if self.form.depth == 1:
            return stack[None]
        return np.stack(np.split(stack, self.form.depth, self.form.axis))

    def stacks(
        self, frames: np.ndarray, next_frames: np.ndarray, is_first: np.ndarray, before: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Stack the frames of some steps into their obs and their next_obs.

        :param is_first: whether a step starts an episode
        :param before: the stack that the first step continues, unless that starts an episode
        """
        form = self.form
        if form.depth == 1:
            return frames, next_frames
        count = len(frames)
        n_older = form.depth - 1
        older = np.zeros((n_older, *form.shape), self.dtype) if before is None else self.split(before)[:-1]
        # Every stack is a window of places in this pool. Its last frame is zeros.
        pool = np.concatenate([older, frames, next_frames, np.zeros_like(older[:1])])
        places = n_older + np.arange(count)
        episode_starts = np.maximum.accumulate(np.where(is_first, places, 0))[:, None]
        # VecFrameStack, which takes only Boxes, starts from zeros. FrameStackObservation repeats the first frame.
        starts_from_zeros = isinstance(self.space, spaces.Box) and not form.lacks_axis
        padding = -1 if starts_from_zeros else episode_starts
        windows = places[:, None] + np.arange(-n_older, 1)
        windows = np.where(windows < episode_starts, padding, windows)
        next_windows = np.column_stack([windows[:, 1:], places + count])
        return self._joined(pool.take(windows, axis=0)), self._joined(pool.take(next_windows, axis=0))

    def _joined(self, windows: np.ndarray) -> np.ndarray:
        """Join frames of the shape ``(steps, depth, *shape)`` along the stack's axis."""
        return np.moveaxis(windows, 1, self.form.axis + 1).reshape(len(windows), *self.form.stacked_shape)


def _misfit(name: str, given: Shape, needed: Shape, depth: int) -> str:
    count = needed[0]
    message = f"{name} must have shape {needed}"
    if depth > 1:
        message += f", or be single frames of which {depth} make that"
    message += f", got {given}"
    if depth == 1 and given[:1] == (count,) and math.prod(given) < math.prod(needed):
        message += ". If these are single frames, give the buffer the env's frame_stack"
    if given and given[0] > count:
        message += ". Give one for each reward: leave each episode's last out, or put it in next_observations"
    return message


def frames_by_key(target: Store, name: str, value: object, count: int) -> list[Frames]:
    """Wrap an array, or for a Dict space a mapping of arrays, a DataFrame or a sequence of dicts."""
    keys = target.layout.keys
    values = {name: value} if keys is None else _values_by_label(name, value, keys)
    parts = subspaces(target.blueprint.observation_space).values()
    described = zip(values, parts, target.layout.observations, target.depths, strict=True)
    return [Frames(label, values[label], count, space, field, depth) for label, space, field, depth in described]


def _values_by_label(name: str, value: Any, keys: tuple[Any, ...]) -> dict[str, object]:
    """Return each key's rows, under the name that messages give them."""
    value = {key: value[key] for key in value.columns} if hasattr(value, "columns") else unboxed(value)
    if isinstance(value, (list, tuple)):
        rows = [_with_keys(f"{name}[{row}]", obs, keys) for row, obs in enumerate(value)]
        return {f"{name}[{key!r}]": [obs[key] for obs in rows] for key in keys}
    arrays = _with_keys(name, value, keys)
    return {f"{name}[{key!r}]": arrays[key] for key in keys}


def _with_keys(label: str, obs: object, keys: tuple[Any, ...]) -> Mapping[Any, object]:
    """Return observations under exactly these keys, flattened if they are nested."""
    if isinstance(obs, Mapping) and set(obs) == set(keys):
        return obs
    if not isinstance(obs, (Mapping, tuple)):
        raise TypeError(f"{label} must be a dict with the keys {list(keys)}, got {type(obs).__name__}")
    parts = flat_parts(obs, keys)
    if set(parts) != set(keys):
        raise ValueError(f"{label} must have the keys {list(keys)}, got {list(parts)}")
    return parts


def flat_parts(nested: Any, keys: Collection[Any], prefix: str = "") -> dict[Any, Any]:
    """Flatten nested observations, or their space, into parts with the names that ``FlattenNesting`` gives them.

    :param keys: the names that are looked for. A part that has one of them is not taken apart.
    """
    parts: dict[Any, Any] = {}
    children = nested.items() if isinstance(nested, Mapping) else enumerate(nested)
    for key, part in children:
        name = key
        if prefix or key not in keys:
            name = f"{prefix}{key}".replace("/", "__")  # An .npz has no nesting, so its keys are paths.
        if name not in keys and isinstance(part, (Mapping, tuple, spaces.Tuple)):
            parts |= flat_parts(part, keys, f"{name}__")
        else:
            parts[name] = part
    return parts


def differing_rows(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Tell which rows differ. Like the core, this compares bytes, so that a NaN equals itself."""
    as_bits = f"u{one.itemsize}"
    differs = one.view(as_bits) != other.view(as_bits)
    if np.count_nonzero(differs) > len(differs):
        return differs.any(axis=tuple(range(1, differs.ndim)))
    # NumPy is slow to reduce short rows, and in a sorted log few differ.
    row_size = max(math.prod(differs.shape[1:]), 1)
    rows = np.zeros(len(differs), bool)
    rows[np.flatnonzero(differs) // row_size] = True
    return rows
