"""The actors of one ``learn_with_actors``: keeping each busy, but never far ahead, and replacing those that die."""

from __future__ import annotations

import math
import pickle
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from sb3_per._actors.calls import CallHistory
from sb3_per._actors.handle import ActorHandle
from sb3_per._actors.messages import Answers, Briefing, Chunk, EnvCall, Failure
from sb3_per._actors.orders import OrderWriter, WeightsVersion
from sb3_per._util.warn import warn

_MOST_CHUNKS_AHEAD = 2
_MOST_DEATHS = 3  # in a row
_SECONDS_BETWEEN_CHECKS = 0.5
_SECONDS_TO_CLOSE_AN_ENV = 5.0
_SECONDS_BEFORE_REPORTING_A_WAIT = 30.0  # for a node


class Delivery(NamedTuple):
    """A chunk, with what the team knows about it."""

    actor: int
    chunk: Chunk
    is_first: bool  # of that actor's life
    n_updates: int  # of the weights that played it
    n_bytes: int


class _Seat:
    """One place in the team. When its actor dies, another takes the seat and its number."""

    def __init__(self, number: int, handle: ActorHandle) -> None:
        self.number = number
        self.n_deaths = 0  # since the last chunk
        self.n_untaken = 0  # chunks that the learner has not begun
        self.n_envs: int | None = None  # known from the first chunk
        self.give_to(handle)

    def give_to(self, handle: ActorHandle) -> None:
        """Seat a new actor, which has been told nothing yet."""
        self.handle = handle
        self.task = handle.placement  # what the actor is busy with: finding a node, a chunk or an answer. None if idle
        self.task_began_at = time.monotonic()
        self.is_briefed = False
        self.has_delivered = False
        self.weights_version: WeightsVersion | None = None
        self.unsent_calls: list[bytes] = []  # each a pickled EnvCall, to go with its next task
        self.n_ordered = 0  # steps of the chunk that it is playing
        self.owes_an_answer = False
        self.answer: Answers | Failure | None = None

    def is_waiting_for_a_node(self) -> bool:
        return self.task is not None and self.task is self.handle.placement


class Team:
    """Orders chunks from the actors, and queues them in ``deliveries``. It acts only when a method is called.

    :param launch: starts an actor
    :param make_briefing: is called once, when the first actor gets its first task
    :param timeout: after how many seconds on one task an actor is replaced
    """

    def __init__(
        self,
        launch: Callable[[], ActorHandle],
        make_briefing: Callable[[], Briefing],
        order_writer: OrderWriter,
        timeout: float,
    ) -> None:
        self._launch = launch
        self._make_briefing = make_briefing
        self._order_writer = order_writer
        self._timeout = timeout
        self._seats: list[_Seat] = []
        self._history = CallHistory()
        self._checked_at = 0.0
        # All actors use one copy of these.
        self._shared_briefing: object = None
        self._shared_weights: object = None
        self._shared_version: WeightsVersion | None = None

        self.deliveries: deque[Delivery] = deque()
        self.restarts = 0
        self.steps_received = 0

    def start(self, n_actors: int) -> None:
        """Launch the actors. They get their first orders at the first poll, when the callbacks have started too."""
        for number in range(n_actors):
            self._seats.append(_Seat(number, self._launch()))

    def close(self) -> None:
        """End all actors, after giving them a few seconds to close their envs."""
        for seat in self._seats:
            seat.handle.ask_to_stop()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE_AN_ENV
        for seat in self._seats:
            seat.handle.stop(patience=max(deadline - time.monotonic(), 0))

    # Chunks

    def poll(self, orders_chunks: bool = True) -> None:
        """Receive what has arrived, replace dead actors, and give idle ones their orders, all without waiting."""
        now = time.monotonic()
        checks_health = now - self._checked_at > _SECONDS_BETWEEN_CHECKS
        if checks_health:
            self._checked_at = now
        for seat in self._seats:
            task = seat.task
            if task is not None and (checks_health or task.done()):
                self._check(seat, task, now - seat.task_began_at)
            if orders_chunks and seat.task is None and seat.n_untaken < _MOST_CHUNKS_AHEAD:
                self._order_chunk(seat)

    def wait(self) -> None:
        """Wait until there is a delivery to take."""
        self.poll()
        while not self.deliveries:
            if all(seat.task is None for seat in self._seats):  # a callback has set the count of steps back
                self._order_chunk(self._seats[0], least_steps=1)
            self._wait_for_any_task()
            self.poll()

    def take(self) -> Delivery:
        """Return the oldest delivery, and let its actor play on if it was too far ahead."""
        delivery = self.deliveries.popleft()
        seat = self._seats[delivery.actor]
        seat.n_untaken -= 1
        if seat.task is None:
            self._order_chunk(seat)
        return delivery

    def _order_chunk(self, seat: _Seat, least_steps: int = 0) -> None:
        writer = self._order_writer
        n_ordered = self.steps_received + sum(other.n_ordered for other in self._seats)
        n_steps = max(writer.steps_to_order(n_ordered, seat.n_envs), least_steps)
        if n_steps <= 0:
            return
        seat.n_ordered = n_steps
        weights = self._new_weights_for(seat)
        self._give_task(seat, writer.orders(seat.number, n_steps), weights)

    def _new_weights_for(self, seat: _Seat) -> object:
        """Return the shared weights, or None if this actor has them already."""
        version = self._order_writer.weights_version()
        if version == seat.weights_version:
            return None
        if version != self._shared_version:
            self._shared_weights = seat.handle.share(self._order_writer.weights())
            self._shared_version = version
        seat.weights_version = self._shared_version
        return self._shared_weights

    def _deliver(self, seat: _Seat, chunk: Chunk, n_bytes: int) -> None:
        assert seat.weights_version is not None
        delivery = Delivery(
            actor=seat.number,
            chunk=chunk,
            is_first=not seat.has_delivered,
            n_updates=seat.weights_version.n_updates,
            n_bytes=n_bytes,
        )
        self.deliveries.append(delivery)
        self.steps_received += len(chunk.dones)
        seat.has_delivered = True
        seat.n_envs = chunk.n_envs
        seat.n_ordered = 0
        seat.n_deaths = 0
        seat.n_untaken += 1

    # Calls on the actors' envs

    def send(self, call: EnvCall) -> list[Any] | None:
        """Take a call to the actors' envs. Returns an answer for each index, or None if there is none to wait for.

        The actors that are free first answer. The others get the call with their next task.
        """
        pickled = cloudpickle.dumps(call)
        unasked = list(self._seats)
        answers = None
        if self._seats and call.kind != "set_attr":
            by_index = self._gather_answers(call, pickled, unasked)
            answers = [by_index[index] for index in call.indices if index in by_index]
        if call.kind != "get_attr":
            self._history.add(call, pickled)
            for seat in unasked:
                if seat.is_briefed:  # or else the history comes with its briefing
                    seat.unsent_calls.append(pickled)
        return answers

    def _gather_answers(self, call: EnvCall, pickled: bytes, unasked: list[_Seat]) -> Answers:
        """Ask one actor after another until each index has an answer. Those that answer leave ``unasked``."""
        answers: Answers = {}
        while unasked and any(index not in answers for index in call.indices):
            if answers and all(seat.is_waiting_for_a_node() for seat in unasked):
                break  # that wait may never end
            seat = self._first_to_be_idle(unasked)
            its_answers = self._ask(seat, pickled)
            if its_answers is not None:
                unasked.remove(seat)
                answers = its_answers | answers  # the first answer for an index stands
        if call.indices and not answers:
            raise ValueError(
                f"no actor has an env that stands for indices={list(call.indices)}: together the actors must have at "
                f"least the model's {call.n_envs} envs, so add actors, or build the model with fewer envs"
            )
        return answers

    def _first_to_be_idle(self, seats: list[_Seat]) -> _Seat:
        while True:
            for seat in seats:
                if seat.task is None:
                    return seat
            self._wait_for_any_task()
            self.poll(orders_chunks=False)

    def _ask(self, seat: _Seat, pickled_call: bytes) -> Answers | None:
        """Wait for an idle actor's answers to a call. Returns None if the actor is replaced before it answers."""
        self._give_task(seat, pickled_call)
        seat.owes_an_answer = True
        while seat.owes_an_answer:
            self._wait_for_any_task()
            self.poll(orders_chunks=False)
        if isinstance(seat.answer, Failure):
            _raise_failure(seat.answer, seat.number)
        return seat.answer

    # Tasks

    def _give_task(self, seat: _Seat, request: bytes, weights: object = None) -> None:
        """Send an idle actor its orders or a call, with all that it has not been told yet."""
        if seat.is_briefed:
            seat.task = seat.handle.play(None, None, seat.unsent_calls, request, weights)
        else:
            if self._shared_briefing is None:
                self._shared_briefing = seat.handle.share(cloudpickle.dumps(self._make_briefing()))
            identity = self._order_writer.new_identity(seat.number)
            seat.task = seat.handle.play(self._shared_briefing, identity, self._history.to_repeat(), request, weights)
        seat.task_began_at = time.monotonic()
        seat.is_briefed = True
        seat.unsent_calls = []

    def _wait_for_any_task(self) -> None:
        tasks = [seat.task for seat in self._seats if seat.task is not None]
        wait(tasks, timeout=_SECONDS_BETWEEN_CHECKS, return_when=FIRST_COMPLETED)

    def _check(self, seat: _Seat, task: Future[bytes], seconds: float) -> None:
        """Act on a task that has been under way for so many seconds, if it is done, has failed or is overdue."""
        is_placement = seat.is_waiting_for_a_node()
        if task.done():
            error = task.exception()
            if error is not None:
                self._replace_dead(seat, error)
                return
            seat.task = None
            if not is_placement:
                self._receive(seat, task.result())
        elif seat.handle.has_died():
            self._replace_dead(seat, None)
        elif not is_placement and seconds > self._timeout:
            seat.handle.stop(patience=0)
            self._replace(seat, f"sent nothing for actor_timeout={self._timeout:g} seconds")
        elif is_placement and seconds > min(self._timeout, _SECONDS_BEFORE_REPORTING_A_WAIT):
            seat.task_began_at = math.inf  # so that it is reported once
            warn(
                f"Actor {seat.number} is still waiting for Ray to start it on a node, and any others go on. "
                "`ray status` shows whether the cluster has the resources that ray_options ask for."
            )

    def _receive(self, seat: _Seat, pickled: bytes) -> None:
        result = pickle.loads(pickled)
        if seat.owes_an_answer:
            seat.answer = result
            seat.owes_an_answer = False
        elif isinstance(result, Failure):
            _raise_failure(result, seat.number)
        else:
            self._deliver(seat, result, n_bytes=len(pickled))

    def _replace_dead(self, seat: _Seat, error: BaseException | None) -> None:
        seat.handle.stop(patience=_SECONDS_BETWEEN_CHECKS)  # a dying process has yet to give its exit code
        self._replace(seat, "died", cause=f" {seat.handle.cause_of_death(error)}")

    def _replace(self, seat: _Seat, what_happened: str, cause: str = "") -> None:
        """Launch a new actor in place of one that has been stopped, or raise if that has been tried too often."""
        seat.n_deaths += 1
        if seat.n_deaths == _MOST_DEATHS:
            raise RuntimeError(f"actor {seat.number} {what_happened}, the third time without sending a chunk.{cause}")
        warn(f"Replacing actor {seat.number}, which {what_happened}. Its open episodes are cut.{cause}")
        self.restarts += 1
        seat.give_to(self._launch())


def _raise_failure(failure: Failure, actor: int) -> NoReturn:
    """Raise the exception of an actor's code, with the actor's traceback as its cause."""
    cause = RuntimeError(f"in actor {actor}:\n{failure.traceback}")
    try:
        error = pickle.loads(failure.pickled or b"")
    except Exception:  # not every exception survives pickling
        raise cause from None
    raise error from cause
