"""Ways to make another library's code see other things, which leave nothing changed behind."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Overlay:
    """``base``, with some attributes replaced."""

    def __init__(self, base: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def with_globals(function: Any, **replaced: Any) -> Callable[..., Any]:
    """The same code, bound to a private copy of its globals in which some names mean something else."""
    if unknown := replaced.keys() - (names_in(function) & function.__globals__.keys()):
        raise RuntimeError(
            f"{function.__module__}.{function.__qualname__} no longer uses {' or '.join(sorted(unknown))}: "
            "this sb3-per does not know that version of it, so upgrade sb3-per"
        )
    namespace = {**function.__globals__, **replaced}
    twin = types.FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def names_in(function: Any) -> set[str]:
    """The globals and attributes that a function uses, in its generator expressions too."""
    code = getattr(function, "__code__", function)
    return set(code.co_names).union(*map(names_in, code.co_consts)) if isinstance(code, types.CodeType) else set()


class temporarily:
    """Gives ``owner`` these attributes for the length of a ``with`` block."""

    def __init__(self, owner: object, /, **attributes: Any) -> None:
        self._own, self._attributes = vars(owner), attributes

    def __enter__(self) -> None:
        self._before = [(name, self._own.get(name, _ABSENT)) for name in self._attributes]
        self._own.update(self._attributes)

    def __exit__(self, *_: object) -> None:
        for name, value in self._before:
            if value is _ABSENT:
                del self._own[name]
            else:
                self._own[name] = value
