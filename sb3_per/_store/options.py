"""The buffer's keyword options: their defaults and their checks."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from gymnasium import spaces

from sb3_per._store.routing import StreamSettings, parse_streams
from sb3_per._store.schedule import Schedule, ScheduleLike
from sb3_per._util import checks


class Keywords(TypedDict, total=False):
    """What a caller may pass. ``SumTreeReplayBuffer`` documents each."""

    prioritization: Literal["uniform", "proportional", "rank", "lap"]
    alpha: ScheduleLike | None
    beta: ScheduleLike | None
    epsilon: float | None
    normalize_weights: Literal["batch", "buffer"] | None
    n_steps: int
    gamma: float | None
    one_step: bool
    frame_stack: int | Mapping[str, int]
    compress: bool
    directory: str | os.PathLike[str] | None
    rewarded_share: float | None
    reward_threshold: float
    streams: Sequence[str] | Mapping[str, Mapping[str, Any]] | None
    extras: Mapping[str, spaces.Space] | None
    seed: int | None


_DEFAULTS_BY_PRIORITIZATION: dict[str, dict[str, Any]] = {
    "uniform": {"alpha": 0.6, "beta": 0.0, "epsilon": 1e-6},
    "proportional": {"alpha": 0.6, "beta": (0.4, 1.0), "epsilon": 1e-6},
    "rank": {"alpha": 0.7, "beta": (0.5, 1.0), "epsilon": 1e-6},
    "lap": {"alpha": 0.4, "beta": 0.0, "epsilon": 1.0},
}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclasses.dataclass
class Options:
    """The keywords, checked and complete."""

    prioritization: str
    alpha: Schedule
    beta: Schedule
    epsilon: float
    normalize_weights: str | None
    n_steps: int
    gamma: float | None
    one_step: bool
    frame_stack: int | dict[str, int]
    compress: bool
    directory: str | None
    rewarded_share: float | None
    reward_threshold: float
    streams: StreamSettings
    extras: dict[str, spaces.Space]
    seed: int | None

    def keywords(self) -> dict[str, Any]:
        """What ``parse_options`` would turn into these options again."""
        return {**vars(self), "alpha": self.alpha.setting, "beta": self.beta.setting}


def parse_options(keywords: Mapping[str, Any], n_envs: int) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    for name in keywords:
        if name not in known:
            raise TypeError(f"the replay buffer has no option {name!r}.{checks.suggestion(name, known)}")
    get = keywords.get
    prioritization = checks.choice("prioritization", get("prioritization", "uniform"), (*_DEFAULTS_BY_PRIORITIZATION,))
    alpha, beta, epsilon = (
        default if get(name) is None else keywords[name]
        for name, default in _DEFAULTS_BY_PRIORITIZATION[prioritization].items()
    )
    epsilon = checks.number("epsilon", epsilon, 0, _LARGEST_FLOAT32)
    if prioritization == "lap" and epsilon == 0:
        raise ValueError("epsilon must be positive with prioritization='lap': it is the Huber loss's threshold")
    normalize_weights, share, seed = get("normalize_weights", "batch"), get("rewarded_share"), get("seed")
    if normalize_weights is not None:
        checks.choice("normalize_weights, unless None,", normalize_weights, ("batch", "buffer"))
    return Options(
        prioritization=prioritization,
        alpha=Schedule("alpha", alpha),
        beta=Schedule("beta", beta),
        epsilon=epsilon,
        normalize_weights=normalize_weights,
        n_steps=parse_n_steps(get("n_steps", 1)),
        gamma=parse_gamma(get("gamma")),
        one_step=checks.flag("one_step", get("one_step", False)),
        frame_stack=_parse_frame_stack(get("frame_stack", 1)),
        compress=checks.flag("compress", get("compress", False)),
        directory=parse_directory(get("directory")),
        rewarded_share=None if share is None else checks.number("rewarded_share", share, 0, 1),
        reward_threshold=checks.number("reward_threshold", get("reward_threshold", 0.1), 0, _LARGEST_FLOAT32),
        streams=parse_streams(get("streams"), n_envs),
        extras=_parse_extras(get("extras")),
        seed=None if seed is None else checks.integer("seed", seed, 0, 2**128),
    )


def parse_n_steps(value: Any) -> int:
    return checks.integer("n_steps", value, 1, checks.MAX_N_STEPS)


def parse_gamma(value: Any) -> float | None:
    return None if value is None else checks.number("gamma", value, 0, 1)


def parse_directory(value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"directory must be a path or None, got {value!r}")
    return os.path.abspath(os.path.expanduser(value))


def _parse_frame_stack(value: Any) -> int | dict[str, int]:
    if isinstance(value, Mapping):
        return {key: checks.integer(f"frame_stack[{key!r}]", value[key], 1, checks.MAX_FRAME_STACK) for key in value}
    return checks.integer("frame_stack", value, 1, checks.MAX_FRAME_STACK)


def _parse_extras(value: Any) -> dict[str, spaces.Space]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError(f"extras must be a dict from names to Gymnasium spaces, got {value!r}")
    return dict(value)
