"""Makes ``help()`` and ``inspect.signature`` show every option of a buffer class, with that class's defaults.

The constructors take the options as ``**options``, because a model fills in only those that the user has left out.
Type checkers and editors read them from ``Keywords``.
"""

from __future__ import annotations

import dataclasses
import inspect
import re
import typing
from collections.abc import Callable
from typing import ClassVar, Protocol, TypeVar

from sb3_per._store.options import Keywords, Options


class _HasDefaults(Protocol):
    _defaults: ClassVar[Keywords]  # those that differ from the store's


_Class = TypeVar("_Class", bound=type[_HasDefaults])


class SignatureWithOptions:
    """A class's ``__signature__``: that of its constructor, with each option in the place of ``**options``."""

    def __get__(self, instance: object, cls: type[_HasDefaults]) -> inspect.Signature | None:
        constructor = cls.__init__
        if instance is not None or not constructor.__module__.startswith("sb3_per."):
            return None  # a user's own constructor keeps its own signature

        _self, *parameters, _options = inspect.signature(constructor, eval_str=True).parameters.values()
        types = typing.get_type_hints(Keywords)
        for field in dataclasses.fields(Options):
            option = inspect.Parameter(
                field.name,
                kind=inspect.Parameter.KEYWORD_ONLY,
                default=cls._defaults.get(field.name, field.default),
                annotation=types[field.name],
            )
            parameters.append(option)
        return inspect.Signature(parameters)


def documents_parameters_of(base: type) -> Callable[[_Class], _Class]:
    """Return a decorator that appends the ``:param`` part of the base's docstring to that of a subclass."""

    def decorate(cls: _Class) -> _Class:
        if base.__doc__ is None or cls.__doc__ is None:  # under python -OO
            return cls
        text = inspect.cleandoc(base.__doc__)
        parameters = text[text.index(":param ") :]
        for name, default in cls._defaults.items():
            spelling = repr(default).replace("'", '"')
            parameters = re.sub(f"- ``{name}=.*?``", f"- ``{name}={spelling}``", parameters)
        cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\n{parameters}"
        return cls

    return decorate
