"""What a back end must do for the team."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Protocol


class ActorHandle(Protocol):
    """The learner's hold on one actor. Making a handle starts the actor."""

    @property
    def placement(self) -> Future[bytes] | None:
        """A future that is done when the actor has a node to run on, or None if it need not wait for one."""

    def share(self, data: bytes) -> object:
        """Return what to hand to any actor's ``play`` in place of ``data``, so that all can use one copy."""

    def play(self, *messages: object) -> Future[bytes]:
        """Call ``Actor.play`` with these arguments, without waiting. The future fails if the actor dies."""

    def has_died(self) -> bool:
        """Say whether the actor is dead although its future has not failed."""

    def cause_of_death(self, error: BaseException | None) -> str:
        """Return a sentence for the user about a stopped actor. ``error`` is that of its future, if that failed."""

    def ask_to_stop(self) -> None:
        """Tell the actor to leave its chunk and close its env, without waiting."""

    def stop(self, patience: float) -> None:
        """Wait so many seconds for the actor to close its env, and then end it by force."""
