"""A buffer's tie to the model that uses it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.batches import ReplaySamples
from sb3_per._buffers.overrides import AfterOverrides
from sb3_per._buffers.serving import gaps, handover, logs, refusals
from sb3_per._buffers.serving.callers import calling, running_train
from sb3_per._buffers.serving.handover import OwnsReplay
from sb3_per._buffers.serving.served import Served
from sb3_per._buffers.serving.training import Training
from sb3_per._util.warn import warn


def _no_model() -> None:
    return None


class Link:
    """Hears of each step, draw and update from the buffer, and serves the model that caused it.

    A link keeps neither the model nor the buffer alive. It gets to know a model in three stages, each of which
    includes the one before: ``recognise``, ``meet`` and ``start_learning``.
    """

    _training: Training

    def __init__(self) -> None:
        self.model: Callable[[], OffPolicyAlgorithm | None] = _no_model  # a weak reference
        self.is_known = False  # whether the buffer has ever had a model
        self.last_batch: ReplaySamples | None = None  # the newest that a train() other than ours has drawn
        self._model_logs_stats = False  # our own algorithms do
        self._guards_optimizers = False
        self._is_drawing = False  # an override of sample comes through draw twice
        self._logged_stats: dict[str, float] | None = None  # those that were logged since the last draw

        # SB3 replaces these two attributes of the model in a new call of learn(), so they identify the served one.
        self._start_time: float | None = None
        self._episode_starts: np.ndarray | None = None

        # What has happened in that call.
        self._n_updates_at_start = 0
        self._progress: float | None = None  # the model's, when the schedules last moved
        self._stored_until: int | None = None  # the model's num_timesteps at the last step that it stored
        self._has_old_observation = False  # see is_false_step
        self._has_seen_training = False  # whether train() has drawn, or anything has set priorities
        self._has_unserved_draws = False  # whether anything but train() has drawn

    # Getting to know the model

    def recognise(self, model: OffPolicyAlgorithm, buffer: Served) -> None:
        """Remember that this is the buffer's model."""
        if self.model() is not model:
            self.model = weakref.ref(model)
            self.is_known = True
            self._model_logs_stats = isinstance(model, OwnsReplay)
            self._training = Training(buffer)
            self._start_time = None
            self._stored_until = None
            self._has_old_observation = False
            self._guards_optimizers = False
        if buffer._overrides_sample() and "sample" not in vars(buffer):
            vars(buffer)["sample"] = AfterOverrides(buffer)

    def meet(self, model: OffPolicyAlgorithm, buffer: Served) -> None:
        """Give the buffer what it needs to take the model's data, but no setting yet."""
        self.recognise(model, buffer)
        handover.equip(model, buffer)

    def start_learning(self, model: OffPolicyAlgorithm, buffer: Served) -> None:
        """Give the buffer the model's settings, once for each call of ``learn()``.

        Call this when ``learn()`` has set itself up. If nobody does, its first step or draw does.
        """
        is_served = (
            self.model() is model
            and model.start_time == self._start_time
            and model._last_episode_starts is self._episode_starts
        )
        if is_served:
            return
        self.meet(model, buffer)
        handover.check_has_statistics(model)
        handover.hand_over(model, buffer)
        if buffer._takes_errors():
            refusals.check_can_give_errors(model)

        has_dropped_a_step = self._stored_until is not None and model._num_timesteps_at_start > self._stored_until
        if _take_reset_flags(model):
            self._has_old_observation = False
            buffer.end_episodes()
        elif has_dropped_a_step:
            self._has_old_observation = True

        self._start_time = model.start_time
        self._episode_starts = model._last_episode_starts
        self._n_updates_at_start = model._n_updates
        self._progress = None
        self._stored_until = None
        self._has_seen_training = False
        self._has_unserved_draws = False
        self._training.start_learning()
        if not isinstance(model, OwnsReplay):  # our own algorithms fill an empty buffer before they train
            _warn_if_empty(model, buffer)

    def catch_up(self, method: str, buffer: Served) -> OffPolicyAlgorithm | None:
        """If the buffer's model is running the method of this name, serve its ``learn()`` and return the model."""
        caller = calling(method)
        if caller is None or getattr(caller.model, "replay_buffer", None) is not buffer:
            return None
        self.start_learning(caller.model, buffer)
        return caller.model

    # Steps

    def is_next_step(self, model: OffPolicyAlgorithm, obs: object) -> bool:
        """Return whether this is plainly the model's step after its last, which spares the search for the caller."""
        return (
            obs is model._last_original_obs
            and model.start_time == self._start_time
            and model.num_timesteps - model.n_envs == self._stored_until
            and model._last_episode_starts is self._episode_starts
        )

    def is_false_step(self, model: OffPolicyAlgorithm, buffer: Served) -> bool:
        """Return whether the model's step must not be stored. If so, the open episodes are ended.

        SB3 drops the step at which a callback stops training, and the next ``learn()`` starts from the observation
        before it. So the first step of that call leads from an old observation to one that does not follow from it.
        """
        self._stored_until = model.num_timesteps
        if not self._has_old_observation:
            return False
        self._has_old_observation = False
        buffer.end_episodes()
        return True

    def after_step(self, model: OffPolicyAlgorithm, buffer: Served, dones: ArrayLike) -> None:
        """Refuse training that has passed the buffer by, and record its figures if SB3 is about to write its log."""
        self._stored_until = model.num_timesteps
        if self._has_unserved_draws and not self._has_seen_training and model._n_updates > self._n_updates_at_start + 1:
            self._has_seen_training = True
            if buffer._takes_errors():
                raise refusals.unseen_training(model)
        if self._model_logs_stats:
            return

        if type(dones) is np.ndarray and dones.ndim and True not in dones.tolist():  # for a few envs, a list is quicker
            return
        n_ended = int(np.count_nonzero(dones))
        if n_ended and _writes_log_after(model, n_ended):
            self._logged_stats = buffer.stats()
            logs.log_stats(model.logger, self._logged_stats)

    # Draws and updates

    def draw(self, buffer: Served, sample: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Return ``sample(*args, **kwargs)``. If a stock model's ``train()`` has asked for the batch, it is served."""
        if self._is_drawing:
            return sample(*args, **kwargs)
        caller = running_train(self.model())
        if caller is None:
            self._has_unserved_draws = True
            return sample(*args, **kwargs)
        model = caller.model
        if caller.module.startswith("sb3_per."):  # our own train() weights its loss itself
            if self.model() is model:
                self._training.note_errors()
                self._has_seen_training = True
            return sample(*args, **kwargs)
        if model.replay_buffer is not buffer:
            return sample(*args, **kwargs)

        self.start_learning(model, buffer)
        self._has_seen_training = True
        if model._current_progress_remaining != self._progress:
            buffer.set_progress(model._current_progress_remaining)
        self._is_drawing = True
        try:
            batch = sample(*args, **kwargs)
        finally:
            self._is_drawing = False
        self.last_batch = batch

        may_have_gaps = buffer._store.has_outside_data and not (self._guards_optimizers or buffer._takes_errors())
        if may_have_gaps and gaps.has_gaps(batch):
            self._guards_optimizers = True
            gaps.guard_optimizers(model)

        logger = getattr(model, "_logger", None)
        if logger is not None and not logs.has_stats(logger):
            logs.log_stats(logger, self._logged_stats or buffer.stats())  # for whoever writes the log next
        self._logged_stats = None
        return self._training.serve(caller, buffer, batch)

    def note_progress(self) -> None:
        """Hear that somebody has moved the schedules. They then stay there until the model's progress changes."""
        model = self.model()
        if model is not None:
            self._progress = model._current_progress_remaining

    def note_update(self, indices: ArrayLike | th.Tensor) -> None:
        """Hear that somebody has called ``update_priorities``."""
        model = self.model()
        if model is not None:
            self._has_seen_training = True
            self._training.note_update(model, indices)


def _take_reset_flags(model: OffPolicyAlgorithm) -> bool:
    """Return whether the model has reset its env since the last call of this function, and clear the flags that say so.

    SB3 sets them at a reset. Its off-policy algorithms neither read nor clear them.
    """
    starts = model._last_episode_starts
    if starts is None or not starts.any():
        return False
    model._last_episode_starts = np.zeros_like(starts)
    return True


def _writes_log_after(model: OffPolicyAlgorithm, n_ended: int) -> bool:
    """Return whether SB3 will write its log once it has counted the episodes that have just ended."""
    rollout = calling("collect_rollouts")
    if rollout is None:
        return False
    interval = cast("int | None", rollout.variable("log_interval"))
    if not interval:
        return False
    return (model._episode_num + n_ended) // interval > model._episode_num // interval


def _warn_if_empty(model: OffPolicyAlgorithm, buffer: Served) -> None:
    if buffer._store.n_transitions == 0 and model._num_timesteps_at_start > model.learning_starts:
        warn(
            f"Training resumes at step {model._num_timesteps_at_start:,}, past learning_starts, with an empty replay "
            "buffer, so it will overfit the first few steps. Call load_replay_buffer() first, or use load_checkpoint()."
        )
