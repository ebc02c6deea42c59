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
_SMALLEST_PICTURE = 32
NESTING_ADVICE = ": wrap the env in sb3_per.FlattenNesting, and use 'MultiInputPolicy'"


class RowError(ValueError):
    """A bad value. The message leaves out its ``row``, since only the caller knows what that stands for."""

    row = 0

    @classmethod
    def at(cls, is_bad: np.ndarray, message: str) -> RowError:
        error = cls(message)
        error.row = first_row(is_bad)
        return error


class LossyCastError(RowError):
    """A field's dtype cannot hold a value that it was given."""


def first_row(is_marked: np.ndarray) -> int:
    return int(np.unravel_index(is_marked.argmax(), is_marked.shape or (1,))[0])


def build_layout(observation_space: Any, action_space: Any, extras: Mapping[str, Any]) -> Layout:
    observations = []
    for key, space in subspaces(observation_space).items():
        shape, dtype = _array_of("observation_space" if key is None else f"observation_space[{key!r}]", space)
        shape = (1,) if isinstance(space, spaces.Discrete) else shape
        observations.append(_field(shape, dtype, _conform_observation, truncates=isinstance(space, spaces.Box)))
    shape, dtype = _array_of("action_space", action_space)
    dtype = np.dtype(np.float32) if dtype == np.float64 else dtype
    columns = [_field((math.prod(shape),), dtype, _conform_action, truncates=isinstance(action_space, spaces.Box))]
    columns += [_field(*_array_of(f"extras[{name!r}]", space), _conform) for name, space in extras.items()]
    return Layout(
        tuple(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else None,
        tuple(observations),
        tuple(columns),
        reward=_field((), np.float32, _or_one_for_all(_conform)),
        done=_field((), np.bool_, _or_one_for_all(_conform_flag)),
        error=_field((), np.float64, _conform),
    )


def described(space: Any) -> str:
    """For a message. The ``repr`` of a deeply nested space would exhaust the stack."""
    if isinstance(space, spaces.Space) and not isinstance(space, _ARRAY_SPACES):
        return f"a {type(space).__name__} space"
    return repr(space)


def subspaces(space: Any) -> dict[Any, Any]:
    """A Dict space's parts by key; any other space under the key ``None``."""
    if not isinstance(space, spaces.Dict):
        return {None: space}
    if not space.spaces or not all(isinstance(key, (str, int)) for key in space.spaces):
        raise ValueError(f"a Dict observation_space needs at least one key, and strings as keys, got {list(space)}")
    return dict(space.spaces)


def range_of(space: Any) -> tuple[Any, Any]:
    """The lowest and the highest value."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1


def _array_of(name: str, space: Any) -> tuple[tuple[int, ...], np.dtype]:
    if not isinstance(space, _ARRAY_SPACES):
        is_nested = name.startswith("observation") and isinstance(space, (spaces.Dict, spaces.Tuple))
        advice = f". Observations can be nested only as one Dict of those{NESTING_ADVICE}" if is_nested else ""
        raise TypeError(
            f"{name} must be a Box, Discrete, MultiDiscrete or MultiBinary space, got {described(space)}{advice}"
        )
    shape, dtype = tuple(map(int, space.shape or ())), np.dtype(space.dtype)
    if dtype.itemsize > 8 or not dtype.isnative:
        raise TypeError(f"{name} has the dtype {dtype}, which torch cannot hold")
    checks.integer(f"the size of {name} in bytes", math.prod(shape) * dtype.itemsize, 0, checks.MAX_FIELD_BYTES)
    return shape, dtype


def _field(shape: tuple[int, ...], dtype: DTypeLike, conform: Callable[..., np.ndarray], **how: bool) -> Field:
    return Field(shape, dtype, functools.partial(conform, shape, np.dtype(dtype), **how))


def _conform(
    shape: tuple[int, ...], dtype: np.dtype, value: Any, rows: int, name: str, hint: str = "", truncates: bool = False
) -> np.ndarray:
    """Unlike NumPy's assignment this never broadcasts, which would hide a wrong shape."""
    array = checks.numeric_array(name, value)
    accepted = [(rows, *shape), *([(rows,), (rows, 1)] if math.prod(shape) == 1 else [])]
    if array.shape not in accepted and not (rows == 1 and (1, *array.shape) in accepted):
        raise ValueError(f"{name} must have shape {(rows, *shape)}, got {array.shape}{hint}")
    array = array.reshape(rows, *shape)
    return array if array.dtype == dtype else cast(array, dtype, name, truncates)


def cast(given: np.ndarray, dtype: np.dtype, name: str, truncates: bool) -> np.ndarray:
    """Unlike NumPy's cast this makes up no integer.

    :param truncates: whether a fraction may be cut off, which SB3's algorithms rely on for a Box of integers
    """
    with np.errstate(over="ignore", invalid="ignore"):
        array = given.astype(dtype, copy=False)
    if dtype.kind in ("iu" if truncates else "iub") and not np.can_cast(given.dtype, dtype):
        is_lost = array != (np.trunc(given) if truncates and given.dtype.kind == "f" else given)
        if np.count_nonzero(is_lost):
            raise LossyCastError.at(
                is_lost,
                f"{name} has the value {given[is_lost][0]}, which its space's {dtype} cannot hold: "
                "correct the value, or declare a space that holds it",
            )
    return array


def _or_one_for_all(conform: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """SB3's buffer lets one number serve all envs."""

    def conform_or_repeat(shape: tuple[int, ...], dtype: np.dtype, value: Any, rows: int, name: str) -> np.ndarray:
        array = checks.numeric_array(name, value)
        return conform(shape, dtype, np.repeat(array, rows) if array.ndim == 0 else array, rows, name)

    return conform_or_repeat


def flags(value: Any, rows: int, name: str) -> np.ndarray:
    return _conform_flag((), np.dtype(np.bool_), value, rows, name)


def _conform_observation(
    shape: tuple[int, ...], dtype: np.dtype, value: Any, rows: int, name: str, truncates: bool
) -> np.ndarray:
    array, hint = checks.numeric_array(name, value), ""
    if array.shape[1:] != shape and array.shape[:1] == (rows,) and array.size:
        # SB3 hands over what VecNormalize saw, without the wrappers outside it.
        if array.ndim == 4 and (array.shape[3], *array.shape[1:3]) == shape:
            hint = (
                ". If the env has VecNormalize, SB3 has added VecTransposeImage outside it: "
                "put that inside, as in VecNormalize(VecTransposeImage(env))"
            )
        elif rows * math.prod(shape) % array.size == 0:
            hint = (
                ". If the env has VecNormalize inside VecFrameStack, SB3 hands over observations from before the "
                "stacking: put VecFrameStack, and for images VecTransposeImage, inside VecNormalize"
            )
    return _conform(shape, dtype, array, rows, name, hint, truncates)


def _conform_action(
    shape: tuple[int, ...], dtype: np.dtype, value: Any, rows: int, name: str, truncates: bool
) -> np.ndarray:
    array = checks.numeric_array(name, value)
    if array.size == rows * shape[0] and (rows == 1 or array.shape[:1] == (rows,)):
        array = array.reshape(rows, *shape)  # SB3 stores actions flat
    return _conform(shape, dtype, array, rows, name, "", truncates)


def _conform_flag(shape: tuple[int, ...], dtype: np.dtype, value: Any, rows: int, name: str) -> np.ndarray:
    array = checks.numeric_array(name, value)
    if array.dtype != dtype and (is_other := (array != 0) & (array != 1)).any():
        raise RowError.at(is_other, f"{name} must hold only booleans, or 0 and 1")
    return _conform(shape, dtype, array.astype(dtype, copy=False), rows, name)


def can_be_stack(space: spaces.Space, depth: int) -> bool:
    shape = space.shape or ()
    if len(shape) == 3 and space.dtype == np.uint8:
        # One grey or colour picture is no stack, even if its height happens to divide.
        for channels, *sides in (shape, shape[::-1]):
            if channels in (1, 3) and min(sides) >= _SMALLEST_PICTURE:
                return channels % depth == 0
    return depth == 1 or any(size and size % depth == 0 for size in shape)


def stack_depths(observation_space: spaces.Space, frame_stack: int | Mapping[str, int]) -> list[int]:
    """The number of frames in each observation key."""
    parts = subspaces(observation_space)
    if isinstance(frame_stack, int):
        depths = [frame_stack if can_be_stack(space, frame_stack) else 1 for space in parts.values()]
        misfits = [] if frame_stack in depths else list(parts.values())
    else:
        if not isinstance(observation_space, spaces.Dict):
            raise TypeError("frame_stack can be a dict only for Dict observations: pass an integer")
        for key in frame_stack:
            if key not in parts:
                raise ValueError(
                    f"frame_stack names no observation key: {key!r}.{checks.suggestion(key, map(str, parts))}"
                )
        depths = [frame_stack.get(key, 1) for key in parts]
        misfits = [space for space, depth in zip(parts.values(), depths, strict=True) if not can_be_stack(space, depth)]
    if misfits:
        raise ValueError(
            f"frame_stack={frame_stack} does not fit observations of shape "
            f"{', '.join(str(space.shape) for space in misfits)}. The buffer does not stack frames itself: "
            "wrap the env in VecFrameStack with that many frames, or leave frame_stack at 1."
        )
    return depths
