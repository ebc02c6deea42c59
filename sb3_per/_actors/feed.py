"""The loop's feed of actors' chunks, which gives a few steps at a time, as an env would."""

from __future__ import annotations

import operator
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFrequencyUnit

from sb3_per._actors.messages import Chunk
from sb3_per._actors.team import Delivery, Team
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._core import Steps
from sb3_per._datasets.blocks import for_each_key, steps_per_block
from sb3_per._loop.feeds import is_unfinished
from sb3_per._loop.loop import Feed, Loop, collect_rollout, is_refilling
from sb3_per._loop.runs import Position, Source, Step
from sb3_per._store.inputs import with_played_actions
from sb3_per._store.routing import source_of
from sb3_per._store.store import Store
from sb3_per._util import checks


class _Step(NamedTuple):
    data: tuple[Any, ...]  # the arguments of Steps that hold data
    actor: int
    source: int
    info: dict[str, Any]
    done: bool
    reward: float
    cuts: tuple[int, ...]  # the sources whose open episodes end before it


class ActorFeed(Feed):
    """Unless it ``keeps_ratio``, a rollout is what has arrived, and the target network follows the gradient steps."""

    source = Source.ACTORS

    def __init__(
        self, model: Any, team: Team, buffer_keywords: dict[str, Any], keeps_ratio: bool, position: Position
    ) -> None:
        super().__init__(model)
        self._position = position  # of the first rollout
        self._team, self._buffer_keywords, self._keeps_ratio = team, buffer_keywords, keeps_ratio
        self._moves_target_by_steps, self._owed_steps = True, 0.0
        self._store = store_of(model.replay_buffer)
        self._unpackers: dict[int, Store] = {}  # by the size of a chunk
        self._sources: dict[tuple[int, int], int] = {}  # by actor and env
        self._streams_in_episode: dict[int, set[int]] = {}  # by source
        self._rest: Iterator[_Step] = iter(())
        self._taken: list[_Step] = []
        self._takes_edits = model.get_vec_normalize_env() is None  # learn() stores VecNormalize's own raw rewards
        self._allowed: int | None = None  # how many more chunks may be begun, where the learner does not wait
        self._began, self._waited, self._bytes, self._steps = time.perf_counter(), 0.0, 0, 0
        self._ages: dict[int, int] = {}

    def has_more(self, total_timesteps: int) -> bool:
        return self.model.num_timesteps < self.model._total_timesteps

    def rollout(self, loop: Loop) -> RolloutReturn:
        position, self._position = self._position, Position()
        return collect_rollout(self, loop.callback, loop.log_interval, position)

    def _is_idle(self) -> bool:
        model = self.model
        return model.num_timesteps <= model.learning_starts or model.gradient_steps == 0 or is_refilling(model)

    def start_rollout(self) -> None:
        """Without the ratio, a rollout takes at most one chunk of each actor, of those that are there."""
        if self._keeps_ratio:
            return
        self._team.poll()
        self._moves_target_by_steps = self._is_idle() or not self.model.replay_buffer.n_transitions
        if self._moves_target_by_steps:
            self._wait()
        actors = [delivery.actor for delivery in self._team.deliveries]
        self._allowed = next((place for place, actor in enumerate(actors) if actor in actors[:place]), len(actors))

    def prepare_step(self, steps: int, episodes: int) -> bool:
        if not self.has_more(0) or (self._keeps_ratio and not is_unfinished(self.model.train_freq, steps, episodes)):
            return False
        self._team.poll()
        while len(self._taken) < self.model.n_envs:
            if (step := next(self._rest, None)) is not None:
                self._taken.append(step)
            elif self._allowed == 0:
                return False
            else:
                self._wait()
                self._allowed = None if self._allowed is None else self._allowed - 1
                self._rest = self._steps_of(self._team.take())
        return True

    def step(self) -> Step:
        *_, infos, dones, rewards, _ = zip(*self._taken, strict=True)
        self._rewards = np.array(rewards, np.float32)
        return {"infos": list(infos), "dones": np.array(dones), "rewards": self._rewards}

    def store(self, given: Step) -> None:
        store = self._store
        for env, step in enumerate(self._taken):
            for source in step.cuts:
                store.end_episodes(source)
            obs, next_obs, action, reward, ending, error, extras = step.data
            if self._rewards[env] != step.reward and self._takes_edits:  # the actor's error is for its own reward
                reward, error = self._rewards[env : env + 1], None
            if (played := step.info.get("replay_action")) is not None:  # a callback may have set it since
                space = store.blueprint.action_space
                stored = with_played_actions(space, store.layout.columns[0], action, [played], None)
                if not np.array_equal(stored, action):
                    action, error = stored, None
            data = Steps(store.layout, 1, obs, next_obs, action, reward, ending, error, extras)
            stream = store.router.for_actor(step.actor, step.info.get("replay_stream"))
            store.add_consecutive(data, stream, step.source, (step.info,))
            (streams := self._streams_in_episode[step.source]).add(stream)
            if step.done:
                if len(streams) > 1:  # an env has one episode, wherever its steps went
                    self._store.end_episodes(step.source)
                streams.clear()
        self._taken.clear()

    def after_step(self) -> None:
        if self._moves_target_by_steps:
            self.model._on_step()

    def train(self, steps: int) -> None:
        if not (self._keeps_ratio or self.model.replay_buffer.n_transitions):
            return None
        if self._keeps_ratio or self._is_idle():
            return super().train(steps)
        model = self.model
        length, unit = model.train_freq
        # As after the rollout that learn() would have taken
        steps = length * (model.n_envs if unit is TrainFrequencyUnit.STEP else self._mean_episode_length())
        super().train(steps)
        self._owed_steps += steps / model.n_envs
        while self._owed_steps >= 1:
            model._on_step()
            self._owed_steps -= 1

    def _mean_episode_length(self) -> int:
        return max(self.model.num_timesteps // max(self.model._episode_num, 1), 1)

    def log(self) -> None:
        seconds, record = time.perf_counter() - self._began, self.model.logger.record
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
            spaces = self.model.observation_space, self.model.action_space
            self._unpackers[size] = store_of(SumTreeReplayBuffer(size, *spaces, "cpu", **self._buffer_keywords))
        self._unpackers[size].unpack(chunk.packed)
        return self._unpackers[size]

    def _steps_of(self, delivery: Delivery) -> Iterator[_Step]:
        actor, chunk, layout = delivery.actor, delivery.chunk, self._store.layout
        self._ages[actor] = self.model._n_updates - delivery.n_updates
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
                _update_statistics(self.model.get_vec_normalize_env(), obs, chunk.returns.reshape(-1)[numbers])
            for i, number in enumerate(numbers.tolist()):
                row, info = slice(i, i + 1), chunk.infos[number]
                error = None if chunk.errors is None else chunk.errors[number : number + 1]
                cut = operator.itemgetter(row)
                pair = for_each_key(cut, obs), for_each_key(cut, next_obs)
                data = *pair, actions[row], rewards[row], endings[row], error, [one[row] for one in extras]
                yield _Step(data, actor, sources[number % chunk.n_envs], info, chunk.dones[number], rewards[i], cuts)
                cuts = ()


def _update_statistics(normalizer: Any, obs: Any, returns: np.ndarray) -> None:
    if normalizer.training:
        normalizer.ret_rms.update(returns)
        if normalizer.norm_obs:
            moments = normalizer.obs_rms
            for key, one in moments.items() if isinstance(moments, dict) else [(None, moments)]:
                one.update(obs if key is None else obs[key])
