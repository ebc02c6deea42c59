"""Attributes that are checked whenever they are assigned."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_UNSET = object()


class _Setting:
    """A descriptor that checks each assignment. It has no ``__get__``, so reading is as quick as for any attribute."""

    def __init__(self, check: Callable[[str, object], object], default: object, is_fixed: bool) -> None:
        self.check = check
        self.default = default
        self._is_fixed = is_fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, model: object, value: object) -> None:
        value = self.check(self._name, value)
        if self._is_fixed and _is_built(model) and value != vars(model)[self._name]:
            raise AttributeError(
                f"{self._name} shapes the network or the buffer, so it cannot be assigned: pass it to "
                f"{type(model).__name__}(), and give the new model this one's data with replay_buffer.add_from()"
            )
        vars(model)[self._name] = value


def _is_built(model: object) -> bool:
    return hasattr(model, "policy")


def setting(check: Callable[..., object], *, default: object = _UNSET, is_fixed: bool = False, **limits: object) -> Any:
    """Declare a checked attribute in the body of a model's class, where an annotation gives its type.

    :param check: is called as ``check(name, value, **limits)``, and returns the value to keep
    :param default: the value for a pickled model from before the setting existed
    :param is_fixed: whether the value must stay as it is once the model is built
    """
    return _Setting(functools.partial(check, **limits), default, is_fixed)


def check_settings(model: object) -> None:
    """Check every setting of a model whose attributes were put in place all at once, as loading does."""
    attributes = vars(model)
    for cls in type(model).__mro__:
        for name, declared in vars(cls).items():
            if isinstance(declared, _Setting):
                attributes[name] = declared.check(name, attributes.get(name, declared.default))


def names_of_settings(cls: type) -> list[str]:
    return [name for base in cls.__mro__ for name, declared in vars(base).items() if isinstance(declared, _Setting)]
