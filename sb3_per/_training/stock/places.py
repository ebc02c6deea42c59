"""Reading off the call stack what a model's training loop, SB3's or ours, is doing."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

from sb3_per._training.feeds import EnvFeed, OfflineFeed
from sb3_per._training.loop import Loop

LOOPS = ("learn", "collect_rollouts")


class Place(NamedTuple):
    loop: FrameType  # the innermost call of one of LOOPS
    callee: str  # the function that it has called, if any
    is_entering: bool  # whether that has done nothing yet

    def variables(self) -> Mapping[str, Any]:
        """The loop's, by SB3's names."""
        own = dict(self.loop.f_locals)  # from Python 3.13 on it is a proxy, whose keys are no set
        if not isinstance(loop := own["self"], Loop):
            return own
        counts = {"num_collected_steps": own.get("steps"), "num_collected_episodes": own.get("episodes")}
        return {**own, **getattr(loop.feed, "locals", {}), **counts, "callback": loop.callback}

    def is_offline(self) -> bool:
        return isinstance(loop := self.loop.f_locals["self"], Loop) and isinstance(loop.feed, OfflineFeed)

    def plays_own_env(self) -> bool:
        return not isinstance(loop := self.loop.f_locals["self"], Loop) or isinstance(loop.feed, EnvFeed)


def is_loop_of(model: object, frame: FrameType) -> bool:
    if frame.f_code.co_name not in LOOPS or model is None:
        return False
    owner = frame.f_locals.get("self")
    return (owner.model if isinstance(owner, Loop) else owner) is model


def place_of(model: object, frame: FrameType | None = None, is_entering: bool = False) -> Place | None:
    """None if the model is not learning. ``is_entering`` says that ``frame`` has only just been called."""
    callee, innermost = "", (frame := frame or sys._getframe())
    while frame is not None:
        if is_loop_of(model, frame):
            return Place(frame, callee, is_entering and innermost.f_back is frame)
        callee, frame = frame.f_code.co_name, frame.f_back
    return None
