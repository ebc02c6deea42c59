"""Which of a ``train()``'s batches get weights and give errors, and when a ``train()`` is refused."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.batches import SequenceSamples, check_has_weights
from sb3_per._buffers.serving import refusals
from sb3_per._buffers.serving.callers import Caller, Site, training
from sb3_per._buffers.serving.draws import Draw, Habits
from sb3_per._buffers.serving.handover import Served
from sb3_per._buffers.serving.marks import Role, marked_column
from sb3_per._util import checks

_FEEDS_ERRORS = "_sb3_per_feeds_errors"  # an attribute of the model, so that a resumed run still knows
_MOST_ROLLOUTS_WITHOUT_ERRORS = 100  # for a train() that has given some, and so may merely skip a batch


class _Drawn(NamedTuple):
    indices: np.ndarray
    train: str | None  # the name of the one that drew it, unless that is a library's
    draw: Draw | None = None  # if it was marked


class Training:
    """Follows the batches that one model's ``train()`` draws from one buffer."""

    def __init__(self, buffer: Served) -> None:
        self._buffer = weakref.ref(buffer)
        self._newest: dict[Site, _Drawn] = {}
        self._before_newest: dict[Site, _Drawn] = {}  # errors may come back a step late
        self._unanswered: dict[Site, set[int]] = {}  # the steps at which each has drawn since errors last came in
        self._habits = Habits()
        self._first_step: int | None = None
        self._is_trusted = False
        self._is_feeding = False

    def start_learning(self) -> None:
        """An exception may have ended the last call between a draw and its errors."""
        self._unanswered.clear()

    def note_errors(self) -> None:
        self._unanswered.clear()
        self._is_trusted = True

    def serve(self, caller: Caller, buffer: Served, batch: Any) -> Any:
        """The batch, marked if it needs weights or errors."""
        model = caller.model
        feeding = vars(model).get(_FEEDS_ERRORS)
        if (feeding is not None and feeding == _name_of(caller)) or not _needs_serving(buffer, batch):
            return batch
        is_users = caller.is_users
        site = caller.site()
        earlier = self._close(site, buffer)
        if self._first_step is None:
            self._first_step = model.num_timesteps
        # One that seems to give its errors itself gets a rollout to show that, so that its first step stays its own.
        is_on_trial = model.num_timesteps == self._first_step and is_users and caller.mentions("update_priorities")
        is_addition = is_users and caller.calls_its_base()  # its own batches are beside those of the algorithm
        if not is_on_trial:
            self._check_is_answered(model, site, is_addition, earlier)
        name = _name_of(caller) if is_users else None
        if is_on_trial or isinstance(batch, SequenceSamples):
            self._newest[site] = _Drawn(batch.indices, name)
            return batch
        draw = Draw(
            weights=batch.weights,
            n_rows=len(batch.indices),
            huber_threshold=buffer._huber_threshold(),
            habits=Habits(bootstraps=True) if is_addition else self._habits,
            feed_back=functools.partial(_feed_back, weakref.ref(self), batch.indices),
            is_training=functools.partial(_is_training, weakref.ref(model)),
        )
        self._newest[site] = _Drawn(batch.indices, name, draw)
        rewards = marked_column(batch.rewards, draw, Role.REWARDS)
        return batch._replace(rewards=rewards, weights=marked_column(batch.weights, draw, Role.WEIGHTS))

    def feed_back(self, indices: np.ndarray, errors: np.ndarray) -> None:
        self.note_errors()
        buffer = self._buffer()
        if buffer is None or not buffer._takes_errors():
            return
        self._is_feeding = True
        try:
            buffer.update_priorities(indices, th.from_numpy(errors))
        finally:
            self._is_feeding = False

    def note_update(self, model: OffPolicyAlgorithm, indices: Any) -> None:
        """A ``train()`` that gives the errors of a batch that it drew is left alone from now on."""
        if self._is_feeding or not self._newest:
            return
        given = checks.column("indices", indices, np.int64)
        caller = training(model)
        for site, drawn in (*self._newest.items(), *self._before_newest.items()):
            is_in_its_train = caller is not None and caller.frame.f_code is site[-1][0]
            if drawn.train is not None and _is_given_back(drawn, given, is_in_its_train):
                self._leave_alone(model, drawn.train)
                return

    def _leave_alone(self, model: OffPolicyAlgorithm, train: str) -> None:
        vars(model)[_FEEDS_ERRORS] = train
        for drawn in self._newest.values():
            if drawn.train == train and drawn.draw is not None:
                drawn.draw.is_open = False
                drawn.draw.is_left_alone = True
        self._newest = {site: drawn for site, drawn in self._newest.items() if drawn.train != train}
        self._before_newest.clear()

    def _close(self, site: Site, buffer: Served) -> Draw | None:
        """The site's last draw, whose marks now end."""
        if site not in self._newest:
            return None
        self._before_newest[site] = self._newest[site]
        draw = self._newest[site].draw
        if draw is not None:
            draw.is_open = False
            if draw.is_weighted_by_train and not buffer._takes_errors():
                self.note_errors()
        return draw

    def _check_is_answered(self, model: Any, site: Site, is_addition: bool, earlier: Draw | None) -> None:
        steps = self._unanswered.setdefault(site, set())
        if self._is_trusted:
            is_overdue = len(steps) > _MOST_ROLLOUTS_WITHOUT_ERRORS
        elif is_addition or (earlier is not None and earlier.is_compared):  # one backward pass may serve many batches
            is_overdue = bool(steps - {model.num_timesteps})
        else:
            is_overdue = bool(steps)
        if is_overdue:
            steps.clear()
            if earlier is not None and earlier.has_bare_subtraction:
                raise refusals.lap_without_loss_function(model)
            raise refusals.no_td_error(model)
        steps.add(model.num_timesteps)


def _feed_back(reference: weakref.ref[Training], indices: np.ndarray, errors: np.ndarray) -> None:
    """A draw is held by its ``Training``, so it must not hold that in turn."""
    training = reference()
    if training is not None:
        training.feed_back(indices, errors)


def _is_training(model: weakref.ref[OffPolicyAlgorithm]) -> bool:
    return training(model()) is not None


def _name_of(caller: Caller) -> str:
    """It tells a subclass's ``train()`` from the stock one, which that may call, or which may load its file."""
    return f"{type(caller.model).__qualname__} in {caller.module}"


def _is_given_back(drawn: _Drawn, given: np.ndarray, is_in_its_train: bool) -> bool:
    """From elsewhere, only the very batch counts. In its ``train()`` a part will do, if the buffer has read none."""
    if not is_in_its_train:
        return np.array_equal(drawn.indices, given)
    is_given = np.isin(drawn.indices, given)
    is_read = drawn.draw is not None and drawn.draw.function is not None
    return bool(is_given.all() if is_read else is_given.any())


def _needs_serving(buffer: Served, batch: Any) -> bool:
    takes_errors = buffer._takes_errors()
    if takes_errors or buffer.beta > 0:
        check_has_weights(batch, buffer)
    elif not (buffer._changes_batches() and hasattr(batch, "weights") and hasattr(batch, "indices")):
        return False
    return takes_errors or bool((batch.weights != 1).any())
