"""An off-policy model's training loop in two halves: one acts, and one learns from what arrives.

The learning half keeps SB3's names for its frames, and ``self`` for the model, since that is how a signal tells whether
the moment is safe (``signals.py``).
"""

from __future__ import annotations

import math
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit


def n_updates(model: Any) -> int:
    return model._n_updates


def exploration_rate(model: Any) -> float | None:
    """The model's attribute is 0 until its first step."""
    if not hasattr(model, "exploration_schedule"):
        return None
    if model.num_timesteps > model._num_timesteps_at_start:
        return model.exploration_rate
    return model.exploration_schedule(1 - model.num_timesteps / max(model._total_timesteps, 1))


class ActingCopy:
    """Makes a loaded model explore as it is told to, and never learn."""

    def __init__(self, model: Any) -> None:
        self.model, self._normalizer, predict = model, None, model.predict

        def predict_normalized(obs: Any, *args: Any, **kwargs: Any) -> Any:
            return predict(obs if self._normalizer is None else self._normalizer.normalize_obs(obs), *args, **kwargs)

        vars(model).update(predict=predict_normalized, _on_step=lambda: None)
        self._callback = model._setup_learn(1)[1]

    def play(self, steps: int, is_warming_up: bool, rate: float | None, normalizer: Any) -> None:
        model, self._normalizer = self.model, normalizer
        if rate is not None:
            model.exploration_rate = rate
        length, start = TrainFreq(steps, TrainFrequencyUnit.STEP), math.inf if is_warming_up else 0
        model.collect_rollouts(model.env, self._callback, length, model.replay_buffer, model.action_noise, start)

    def errors(self, batch: Any) -> np.ndarray:
        return self.model._first_errors(batch).astype(np.float64)


class Feed(Protocol):
    """Where the learning half gets its steps."""

    def ration(self, waits: bool) -> None: ...
    def step(self) -> tuple[list[dict[str, Any]], np.ndarray, np.ndarray] | None: ...
    def store(self) -> None: ...
    def log(self) -> None: ...


def set_up(model: Any, total_timesteps: int, *options: Any) -> tuple[int, BaseCallback]:
    return model._setup_learn(total_timesteps, *options)


def learn(
    self: Any, feed: Feed, total_timesteps: int, callback: BaseCallback, log_interval: int | None, keeps_ratio: bool
) -> None:
    callback.on_training_start(locals(), globals())
    owed = 0.0  # calls of _on_step, which moves a DQN's target network
    while self.num_timesteps < self._total_timesteps:
        length, before = self.train_freq, self.num_timesteps
        if not collect_rollouts(self, feed, callback, log_interval, length if keeps_ratio else None):
            break
        if self.num_timesteps <= self.learning_starts or self.gradient_steps == 0:
            continue
        steps = self.num_timesteps - before if keeps_ratio else _usual_steps(self, length)
        self.train(batch_size=self.batch_size, gradient_steps=self.gradient_steps if self.gradient_steps > 0 else steps)
        owed += 0 if keeps_ratio else steps / self.n_envs
        while owed >= 1:
            self._on_step()
            owed -= 1
    feed.log()
    callback.on_training_end()


def _usual_steps(model: Any, length: TrainFreq) -> int:
    """How many steps ``learn()`` would take between two calls of ``train``."""
    if length.unit == TrainFrequencyUnit.STEP:
        return length.frequency * model.n_envs
    return length.frequency * max(model.num_timesteps // max(model._episode_num, 1), 1)


def collect_rollouts(
    self: Any, feed: Feed, callback: BaseCallback, log_interval: int | None, length: TrainFreq | None
) -> bool:
    """Without a ``length``, it takes what has arrived. False if a callback wants to stop."""
    if self.policy.training:  # switching walks every module
        self.policy.set_training_mode(False)
    callback.on_rollout_start()
    is_idle = self.num_timesteps <= self.learning_starts or self.gradient_steps == 0
    if length is None:
        feed.ration(waits=is_idle)
    counts = dict.fromkeys(TrainFrequencyUnit, 0)
    while self.num_timesteps < self._total_timesteps and (length is None or counts[length.unit] < length.frequency):
        if (taken := feed.step()) is None:
            break
        infos, dones, rewards = taken
        self.num_timesteps += self.n_envs
        callback.update_locals({"infos": infos, "dones": dones, "rewards": rewards})
        if not callback.on_step():
            return False
        self._update_info_buffer(infos, dones)
        feed.store()
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        if length is not None or is_idle:
            self._on_step()
        counts[TrainFrequencyUnit.STEP] += 1
        for _ in range(np.count_nonzero(dones)):
            counts[TrainFrequencyUnit.EPISODE] += 1
            self._episode_num += 1
            if log_interval is not None and self._episode_num % log_interval == 0:
                feed.log()
                self.dump_logs()
    callback.on_rollout_end()
    return True
