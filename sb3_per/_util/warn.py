"""Warnings that point at the user's line."""

from __future__ import annotations

import inspect
import warnings
from types import FrameType

_LIBRARIES = ("sb3_per", "stable_baselines3", "sb3_contrib", "contextlib")


def warn(message: str) -> None:
    """Give a ``UserWarning`` at the nearest caller that is neither our code nor SB3's."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and _package_of(frame) in _LIBRARIES:
        level += 1
        frame = frame.f_back
    warnings.warn(message, stacklevel=level)


def _package_of(frame: FrameType) -> str:
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0]
