"""Streams: their sizes and shares, and which one a step goes to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_per._core import Source
from sb3_per._util import checks

# By each stream's name, those of "share", "size", "envs" and "keep" that were given.
StreamSettings = dict[str, dict[str, Any]]

DEFAULT_STREAM = "default"
LOST = object()  # stands for a stream's keep function that a file could not hold
_SKIP = -1
_SHARE_TOLERANCE = 1e-6


def parse_streams(streams: object, n_envs: int) -> StreamSettings:
    """Check the ``streams`` option, which is a list of names or a dict of settings by name."""
    if streams is None:
        return {DEFAULT_STREAM: {}}
    if not isinstance(streams, (Mapping, list, tuple)):
        raise TypeError(f"streams must be a list of names or a dict by name, got {streams!r}")
    checks.integer("the number of streams", len(streams), 1, checks.MAX_STREAMS)
    if not all(isinstance(name, str) and name for name in streams):
        raise TypeError(f"the names of streams must be non-empty strings, got {list(streams)!r:.200}")
    if len(set(streams)) < len(streams):
        raise ValueError(f"the names of streams must differ, got {list(streams)!r:.200}")
    given = streams if isinstance(streams, Mapping) else dict.fromkeys(streams)
    parsed = {name: _parse_stream(f"streams[{name!r}]", settings, n_envs) for name, settings in given.items()}

    if all("keep" in settings for settings in parsed.values()):
        raise ValueError("streams with 'keep' only copy the episodes of others, so add a stream without it")
    envs = [env for settings in parsed.values() for env in settings.get("envs", ())]
    if len(set(envs)) < len(envs):
        raise ValueError("streams list an env more than once in their 'envs'")
    given_shares = _given_shares(parsed)
    total = sum(given_shares)
    all_have_shares = len(given_shares) == len(parsed)
    if total > 1 + _SHARE_TOLERANCE or (all_have_shares and total < 1 - _SHARE_TOLERANCE):
        raise ValueError(f"the shares of streams must add up to 1, or to less if a stream has none, got {total:g}")
    return parsed


def _parse_stream(label: str, settings: object, n_envs: int) -> dict[str, Any]:
    """Check the settings of one stream, which messages call ``label``."""
    if settings is None:
        return {}
    if not isinstance(settings, Mapping):
        raise TypeError(f"{label} must be a dict with any of 'share', 'size', 'envs' and 'keep', got {settings!r}")
    parsed: dict[str, Any] = {}
    for key, value in settings.items():
        checks.choice(f"a key of {label}", key, ("share", "size", "envs", "keep"))
        if value is None:
            continue
        if key == "share":
            parsed[key] = checks.number(f"{label}['share']", value, 0, 1)
        elif key == "size":
            parsed[key] = checks.size(f"{label}['size']", value)
        elif key == "keep":
            parsed[key] = _parse_keep(f"{label}['keep']", value)
        else:
            parsed[key] = _parse_envs(f"{label}['envs']", value, n_envs)
    if "keep" in parsed and ("size" not in parsed or parsed.get("envs")):
        raise ValueError(f"{label} has 'keep', so it needs a 'size', and takes no steps from 'envs'")
    return parsed


def _parse_keep(name: str, value: object) -> object:
    if callable(value) or value is LOST:
        return value
    return checks.choice(f"{name}, unless it is a function,", value, ("reservoir", "best"))


def _parse_envs(name: str, value: object, n_envs: int) -> list[int]:
    if isinstance(value, (list, tuple, range)) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return [checks.integer(f"with n_envs={n_envs}, each of {name}", env, 0, n_envs - 1) for env in value]
    raise TypeError(f"{name} must be a list of env numbers, got {value!r}")


def capacities(streams: StreamSettings, buffer_size: int) -> list[int]:
    """Return each stream's capacity. Those without a size split ``buffer_size``, and the first take the remainder."""
    sizes = {name: settings.get("size", 0) for name, settings in streams.items()}
    splitting = [name for name, size in sizes.items() if not size]
    for place, name in enumerate(splitting):
        size, remainder = divmod(buffer_size, len(splitting))
        if place < remainder:
            size += 1
        sizes[name] = max(size, 1)
    return list(sizes.values())


def _given_shares(streams: StreamSettings) -> list[float]:
    return [settings["share"] for settings in streams.values() if "share" in settings]


def shares(streams: StreamSettings) -> list[float]:
    """Return each stream's share of a batch. Those without one split the rest."""
    given = _given_shares(streams)
    rest = max(1 - sum(given), 0.0)
    n_without = len(streams) - len(given)
    default = rest / max(n_without, 1)
    return [settings.get("share", default) for settings in streams.values()]


def source_of(actor: object) -> int:
    """Return the core's number for the source of an actor's steps."""
    actor = checks.integer("actor", actor, 0, checks.MAX_ACTOR)
    if actor == 0:
        return Source.ROLLOUTS
    return Source.BULK_LOADS - actor


class Router:
    """Turns names, infos and env numbers into stream numbers.

    :ivar keeping: the names of the keeping streams
    :ivar takers: the names of the others, which take steps
    :ivar fallback: the stream of an env that no stream lists, or None if several could be meant
    :ivar usual: where steps go that name no stream: one number for all envs, one for each, or None if any has none
    """

    def __init__(self, streams: StreamSettings, n_envs: int) -> None:
        self.names = list(streams)
        self._numbers = {name: number for number, name in enumerate(streams)}
        self.keeping = {name for name, settings in streams.items() if "keep" in settings}
        self.takers = [name for name in streams if name not in self.keeping]
        candidates = self.takers
        if len(candidates) > 1:
            candidates = [name for name in self.takers if "size" not in streams[name]]
        self.fallback = self._numbers[candidates[0]] if len(candidates) == 1 else None

        listed: dict[int, int] = {}
        for number, settings in enumerate(streams.values()):
            listed |= dict.fromkeys(settings.get("envs", ()), number)
        self._by_env = [listed.get(env, self.fallback) for env in range(n_envs)]
        numbers = [number for number in self._by_env if number is not None]
        self.usual: int | list[int] | None = None
        if len(numbers) == n_envs:
            self.usual = numbers[0] if len(set(numbers)) == 1 else numbers

    def number(self, name: object, argument: str = "stream") -> int:
        """Return the number of the stream with this name. A message calls the name ``argument``."""
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be the name of a stream, got {name!r}")
        if name not in self._numbers:
            raise ValueError(f"{argument} names no stream: {name!r}.{checks.suggestion(name, self.names)}")
        return self._numbers[name]

    def target(self, name: object, argument: str = "stream") -> int:
        """Return the number of a stream that is to take steps, which a keeping stream does not."""
        number = self.number(name, argument)
        if name in self.keeping:
            raise ValueError(
                f"{argument} names the keeping stream {name!r}, which takes no steps of its own: "
                f"add them to another, such as {self.takers[0]!r}, whose episodes it is offered"
            )
        return number

    def for_bulk(self, stream: object) -> int:
        """Return the stream that a load goes to. It must be named unless only one takes steps."""
        if stream is not None:
            return self.target(stream)
        if len(self.takers) > 1:
            choices = checks.suggestion("", self.takers)
            raise ValueError(f"with several streams, pass stream= to say where to load.{choices}")
        return self.target(self.takers[0])

    def for_actor(self, actor: int, name: object) -> int:
        """Return the stream of an actor's step, as for an env of that number. ``name`` is that in the step's info."""
        if name is not None:
            return self.target(name, "info['replay_stream']")
        usual = self._by_env[actor] if actor < len(self._by_env) else self.fallback
        if usual is None:
            raise ValueError(
                f"no stream takes the steps of actor {actor}: set info['replay_stream'], list the actor in a stream's "
                "'envs', or give every stream but one a 'size'"
            )
        return usual

    def for_envs(self, stream: object, names: list[object] | None, mask: np.ndarray | None) -> list[int]:
        """Return the stream of each env's step, or -1 where the mask is false.

        :param stream: the argument of ``add``, which comes first: one name, one for each env, or None
        :param names: those in the infos
        """
        n_envs = len(self._by_env)
        argument = "infos[i]['replay_stream']"
        if stream is not None:
            argument = "stream"
            names = list(stream) if isinstance(stream, (list, tuple)) else [stream] * n_envs
            if len(names) != n_envs:
                raise ValueError(f"stream must be one name, or one per env, {n_envs}: got {len(names)}")
        targets = []
        for env, (name, usual) in enumerate(zip(names or [None] * n_envs, self._by_env, strict=True)):
            if mask is not None and not mask[env]:
                targets.append(_SKIP)
            elif name is not None:
                targets.append(self.target(name, argument))
            elif usual is not None:
                targets.append(usual)
            else:
                raise ValueError(
                    f"no stream takes the step of env {env}: pass stream= to add(), set infos[{env}]['replay_stream'], "
                    "list the env in a stream's 'envs', or give every stream but one a 'size'"
                )
        return targets
