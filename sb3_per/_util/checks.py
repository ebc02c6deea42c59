"""Limits, and checks that turn what a caller passes into what the core takes.

Each check takes the argument's ``name`` for its message. It returns the value as a plain type, or raises
``TypeError`` or ``ValueError``.
"""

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
MAX_COUNT = 2**62  # of whatever has no limit of its own, so that a sum of two fits in an int64

_MOST_CHOICES_LISTED = 20


def integer(name: str, value: object, low: int, high: int) -> int:
    """Check a whole number from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be between {low:,} and {high:,}, got {value}")
    return int(value)


def size(name: str, value: object, most: int = MAX_CAPACITY, least: int = 1) -> int:
    """Check a count, which people also write as ``1e6``."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return integer(name, value, least, most)


def number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Check a finite number from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    try:
        result = float(value)
    except OverflowError:
        result = math.inf
    if not (math.isfinite(result) and low <= result <= high):
        raise ValueError(f"{name} must be {_range_in_words(low, high)}, got {value}")
    return result


def _range_in_words(low: float, high: float) -> str:
    if low == -math.inf:
        return "finite"
    if high == math.inf:
        return f"finite and at least {low:g}"
    return f"between {low:g} and {high:g}"


def flag(name: str, value: object) -> bool:
    """Check a boolean. The numbers 0 and 1 are refused."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def path(name: str, value: object) -> Path:
    """Check a path, and expand a leading ``~`` to the home folder."""
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a path, got {value!r}")
    return Path(os.path.expanduser(value))


def suggestion(word: object, known: Iterable[str]) -> str:
    """Write the end of a message about an unknown ``word``: the closest name, and the choices."""
    known = list(known)
    listed = ", ".join(repr(name) for name in known[:_MOST_CHOICES_LISTED])
    if len(known) > _MOST_CHOICES_LISTED:
        listed += ", ..."
    closest = difflib.get_close_matches(str(word), known, n=1)
    if closest:
        return f" Did you mean {closest[0]!r}? The choices are {listed}."
    return f" The choices are {listed}."


def choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    """Check a string that must be one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} cannot be {value!r}.{suggestion(value, choices)}")
    return value


def numeric_array(name: str, value: Any) -> np.ndarray:
    """Make an array of real numbers from an array, a list, or a tensor on any device."""
    try:
        if hasattr(value, "detach"):  # a tensor, which this layer knows without importing torch
            try:
                value = value.numpy(force=True)
            except TypeError:  # NumPy has no bfloat16
                value = value.float().numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a regular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        found = f"dtype {array.dtype}" if isinstance(value, np.ndarray) else f"{value!r:.80}"
        raise TypeError(f"{name} must be an array of real numbers, got {found}{_first_non_number(array)}")
    return array


def _first_non_number(array: np.ndarray) -> str:
    """Point at the culprit in an array of objects. In pandas, missing values and dates hide in long columns."""
    if array.dtype == object and array.ndim:
        for place, item in np.ndenumerate(array):
            if not isinstance(item, (numbers.Real, np.bool_)):
                return f", with {item!r:.40} in row {place[0]}"
    return ""


def column(name: str, value: object, dtype: DTypeLike) -> np.ndarray:
    """Copy an array of shape ``(B,)`` or ``(B, 1)`` into a flat one of ``dtype``."""
    array = numeric_array(name, value)
    if array.ndim > 2 or array.shape[1:] not in ((), (1,)):
        hint = ": sequences need mask=" if name == "errors" else ""
        raise ValueError(f"{name} must have shape (B,) or (B, 1), got {array.shape}{hint}")
    if np.dtype(dtype).kind == "i" and array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers, got dtype {array.dtype}")
    return np.array(array.reshape(-1), dtype, order="C")
