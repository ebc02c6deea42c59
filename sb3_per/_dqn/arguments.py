"""The choices that our algorithms' constructors offer, and their errors for a keyword that belongs elsewhere."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

from sb3_per._store.options import OPTION_NAMES

PrioritySignal = Literal["td", "reducible"]

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


def explaining_misplaced(constructor: _Constructor) -> _Constructor:
    """Make a constructor say where an option of the buffer or of the policy goes.

    The constructor itself takes no ``**kwargs``, so that a type checker flags a misspelt keyword.
    """
    own_names = inspect.signature(constructor).parameters

    @functools.wraps(constructor)
    def checked(*args: Any, **kwargs: Any) -> None:
        for name, value in kwargs.items():
            if name not in own_names:
                _refuse_if_misplaced(name, value)
        constructor(*args, **kwargs)

    return cast(_Constructor, checked)


def _refuse_if_misplaced(name: str, value: object) -> None:
    if name in OPTION_NAMES:
        raise TypeError(f"{name} is an option of the buffer: pass replay_buffer_kwargs={{{name!r}: {value!r:.80}}}")
    if name == "dueling":
        raise TypeError(f"dueling is an option of the policy: pass policy_kwargs={{'dueling': {value!r}}}")
