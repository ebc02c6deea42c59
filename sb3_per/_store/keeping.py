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


def new_keepers(blueprint: Blueprint, generator: np.random.BitGenerator, infos: Infos | None) -> list[Keeper]:
    """None of them refers to the store, which can then be freed, with its files, as soon as it is dropped."""
    return [
        Keeper(
            number,
            None if isinstance(settings["keep"], str) else functools.partial(_score, blueprint, name),
            generator if settings["keep"] == "reservoir" else None,
            None if infos is None else infos.streams,
            functools.partial(_pass_over, name),
        )
        for number, (name, settings) in enumerate(blueprint.options.streams.items())
        if "keep" in settings
    ]


def _score(blueprint: Blueprint, name: str, steps: Transitions, ending: int) -> float | None:
    function = blueprint.options.streams[name]["keep"]
    return None if function is LOST else float(function(as_episode(blueprint, steps, ending)))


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
