"""A buffer's tie to the model that uses it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.overrides import AfterOverrides
from sb3_per._buffers.serving import gaps, handover, logs, refusals
from sb3_per._buffers.serving.callers import calling, training
from sb3_per._buffers.serving.handover import OwnsReplay, Served
from sb3_per._buffers.serving.training import Training
from sb3_per._util.warn import warn


def _nobody() -> None:
    return None


class Link:
    """The buffer tells it of each step, draw and update. It keeps neither the model nor the buffer alive."""

    _training: Training

    def __init__(self) -> None:
        self.model: Callable[[], Any] = _nobody
        self.is_known = False  # whether it has ever had a model
        self.last_batch: Any = None  # that a train() other than ours has drawn
        self._start_time: float | None = None  # of the call of learn() that has been served
        self._episode_starts: np.ndarray | None = None
        self._progress: float | None = None  # the model's, when the schedules last moved
        self._stored_until: int | None = None  # the model's count of steps at the last that it stored
        self._has_old_observation = False
        self._n_updates = 0  # the model's, when this call of learn() began
        self._is_heard = False  # whether, in this call, its train() has drawn or anything has set priorities
        self._has_unserved_draws = False
        self._logs_itself = False
        self._stats: dict[str, float] | None = None  # those that were logged since the last draw
        self._is_drawing = False
        self._guards_weights = False

    def recognise(self, model: OffPolicyAlgorithm, buffer: Served) -> None:
        if self.model() is not model:
            self.model = weakref.ref(model)
            self.is_known = True
            self._logs_itself = isinstance(model, OwnsReplay)
            self._training = Training(buffer)
            self._start_time = None
            self._stored_until = None
            self._has_old_observation = False
            self._guards_weights = False
        if buffer._overrides_sample() and "sample" not in vars(buffer):
            vars(buffer)["sample"] = AfterOverrides(buffer)

    def meet(self, model: OffPolicyAlgorithm, buffer: Served) -> None:
        """Give the buffer what it needs to take the model's data, and no setting yet."""
        self.recognise(model, buffer)
        handover.equip(model, buffer)

    def start_learning(self, model: OffPolicyAlgorithm, buffer: Served) -> None:
        """Call once ``learn()`` has set itself up. Otherwise, the first step or draw does."""
        is_served = (
            self.model() is model
            and model.start_time == self._start_time
            and model._last_episode_starts is self._episode_starts
        )
        if is_served:
            return
        self.meet(model, buffer)
        handover.check_has_normalizer(model)
        handover.hand_over(model, buffer)
        if buffer._takes_errors():
            refusals.check_can_give_errors(model)
        has_dropped_a_step = self._stored_until is not None and model._num_timesteps_at_start > self._stored_until
        self._stored_until = None
        self._has_old_observation |= has_dropped_a_step
        if _has_reset_its_env(model):
            self._has_old_observation = False
            buffer.end_episodes()
        self._start_time = model.start_time
        self._episode_starts = model._last_episode_starts
        self._progress = None
        self._n_updates = model._n_updates
        self._is_heard = False
        self._has_unserved_draws = False
        self._training.start_learning()
        if not isinstance(model, OwnsReplay):  # ours first fill it
            _warn_if_empty(model, buffer)

    def catch_up(self, method: str, buffer: Served) -> Any:
        """The buffer's model, if this method of it is running. Its ``learn()`` is then served."""
        caller = calling(method)
        if caller is None or getattr(caller.model, "replay_buffer", None) is not buffer:
            return None
        self.start_learning(caller.model, buffer)
        return caller.model

    def is_next_step(self, model: Any, obs: Any) -> bool:
        """Whether this is plainly the model's step after its last, which spares the search for its caller."""
        return (
            obs is model._last_original_obs
            and model.start_time == self._start_time
            and model.num_timesteps - model.n_envs == self._stored_until
            and model._last_episode_starts is self._episode_starts
        )

    def is_false_step(self, model: OffPolicyAlgorithm, buffer: Served) -> bool:
        """SB3 drops the step at which a callback stops training, and starts the next from the observation before."""
        self._stored_until = model.num_timesteps
        if not self._has_old_observation:
            return False
        self._has_old_observation = False
        buffer.end_episodes()
        return True

    def after_step(self, model: Any, buffer: Served, dones: Any) -> None:
        """Refuse training that has passed the buffer by, and record its figures if SB3 is about to write its log."""
        self._stored_until = model.num_timesteps
        if self._has_unserved_draws and not self._is_heard and model._n_updates > self._n_updates + 1:
            self._is_heard = True
            if buffer._takes_errors():
                raise refusals.unseen_training(model)
        if self._logs_itself:
            return
        ended = dones.tolist().count(True) if type(dones) is np.ndarray and dones.ndim else np.count_nonzero(dones)
        if not ended:
            return
        rollout = calling("collect_rollouts")
        interval: Any = None if rollout is None else rollout.variable("log_interval")
        if interval and (model._episode_num + ended) // interval > model._episode_num // interval:
            self._stats = buffer.stats()
            logs.log_stats(model.logger, self._stats)

    def draw(self, buffer: Served, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """What ``sample`` gives. If the model's ``train()`` asked for it, it is served."""
        caller = None if self._is_drawing else training(self.model())
        if caller is None:
            self._has_unserved_draws |= not self._is_drawing
            return sample(*args, **kwargs)
        if caller.module.startswith("sb3_per."):  # our own train() weights its loss itself
            if self.model() is caller.model:
                self._training.note_errors()
                self._is_heard = True
            return sample(*args, **kwargs)
        model = caller.model
        if model.replay_buffer is not buffer:
            return sample(*args, **kwargs)
        self.start_learning(model, buffer)
        self._is_heard = True
        if model._current_progress_remaining != self._progress:
            buffer.set_progress(model._current_progress_remaining)
        self._is_drawing = True
        try:
            self.last_batch = sample(*args, **kwargs)
        finally:
            self._is_drawing = False
        may_have_gaps = buffer._store.has_outside_data and not (self._guards_weights or buffer._takes_errors())
        if may_have_gaps and gaps.has_gaps(self.last_batch):
            self._guards_weights = True
            gaps.guard_optimizers(model)
        logger = getattr(model, "_logger", None)
        if logger is not None and not logs.has_stats(logger):
            logs.log_stats(logger, self._stats or buffer.stats())  # for whoever writes the log next
        self._stats = None
        return self._training.serve(caller, buffer, self.last_batch)

    def note_progress(self) -> None:
        """Whoever has moved the schedules, they stay there until the model's progress changes."""
        model = self.model()
        if model is not None:
            self._progress = model._current_progress_remaining

    def note_update(self, indices: Any) -> None:
        model = self.model()
        if model is not None:
            self._is_heard = True
            self._training.note_update(model, indices)


def _has_reset_its_env(model: OffPolicyAlgorithm) -> bool:
    """Since the last call. SB3 sets these flags at a reset; off-policy algorithms neither read nor clear them."""
    starts = model._last_episode_starts
    if starts is None or not starts.any():
        return False
    model._last_episode_starts = starts & False
    return True


def _warn_if_empty(model: OffPolicyAlgorithm, buffer: Served) -> None:
    if buffer._store.n_transitions == 0 and model._num_timesteps_at_start > model.learning_starts:
        warn(
            f"Training resumes at step {model._num_timesteps_at_start:,}, past learning_starts, with an empty replay "
            "buffer, so it will overfit the first few steps. Call load_replay_buffer() first, or use load_checkpoint()."
        )
