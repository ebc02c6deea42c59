"""Attributes that are checked whenever they are assigned."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_UNSET = object()


class _Setting:
    """It has no ``__get__``, so reading one is as quick as reading any attribute."""

    def __init__(self, check: Callable[[str, Any], Any], default: Any, is_fixed: bool) -> None:
        self.check = check
        self.default = default
        self._is_fixed = is_fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, owner: Any, value: Any) -> None:
        value = self.check(self._name, value)
        if self._is_fixed and hasattr(owner, "policy") and value != vars(owner)[self._name]:
            raise AttributeError(
                f"{self._name} shapes the network or the buffer, so it cannot be assigned: pass it to "
                f"{type(owner).__name__}(), and give the new model this one's data with replay_buffer.add_from()"
            )
        vars(owner)[self._name] = value


def setting(check: Callable[..., Any], *, default: Any = _UNSET, is_fixed: bool = False, **limits: Any) -> Any:
    """For the body of a model's class.

    :param default: for a pickled model from before the setting existed
    :param is_fixed: whether it must stay as it is once the model is built
    """
    return _Setting(functools.partial(check, **limits), default, is_fixed)


def check_settings(owner: object) -> None:
    """For a model whose attributes were put in place all at once, as loading does."""
    own = vars(owner)
    for cls in type(owner).__mro__:
        for name, declared in vars(cls).items():
            if isinstance(declared, _Setting):
                own[name] = declared.check(name, own.get(name, declared.default))
