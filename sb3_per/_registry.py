"""Buffers and algorithms by name, from the entry points of all installed packages."""

from __future__ import annotations

from importlib.metadata import EntryPoint, entry_points
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per._util.checks import suggestion

BUFFERS = "sb3_per.buffers"
ALGORITHMS = "sb3_per.algorithms"


def registered(group: str) -> dict[str, EntryPoint]:
    """Imports none of them. Where two packages use one name, ours wins."""
    points = sorted(entry_points(group=group), key=lambda point: (point.name, point.module == "sb3_per"))
    return {point.name: point for point in points}


def get_buffer_class(name: str) -> type[ReplayBuffer]:
    """The class registered under ``name`` in the entry-point group ``sb3_per.buffers``."""
    return _load(BUFFERS, "buffer", name, ReplayBuffer)


def get_algorithm_class(name: str) -> type[BaseAlgorithm]:
    """The class registered under ``name`` in the entry-point group ``sb3_per.algorithms``."""
    return _load(ALGORITHMS, "algorithm", name, BaseAlgorithm)


def _load(group: str, kind: str, name: str, base: type) -> Any:
    points = registered(group)
    if not isinstance(name, str) or name not in points:
        raise ValueError(f"no {kind} is registered as {name!r}.{suggestion(name, points)}")
    try:
        loaded = points[name].load()
    except Exception as error:
        raise ImportError(f"the {kind} {name!r} ({points[name].value}) failed to load: {error!r}") from error
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise TypeError(f"the {kind} {name!r} ({points[name].value}) is not a subclass of SB3's {base.__name__}")
    return loaded
