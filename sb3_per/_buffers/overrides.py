"""Lets a buffer see the batch that its subclass's ``sample`` returns."""

from __future__ import annotations

import weakref
from typing import Any


class AfterOverrides:
    """Stands for ``sample`` on a model's buffer whose class overrides that, since an override may replace the rewards.

    It is set on the instance, since a model's file may hold the whole class.
    """

    def __init__(self, buffer: object) -> None:
        self._buffer = weakref.ref(buffer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        buffer: Any = self._buffer()
        return buffer._link.draw(buffer, type(buffer).sample.__get__(buffer), *args, **kwargs)
