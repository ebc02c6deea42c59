"""One actor, whichever back end runs it: a copy of the model, that plays with the model's own code."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import math
import pickle
import random
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_per._actors.messages import Briefing, Chunk, EnvCall, Failure, Orders
from sb3_per._actors.weights import load_acting_weights
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._datasets.blocks import steps_per_block
from sb3_per._loop.playing import load_to_play
from sb3_per._networks.hidden_states import STATE

MOST_ENVS = 4_096  # of one actor, and so the distance between two actors' seeds


class _Recorder(SumTreeReplayBuffer):
    infos: list[dict[str, Any]]
    ends: list[bool]

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:  # type: ignore[override]
        # Not through super(), where the actor's model would replace the settings of the learner's buffer.
        store_of(self).add(obs, next_obs, action, reward, done, infos, None, None, None, self.stream_names[0], None)
        self.infos += [{key: info[key] for key in info if key not in ("terminal_observation", STATE)} for info in infos]
        self.ends += list(done)

    def reset(self) -> None:
        super().reset()
        self.infos, self.ends = [], []


class Actor:
    """Its methods take and give bytes, so that a back end only carries them."""

    def __init__(self, is_told_to_stop: Callable[[], bool] = lambda: False) -> None:
        self._env: Any = None
        self._is_told_to_stop = is_told_to_stop
        self._noises: list[Any] = []  # as the learner sent them last

    def play(
        self, briefing: bytes | None, identity: tuple[int, int] | None, calls: list[bytes], request: bytes, weights: Any
    ) -> bytes:
        """Makes the ``calls`` on its envs. The ``request`` is for a chunk, or for the answers to one more call."""
        try:
            if briefing is not None and identity is not None:
                self._start(briefing, *identity)
            for call in calls:
                self._answer(pickle.loads(call))
            if briefing is not None and calls:  # the first episodes, too, follow the curriculum
                self._model._setup_learn(1)
            if isinstance(wanted := pickle.loads(request), Orders):
                return cloudpickle.dumps(self._play(wanted, weights))
            return cloudpickle.dumps(self._answer(wanted))
        except Exception as error:
            pickled = None
            with contextlib.suppress(Exception):
                pickled = cloudpickle.dumps(error)
            return pickle.dumps(Failure(pickled, traceback.format_exc()))

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    def _start(self, pickled_briefing: bytes, number: int, seed: int) -> None:
        th.set_num_threads(1)
        for start in (random.seed, np.random.seed, th.manual_seed):
            start(seed)
        briefing: Briefing = pickle.loads(pickled_briefing)
        self._briefing, self._number, self._env = briefing, number, briefing.make_env(number)
        quiet = {"device": "cpu", "seed": None, "verbose": 0, "tensorboard_log": None}
        model = self._model = load_to_play(briefing.algorithm, io.BytesIO(briefing.model), env=self._env, **quiet)
        if unwrap_vec_normalize(model.env) is not None or model.n_envs > MOST_ENVS:
            raise ValueError(
                f"make_env must return at most {MOST_ENVS:,} envs, and no VecNormalize: the learner keeps the "
                "statistics, and sends them to its actors"
            )
        model.action_noise = None
        model.env.seed(seed)
        model.action_space.seed(seed + MOST_ENVS - 1)
        # It explores as it is told to, with the learner's statistics, and never learns.
        vars(model).update(predict=functools.partial(self._predict_normalized, model.predict), _on_step=lambda: None)
        self._callback = model._setup_learn(1, lambda *_: not self._is_told_to_stop())[1]
        spaces, size = (model.observation_space, model.action_space), briefing.chunk_steps * model.n_envs
        model.replay_buffer = self._recorder = _Recorder(size, *spaces, "cpu", model.n_envs, **briefing.buffer_keywords)
        self._returns = np.zeros(model.n_envs)

    def _learners_indices(self, n_envs: int) -> list[int]:
        """Which of the learner's envs each of its own stands for. All actors' envs take those in turn."""
        return [(self._number * self._model.n_envs + env) % n_envs for env in range(self._model.n_envs)]

    def _answer(self, call: EnvCall) -> dict[int, Any]:
        chosen = {env: index for env, index in enumerate(self._learners_indices(call.n_envs)) if index in call.indices}
        answers = getattr(self._model.env, call.kind)(call.name, *call.args, indices=list(chosen), **call.kwargs)
        return dict(zip(chosen.values(), answers or (), strict=False))

    def _follow_noises(self, noises: list[Any]) -> None:
        """Takes only the attributes that the learner has changed, so that a noise with a state keeps it."""
        model, before = self._model, self._noises
        self._noises, indices = noises, self._learners_indices(len(noises) or 1)
        if not noises:
            model.action_noise = None
        elif list(map(type, noises)) != list(map(type, before)):
            model.action_noise = VectorizedActionNoise(noises[0], model.n_envs)
            model.action_noise.noises = [copy.deepcopy(noises[index]) for index in indices]
        else:
            for own, index in zip(model.action_noise.noises, indices, strict=True):
                for name, value in vars(noises[index]).items():
                    if cloudpickle.dumps(value) != cloudpickle.dumps(vars(before[index]).get(name)):
                        vars(own)[name] = copy.deepcopy(value)

    def _predict_normalized(self, predict: Any, obs: Any, *args: Any, **kwargs: Any) -> Any:
        return predict(obs if self._normalizer is None else self._normalizer.normalize_obs(obs), *args, **kwargs)

    def _play(self, orders: Orders, weights: bytes | None) -> Chunk:
        model, recorder = self._model, self._recorder
        normalizer = self._normalizer = orders.normalizer
        if weights is not None:
            load_acting_weights(model.policy, pickle.loads(weights))
        vars(model).update(orders.attributes)
        self._follow_noises(orders.action_noises)
        recorder.reset()
        n_rows = min(math.ceil(orders.n_steps / model.n_envs), self._briefing.chunk_steps)
        length = TrainFreq(n_rows, TrainFrequencyUnit.STEP)
        learning_starts = math.inf if orders.is_warming_up else 0
        rollout = model.collect_rollouts(
            model.env, self._callback, length, recorder, model.action_noise, learning_starts
        )
        if not rollout.continue_training:
            raise InterruptedError("the learner has told this actor to stop")
        indices, dones, errors, returns = recorder.stored_indices(), np.array(recorder.ends, bool), None, None
        if self._briefing.sends_errors:
            blocks = np.array_split(indices, -(-len(indices) // steps_per_block(store_of(recorder).layout)))
            errors = np.concatenate([model._first_errors(recorder.get(one, normalizer)) for one in blocks], dtype=float)
        if normalizer is not None:
            returns = np.array(recorder.rewards[:n_rows], np.float64)
            for row, ended in zip(returns, dones.reshape(returns.shape), strict=True):
                row += self._returns * normalizer.gamma
                self._returns = row * ~ended
        return Chunk(recorder.n_envs, store_of(recorder).packed(), recorder.infos, dones, errors, returns)
