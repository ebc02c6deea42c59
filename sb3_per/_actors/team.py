"""The actors of one call: keeping each busy, but never far ahead, and replacing those that die."""

from __future__ import annotations

import dataclasses
import math
import pickle
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

import cloudpickle

from sb3_per._actors.calls import CallHistory
from sb3_per._actors.messages import Briefing, Chunk, EnvCall, Failure
from sb3_per._actors.orders import OrderWriter
from sb3_per._util.warn import warn

_MOST_CHUNKS_AHEAD = 2
_MOST_DEATHS = 3  # in a row
_SECONDS_BETWEEN_CHECKS = 0.5
_SECONDS_TO_CLOSE_AN_ENV = 5.0
_SECONDS_BEFORE_REPORTING_A_WAIT = 30.0  # for a node


class Delivery(NamedTuple):
    actor: int
    chunk: Chunk
    is_first: bool  # of that actor's life
    n_updates: int  # of the weights that played it
    n_bytes: int


@dataclasses.dataclass(eq=False)
class _Member:
    number: int
    actor: Any = None
    call: Future[Any] | None = None
    called_at: float = 0.0
    weights_version: Any = None
    env_calls: list[bytes] | None = None  # those that it has yet to get. None until it is briefed
    answer: Any = None  # to the env call that it was asked
    is_new: bool = True
    n_waiting: int = 0  # chunks that the learner has not begun
    deaths: int = 0
    n_envs: int | None = None  # known from its first chunk
    n_ordered: int = 0  # steps of the chunk that it is playing


class Team:
    def __init__(
        self, launch: Callable[[], Any], brief: Callable[[], Briefing], order_writer: OrderWriter, timeout: float
    ) -> None:
        self._launch, self._order_writer, self._timeout = launch, order_writer, timeout
        self._brief = brief
        self._briefing: Any = None  # one copy for all actors
        self._members: list[_Member] = []
        self._shared: tuple[Any, Any] = None, None  # the weights' version, and the weights
        self._history, self._asked = CallHistory(), set[_Member]()
        self._checked_at = 0.0
        self.deliveries: deque[Delivery] = deque()
        self.restarts = self.steps_received = 0

    def start(self, n_actors: int) -> None:
        """They get their first orders at the first poll, when the callbacks have started too."""
        for number in range(n_actors):
            self._give_actor(member := _Member(number))
            self._members.append(member)

    def close(self) -> None:
        for member in self._members:
            member.actor.ask_to_stop()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE_AN_ENV
        for member in self._members:
            member.actor.stop(max(deadline - time.monotonic(), 0))

    def take(self) -> Delivery:
        member = self._members[(delivery := self.deliveries.popleft()).actor]
        member.n_waiting -= 1
        if member.call is None:
            self._order_chunk(member)
        return delivery

    def wait(self) -> None:
        """Until there is something to take."""
        self.poll()
        while not self.deliveries:
            if not any(member.call for member in self._members):  # a callback has set the count of steps back
                self._order_chunk(self._members[0], least=1)
            self._wait_for_any()
            self.poll()

    def poll(self, orders_chunks: bool = True) -> None:
        now = time.monotonic()
        if checks_health := now - self._checked_at > _SECONDS_BETWEEN_CHECKS:
            self._checked_at = now
        for member in self._members:
            if (call := member.call) is not None and (checks_health or call.done()):
                self._check(member, call, now - member.called_at)
            if member.call is None and member.n_waiting < _MOST_CHUNKS_AHEAD and orders_chunks:
                self._order_chunk(member)

    def send(self, call: EnvCall) -> list[Any] | None:
        """The actors that are free first answer for the learner's envs. The others get the call with their orders."""
        pickled, answers, left = cloudpickle.dumps(call), dict[int, Any](), list(self._members)
        asks = bool(left) and call.kind != "set_attr"
        while asks and not answers.keys() >= set(call.indices):
            if all(member.call is member.actor.placement is not None for member in left) and (answers or not left):
                break
            answers = self._ask_one(left, pickled) | answers
        if asks and call.indices and not answers:
            raise ValueError(
                f"no actor has an env that stands for indices={list(call.indices)}: together the actors must have at "
                f"least the model's {call.n_envs} envs, so add actors, or build the model with fewer envs"
            )
        if call.kind != "get_attr":
            self._history.add(call, pickled)
            for member in left:
                if member.env_calls is not None:
                    member.env_calls.append(pickled)
        return [answers[index] for index in call.indices if index in answers] if asks else None

    def _ask_one(self, left: list[_Member], pickled: bytes) -> dict[int, Any]:
        """Takes the one that has answered out of ``left``. If it dies first, there are no answers."""
        while (member := next((one for one in left if one.call is None), None)) is None:
            self._wait_for_any()
            self.poll(orders_chunks=False)
        self._call(member, pickled)
        self._asked.add(member)
        while member in self._asked:
            self._wait_for_any()
            self.poll(orders_chunks=False)
        if isinstance(member.answer, Failure):
            _raise(member.answer, member.number)
        if member.answer is not None:
            left.remove(member)
        return member.answer or {}

    def _wait_for_any(self) -> None:
        wait([member.call for member in self._members if member.call], _SECONDS_BETWEEN_CHECKS, FIRST_COMPLETED)

    def _check(self, member: _Member, call: Future[Any], seconds: float) -> None:
        if (is_done := call.done()) and call.exception() is None:
            member.call = None
            if call is not member.actor.placement:
                self._receive(member, call.result())
        elif is_done or member.actor.has_died():
            self._replace(member, "died", call.exception() if is_done else None)
        elif call is not member.actor.placement:
            if seconds > self._timeout:
                self._replace(member, f"sent nothing for actor_timeout={self._timeout:g} seconds")
        elif seconds > min(self._timeout, _SECONDS_BEFORE_REPORTING_A_WAIT):
            member.called_at = math.inf  # so it is reported once
            warn(
                f"Actor {member.number} is still waiting for Ray to start it on a node, and any others go on. "
                "`ray status` shows whether the cluster has the resources that ray_options ask for."
            )

    def _give_actor(self, member: _Member) -> None:
        member.actor, member.weights_version, member.env_calls, member.is_new = self._launch(), None, None, True
        member.call, member.called_at, member.answer = member.actor.placement, time.monotonic(), None
        member.n_ordered = 0
        self._asked.discard(member)

    def _order_chunk(self, member: _Member, least: int = 0) -> None:
        order_writer, weights = self._order_writer, None
        n_ordered = self.steps_received + sum(one.n_ordered for one in self._members)
        n_steps = max(order_writer.steps_to_order(n_ordered, member.n_envs), least)
        if n_steps <= 0:
            return
        member.n_ordered = n_steps
        if member.weights_version != (version := order_writer.weights_version()):
            if self._shared[0] != version:
                self._shared = version, member.actor.share(order_writer.weights())
            member.weights_version, weights = self._shared
        self._call(member, order_writer.orders(member.number, n_steps), weights)

    def _call(self, member: _Member, request: bytes, weights: Any = None) -> None:
        briefing, identity, env_calls = None, None, member.env_calls
        if env_calls is None:
            if self._briefing is None:
                self._briefing = member.actor.share(cloudpickle.dumps(self._brief()))
            briefing, identity = self._briefing, (member.number, self._order_writer.new_seed())
            env_calls = self._history.replay()
        member.call = member.actor.play(briefing, identity, env_calls, request, weights)
        member.called_at, member.env_calls = time.monotonic(), []

    def _receive(self, member: _Member, data: bytes) -> None:
        answer = pickle.loads(data)
        if member in self._asked:
            member.answer = answer
            return self._asked.remove(member)
        if isinstance(answer, Failure):
            _raise(answer, member.number)
        self.deliveries.append(Delivery(member.number, answer, member.is_new, member.weights_version[0], len(data)))
        self.steps_received += len(answer.dones)
        member.n_envs = answer.n_envs
        member.n_ordered = 0
        member.is_new, member.deaths, member.n_waiting = False, 0, member.n_waiting + 1

    def _replace(self, member: _Member, what: str, error: BaseException | None = None) -> None:
        member.actor.stop(_SECONDS_BETWEEN_CHECKS if what == "died" else 0)  # a dying one has yet to give its exit code
        cause = f" {member.actor.cause_of_death(error)}" if what == "died" else ""
        member.deaths += 1
        if member.deaths == _MOST_DEATHS:
            raise RuntimeError(f"actor {member.number} {what}, the third time without sending a chunk.{cause}")
        warn(f"Replacing actor {member.number}, which {what}. Its open episodes are cut.{cause}")
        self.restarts += 1
        self._give_actor(member)


def _raise(failure: Failure, number: int) -> None:
    origin = RuntimeError(f"in actor {number}:\n{failure.traceback}")
    try:
        error = pickle.loads(failure.pickled or b"")
    except Exception:  # not every exception survives pickling
        raise origin from None
    raise error from origin
