"""Stand-ins for a model's methods, which stay out of its file. A stock model has no other place for our code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_EXCLUDED = "_excluded_save_params"


class _Exclusions:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.names: set[str] = set()

    def __call__(self) -> list[str]:
        return [*type(self._model)._excluded_save_params(self._model), _EXCLUDED, *self.names]


def put_stand_in(model: Any, name: str, stand_in: Callable[..., Any]) -> None:
    own = vars(model)
    if not isinstance(own.get(_EXCLUDED), _Exclusions):
        own[_EXCLUDED] = _Exclusions(model)
    own[_EXCLUDED].names.add(name)
    own[name] = stand_in


def remove_stand_in(model: Any, name: str) -> None:
    own = vars(model)
    exclusions = own.get(_EXCLUDED)
    if not isinstance(exclusions, _Exclusions) or name not in exclusions.names:
        return
    own.pop(name, None)
    exclusions.names.remove(name)
    if not exclusions.names:
        del own[_EXCLUDED]
