"""Warnings that point at the user's line."""

from __future__ import annotations

import inspect
import warnings

_LIBRARIES = ("sb3_per", "stable_baselines3", "sb3_contrib", "contextlib")


def warn(message: str) -> None:
    level, frame = 1, inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
