"""A model that has learned from a log does not start to play as if it knew nothing."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

LEFT_OUT = "_sb3_per_left_out"  # a model's attribute: the defaults of the settings that its user did not give
_SETTINGS = ("exploration_initial_eps", "exploration_fraction", "learning_starts")


def note_left_out(model: Any, given: Collection[str]) -> None:
    vars(model)[LEFT_OUT] = {name: getattr(model, name) for name in _SETTINGS if name not in given}


def _is_default(model: Any, name: str) -> bool:
    """A stock model does not note what it was given, so a value that equals the default counts as left out."""
    if LEFT_OUT in vars(model):
        return vars(model)[LEFT_OUT].get(name) == getattr(model, name)
    for cls in type(model).__mro__:
        parameter = inspect.signature(vars(cls).get("__init__", lambda: None)).parameters.get(name)
        if parameter is not None:
            return parameter.default == getattr(model, name)
    return False


def end_exploration(model: Any) -> None:
    """No warm-up of random actions, and the final exploration rate, unless the user has chosen otherwise."""
    if _is_default(model, "learning_starts"):
        model.learning_starts = 0
    schedule = getattr(model, "exploration_schedule", None)
    if type(schedule) is not LinearSchedule:
        return
    own = LinearSchedule(model.exploration_initial_eps, model.exploration_final_eps, model.exploration_fraction)
    is_default = _is_default(model, "exploration_initial_eps") and _is_default(model, "exploration_fraction")
    if is_default and vars(schedule) == vars(own):
        final = min(model.exploration_initial_eps, model.exploration_final_eps)
        model.exploration_initial_eps = final
        model.exploration_schedule = LinearSchedule(final, model.exploration_final_eps, model.exploration_fraction)
