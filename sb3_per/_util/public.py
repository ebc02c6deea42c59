"""Marks what ``sb3_per`` exports, and what saved files name."""

import inspect
from typing import TypeVar

_T = TypeVar("_T")


def public(thing: _T) -> _T:
    """Saved models and pickles then name it as ``sb3_per.X``, so the private module it lives in may change."""
    if inspect.isclass(thing) and inspect.get_annotations(thing):
        # Annotations that are still text would be looked up in the wrong module.
        thing.__annotations__ = inspect.get_annotations(thing, eval_str=True)
    thing.__module__ = "sb3_per"
    return thing
