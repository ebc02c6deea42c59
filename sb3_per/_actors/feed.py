"""The loop's feed of actors' chunks, which gives a few steps at a time, as an env would."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFrequencyUnit

from sb3_per._actors.team import Team
from sb3_per._actors.unpacking import ActorStep, Unpacker
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._core import Steps
from sb3_per._loop.feeds import is_unfinished
from sb3_per._loop.loop import Feed, Loop, collect_rollout
from sb3_per._loop.refilling import is_refilling
from sb3_per._loop.runs import Position, Source, Step
from sb3_per._store.inputs import with_played_actions


class ActorFeed(Feed):
    """Hands the actors' steps to the loop, ``model.n_envs`` at a time.

    :param buffer_keywords: the briefing's
    :param keeps_ratio: whether rollouts have the model's ``train_freq``. If not, a rollout is whatever has arrived,
        and the target network follows the count of gradient steps.
    :param position: how far the first rollout has come, in a run that is resumed
    """

    source = Source.ACTORS

    def __init__(
        self,
        model: OffPolicyAlgorithm,
        team: Team,
        buffer_keywords: dict[str, Any],
        keeps_ratio: bool,
        position: Position,
    ) -> None:
        super().__init__(model)
        assert isinstance(model.replay_buffer, SumTreeReplayBuffer)
        self._team = team
        self._keeps_ratio = keeps_ratio
        self._position = position
        self._store = store_of(model.replay_buffer)
        self._unpacker = Unpacker(model, self._store.layout, buffer_keywords)
        self._rest_of_chunk: Iterator[ActorStep] = iter(())
        self._taken: list[ActorStep] = []  # for the loop's next step
        self._streams_in_episode: dict[int, set[int]] = defaultdict(set)  # by source
        # Under VecNormalize, learn() stores the wrapper's own raw rewards, whatever a callback does.
        self._stores_edited_rewards = model.get_vec_normalize_env() is None

        # These three change only if the ratio is not kept.
        self._chunks_left: int | None = None  # how many more this rollout may begin
        self._moves_target_by_env_steps = True
        self._owed_target_steps = 0.0  # calls of the model's _on_step

        # These are for the logger.
        self._began_at = time.perf_counter()
        self._seconds_waited = 0.0
        self._bytes_taken = 0
        self._steps_taken = 0
        self._weight_ages: dict[int, int] = {}  # by actor: the gradient steps since the weights of its last chunk

    def has_more(self, total_timesteps: int) -> bool:
        return self.model.num_timesteps < self.model._total_timesteps  # which a callback may change

    def rollout(self, loop: Loop) -> RolloutReturn:
        position = self._position
        self._position = Position()
        return collect_rollout(self, loop.callback, loop.log_interval, position)

    def start_rollout(self) -> None:
        """Without the ratio, limit the rollout to the chunks that have arrived, and to one of each actor."""
        if self._keeps_ratio:
            return
        self._team.poll()
        cannot_train = self._is_not_training() or not self.model.replay_buffer.n_transitions
        self._moves_target_by_env_steps = cannot_train
        if cannot_train:
            self._wait_for_a_chunk()
        actors = set()
        for delivery in self._team.deliveries:
            if delivery.actor in actors:
                break
            actors.add(delivery.actor)
        self._chunks_left = len(actors)

    def prepare_step(self, steps: int, episodes: int) -> bool:
        model = self.model
        if model.num_timesteps >= model._total_timesteps:
            return False
        if self._keeps_ratio and not is_unfinished(model.train_freq, steps, episodes):
            return False
        self._team.poll()
        while len(self._taken) < model.n_envs:
            step = next(self._rest_of_chunk, None)
            if step is not None:
                self._taken.append(step)
            elif self._chunks_left == 0:
                return False
            else:
                self._begin_next_chunk()
        return True

    def _begin_next_chunk(self) -> None:
        self._wait_for_a_chunk()
        if self._chunks_left is not None:
            self._chunks_left -= 1
        delivery = self._team.take()
        self._rest_of_chunk = self._unpacker.steps_of(delivery)
        self._weight_ages[delivery.actor] = self.model._n_updates - delivery.n_updates
        self._bytes_taken += delivery.n_bytes
        self._steps_taken += len(delivery.chunk.dones)
        self.log()

    def _wait_for_a_chunk(self) -> None:
        began_at = time.perf_counter()
        self._team.wait()
        self._seconds_waited += time.perf_counter() - began_at

    def step(self) -> Step:
        infos = []
        dones = []
        rewards = []
        for step in self._taken:
            infos.append(step.info)
            dones.append(step.done)
            rewards.append(step.reward[0])
        self._rewards = np.array(rewards, np.float32)  # callbacks may edit these, and the infos
        return {"infos": infos, "dones": np.array(dones), "rewards": self._rewards}

    def store(self, given: Step) -> None:
        """Store the steps that were taken, with the rewards, actions and streams that callbacks have given them."""
        store = self._store
        for env, step in enumerate(self._taken):
            for source in step.cut_sources:
                store.end_episodes(source)

            action = step.action
            reward = step.reward
            error = step.error  # it holds only for the action and the reward that the actor saw
            if self._stores_edited_rewards and self._rewards[env] != reward[0]:
                reward = self._rewards[env : env + 1]
                error = None
            played = step.info.get("replay_action")
            if played is not None:
                space = store.blueprint.action_space
                action = with_played_actions(space, store.layout.columns[0], step.action, [played], None)
                if not np.array_equal(action, step.action):
                    error = None

            data = Steps(store.layout, 1, step.obs, step.next_obs, action, reward, step.ending, error, step.extras)
            stream = store.router.for_actor(step.actor, step.info.get("replay_stream"))
            store.add_consecutive(data, stream, step.source, (step.info,))

            streams = self._streams_in_episode[step.source]
            streams.add(stream)
            if step.done:
                if len(streams) > 1:  # an env has one episode, wherever its steps went
                    store.end_episodes(step.source)
                streams.clear()
        self._taken.clear()

    def after_step(self) -> None:
        if self._moves_target_by_env_steps:
            self.model._on_step()

    def train(self, steps: int) -> None:
        if self._keeps_ratio:
            super().train(steps)
        elif not self.model.replay_buffer.n_transitions:
            return
        elif self._is_not_training():
            super().train(steps)
        else:
            self._train_as_after_a_whole_rollout()

    def _train_as_after_a_whole_rollout(self) -> None:
        """Take the gradient steps, and move the target network, as ``learn()`` would after one of its rollouts."""
        model = self.model
        length, unit = model.train_freq
        if unit is TrainFrequencyUnit.STEP:
            steps = length * model.n_envs
        else:
            mean_episode_length = max(model.num_timesteps // max(model._episode_num, 1), 1)
            steps = length * mean_episode_length
        super().train(steps)
        self._owed_target_steps += steps / model.n_envs
        while self._owed_target_steps >= 1:
            model._on_step()
            self._owed_target_steps -= 1

    def _is_not_training(self) -> bool:
        """Say whether the model takes no gradient steps at present."""
        model = self.model
        return model.num_timesteps <= model.learning_starts or model.gradient_steps == 0 or is_refilling(model)

    def log(self) -> None:
        seconds = time.perf_counter() - self._began_at
        logger = self.model.logger
        logger.record("actors/steps_per_second", self._team.steps_received / seconds)
        logger.record("actors/weight_age", sum(self._weight_ages.values()) / max(len(self._weight_ages), 1))
        logger.record("actors/learner_waiting", self._seconds_waited / seconds)
        logger.record("actors/restarts", self._team.restarts)
        logger.record("actors/bytes_per_step", self._bytes_taken / max(self._steps_taken, 1))
