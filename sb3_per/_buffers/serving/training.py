"""Decides which batches of a ``train()`` get weights and give errors, and when a ``train()`` is left alone or refused.

A *site* is one place in a ``train()`` that draws batches. A site is *answered* when errors come back.
"""

from __future__ import annotations

import functools
import weakref
from typing import NamedTuple

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.batches import ReplaySamples, SequenceSamples, check_has_weights
from sb3_per._buffers.serving import refusals
from sb3_per._buffers.serving.callers import Caller, Site, running_train
from sb3_per._buffers.serving.marks import Role, marked_column
from sb3_per._buffers.serving.served import Served
from sb3_per._buffers.serving.weighting import Draw, Habits
from sb3_per._util import checks

Samples = ReplaySamples | SequenceSamples

# A model's attribute, so that a resumed run still knows: the name of the train() that calls update_priorities itself.
_FEEDS_ERRORS = "_sb3_per_feeds_errors"
_MOST_ROLLOUTS_WITHOUT_ERRORS = 100  # for a train() that has given some, and so may merely skip a batch


class _Drawn(NamedTuple):
    """What is remembered of a site's batch."""

    indices: np.ndarray
    train_name: str | None  # None if a library's train() drew it
    draw: Draw | None = None  # None if it was not marked


class Training:
    """Follows the batches that one model's ``train()`` draws from one buffer."""

    def __init__(self, buffer: Served) -> None:
        self._buffer = weakref.ref(buffer)
        self._newest: dict[Site, _Drawn] = {}
        self._before_newest: dict[Site, _Drawn] = {}  # errors may come back a step late
        self._unanswered: dict[Site, set[int]] = {}  # the model's steps at which each drew since errors last came in
        self._habits = Habits()
        self._first_step: int | None = None  # the model's step at the first batch that needed serving
        self._has_had_errors = False
        self._is_feeding = False  # whether the running call of update_priorities is this object's own

    def start_learning(self) -> None:
        """Forget unanswered draws: an exception may have ended the last ``learn()`` between a draw and its errors."""
        self._unanswered.clear()

    def note_errors(self) -> None:
        """Count every site as answered."""
        self._unanswered.clear()
        self._has_had_errors = True

    def serve(self, caller: Caller, buffer: Served, batch: Samples) -> Samples:
        """Return the batch that a ``train()`` has drawn, with marks if it needs weights or must give errors."""
        model = caller.model
        left_alone = vars(model).get(_FEEDS_ERRORS)
        if left_alone is not None and left_alone == _name_of(caller):
            return batch
        if not _needs_serving(buffer, batch):
            return batch

        site = caller.site()
        previous = self._close_newest(site, buffer)
        if self._first_step is None:
            self._first_step = model.num_timesteps
        is_users = caller.is_users
        # A train() that seems to give its errors itself gets a rollout to show that, so its first step stays its own.
        is_on_trial = is_users and model.num_timesteps == self._first_step and caller.mentions("update_priorities")
        # A train() that calls its base's draws batches beside those of the algorithm.
        is_addition = is_users and caller.calls_its_base()
        if not is_on_trial:
            self._check_is_answered(model, site, is_addition, previous)

        train_name = _name_of(caller) if is_users else None
        if is_on_trial or isinstance(batch, SequenceSamples):
            self._newest[site] = _Drawn(batch.indices, train_name)
            return batch
        draw = Draw(
            weights=batch.weights,
            n_rows=len(batch.indices),
            huber_threshold=buffer._huber_threshold(),
            habits=Habits(bootstraps=True) if is_addition else self._habits,
            feed_back=functools.partial(_feed_back, weakref.ref(self), batch.indices),
            is_training=functools.partial(_is_training, weakref.ref(model)),
        )
        self._newest[site] = _Drawn(batch.indices, train_name, draw)
        return batch._replace(
            rewards=marked_column(batch.rewards, draw, Role.REWARDS),
            weights=marked_column(batch.weights, draw, Role.WEIGHTS),
        )

    def feed_back(self, indices: np.ndarray, errors: np.ndarray) -> None:
        """Set a served batch's priorities from the TD errors that its marks have found."""
        self.note_errors()
        buffer = self._buffer()
        if buffer is None or not buffer._takes_errors():
            return
        self._is_feeding = True
        try:
            buffer.update_priorities(indices, th.from_numpy(errors))
        finally:
            self._is_feeding = False

    def note_update(self, model: OffPolicyAlgorithm, indices: ArrayLike | th.Tensor) -> None:
        """Leave a ``train()`` alone from now on if this call of ``update_priorities`` answers a batch of its own."""
        if self._is_feeding or not self._newest:
            return
        given = checks.column("indices", indices, np.int64)
        caller = running_train(model)
        for site, drawn in (*self._newest.items(), *self._before_newest.items()):
            code_of_train, _ = site[-1]
            is_in_its_train = caller is not None and caller.frame.f_code is code_of_train
            if drawn.train_name is not None and _is_given_back(drawn, given, is_in_its_train):
                self._leave_alone(model, drawn.train_name)
                return

    def _leave_alone(self, model: OffPolicyAlgorithm, train_name: str) -> None:
        vars(model)[_FEEDS_ERRORS] = train_name
        for drawn in self._newest.values():
            if drawn.train_name == train_name and drawn.draw is not None:
                drawn.draw.is_open = False
                drawn.draw.is_left_alone = True
        self._newest = {site: drawn for site, drawn in self._newest.items() if drawn.train_name != train_name}
        self._before_newest.clear()

    def _close_newest(self, site: Site, buffer: Served) -> Draw | None:
        """End the marks of a site's last batch, and return its draw."""
        if site not in self._newest:
            return None
        drawn = self._newest[site]
        self._before_newest[site] = drawn
        if drawn.draw is not None:
            drawn.draw.is_open = False
            if drawn.draw.is_weighted_by_train and not buffer._takes_errors():  # it has done all that is needed
                self.note_errors()
        return drawn.draw

    def _check_is_answered(
        self, model: OffPolicyAlgorithm, site: Site, is_addition: bool, previous: Draw | None
    ) -> None:
        """Refuse a ``train()`` whose site draws again although its errors are overdue. Otherwise, count this draw."""
        steps = self._unanswered.setdefault(site, set())
        if self._has_had_errors:
            is_overdue = len(steps) > _MOST_ROLLOUTS_WITHOUT_ERRORS
        elif is_addition or (previous is not None and previous.is_compared):
            # One backward pass may serve many batches, so the errors have until the next rollout.
            is_overdue = bool(steps - {model.num_timesteps})
        else:
            is_overdue = bool(steps)
        if is_overdue:
            steps.clear()
            if previous is not None and previous.has_bare_subtraction:
                raise refusals.lap_without_loss_function(model)
            raise refusals.no_td_error(model)
        steps.add(model.num_timesteps)


def _needs_serving(buffer: Served, batch: Samples) -> bool:
    """Return whether the buffer takes errors, or the batch has a weight other than 1."""
    if buffer._takes_errors():
        check_has_weights(batch, buffer)
        return True
    if buffer.beta > 0:
        check_has_weights(batch, buffer)
    else:
        may_have_own_weights = buffer._changes_batches() and hasattr(batch, "weights") and hasattr(batch, "indices")
        if not may_have_own_weights:
            return False
    return bool((batch.weights != 1).any())


def _name_of(caller: Caller) -> str:
    """Return a name that tells a subclass's ``train()`` from the stock one, which it may call or share a file with."""
    return f"{type(caller.model).__qualname__} in {caller.module}"


def _is_given_back(drawn: _Drawn, given: np.ndarray, is_in_its_train: bool) -> bool:
    """Return whether the indices that were given to ``update_priorities`` answer this batch.

    From outside its ``train()``, they must be the batch's exactly. Inside, they must include all of the batch's if the
    marks have already found its errors, and otherwise any one will do.
    """
    if not is_in_its_train:
        return np.array_equal(drawn.indices, given)
    is_given = np.isin(drawn.indices, given)
    has_errors = drawn.draw is not None and drawn.draw.compared_by is not None
    return bool(is_given.all() if has_errors else is_given.any())


# A draw calls these two. They take weak references, since a draw must keep neither its Training nor the model alive.


def _feed_back(reference: weakref.ref[Training], indices: np.ndarray, errors: np.ndarray) -> None:
    training = reference()
    if training is not None:
        training.feed_back(indices, errors)


def _is_training(model: weakref.ref[OffPolicyAlgorithm]) -> bool:
    return running_train(model()) is not None
