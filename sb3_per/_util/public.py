"""Marks what ``sb3_per`` exports."""

from typing import TypeVar

_T = TypeVar("_T")


def public(thing: _T) -> _T:
    """Saved models and pickles then name it as ``sb3_per.X``, so the private module it lives in may change."""
    thing.__module__ = "sb3_per"
    return thing
