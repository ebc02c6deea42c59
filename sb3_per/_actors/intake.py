"""Actors' chunks, fed to the learner a few steps at a time, as an env would."""

from __future__ import annotations

import operator
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3_per._actors.messages import Chunk
from sb3_per._actors.team import Delivery, Team
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._core import Steps
from sb3_per._datasets.blocks import for_each_key, steps_per_block
from sb3_per._store.routing import source_of
from sb3_per._store.store import Store
from sb3_per._training.stock import loop
from sb3_per._util import checks


class _Step(NamedTuple):
    data: Steps
    source: int
    stream: int
    info: dict[str, Any]
    done: bool
    reward: float
    cuts: tuple[int, ...]  # the sources whose open episodes end before it


class Intake:
    def __init__(self, model: Any, team: Team, buffer_keywords: dict[str, Any]) -> None:
        self._model, self._team, self._buffer_keywords = model, team, buffer_keywords
        self._store = store_of(model.replay_buffer)
        self._unpackers: dict[int, Store] = {}  # by the size of a chunk
        self._sources: dict[tuple[int, int], int] = {}  # by actor and env
        self._streams_in_episode: dict[int, set[int]] = {}  # by source
        self._rest: Iterator[_Step] = iter(())
        self._taken: list[_Step] = []
        self._allowed: int | None = None  # how many more chunks may be begun, where the learner does not wait
        self._began, self._waited, self._bytes, self._steps = time.perf_counter(), 0.0, 0, 0
        self._ages: dict[int, int] = {}

    def ration(self, waits: bool) -> None:
        """Until the next call, give at most one chunk of each actor, of those that are there."""
        self._team.poll()
        if waits:
            self._wait()
        actors = [delivery.actor for delivery in self._team.deliveries]
        self._allowed = next((place for place, actor in enumerate(actors) if actor in actors[:place]), len(actors))

    def step(self) -> tuple[list[dict[str, Any]], np.ndarray, np.ndarray] | None:
        """(infos, dones, rewards) of the next ``n_envs`` steps, or None if the ration is used up."""
        self._team.poll()
        while len(self._taken) < self._model.n_envs:
            if (step := next(self._rest, None)) is not None:
                self._taken.append(step)
            elif self._allowed == 0:
                return None
            else:
                self._wait()
                self._allowed = None if self._allowed is None else self._allowed - 1
                self._rest = self._steps_of(self._team.take())
        *_, infos, dones, rewards, _ = zip(*self._taken, strict=True)
        return list(infos), np.array(dones), np.array(rewards, np.float32)

    def store(self) -> None:
        """The steps that ``step`` gave last."""
        for step in self._taken:
            for source in step.cuts:
                self._store.end_episodes(source)
            self._store.add_consecutive(step.data, step.stream, step.source, (step.info,))
            (streams := self._streams_in_episode[step.source]).add(step.stream)
            if step.done:
                if len(streams) > 1:  # an env has one episode, wherever its steps went
                    self._store.end_episodes(step.source)
                streams.clear()
        self._taken.clear()

    def log(self) -> None:
        seconds, record = time.perf_counter() - self._began, self._model.logger.record
        record("actors/steps_per_second", self._team.steps_received / seconds)
        record("actors/weight_age", sum(self._ages.values()) / max(len(self._ages), 1))
        record("actors/learner_waiting", self._waited / seconds)
        record("actors/restarts", self._team.restarts)
        record("actors/bytes_per_step", self._bytes / max(self._steps, 1))

    def _wait(self) -> None:
        began = time.perf_counter()
        self._team.wait()
        self._waited += time.perf_counter() - began

    def _source(self, actor: int, env: int) -> int:
        if (actor, env) not in self._sources:
            number = checks.integer("the number of all actors' envs", len(self._sources) + 1, 1, checks.MAX_ACTOR)
            self._sources[actor, env] = source_of(number)
            self._streams_in_episode[source_of(number)] = set()
        return self._sources[actor, env]

    def _unpacked(self, chunk: Chunk) -> Store:
        if (size := len(chunk.dones)) not in self._unpackers:
            spaces = self._model.observation_space, self._model.action_space
            self._unpackers[size] = store_of(SumTreeReplayBuffer(size, *spaces, "cpu", **self._buffer_keywords))
        self._unpackers[size].unpack(chunk.packed)
        return self._unpackers[size]

    def _steps_of(self, delivery: Delivery) -> Iterator[_Step]:
        actor, chunk, layout, router = delivery.actor, delivery.chunk, self._store.layout, self._store.router
        self._ages[actor] = loop.n_updates(self._model) - delivery.weights_version
        self._bytes, self._steps = self._bytes + delivery.n_bytes, self._steps + len(chunk.dones)
        self.log()
        sources = [self._source(actor, env) for env in range(chunk.n_envs)]
        cuts = (
            tuple(source for (owner, _), source in self._sources.items() if owner == actor) if delivery.is_first else ()
        )
        unpacked, size = self._unpacked(chunk), steps_per_block(layout)
        for start in range(0, len(chunk.dones), size):
            numbers = np.arange(start, min(start + size, len(chunk.dones)))
            with unpacked.locating(numbers) as block:
                obs, next_obs = block.observations(block)
                actions, *extras = map(block.column, range(len(layout.columns)))
                rewards, endings = block.rewards()[:, 0], block.episodes()[2]
            if chunk.returns is not None:
                _update_statistics(self._model.get_vec_normalize_env(), obs, chunk.returns.reshape(-1)[numbers])
            for i, number in enumerate(numbers.tolist()):
                row, info = slice(i, i + 1), chunk.infos[number]
                error = None if chunk.errors is None else chunk.errors[number : number + 1]
                cut = operator.itemgetter(row)
                pair = for_each_key(cut, obs), for_each_key(cut, next_obs)
                data = Steps(
                    layout, 1, *pair, actions[row], rewards[row], endings[row], error, [one[row] for one in extras]
                )
                stream = router.for_actor(actor, info.get("replay_stream"))
                yield _Step(data, sources[number % chunk.n_envs], stream, info, chunk.dones[number], rewards[i], cuts)
                cuts = ()


def _update_statistics(normalizer: Any, obs: Any, returns: np.ndarray) -> None:
    if normalizer.training:
        normalizer.ret_rms.update(returns)
        if normalizer.norm_obs:
            moments = normalizer.obs_rms
            for key, one in moments.items() if isinstance(moments, dict) else [(None, moments)]:
                one.update(obs if key is None else obs[key])
