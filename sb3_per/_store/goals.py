"""The settings of hindsight replay, and their checks."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

import numpy as np
from gymnasium import spaces

from sb3_per._store.hints import Json
from sb3_per._store.layout import described
from sb3_per._util import checks

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
RELABELLED = "is_relabelled"
FUNCTIONS = ("compute_reward", "compute_terminated")
ASSIGNABLE = ("n_sampled_goal", "her_ratio", "goal_selection_strategy", *FUNCTIONS)
LOST = "function"  # stands for a function that was given, but that a file could not hold

GoalStrategy = Literal["future", "final", "episode"]
# Takes a batch of achieved goals, one of desired goals and one of infos, and returns a number for each row.
GoalFunction = Callable[[np.ndarray, np.ndarray, Any], Any]


def check_goal_space(space: spaces.Space, extras: Mapping[str, spaces.Space]) -> None:
    """Refuse observations that have no goals, and extras that hindsight would overwrite."""
    keys = list(space.spaces) if isinstance(space, spaces.Dict) else []
    if not isinstance(space, spaces.Dict) or ACHIEVED not in keys or DESIRED not in keys:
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
    """The settings of hindsight replay. ``n_sampled_goal`` and ``her_ratio`` say the same, so each sets the other."""

    copy_info_dict: bool
    n_sampled_goal: float = 4
    her_ratio: float = 0.8
    goal_selection_strategy: str = "future"
    compute_reward: Any = None  # a GoalFunction, None or LOST
    compute_terminated: Any = None  # the same, or "success"

    def assign(self, name: str, value: object) -> None:
        """Check and set one of ``ASSIGNABLE``."""
        if name == "n_sampled_goal":
            is_infinite = isinstance(value, float) and value == math.inf
            count = math.inf if is_infinite else checks.number(name, value)
            self.her_ratio = 1 - 1 / (count + 1)
        elif name == "her_ratio":
            value = checks.number(name, value, 0, 1)
            self.n_sampled_goal = math.inf if value == 1 else value / (1 - value)
        elif name == "goal_selection_strategy":
            value = _checked_strategy(name, value)
        else:
            _check_function(name, value)
        setattr(self, name, value)

    def to_json(self) -> Json:
        """Return the settings for a file's header, with ``LOST`` for each function."""
        settings = {name: LOST if callable(value) else value for name, value in vars(self).items()}
        settings["n_sampled_goal"] = np.asarray(self.n_sampled_goal).item()  # it may be one of NumPy's numbers
        return settings

    @classmethod
    def from_json(cls, settings: Json) -> Goals:
        """Check and take what ``to_json`` returned."""
        goals = cls(checks.flag("copy_info_dict", settings["copy_info_dict"]))
        for name in ASSIGNABLE:
            if name in FUNCTIONS and settings[name] == LOST:
                setattr(goals, name, LOST)
            else:
                goals.assign(name, settings[name])
        goals.n_sampled_goal = settings["n_sampled_goal"]  # her_ratio has rounded it
        return goals


def _checked_strategy(name: str, value: object) -> str:
    """Check a strategy, which may be a member of SB3's enum, or its name in any letter case."""
    if isinstance(value, enum.Enum):
        value = value.name
    if isinstance(value, str):
        value = value.lower()
    return checks.choice(name, value, get_args(GoalStrategy))


def _check_function(name: str, value: object) -> None:
    takes_success = name == "compute_terminated"
    if value is None or callable(value) or (takes_success and str(value) == "success"):
        return
    others = "None or 'success'" if takes_success else "or None"
    raise TypeError(f"{name} must be a function of (achieved, desired, infos), {others}: got {value!r}")


@dataclasses.dataclass
class GoalEvidence:
    """What the stored steps have shown of whether the env ends at its goal."""

    examined: list[int]  # for each stream, the index from which on its steps have not been looked at
    has_ended_there: bool = False
    has_gone_on_there: bool = False

    @property
    def ends_at_goal(self) -> bool:
        return self.has_ended_there and not self.has_gone_on_there

    def restore(self, saved: Json) -> None:
        """Check and take the fields as a file's header has them."""
        if len(saved["examined"]) != len(self.examined):
            raise ValueError("the evidence about goals does not have one index for each stream")
        self.examined = [checks.integer("an index", index, 0, checks.MAX_COUNT) for index in saved["examined"]]
        self.has_ended_there = checks.flag("a flag", saved["has_ended_there"])
        self.has_gone_on_there = checks.flag("a flag", saved["has_gone_on_there"])
