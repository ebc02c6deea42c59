"""Keeping streams: what the core's keepers need from Python."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_per._core import Keeper, Transitions
from sb3_per._store.infos import Infos
from sb3_per._store.options import Blueprint
from sb3_per._store.reading import as_episode
from sb3_per._store.routing import LOST, StreamSettings
from sb3_per._util import checks
from sb3_per._util.warn import warn

_FAILURES_BEFORE_ERROR = 3


class Scorer:
    """Asks a stream's keep function. It does not refer to the store, which is then freed as soon as it is dropped."""

    def __init__(self, blueprint: Blueprint, name: str) -> None:
        self._blueprint = blueprint
        self._name = name
        self._has_worked = False
        self._failures = 0
        self._last_failure = ""

    def __call__(self, steps: Transitions, ending: int) -> float:
        episode = as_episode(self._blueprint, steps, ending)
        try:
            score = float(self._function(episode))
        except Exception as error:
            self._failures += 1
            self._last_failure = f"{type(error).__name__}: {error}"
            raise
        self._has_worked = True
        return score

    @property
    def _function(self) -> Any:
        return self._blueprint.options.streams[self._name]["keep"]

    @property
    def is_lost(self) -> bool:
        return self._function is LOST

    def check(self) -> None:
        """Call before an add. The offers come after it, when it is too late to refuse."""
        if self.is_lost:
            raise ValueError(
                f"the stream {self._name!r} keeps episodes by a function, which the buffer's file could not hold, so "
                f"nothing can be added yet. Give it again with load(path, keep={{{self._name!r}: function}}), "
                "or load the buffer into a model that has it in replay_buffer_kwargs"
            )
        if not self._has_worked and self._failures >= _FAILURES_BEFORE_ERROR:
            self._failures = 0
            raise ValueError(
                f"the keep function of the stream {self._name!r} has failed for every episode so far. It must take "
                f"an Episode and return a number. {self._last_failure}"
            )


def new_scorers(blueprint: Blueprint) -> dict[str, Scorer]:
    return {name: Scorer(blueprint, name) for name in scored_by_function(blueprint.options.streams)}


def new_keepers(
    streams: StreamSettings, scorers: Mapping[str, Scorer], generator: np.random.BitGenerator, infos: Infos | None
) -> list[Keeper]:
    return [
        Keeper(
            number,
            scorers.get(name),
            generator if settings["keep"] == "reservoir" else None,
            None if infos is None else infos.streams,
            functools.partial(_pass_over, name),
        )
        for number, (name, settings) in enumerate(streams.items())
        if "keep" in settings
    ]


def _pass_over(name: str, error: Exception) -> None:
    # The message of a full disk says that nothing was added, which is not true of the step that ended the episode.
    cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
    warn(f"The keeping stream {name!r} passed over an episode. {type(error).__name__}: {cause}")


def scored_by_function(streams: StreamSettings) -> dict[str, Any]:
    """The function of each stream that has one, or ``LOST``."""
    return {name: one["keep"] for name, one in streams.items() if not isinstance(one.get("keep", ""), str)}


def with_functions(streams: StreamSettings, keep: Any) -> StreamSettings:
    if not (isinstance(keep, Mapping) and all(map(callable, keep.values()))):
        raise TypeError(f"keep must be a dict from the names of streams to functions, got {keep!r}")
    for name in keep.keys() - (known := scored_by_function(streams)).keys():
        hint = checks.suggestion(name, known) if known else ""
        raise ValueError(f"keep names {name!r}, which is no stream that was saved with a function.{hint}")
    return streams | {name: {**streams[name], "keep": function} for name, function in keep.items()}
