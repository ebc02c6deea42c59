"""Actors on the Ray cluster that the caller has joined. Placement, transport and finding dead nodes are Ray's."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future
from types import ModuleType

from sb3_per._actors.actor import Actor
from sb3_per._util.optional import require


def joined_ray() -> ModuleType:
    """Return the module ``ray``, or raise if this process has joined no cluster."""
    ray = require("ray", "ray")
    if not ray.is_initialized():  # Ray would start a cluster by itself
        raise RuntimeError("backend='ray' uses the cluster that you have joined: call ray.init(address=...) first")
    return ray


class _Hosted(Actor):
    """The actor as a node runs it. It stops when Ray cancels its task."""

    def __init__(self) -> None:
        context = require("ray", "ray").get_runtime_context()
        # An older Ray cannot tell a task that it is cancelled, so there the actor finishes its chunk.
        super().__init__(is_told_to_stop=getattr(context, "is_canceled", lambda: False))


class RayActor:
    """The ``ActorHandle`` of an actor on the cluster. ``options`` are for Ray's ``options()``."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._ray = joined_ray()
        # A restart by Ray would lose the briefing, and hide that the actor's episodes were cut.
        options = {"max_restarts": 0, **options}
        self._remote = self._ray.remote(_Hosted).options(**options).remote()
        self.placement: Future[bytes] = self._remote.__ray_ready__.remote().future()
        # Ray's references to the actor's last task of each kind
        self._playing: object = None
        self._closing: object = None

    def share(self, data: bytes) -> object:
        return self._ray.put(data)

    def play(self, *messages: object) -> Future[bytes]:
        # Ray fetches what has been shared only if it is an argument of its own.
        playing = self._remote.play.remote(*messages)
        self._playing = playing
        return playing.future()

    def has_died(self) -> bool:
        return False  # Ray fails a dead actor's future, so there is nothing more to ask

    def cause_of_death(self, error: BaseException | None) -> str:
        return f"Ray says: {error}"

    def ask_to_stop(self) -> None:
        if self._playing is not None:  # or else it has no env
            self._ray.cancel(self._playing, recursive=False)
            self._closing = self._remote.close.remote()

    def stop(self, patience: float) -> None:
        if self._closing is not None:
            with contextlib.suppress(Exception):
                self._ray.get(self._closing, timeout=patience)
        self._ray.kill(self._remote)
