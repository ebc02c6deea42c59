"""One call of the training loop, as the members that have joined it see it."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

# The variables of one step, by SB3's names, for the callbacks' locals. A played step has infos, dones and rewards.
Step = dict[str, Any]


class Phase(enum.Enum):
    """What the loop is doing. The run's listeners are called when it enters a phase that is marked "announced"."""

    BUSY = enum.auto()  # storing a step or training, so the model and its buffer need not agree
    BETWEEN_ROLLOUTS = enum.auto()  # announced: the callbacks have heard of all so far, and of nothing to come
    ACTING = enum.auto()  # choosing an action, or telling the callbacks that a rollout starts or ends
    DRAWN = enum.auto()  # announced: an action has been chosen, and the env has not heard of it
    STEPPING = enum.auto()  # the env is playing that action
    CALLBACKS = enum.auto()  # the step has been counted, and is stored once the callbacks have seen it
    STOPPED = enum.auto()  # announced: a callback has ended training, at a step that is counted but not stored
    ENDED = enum.auto()  # announced: training has reached its total of timesteps


class Source(enum.Enum):
    """Where the loop's steps come from."""

    ENV = enum.auto()
    ACTORS = enum.auto()
    STORED_DATA = enum.auto()


class Position(NamedTuple):
    """How far a rollout has come."""

    steps: int = 0
    episodes: int = 0
    is_started: bool = False  # whether the callbacks have heard of the rollout's start


class Interruption(NamedTuple):
    """A rollout that a resumed run must finish."""

    position: Position
    step: Step  # what is known of the step that was under way; empty if there was none

    @property
    def is_played(self) -> bool:
        """Whether the env had already played that step."""
        return "dones" in self.step


@dataclasses.dataclass(eq=False)
class Run:
    """The state that a running loop shares with its members."""

    model: OffPolicyAlgorithm
    callback: BaseCallback  # the root of all callbacks
    source: Source
    phase: Phase = Phase.BUSY
    step: Step = dataclasses.field(default_factory=dict)  # the step that is under way in the model's own env
    interruption: Interruption | None = None  # a member sets it, and the loop then finishes that rollout first
    listeners: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    def announce(self, phase: Phase) -> None:
        """Enter a phase, and call the listeners."""
        self.phase = phase
        for listener in self.listeners:
            listener()

    def has_interrupted_step(self) -> bool:
        """Return whether a step from before the resume is still to be finished."""
        return self.interruption is not None and bool(self.interruption.step)


# What joins a loop. Its context lasts from after the callbacks' start until the loop ends, however it ends.
Member = Callable[[Run], contextlib.AbstractContextManager[object]]

_RUNS: dict[int, Run] = {}  # by the id of the model


def run_of(model: object) -> Run | None:
    """Return the model's run, or None if the model is not in our loop now."""
    return _RUNS.get(id(model))


@contextlib.contextmanager
def running(run: Run) -> Iterator[None]:
    """Make ``run`` the one that ``run_of`` finds, for the length of a ``with`` block.

    A callback may start a second loop for the same model, as for pretraining. The outer run is busy meanwhile.
    """
    key = id(run.model)
    outer = _RUNS.get(key)
    outer_phase = Phase.BUSY if outer is None else outer.phase
    try:
        if outer is not None:
            outer.phase = Phase.BUSY
        _RUNS[key] = run
        yield
    finally:
        if outer is None:
            _RUNS.pop(key, None)
        else:
            _RUNS[key] = outer
            outer.phase = outer_phase
