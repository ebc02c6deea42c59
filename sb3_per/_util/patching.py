"""Ways to make another library's code see other things, which leave nothing changed behind."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Overlay:
    """An object that reads like ``base``, except for the attributes that are ``replaced``."""

    def __init__(self, base: object, **replaced: object) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def with_globals(function: Callable[..., Any], **replaced: object) -> Callable[..., Any]:
    """Make a twin of ``function`` with a private copy of its globals, in which some names mean something else."""
    used_globals = _names_in(function.__code__) & function.__globals__.keys()
    unused = replaced.keys() - used_globals
    if unused:
        raise RuntimeError(
            f"{function.__module__}.{function.__qualname__} no longer uses {' or '.join(sorted(unused))}: "
            "this sb3-per does not know that version of it, so upgrade sb3-per"
        )
    twin = types.FunctionType(
        function.__code__,
        globals=function.__globals__ | replaced,
        name=function.__name__,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _names_in(code: types.CodeType) -> set[str]:
    """Collect the globals and attributes that some code uses, in its generator expressions too."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _names_in(constant)
    return names


class temporarily:
    """A context manager that gives ``owner`` these attributes for the length of a ``with`` block."""

    def __init__(self, owner: object, /, **attributes: object) -> None:
        self._namespace = vars(owner)
        self._attributes = attributes

    def __enter__(self) -> None:
        self._before = [(name, self._namespace.get(name, _ABSENT)) for name in self._attributes]
        self._namespace.update(self._attributes)

    def __exit__(self, *_: object) -> None:
        for name, value in self._before:
            if value is _ABSENT:
                del self._namespace[name]
            else:
                self._namespace[name] = value
