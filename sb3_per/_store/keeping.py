"""Keeping streams: what the core's keepers need from Python."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping

import numpy as np

from sb3_per._core import Keeper, Transitions
from sb3_per._store.infos import Infos
from sb3_per._store.options import Blueprint
from sb3_per._store.reading import Episode, as_episode
from sb3_per._store.routing import LOST, StreamSettings
from sb3_per._util import checks
from sb3_per._util.warn import warn

_FAILURES_BEFORE_ERROR = 3


class Scorer:
    """Scores episodes with a stream's keep function, and counts its failures.

    It has no reference to the store, so that a store is freed as soon as it is dropped.
    """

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
    def _function(self) -> Callable[[Episode], float]:
        return self._blueprint.options.streams[self._name]["keep"]

    @property
    def is_lost(self) -> bool:
        """Whether the store came from a file, and has not been given the function again."""
        return self._function is LOST

    def check(self) -> None:
        """Refuse an add whose episodes could not be scored. The offers come after the add, when that is too late."""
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
    """Make a scorer for each stream that keeps episodes by a function."""
    return {name: Scorer(blueprint, name) for name in scored_by_function(blueprint.options.streams)}


def new_keepers(
    streams: StreamSettings, scorers: Mapping[str, Scorer], generator: np.random.BitGenerator, infos: Infos | None
) -> list[Keeper]:
    """Make the core's keeper of each keeping stream. All reservoirs share the ``generator``."""
    keepers = []
    for number, (name, settings) in enumerate(streams.items()):
        if "keep" not in settings:
            continue
        keeper = Keeper(
            number=number,
            score_of=scorers.get(name),
            bit_generator=generator if settings["keep"] == "reservoir" else None,
            infos=None if infos is None else infos.streams,
            pass_over=functools.partial(_warn_of_passing_over, name),
        )
        keepers.append(keeper)
    return keepers


def _warn_of_passing_over(name: str, error: Exception) -> None:
    # The message of a full disk says that nothing was added, which is not true of the step that ended the episode.
    cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
    warn(f"The keeping stream {name!r} passed over an episode. {type(error).__name__}: {cause}")


def scored_by_function(streams: StreamSettings) -> dict[str, object]:
    """Return the function, or ``LOST``, of each stream that keeps episodes by one."""
    keep_by_name = {name: settings["keep"] for name, settings in streams.items() if "keep" in settings}
    return {name: keep for name, keep in keep_by_name.items() if not isinstance(keep, str)}


def with_functions(streams: StreamSettings, keep: object) -> StreamSettings:
    """Return a copy of ``streams`` with the functions that ``load(keep=...)`` gives back."""
    if not isinstance(keep, Mapping) or not all(callable(function) for function in keep.values()):
        raise TypeError(f"keep must be a dict from the names of streams to functions, got {keep!r}")
    known = scored_by_function(streams)
    changed = dict(streams)
    for name, function in keep.items():
        if name not in known:
            hint = checks.suggestion(name, known) if known else ""
            raise ValueError(f"keep names {name!r}, which is no stream that was saved with a function.{hint}")
        changed[name] = streams[name] | {"keep": function}
    return changed
