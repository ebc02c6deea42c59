"""The buffer's keyword options: their defaults and their checks."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, get_args

import numpy as np
from gymnasium import spaces

from sb3_per._store.goals import Goals
from sb3_per._store.routing import StreamSettings, parse_streams
from sb3_per._store.schedule import Schedule, ScheduleLike
from sb3_per._util import checks

PrioritizationName = Literal["uniform", "proportional", "rank", "lap"]
WeightNormalization = Literal["batch", "buffer"]


class Keywords(TypedDict, total=False):
    """What a caller may pass. ``SumTreeReplayBuffer`` documents each."""

    prioritization: PrioritizationName
    alpha: ScheduleLike | None
    beta: ScheduleLike | None
    epsilon: float | None
    priority_cap: float | None
    normalize_weights: WeightNormalization | None
    n_steps: int
    gamma: float | None
    one_step: bool
    frame_stack: int | Mapping[str, int]
    compress: bool
    directory: str | os.PathLike[str] | None
    random_shift: int
    rewarded_share: float | None
    reward_threshold: float
    # A stricter type for a stream's settings would refuse a correct dict that is first assigned to a variable.
    streams: Sequence[str] | Mapping[str, Mapping[str, Any]] | None
    extras: Mapping[str, spaces.Space] | None
    seed: int | None


_DEFAULTS_BY_PRIORITIZATION: dict[PrioritizationName, dict[str, ScheduleLike]] = {
    "uniform": {"alpha": 0.6, "beta": 0.0, "epsilon": 1e-6},
    "proportional": {"alpha": 0.6, "beta": (0.4, 1.0), "epsilon": 1e-6},
    "rank": {"alpha": 0.7, "beta": (0.5, 1.0), "epsilon": 1e-6},
    "lap": {"alpha": 0.4, "beta": 0.0, "epsilon": 1.0},
}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

_Parser = Callable[[str, object], object]  # takes an option's name and what was given, and returns what is kept


def _parse_directory(name: str, value: object) -> str:
    return os.path.abspath(checks.path(name, value))


def _parse_frame_stack(name: str, value: object) -> int | dict[str, int]:
    if isinstance(value, Mapping):
        return {key: checks.integer(f"{name}[{key!r}]", value[key], 1, checks.MAX_FRAME_STACK) for key in value}
    return checks.integer(name, value, 1, checks.MAX_FRAME_STACK)


def _parse_extras(name: str, value: object) -> dict[str, spaces.Space]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a dict from names to Gymnasium spaces, got {value!r}")
    return dict(value)


def _already_parsed(name: str, value: object) -> object:
    return value


def _positive(name: str, value: object) -> float:
    number = checks.number(name, value, -math.inf)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return number


def _number(low: float, high: float) -> _Parser:
    return functools.partial(checks.number, low=low, high=high)


def _integer(low: int, high: int) -> _Parser:
    return functools.partial(checks.integer, low=low, high=high)


def _one_of(literal: object) -> _Parser:
    return functools.partial(checks.choice, choices=get_args(literal))


def _option(default: object, parse: _Parser, *, may_be_none: bool = False) -> Any:
    """Declare a field of ``Options``, with the default of its keyword and the function that checks that."""
    return dataclasses.field(default=default, metadata={"parse": parse, "may_be_none": may_be_none})


@dataclasses.dataclass
class Options:
    """The keywords, checked and complete. Each field has its default and its check."""

    prioritization: PrioritizationName = _option("uniform", _one_of(PrioritizationName))
    alpha: Schedule = _option(None, Schedule)
    beta: Schedule = _option(None, Schedule)
    epsilon: float = _option(None, _number(0, _LARGEST_FLOAT32))
    priority_cap: float | None = _option(None, _positive, may_be_none=True)
    normalize_weights: WeightNormalization | None = _option("batch", _one_of(WeightNormalization), may_be_none=True)
    n_steps: int = _option(1, _integer(1, checks.MAX_N_STEPS))
    gamma: float | None = _option(None, _number(0, 1), may_be_none=True)
    one_step: bool = _option(False, checks.flag)
    frame_stack: int | dict[str, int] = _option(1, _parse_frame_stack)
    compress: bool = _option(False, checks.flag)
    directory: str | None = _option(None, _parse_directory, may_be_none=True)
    random_shift: int = _option(0, _integer(0, checks.MAX_SHIFT))
    rewarded_share: float | None = _option(None, _number(0, 1), may_be_none=True)
    reward_threshold: float = _option(0.1, _number(0, _LARGEST_FLOAT32))
    streams: StreamSettings = _option(None, _already_parsed)  # by parse_options, which knows n_envs
    extras: dict[str, spaces.Space] = _option(None, _parse_extras)
    seed: int | None = _option(None, _integer(0, 2**128), may_be_none=True)

    def keywords(self) -> dict[str, Any]:
        """Return the keywords that ``parse_options`` would turn into these options again."""
        return {**vars(self), "alpha": self.alpha.setting, "beta": self.beta.setting}


_FIELDS = {field.name: field for field in dataclasses.fields(Options)}
OPTION_NAMES = tuple(_FIELDS)


def parse_option(name: str, value: object) -> Any:
    """Check one keyword, and return it as the field of that name holds it."""
    metadata = _FIELDS[name].metadata
    if value is None and metadata["may_be_none"]:
        return None
    return metadata["parse"](name, value)


def parse_options(keywords: Mapping[str, object], n_envs: int) -> Options:
    """Check a caller's keywords, and fill in the defaults of those that are missing."""
    for name in keywords:
        if name not in _FIELDS:
            raise TypeError(f"the replay buffer has no option {name!r}.{checks.suggestion(name, _FIELDS)}")
    values = {name: keywords.get(name, field.default) for name, field in _FIELDS.items()}
    prioritization = parse_option("prioritization", values["prioritization"])
    for name, default in _DEFAULTS_BY_PRIORITIZATION[prioritization].items():
        if values[name] is None:
            values[name] = default
    values["streams"] = parse_streams(values["streams"], n_envs)
    options = Options(**{name: parse_option(name, value) for name, value in values.items()})
    if options.prioritization == "lap" and options.epsilon == 0:
        raise ValueError("epsilon must be positive with prioritization='lap': it is the Huber loss's threshold")
    return options


@dataclasses.dataclass
class Blueprint:
    """All that it takes to build an empty store."""

    buffer_size: int  # what the streams without a size split
    observation_space: spaces.Space
    action_space: spaces.Space
    n_envs: int
    handle_timeout_termination: bool
    options: Options
    goals: Goals | None = None  # with hindsight
    has_assigned_shares: bool = False  # which have replaced those that the streams were declared with

    @functools.cached_property
    def stream_names(self) -> list[str]:
        """The streams' names, by their numbers."""
        return list(self.options.streams)
