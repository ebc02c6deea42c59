"""Lets a buffer see the batch that its subclass's ``sample`` returns."""

from __future__ import annotations

import weakref
from typing import Any


class AfterOverrides:
    """Stands in for a subclass's ``sample``, so that a batch is served after the override has replaced its rewards.

    The stand-in is an attribute of the buffer and not of its class, since a model's file may hold the whole class.
    """

    def __init__(self, buffer: object) -> None:
        self._buffer = weakref.ref(buffer)

    def __call__(self, *args: object, **kwargs: object) -> object:
        buffer: Any = self._buffer()
        override = type(buffer).sample.__get__(buffer)  # buffer.sample would be this stand-in again
        return buffer._link.draw(buffer, override, *args, **kwargs)
