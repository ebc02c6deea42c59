"""Streams: their sizes and shares, and which one a step goes to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_per._core import Source
from sb3_per._util import checks

StreamSettings = dict[str, dict[str, Any]]

DEFAULT_STREAM = "default"
LOST = object()  # stands for a stream's keep function that a file could not hold
_SKIP = -1
_SHARE_TOLERANCE = 1e-6


def parse_streams(streams: Any, n_envs: int) -> StreamSettings:
    """The ``streams`` option, checked, as ``{name: {the keys that were given}}``."""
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
    shares = [settings["share"] for settings in parsed.values() if "share" in settings]
    if sum(shares) > 1 + _SHARE_TOLERANCE or (len(shares) == len(parsed) and sum(shares) < 1 - _SHARE_TOLERANCE):
        raise ValueError(
            f"the shares of streams must add up to 1, or to less if a stream has none, got {sum(shares):g}"
        )
    return parsed


def _parse_stream(label: str, settings: Any, n_envs: int) -> dict[str, Any]:
    if not (settings is None or isinstance(settings, Mapping)):
        raise TypeError(f"{label} must be a dict with any of 'share', 'size', 'envs' and 'keep', got {settings!r}")
    parsed: dict[str, Any] = {}
    for key, value in (settings or {}).items():
        checks.choice(f"a key of {label}", key, ("share", "size", "envs", "keep"))
        if value is None:
            continue
        if key == "share":
            parsed[key] = checks.number(f"{label}['share']", value, 0, 1)
        elif key == "size":
            parsed[key] = checks.size(f"{label}['size']", value)
        elif key == "keep":
            is_function, name = callable(value) or value is LOST, f"{label}['keep'], unless it is a function,"
            parsed[key] = value if is_function else checks.choice(name, value, ("reservoir", "best"))
        elif isinstance(value, (list, tuple, range)) or (isinstance(value, np.ndarray) and value.ndim == 1):
            name = f"with n_envs={n_envs}, each of {label}['envs']"
            parsed[key] = [checks.integer(name, env, 0, n_envs - 1) for env in value]
        else:
            raise TypeError(f"{label}['envs'] must be a list of env numbers, got {value!r}")
    if "keep" in parsed and ("size" not in parsed or parsed.get("envs")):
        raise ValueError(f"{label} has 'keep', so it needs a 'size', and takes no steps from 'envs'")
    return parsed


def capacities(streams: StreamSettings, buffer_size: int) -> list[int]:
    """Streams without a size split ``buffer_size``; the first of them take what does not divide."""
    splitting = [name for name, settings in streams.items() if "size" not in settings]
    each, left_over = divmod(buffer_size, max(len(splitting), 1))
    split = {name: max(each + (place < left_over), 1) for place, name in enumerate(splitting)}
    return [settings.get("size") or split[name] for name, settings in streams.items()]


def shares(streams: StreamSettings) -> list[float]:
    given = [settings["share"] for settings in streams.values() if "share" in settings]
    rest = max(1 - sum(given), 0.0) / max(len(streams) - len(given), 1)
    return [settings.get("share", rest) for settings in streams.values()]


def source_of(actor: Any) -> int:
    """The core's name for an actor's steps."""
    actor = checks.integer("actor", actor, 0, checks.MAX_ACTOR)
    return Source.BULK_LOADS - actor if actor else Source.ROLLOUTS


class Router:
    """Turns names, infos and env numbers into stream numbers."""

    def __init__(self, streams: StreamSettings, n_envs: int) -> None:
        self.names = list(streams)
        self._numbers = {name: number for number, name in enumerate(streams)}
        self.keeping = {name for name, settings in streams.items() if "keep" in settings}
        self.takers = [name for name in streams if name not in self.keeping]
        candidates = [name for name in self.takers if len(self.takers) == 1 or "size" not in streams[name]]
        self.fallback = self._numbers[candidates[0]] if len(candidates) == 1 else None
        listed = {env: self._numbers[name] for name, settings in streams.items() for env in settings.get("envs", ())}
        self._by_env = [listed.get(env, self.fallback) for env in range(n_envs)]
        # Where unnamed steps go: one number for all envs, or one each.
        self.usual: Any = self._by_env[0] if len(set(self._by_env)) == 1 else self._by_env
        if None in self._by_env:
            self.usual = None

    def number(self, name: Any, argument: str = "stream") -> int:
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be the name of a stream, got {name!r}")
        if name not in self._numbers:
            raise ValueError(f"{argument} names no stream: {name!r}.{checks.suggestion(name, self.names)}")
        return self._numbers[name]

    def target(self, name: Any, argument: str = "stream") -> int:
        """The number of a stream that is to take steps."""
        number = self.number(name, argument)
        if name in self.keeping:
            raise ValueError(
                f"{argument} names the keeping stream {name!r}, which takes no steps of its own: "
                f"add them to another, such as {self.takers[0]!r}, whose episodes it is offered"
            )
        return number

    def for_bulk(self, stream: Any) -> int:
        if stream is None and len(self.takers) > 1:
            raise ValueError(
                f"with several streams, pass stream= to say where to load.{checks.suggestion('', self.takers)}"
            )
        return self.target(self.takers[0] if stream is None else stream)

    def for_actor(self, actor: int, name: Any) -> int:
        """As for an env of that number. ``name`` is the one in the step's info."""
        if name is not None:
            return self.target(name, "info['replay_stream']")
        if (usual := self._by_env[actor] if actor < len(self._by_env) else self.fallback) is None:
            raise ValueError(
                f"no stream takes the steps of actor {actor}: set info['replay_stream'], list the actor in a stream's "
                "'envs', or give every stream but one a 'size'"
            )
        return usual

    def for_envs(self, stream: Any, names: list[Any] | None, mask: np.ndarray | None) -> list[Any]:
        """One stream number per env, or -1 where the mask is false. ``names`` are those in the infos."""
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
