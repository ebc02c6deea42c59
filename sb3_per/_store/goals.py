"""The settings of hindsight replay, and their checks."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._store.layout import described
from sb3_per._util import checks

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
RELABELLED = "is_relabelled"
FUNCTIONS = ("compute_reward", "compute_terminated")
ASSIGNABLE = ("n_sampled_goal", "her_ratio", "goal_selection_strategy", *FUNCTIONS)
LOST = "function"  # stands for one that was given, but that a file could not hold

GoalFunction = Callable[[np.ndarray, np.ndarray, Any], Any]


def check_goal_space(space: Any, extras: Mapping[str, Any]) -> None:
    keys = list(space.spaces) if isinstance(space, spaces.Dict) else []
    if not {ACHIEVED, DESIRED} <= set(keys):
        raise ValueError(
            f"hindsight replay needs a Dict observation_space with the keys 'observation', {ACHIEVED!r} and "
            f"{DESIRED!r}, where any others may take the place of 'observation': got {keys or described(space)}"
        )
    if space[ACHIEVED].shape != space[DESIRED].shape:
        raise ValueError(
            f"{ACHIEVED} must have the shape of {DESIRED}, {space[DESIRED].shape}, got {space[ACHIEVED].shape}"
        )
    if RELABELLED in extras:
        raise ValueError(f"hindsight replay sets extras[{RELABELLED!r}] itself: give yours another name")


@dataclasses.dataclass
class Goals:
    copy_info_dict: bool
    n_sampled_goal: float = 4
    her_ratio: float = 0.8
    goal_selection_strategy: str = "future"
    compute_reward: Any = None
    compute_terminated: Any = None

    def assign(self, name: str, value: Any) -> None:
        if name == "n_sampled_goal":
            count = value if isinstance(value, float) and value == math.inf else checks.number(name, value)
            self.her_ratio = 1 - 1 / (count + 1)
        elif name == "her_ratio":
            value = checks.number(name, value, 0, 1)
            self.n_sampled_goal = math.inf if value == 1 else value / (1 - value)
        elif name == "goal_selection_strategy":
            text = value.name if isinstance(value, enum.Enum) else value
            value = checks.choice(name, text.lower() if isinstance(text, str) else text, ("future", "final", "episode"))
        elif not (value is None or callable(value) or (name == "compute_terminated" and str(value) == "success")):
            others = "None or 'success'" if name == "compute_terminated" else "or None"
            raise TypeError(f"{name} must be a function of (achieved, desired, infos), {others}: got {value!r}")
        setattr(self, name, value)

    def to_json(self) -> dict[str, Any]:
        settings = {name: LOST if callable(value) else value for name, value in vars(self).items()}
        return settings | {"n_sampled_goal": np.asarray(self.n_sampled_goal).item()}

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Goals:
        goals = cls(checks.flag("copy_info_dict", settings["copy_info_dict"]))
        for name in ASSIGNABLE:
            if name in FUNCTIONS and settings[name] == LOST:
                setattr(goals, name, LOST)
            else:
                goals.assign(name, settings[name])
        goals.n_sampled_goal = settings["n_sampled_goal"]  # her_ratio has rounded it
        return goals


@dataclasses.dataclass
class GoalEvidence:
    """What the stored steps have shown of whether the env ends at its goal."""

    examined: list[int]  # for each stream, the index from which on its steps have not been looked at
    has_ended_there: bool = False
    has_gone_on_there: bool = False

    @property
    def ends_at_goal(self) -> bool:
        return self.has_ended_there and not self.has_gone_on_there

    def restore(self, saved: Mapping[str, Any]) -> None:
        pairs = zip(self.examined, saved["examined"], strict=True)
        self.examined = [checks.integer("an index", index, 0, 2**62) for _, index in pairs]
        self.has_ended_there = checks.flag("a flag", saved["has_ended_there"])
        self.has_gone_on_there = checks.flag("a flag", saved["has_gone_on_there"])
