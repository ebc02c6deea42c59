"""Replaces a method on one model, since a stock model has no other place for our code.

A stand-in is an attribute of the instance. SB3's ``save`` would pickle it, so it is also listed as excluded.
"""

from __future__ import annotations

from collections.abc import Callable

from stable_baselines3.common.base_class import BaseAlgorithm

_EXCLUDED = "_excluded_save_params"


class _Exclusions:
    """The stand-in for ``_excluded_save_params``. It adds itself and all other stand-ins to the class's list."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self._model = model
        self.names: set[str] = set()

    def __call__(self) -> list[str]:
        of_the_class = type(self._model)._excluded_save_params(self._model)
        return [*of_the_class, _EXCLUDED, *self.names]


def put_stand_in(model: BaseAlgorithm, name: str, stand_in: Callable[..., object]) -> None:
    """Let ``stand_in`` be called in place of the model's method ``name``."""
    attributes = vars(model)
    if not isinstance(attributes.get(_EXCLUDED), _Exclusions):
        attributes[_EXCLUDED] = _Exclusions(model)
    attributes[_EXCLUDED].names.add(name)
    attributes[name] = stand_in


def remove_stand_in(model: BaseAlgorithm, name: str) -> None:
    """Give the model its method ``name`` back, if that has a stand-in."""
    attributes = vars(model)
    exclusions = attributes.get(_EXCLUDED)
    if not isinstance(exclusions, _Exclusions) or name not in exclusions.names:
        return
    attributes.pop(name, None)
    exclusions.names.remove(name)
    if not exclusions.names:
        del attributes[_EXCLUDED]
