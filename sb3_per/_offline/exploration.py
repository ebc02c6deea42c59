"""A model that has learned from a log does not start to play as if it knew nothing."""

from __future__ import annotations

import inspect

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import LinearSchedule

LEFT_OUT = "_sb3_per_left_out"  # a model's attribute: the defaults of the settings that its user did not give


def is_left_out(model: OffPolicyAlgorithm, name: str) -> bool:
    """Tell whether a setting still has the default that its user left it with.

    A stock model does not note what it was given, so there a value that equals the default counts as left out.
    """
    value = getattr(model, name)
    if LEFT_OUT in vars(model):
        return vars(model)[LEFT_OUT].get(name) == value
    for cls in type(model).__mro__:
        if "__init__" not in vars(cls):
            continue
        parameters = inspect.signature(vars(cls)["__init__"]).parameters
        if name in parameters and parameters[name].default is not None:
            return parameters[name].default == value
    return False


def end_exploration(model: OffPolicyAlgorithm) -> None:
    """Drop the warm-up of random actions and start at the final exploration rate, unless the user has set them."""
    if is_left_out(model, "learning_starts"):
        model.learning_starts = 0
    settings = vars(model)  # only a DQN and its kin have an exploration rate
    schedule = settings.get("exploration_schedule")
    if type(schedule) is not LinearSchedule:
        return
    initial = settings["exploration_initial_eps"]
    final = settings["exploration_final_eps"]
    fraction = settings["exploration_fraction"]
    is_replaced = vars(schedule) != vars(LinearSchedule(initial, final, fraction))
    if is_replaced or not (
        is_left_out(model, "exploration_initial_eps") and is_left_out(model, "exploration_fraction")
    ):
        return
    settings["exploration_initial_eps"] = min(initial, final)
    settings["exploration_schedule"] = LinearSchedule(min(initial, final), final, fraction)
