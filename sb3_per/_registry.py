"""Buffers and algorithms by name, from the entry points of all installed packages."""

from __future__ import annotations

from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per._util.checks import suggestion

BUFFERS = "sb3_per.buffers"
ALGORITHMS = "sb3_per.algorithms"

_Base = TypeVar("_Base")


def registered(group: str) -> dict[str, EntryPoint]:
    """Return a group's entry points by name, without importing any. Where two packages use one name, ours wins."""
    ours_last = sorted(entry_points(group=group), key=lambda point: (point.name, point.module == "sb3_per"))
    return {point.name: point for point in ours_last}


def get_buffer_class(name: str) -> type[ReplayBuffer]:
    """Return the class that is registered under ``name`` in the entry-point group ``sb3_per.buffers``.

    ```python
    from sb3_per import PrioritizedReplayBuffer, get_buffer_class

    assert get_buffer_class("prioritized") is PrioritizedReplayBuffer
    ```

    :param name: ``"prioritized"``, ``"multi-step"``, ``"frame-stack"``, ``"reward-balanced"``, ``"multi-stream"``,
        ``"hindsight"``, or one that another package has registered
    """
    return _load(BUFFERS, "buffer", name, ReplayBuffer)


def get_algorithm_class(name: str) -> type[BaseAlgorithm]:
    """Return the class that is registered under ``name`` in the entry-point group ``sb3_per.algorithms``.

    ```python
    from sb3_per import Rainbow, get_algorithm_class

    assert get_algorithm_class("rainbow") is Rainbow
    ```

    :param name: ``"per-dqn"``, ``"dqfd"``, ``"rainbow"``, or one that another package has registered
    """
    return _load(ALGORITHMS, "algorithm", name, BaseAlgorithm)  # type: ignore[type-abstract]


def _load(group: str, kind: str, name: str, base: type[_Base]) -> type[_Base]:
    points = registered(group)
    if not isinstance(name, str) or name not in points:
        raise ValueError(f"no {kind} is registered as {name!r}.{suggestion(name, points)}")
    point = points[name]
    try:
        loaded = point.load()
    except Exception as error:
        raise ImportError(f"the {kind} {name!r} ({point.value}) failed to load: {error!r}") from error
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise TypeError(f"the {kind} {name!r} ({point.value}) is not a subclass of SB3's {base.__name__}")
    return loaded
