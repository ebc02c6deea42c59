"""What a loaded model still has to do in its next ``learn()``."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_per._buffers.pickles import Pickles
from sb3_per._checkpoints.resuming.callbacks import Callbacks, Saved
from sb3_per._loop.callback_tree import depth_first
from sb3_per._loop.joining import join
from sb3_per._loop.runs import Interruption, Run
from sb3_per._loop.stand_ins import put_stand_in, remove_stand_in

_METHOD = "_setup_learn"


class KeepsCallbacks:
    """Marks the callback that saves the others' state. They get it back only in a ``learn()`` that has one."""


def pending_of(model: Any) -> Pending:
    found = vars(model).get(_METHOD)
    return found if isinstance(found, Pending) else Pending(model)


class Pending:
    """It stands in for the model's ``_setup_learn``, and joins the loop from there, until all is done."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.callbacks: Saved = {}
        self.saved_device = "cpu"
        self.interruption: Interruption | None = None
        self.has_exact_env = False
        self.exact_pieces: list[tuple[Any, Any]] = []  # owners' classes and their states, which learn() would disturb
        put_stand_in(model, _METHOD, self)

    def leave_if_done(self) -> None:
        if not (self.callbacks or self.interruption or self.exact_pieces):
            remove_stand_in(self._model, _METHOD)

    def give_up_exactness(self) -> None:
        """The env does not go on from where it was. A step that it has played is lost with its episode."""
        if self.has_exact_env:
            self._model._last_obs = None
            self.interruption = None
            self.exact_pieces = []
            self.has_exact_env = False

    def __call__(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        model = self._model
        if reset_num_timesteps or model._last_obs is None:
            self.give_up_exactness()
        if reset_num_timesteps:
            self.callbacks = {}
            self.interruption = None
            self.exact_pieces = []
        noise = copy.deepcopy(model.action_noise) if self.has_exact_env else None
        total, root = type(model)._setup_learn(model, total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        if noise is not None and type(noise) is type(model.action_noise):  # SB3 has reset it
            vars(model.action_noise).update(vars(noise))
        self.leave_if_done()
        if not (self.interruption or self.exact_pieces or (self.callbacks and _has_keeper(root))):
            return total, root
        join(model, self._restoring, is_first=True)
        return max(total, model.num_timesteps + 1), root  # so that SB3 enters the loop, even at or past its end

    @contextlib.contextmanager
    def _restoring(self, run: Run) -> Iterator[None]:
        model = self._model
        if self.interruption is not None and self.interruption.position.is_started:
            run.callback.on_rollout_start()  # new callbacks may rely on it. What that changes in them is undone below.
        if _has_keeper(run.callback):
            pickles = Pickles(model, model.replay_buffer, self.saved_device)
            Callbacks(run.callback, pickles).load_state_dict(self.callbacks)
            self.callbacks = {}
        for owner, state in self.exact_pieces:
            owner(model).load_state_dict(state)
        run.interruption = self.interruption
        self.interruption = None
        self.exact_pieces = []
        self.has_exact_env = False
        self.leave_if_done()
        yield


def _has_keeper(callbacks: Any) -> bool:
    """Where the env is not played, they are still the list that the user gave."""
    roots = callbacks if isinstance(callbacks, list) else [callbacks]
    return any(isinstance(callback, KeepsCallbacks) for root in roots for callback in depth_first(root))
