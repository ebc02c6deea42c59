"""Limits, and checks that turn what a caller passes into what the core takes."""

from __future__ import annotations

import difflib
import math
import numbers
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

MAX_CAPACITY = 2**31 - 1
MAX_ACTOR = 9_999
MAX_ENVS = 50_000
MAX_N_STEPS = 10_000
MAX_FRAME_STACK = 1_024
MAX_SHIFT = 1_024
MAX_BATCH_SIZE = 2**24
MAX_SEQUENCE_LENGTH = 100_000
MAX_STREAMS = 4_096
MAX_FIELD_BYTES = 2**28


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be between {low:,} and {high:,}, got {value}")
    return int(value)


def size(name: str, value: Any, most: int = MAX_CAPACITY, least: int = 1) -> int:
    """A count, which people also write as ``1e6``."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return integer(name, value, least, most)


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    try:
        result = float(value)
    except OverflowError:
        result = math.inf
    if not (math.isfinite(result) and low <= result <= high):
        bounds = f"finite and at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} must be {'finite' if low == -math.inf else bounds}, got {value}")
    return result


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def path(name: str, value: Any) -> Path:
    """A leading ``~`` is expanded to the home folder."""
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a path, got {value!r}")
    return Path(os.path.expanduser(value))


def suggestion(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = list(known)
    close = difflib.get_close_matches(str(word), known, n=1)
    listed = ", ".join(map(repr, known[:20])) + (", ..." if len(known) > 20 else "")
    return (f" Did you mean {close[0]!r}?" if close else "") + f" The choices are {listed}."


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} cannot be {value!r}.{suggestion(value, choices)}")
    return value


def numeric_array(name: str, value: Any) -> np.ndarray:
    """An array of real numbers, from an array, a list or a tensor on any device."""
    try:
        if hasattr(value, "detach"):
            try:
                value = value.numpy(force=True)
            except TypeError:  # NumPy has no bfloat16
                value = value.float().numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a regular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        found = f"dtype {array.dtype}" if isinstance(value, np.ndarray) else f"{value!r:.80}"
        if array.dtype == object and array.ndim:  # as from pandas, whose missing values and dates hide in long columns
            for place, one in np.ndenumerate(array):
                if not isinstance(one, (numbers.Real, np.bool_)):
                    found += f", with {one!r:.40} in row {place[0]}"
                    break
        raise TypeError(f"{name} must be an array of real numbers, got {found}")
    return array


def column(name: str, value: Any, dtype: DTypeLike) -> np.ndarray:
    """A flat array from one of shape ``(B,)`` or ``(B, 1)``."""
    array = numeric_array(name, value)
    if array.ndim > 2 or array.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} must have shape (B,) or (B, 1), got {array.shape}" + ": sequences need mask=" * (name == "errors")
        )
    if np.dtype(dtype).kind == "i" and array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers, got dtype {array.dtype}")
    return np.array(array.reshape(-1), dtype, order="C")
