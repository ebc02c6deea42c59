"""An actor's copy of the model. It plays with the model's own ``collect_rollouts``, and never learns."""

from __future__ import annotations

import copy
import io
import math
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_per._actors.messages import Answers, Briefing, Chunk, EnvCall, Identity, Observations, Orders
from sb3_per._actors.seeds import MOST_ENVS
from sb3_per._actors.weights import load_acting_weights
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._datasets.blocks import steps_per_block
from sb3_per._loop.playing import load_to_play
from sb3_per._networks.hidden_states import STATE

_UNSENT_INFOS = ("terminal_observation", STATE)  # the packed buffer holds these


class _Recorder(SumTreeReplayBuffer):
    """The buffer that a chunk is played into. It also keeps each step's info, and whether the step ends an episode."""

    infos: list[dict[str, Any]]
    ends: list[bool]

    def add(  # type: ignore[override]
        self,
        obs: Observations,
        next_obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        # Not through super(), where the actor's model would replace the settings of the learner's buffer.
        store_of(self).add(
            obs,
            next_obs,
            action,
            reward,
            done,
            infos,
            truncated=None,
            mask=None,
            errors=None,
            stream=self.stream_names[0],
            extras=None,
        )
        for info in infos:
            self.infos.append({key: value for key, value in info.items() if key not in _UNSENT_INFOS})
        self.ends.extend(done)

    def reset(self) -> None:
        super().reset()
        self.infos = []
        self.ends = []


class ModelCopy:
    """Loads the briefing's model on the CPU, with the actor's env."""

    def __init__(
        self, briefing: Briefing, identity: Identity, env: gym.Env | VecEnv, is_told_to_stop: Callable[[], bool]
    ) -> None:
        model: OffPolicyAlgorithm = load_to_play(
            briefing.algorithm,
            io.BytesIO(briefing.model),
            env=env,
            device="cpu",
            seed=None,
            verbose=0,
            tensorboard_log=None,
        )
        assert model.env is not None
        if unwrap_vec_normalize(model.env) is not None or model.n_envs > MOST_ENVS:
            raise ValueError(
                f"make_env must return at most {MOST_ENVS:,} envs, and no VecNormalize: the learner keeps the "
                "statistics, and sends them to its actors"
            )
        self._briefing = briefing
        self._number = identity.number
        self._model = model
        self._env = model.env
        self._normalizer: VecNormalize | None = None  # the learner's, as the last orders gave it
        self._learners_noises: list[ActionNoise] = []  # likewise
        self._returns = np.zeros(model.n_envs)  # of each env's episode so far

        self._env.seed(identity.seed)
        model.action_space.seed(identity.seed + MOST_ENVS - 1)
        self._leave_exploration_to_the_learner()
        _, self._callback = model._setup_learn(1, lambda *_: not is_told_to_stop())
        self._recorder = _Recorder(
            briefing.chunk_steps * model.n_envs,
            model.observation_space,
            model.action_space,
            device="cpu",
            n_envs=model.n_envs,
            **briefing.buffer_keywords,
        )
        model.replay_buffer = self._recorder

    def _leave_exploration_to_the_learner(self) -> None:
        """Have the model act with the noise, the exploration rate and the statistics that come with its orders."""
        predict = self._model.predict

        def predict_normalized(obs: Observations, *args: Any, **kwargs: Any) -> object:
            if self._normalizer is not None:
                obs = self._normalizer.normalize_obs(obs)
            return predict(obs, *args, **kwargs)

        self._model.action_noise = None
        # A DQN's _on_step would move its exploration rate and its target network.
        vars(self._model).update(predict=predict_normalized, _on_step=lambda: None)

    def reset_envs(self) -> None:
        self._model._setup_learn(1)

    def answer(self, call: EnvCall) -> Answers:
        """Make the call on those of the actor's envs that stand for the learner's envs which it names."""
        stands_for = self._learners_indices(call.n_envs)
        envs = [env for env, index in enumerate(stands_for) if index in call.indices]
        results = getattr(self._env, call.kind)(call.name, *call.args, indices=envs, **call.kwargs)
        return {stands_for[env]: result for env, result in zip(envs, results or (), strict=False)}

    def _learners_indices(self, n_learners_envs: int) -> list[int]:
        """List which of the learner's envs each of the actor's stands for. All actors' envs take those in turn."""
        first = self._number * self._model.n_envs
        return [(first + env) % n_learners_envs for env in range(self._model.n_envs)]

    def play(self, orders: Orders, weights: bytes | None) -> Chunk:
        """Play one chunk, with new weights if there are any."""
        model = self._model
        recorder = self._recorder
        if weights is not None:
            load_acting_weights(model.policy, pickle.loads(weights))
        vars(model).update(orders.attributes)
        self._normalizer = orders.normalizer
        self._follow_noises(orders.action_noises)

        recorder.reset()
        steps_per_env = min(math.ceil(orders.n_steps / model.n_envs), self._briefing.chunk_steps)
        length = TrainFreq(steps_per_env, TrainFrequencyUnit.STEP)
        learning_starts = sys.maxsize if orders.is_warming_up else 0  # SB3 acts at random until then
        rollout = model.collect_rollouts(
            self._env, self._callback, length, recorder, model.action_noise, learning_starts
        )
        if not rollout.continue_training:
            raise InterruptedError("the learner has told this actor to stop")

        dones = np.array(recorder.ends, bool)
        errors = self._errors() if self._briefing.sends_errors else None
        returns = None
        if self._normalizer is not None:
            returns = self._returns_so_far(dones.reshape(steps_per_env, model.n_envs), self._normalizer.gamma)
        return Chunk(
            n_envs=recorder.n_envs,
            packed=store_of(recorder).packed(),
            infos=recorder.infos,
            dones=dones,
            errors=errors,
            returns=returns,
        )

    def _follow_noises(self, noises: list[ActionNoise]) -> None:
        """Give each env a copy of the learner's action noise, or change the copy as the learner's has changed."""
        model = self._model
        before = self._learners_noises
        self._learners_noises = noises
        if not noises:
            model.action_noise = None
            return
        indices = self._learners_indices(len(noises))
        has_same_classes = [type(noise) for noise in noises] == [type(noise) for noise in before]
        if has_same_classes:
            assert isinstance(model.action_noise, VectorizedActionNoise)
            for own, index in zip(model.action_noise.noises, indices, strict=True):
                _copy_changes(before[index], noises[index], into=own)
        else:
            vectorized = VectorizedActionNoise(noises[0], model.n_envs)
            vectorized.noises = [copy.deepcopy(noises[index]) for index in indices]
            model.action_noise = vectorized

    def _errors(self) -> np.ndarray:
        """Compute the TD error of each recorded step, a few megabytes of observations at a time."""
        model: Any = self._model  # only our own DQN sends errors, and this layer may not import it
        indices = self._recorder.stored_indices()
        n_blocks = math.ceil(len(indices) / steps_per_block(store_of(self._recorder).layout))
        errors = []
        for block in np.array_split(indices, n_blocks):
            errors.append(model._first_errors(self._recorder.get(block, self._normalizer)))
        return np.concatenate(errors, dtype=float)

    def _returns_so_far(self, dones: np.ndarray, gamma: float) -> np.ndarray:
        """Compute the running return that ``VecNormalize`` would at each step. Both arrays are (steps, envs)."""
        returns = np.array(self._recorder.rewards[: len(dones)], np.float64)
        for step, ended in enumerate(dones):
            returns[step] += self._returns * gamma
            self._returns = np.where(ended, 0.0, returns[step])
        return returns


def _copy_changes(before: ActionNoise, now: ActionNoise, into: ActionNoise) -> None:
    """Copy only the attributes that have changed, so that a noise with a state keeps it."""
    for name, value in vars(now).items():
        if cloudpickle.dumps(value) != cloudpickle.dumps(vars(before).get(name)):
            vars(into)[name] = copy.deepcopy(value)
