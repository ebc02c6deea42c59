"""From Gymnasium spaces to the fields of a transition, and the casts that make data fit them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from sb3_per._core import Field, Layout
from sb3_per._util import checks

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_SMALLEST_PICTURE = 32  # pixels a side
NESTING_ADVICE = ": wrap the env in sb3_per.FlattenNesting, and use 'MultiInputPolicy'"


class RowError(ValueError):
    """A bad value in an array. The message leaves out its ``row``, since only the caller knows what that stands for."""

    row = 0

    @classmethod
    def at(cls, is_bad: np.ndarray, message: str) -> RowError:
        """Make the error for the first row in which ``is_bad`` has a true value."""
        error = cls(message)
        error.row = first_row(is_bad)
        return error


class LossyCastError(RowError):
    """A field's dtype cannot hold a value that it was given."""


def first_row(is_marked: np.ndarray) -> int:
    """Return the first row that has a true value."""
    place = np.unravel_index(is_marked.argmax(), is_marked.shape or (1,))
    return int(place[0])


# Fields


def build_layout(
    observation_space: spaces.Space, action_space: spaces.Space, extras: Mapping[str, spaces.Space]
) -> Layout:
    """Lay out a transition's fields with the shapes and dtypes that SB3's buffers give them."""
    observations = [_observation_field(key, space) for key, space in subspaces(observation_space).items()]
    columns = [_action_field(action_space)]
    for name, space in extras.items():
        shape, dtype = _array_of(f"extras[{name!r}]", space)
        columns.append(_field(shape, dtype, _conform))
    return Layout(
        keys=tuple(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else None,
        observations=tuple(observations),
        columns=tuple(columns),
        reward=_field((), np.float32, _or_one_for_all(_conform)),
        done=_field((), np.bool_, _or_one_for_all(_conform_flag)),
        error=_field((), np.float64, _conform),
    )


def _observation_field(key: str | int | None, space: spaces.Space) -> Field:
    name = "observation_space" if key is None else f"observation_space[{key!r}]"
    shape, dtype = _array_of(name, space)
    if isinstance(space, spaces.Discrete):
        shape = (1,)
    return _field(shape, dtype, _conform_observation, truncates=isinstance(space, spaces.Box))


def _action_field(space: spaces.Space) -> Field:
    shape, dtype = _array_of("action_space", space)
    if dtype == np.float64:
        dtype = np.dtype(np.float32)
    return _field((math.prod(shape),), dtype, _conform_action, truncates=isinstance(space, spaces.Box))


def described(space: object) -> str:
    """Describe a space for a message. The ``repr`` of a deeply nested one would exhaust the stack."""
    if isinstance(space, spaces.Space) and not isinstance(space, _ARRAY_SPACES):
        return f"a {type(space).__name__} space"
    return repr(space)


def subspaces(space: object) -> dict[Any, Any]:
    """Return a Dict space's parts by their keys, or any other space under the key ``None``."""
    if not isinstance(space, spaces.Dict):
        return {None: space}
    if not space.spaces or not all(isinstance(key, (str, int)) for key in space.spaces):
        raise ValueError(f"a Dict observation_space needs at least one key, and strings as keys, got {list(space)}")
    return dict(space.spaces)


def range_of(space: spaces.Space) -> tuple[Any, Any]:
    """Return the lowest and the highest value of a space that is no Dict, as numbers or as arrays."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    assert isinstance(space, spaces.MultiDiscrete)
    return space.start, space.start + space.nvec - 1


def _array_of(name: str, space: object) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and the dtype of a space's values, or refuse a space that is no array."""
    if not isinstance(space, _ARRAY_SPACES):
        message = f"{name} must be a Box, Discrete, MultiDiscrete or MultiBinary space, got {described(space)}"
        if name.startswith("observation") and isinstance(space, (spaces.Dict, spaces.Tuple)):
            message += f". Observations can be nested only as one Dict of those{NESTING_ADVICE}"
        raise TypeError(message)
    shape = tuple(int(size) for size in space.shape or ())
    dtype = np.dtype(space.dtype)
    if dtype.itemsize > 8 or not dtype.isnative:
        raise TypeError(f"{name} has the dtype {dtype}, which torch cannot hold")
    checks.integer(f"the size of {name} in bytes", math.prod(shape) * dtype.itemsize, 0, checks.MAX_FIELD_BYTES)
    return shape, dtype


def _field(shape: tuple[int, ...], dtype: DTypeLike, conform: Callable[..., np.ndarray], **keywords: bool) -> Field:
    return Field(shape, dtype, functools.partial(conform, shape, np.dtype(dtype), **keywords))


# Casts


def _conform(
    shape: tuple[int, ...],
    dtype: np.dtype,
    value: object,
    rows: int,
    name: str,
    hint: str = "",
    truncates: bool = False,
) -> np.ndarray:
    """Make ``value`` an array of ``(rows, *shape)`` and ``dtype``. It is never broadcast, which would hide a mistake.

    :param hint: ends the message about a wrong shape
    """
    array = checks.numeric_array(name, value)
    accepted = [(rows, *shape)]
    if math.prod(shape) == 1:
        accepted += [(rows,), (rows, 1)]
    # A single row may come without the axis of the rows.
    if array.shape not in accepted and not (rows == 1 and (1, *array.shape) in accepted):
        raise ValueError(f"{name} must have shape {(rows, *shape)}, got {array.shape}{hint}")
    array = array.reshape(rows, *shape)
    return array if array.dtype == dtype else cast(array, dtype, name, truncates)


def cast(given: np.ndarray, dtype: np.dtype, name: str, truncates: bool) -> np.ndarray:
    """Cast an array, and raise ``LossyCastError`` where NumPy would make up an integer.

    :param truncates: whether a fraction may be cut off, which SB3's algorithms rely on for a Box of integers
    """
    with np.errstate(over="ignore", invalid="ignore"):
        array = given.astype(dtype, copy=False)
    exact_kinds = "iu" if truncates else "iub"
    if dtype.kind in exact_kinds and not np.can_cast(given.dtype, dtype):
        expected = np.trunc(given) if truncates and given.dtype.kind == "f" else given
        is_lost = array != expected
        if np.count_nonzero(is_lost):
            raise LossyCastError.at(
                is_lost,
                f"{name} has the value {given[is_lost][0]}, which its space's {dtype} cannot hold: "
                "correct the value, or declare a space that holds it",
            )
    return array


def _or_one_for_all(conform: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Wrap a cast so that one number serves all rows, as it does in SB3's buffer."""

    def conform_or_repeat(shape: tuple[int, ...], dtype: np.dtype, value: object, rows: int, name: str) -> np.ndarray:
        array = checks.numeric_array(name, value)
        if array.ndim == 0:
            array = np.repeat(array, rows)
        return conform(shape, dtype, array, rows, name)

    return conform_or_repeat


def flags(value: object, rows: int, name: str) -> np.ndarray:
    """Make an array of ``rows`` booleans, from booleans or from 0 and 1."""
    return _conform_flag((), np.dtype(np.bool_), value, rows, name)


def as_indices(value: object) -> np.ndarray:
    """Make a flat array of indices. Most come from a batch, and checking those would take longer than the look-up."""
    if type(value) is np.ndarray and value.dtype == np.int64 and value.ndim == 1 and value.flags.contiguous:
        return value
    return checks.column("indices", value, np.int64)


def _conform_observation(
    shape: tuple[int, ...], dtype: np.dtype, value: object, rows: int, name: str, truncates: bool
) -> np.ndarray:
    array = checks.numeric_array(name, value)
    hint = ""
    if array.shape[1:] != shape and array.shape[:1] == (rows,) and array.size:
        hint = _hint_about_wrappers(given=array.shape[1:], wanted=shape)
    return _conform(shape, dtype, array, rows, name, hint, truncates)


def _hint_about_wrappers(given: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    """Explain an observation's wrong shape. SB3 hands over what VecNormalize saw, without the wrappers outside it."""
    if len(given) == 3:
        height, width, channels = given
        if (channels, height, width) == wanted:
            return (
                ". If the env has VecNormalize, SB3 has added VecTransposeImage outside it: "
                "put that inside, as in VecNormalize(VecTransposeImage(env))"
            )
    if math.prod(wanted) % math.prod(given) == 0:
        return (
            ". If the env has VecNormalize inside VecFrameStack, SB3 hands over observations from before the "
            "stacking: put VecFrameStack, and for images VecTransposeImage, inside VecNormalize"
        )
    return ""


def _conform_action(
    shape: tuple[int, ...], dtype: np.dtype, value: object, rows: int, name: str, truncates: bool
) -> np.ndarray:
    array = checks.numeric_array(name, value)
    if array.size == rows * shape[0] and (rows == 1 or array.shape[:1] == (rows,)):
        array = array.reshape(rows, *shape)  # SB3 stores actions flat
    return _conform(shape, dtype, array, rows, name, "", truncates)


def _conform_flag(shape: tuple[int, ...], dtype: np.dtype, value: object, rows: int, name: str) -> np.ndarray:
    array = checks.numeric_array(name, value)
    if array.dtype != dtype:
        is_other = (array != 0) & (array != 1)
        if is_other.any():
            raise RowError.at(is_other, f"{name} must hold only booleans, or 0 and 1")
    return _conform(shape, dtype, array.astype(dtype, copy=False), rows, name)


# Stacks of frames


def can_be_stack(space: spaces.Space, depth: int) -> bool:
    """Return whether the space's values can be ``depth`` frames joined along some axis."""
    shape = space.shape or ()
    if len(shape) == 3 and space.dtype == np.uint8:
        # One grey or colour picture is no stack, even if its height happens to divide.
        for channels, *sides in (shape, shape[::-1]):
            if channels in (1, 3) and min(sides) >= _SMALLEST_PICTURE:
                return channels % depth == 0
    return depth == 1 or any(size and size % depth == 0 for size in shape)


def stack_depths(observation_space: spaces.Space, frame_stack: int | Mapping[str, int]) -> list[int]:
    """Return the number of frames in each observation key. One number applies to every key that it fits."""
    parts = subspaces(observation_space)
    if isinstance(frame_stack, int):
        depths = [frame_stack if can_be_stack(space, frame_stack) else 1 for space in parts.values()]
        misfits = [] if frame_stack in depths else list(parts.values())
    else:
        if not isinstance(observation_space, spaces.Dict):
            raise TypeError("frame_stack can be a dict only for Dict observations: pass an integer")
        for key in frame_stack:
            if key not in parts:
                hint = checks.suggestion(key, map(str, parts))
                raise ValueError(f"frame_stack names no observation key: {key!r}.{hint}")
        depths = [frame_stack.get(key, 1) for key in parts]
        misfits = [space for space, depth in zip(parts.values(), depths, strict=True) if not can_be_stack(space, depth)]
    if misfits:
        shapes = ", ".join(str(space.shape) for space in misfits)
        raise ValueError(
            f"frame_stack={frame_stack} does not fit observations of shape {shapes}. The buffer does not stack frames "
            "itself: wrap the env in VecFrameStack with that many frames, or leave frame_stack at 1."
        )
    return depths
