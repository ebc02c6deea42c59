"""One call of the training loop, as those who have joined it see it."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stable_baselines3.common.callbacks import BaseCallback

Step = dict[str, Any]  # the callbacks' new locals, with at least infos, dones and rewards


class Phase(enum.Enum):
    """What the loop is doing. The listeners are called as it enters one of those marked "announced"."""

    BUSY = enum.auto()  # storing a step or training: the model and its buffer need not agree
    BETWEEN_ROLLOUTS = enum.auto()  # announced: the callbacks have heard of all so far, and of nothing to come
    ACTING = enum.auto()  # choosing an action, or telling the callbacks that a rollout starts or ends
    DRAWN = enum.auto()  # announced: an action has been chosen, and the env has not heard of it
    STEPPING = enum.auto()  # the env plays it
    CALLBACKS = enum.auto()  # a step has been counted, and is stored after the callbacks
    STOPPED = enum.auto()  # announced: a callback has ended training at such a step
    ENDED = enum.auto()  # announced: training has reached its end


class Source(enum.Enum):
    """Where the loop's steps come from."""

    ENV = enum.auto()
    ACTORS = enum.auto()
    STORED_DATA = enum.auto()


class Position(NamedTuple):
    """How far a rollout has come."""

    steps: int = 0
    episodes: int = 0
    is_started: bool = False  # whether the callbacks have heard of it


class Interruption(NamedTuple):
    """A rollout that a resumed run must finish. ``step`` has what is known of the step that was under way, if any."""

    position: Position
    step: Step


@dataclasses.dataclass(eq=False)
class Run:
    model: Any
    callback: BaseCallback  # the root of all
    source: Source
    phase: Phase = Phase.BUSY
    step: Step = dataclasses.field(default_factory=dict)  # the one under way, in the model's own env
    interruption: Interruption | None = None
    listeners: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    def announce(self, phase: Phase) -> None:
        self.phase = phase
        for listener in self.listeners:
            listener()


# What joins a loop. Its context lasts from after the callbacks' start until the loop ends, however it ends.
Member = Callable[[Run], contextlib.AbstractContextManager[Any]]

_RUNS: dict[int, Run] = {}  # by the id of the model


def run_of(model: object) -> Run | None:
    """None unless the model is in our loop now."""
    return _RUNS.get(id(model))


@contextlib.contextmanager
def running(run: Run) -> Iterator[None]:
    """A callback may start another loop, as for pretraining. The outer one is busy meanwhile."""
    outer = run_of(run.model)
    outer_phase = Phase.BUSY if outer is None else outer.phase
    try:
        if outer is not None:
            outer.phase = Phase.BUSY
        _RUNS[id(run.model)] = run
        yield
    finally:
        if outer is None:
            _RUNS.pop(id(run.model), None)
        else:
            _RUNS[id(run.model)] = outer
            outer.phase = outer_phase
