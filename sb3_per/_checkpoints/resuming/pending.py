"""Holds the pieces of a checkpoint that can be restored only inside the model's next ``learn()``.

The callbacks are not known before that call, and setting it up disturbs the generators and the buffer's settings.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_per._buffers.pickles import Pickles
from sb3_per._checkpoints.generators import Generators, SavedGenerators
from sb3_per._checkpoints.resuming.callbacks import Callbacks, SavedCallbacks
from sb3_per._checkpoints.resuming.settings import ReplaySettings, SavedSettings
from sb3_per._loop.callback_tree import depth_first
from sb3_per._loop.joining import join
from sb3_per._loop.runs import Interruption, Run
from sb3_per._loop.stand_ins import put_stand_in, remove_stand_in

_METHOD = "_setup_learn"


class KeepsCallbacks:
    """Marks the callback that saves the others' state. They get it back only in a ``learn()`` that has such a one."""


class ExactPieces(NamedTuple):
    """The states that an exact resume restores last, once ``learn()`` has set itself up."""

    settings: SavedSettings
    generators: SavedGenerators


def pending_of(model: OffPolicyAlgorithm) -> Pending:
    """Return the model's ``Pending``, after giving it an empty one if it has none. Call ``leave_if_done`` after use."""
    pending = vars(model).get(_METHOD)
    if not isinstance(pending, Pending):
        pending = Pending(model)
        put_stand_in(model, _METHOD, pending)
    return pending


class Pending:
    """Stands in for a model's ``_setup_learn`` until all is restored. From there it joins the loop, as its first."""

    def __init__(self, model: OffPolicyAlgorithm) -> None:
        self._model = model
        self.saved_device = "cpu"
        self.has_exact_env = False  # whether the env goes on from where it was saved
        # What is still to be restored
        self.callbacks: SavedCallbacks = {}
        self.interruption: Interruption | None = None
        self.exact_pieces: ExactPieces | None = None

    def leave_if_done(self) -> None:
        """Give the model its own ``_setup_learn`` back, if nothing is left to restore."""
        if not (self.callbacks or self._has_rollout_state()):
            remove_stand_in(self._model, _METHOD)

    def give_up_exactness(self) -> None:
        """Have a restored env reset after all. A step that it has played is lost with its episode."""
        if self.has_exact_env:
            self._model._last_obs = None
            self._drop_rollout_state()

    def _has_rollout_state(self) -> bool:
        return self.interruption is not None or self.exact_pieces is not None

    def _drop_rollout_state(self) -> None:
        self.interruption = None
        self.exact_pieces = None
        self.has_exact_env = False

    def __call__(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        """Call the model's own ``_setup_learn``, and join the loop if there is something to restore in it."""
        model = self._model
        if reset_num_timesteps or model._last_obs is None:  # SB3 is about to reset the env
            self.give_up_exactness()
        if reset_num_timesteps:  # the user starts a new run
            self.callbacks = {}
            self._drop_rollout_state()

        noise = copy.deepcopy(model.action_noise) if self.has_exact_env else None
        total, root = type(model)._setup_learn(model, total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        if noise is not None and type(noise) is type(model.action_noise):  # SB3 has reset the noise
            vars(model.action_noise).update(vars(noise))

        self.leave_if_done()
        restores_callbacks = bool(self.callbacks) and _has_keeper(root)
        if self._has_rollout_state() or restores_callbacks:
            join(model, self._restoring, is_first=True)
            total = max(total, model.num_timesteps + 1)  # so that SB3 enters our loop, even at or past the run's end
        return total, root

    @contextlib.contextmanager
    def _restoring(self, run: Run) -> Iterator[None]:
        """Restore the pending pieces as the loop starts."""
        model = self._model
        if self.interruption is not None and self.interruption.position.is_started:
            run.callback.on_rollout_start()  # new callbacks may rely on it. What that changes in them is undone below.
        if _has_keeper(run.callback):
            pickles = Pickles(model, model.replay_buffer, self.saved_device)
            Callbacks(run.callback, pickles).load_state_dict(self.callbacks)
            self.callbacks = {}
        if self.exact_pieces is not None:
            ReplaySettings(model).load_state_dict(self.exact_pieces.settings)
            Generators(model).load_state_dict(self.exact_pieces.generators)
        run.interruption = self.interruption
        self._drop_rollout_state()
        self.leave_if_done()
        yield


def _has_keeper(callbacks: MaybeCallback) -> bool:
    """Return whether one of the callbacks saves the others' state.

    Offline and with actors, ``_setup_learn`` returns the callbacks as the user gave them, which may be as a list.
    """
    roots = callbacks if isinstance(callbacks, list) else [callbacks]
    return any(isinstance(callback, KeepsCallbacks) for root in roots for callback in depth_first(root))
