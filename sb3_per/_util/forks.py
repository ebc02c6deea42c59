"""Repairs in a forked child, which inherits every object but only one thread."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from types import MethodType

# Each object's method is held as a plain function, since a bound one would keep the object alive.
_REPAIRS: weakref.WeakKeyDictionary[object, Callable[..., None]] = weakref.WeakKeyDictionary()


def call_in_children(method: Callable[[], None]) -> None:
    """Call this bound method in every forked child, for as long as its object lives."""
    assert isinstance(method, MethodType)
    _REPAIRS[method.__self__] = method.__func__


def _repair() -> None:
    for owner, function in list(_REPAIRS.items()):
        function(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_repair)
