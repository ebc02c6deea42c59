"""Refusing observations to which their space would give another meaning."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from sb3_per._datasets.doubts import Doubts, Kind, naming_rows
from sb3_per._datasets.frames import Frames
from sb3_per._store.layout import RowError, first_row, range_of

_NOT_FINITE = Kind("Fill the gaps, unless your network expects them.")


def checked_frames(source: Frames, rows: slice, doubts: Doubts) -> np.ndarray:
    """Read some rows of observations, and check them."""
    with naming_rows(range(rows.start, rows.stop)):
        frames = source.read(rows)
        if not isinstance(source.space, spaces.Box):
            _check_within_space(source, frames)
        elif source.array.dtype.kind == "f" and source.dtype.kind != "f":
            _check_whole_numbers(source, source.array[rows], source.space)
        elif source.array.dtype == np.uint8 and source.dtype.kind == "f":
            _check_not_bytes(source, frames, source.space)
    if source.dtype.kind == "f":
        is_finite = np.isfinite(frames)
        if not is_finite.all():
            row = rows.start + first_row(~is_finite)
            doubts.note(_NOT_FINITE, f"In row {row}, {source.name} has a NaN or an infinity.")
    return frames


def _check_within_space(source: Frames, frames: np.ndarray) -> None:
    low, high = range_of(source.space)
    is_outside = (frames < low) | (frames > high)
    if is_outside.any():
        message = f"{source.name} has a value outside {source.space}: correct the value, or the space"
        raise RowError.at(is_outside, message)


def _check_whole_numbers(source: Frames, given: np.ndarray, space: spaces.Box) -> None:
    """Check floats that are given for a Box of integers."""
    is_image = given.ndim > 2 and space.high.min(initial=255) == 255
    if is_image and given.max(initial=0) == 1:
        raise RowError.at(
            given > 0,
            f"{source.name} has images from 0 to 1, but its space has them up to 255: multiply by 255, and round. "
            f"If the env gives these values, pass them as {source.dtype}",
        )
    is_fraction = given % 1 != 0
    if is_fraction.any():
        raise RowError.at(
            is_fraction,
            f"{source.name} has a fraction, which its space's {source.dtype} cannot hold: round the values, and first "
            "multiply them by 255 if they are images from 0 to 1",
        )


def _check_not_bytes(source: Frames, frames: np.ndarray, space: spaces.Box) -> None:
    """Check bytes that are given for a Box of floats."""
    if frames.ndim > 2 and space.high.max(initial=0) <= 1 and frames.max(initial=0) > 1:
        message = f"{source.name} has images of bytes, but its space has floats up to 1: scale them as the env does"
        raise RowError.at(frames > 1, message)
