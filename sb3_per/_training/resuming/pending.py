"""What a loaded model still has to do in its next ``learn()``."""

from __future__ import annotations

import copy
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn

from sb3_per._buffers.pickles import Pickles
from sb3_per._training.feeds import RolloutSettings
from sb3_per._training.resuming import rollout
from sb3_per._training.resuming.callbacks import Callbacks, Saved, depth_first

_ATTRIBUTE = "_sb3_per_pending"
_HOOKS = ("_setup_learn", "_init_callback", "collect_rollouts", "_excluded_save_params")


class KeepsCallbacks:
    """Marks the callback that saves the others' state. They get it back only in a ``learn()`` that has one."""


def pending_of(model: Any) -> Pending:
    return vars(model).get(_ATTRIBUTE) or Pending(model)


class Pending:
    """A stock model has no place for this, so it stands in for four of the model's methods until all is done."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.callbacks: Saved = {}
        self.saved_device, self._awaits_callbacks = "cpu", False
        self.interruption: rollout.Interruption | None = None
        self.has_exact_env = False
        self.exact_pieces: list[tuple[Any, Any]] = []  # owners' classes and their states, which learn() would disturb
        vars(model).update({name: getattr(self, name) for name in _HOOKS}, **{_ATTRIBUTE: self})

    def leave_if_done(self) -> None:
        if not (self.callbacks or self.interruption or self.exact_pieces):
            for name in (*_HOOKS, _ATTRIBUTE):
                vars(self._model).pop(name, None)

    def give_up_exactness(self) -> None:
        """The env does not go on from where it was. A step that it has played is lost with its episode."""
        if self.has_exact_env:
            self._model._last_obs, self.interruption, self.exact_pieces, self.has_exact_env = None, None, [], False

    def _excluded_save_params(self) -> list[str]:
        return [*type(self._model)._excluded_save_params(self._model), *_HOOKS, _ATTRIBUTE]

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        model = self._model
        if reset_num_timesteps or model._last_obs is None:
            self.give_up_exactness()
        if reset_num_timesteps:
            self.callbacks, self.interruption, self.exact_pieces = {}, None, []
        self._awaits_callbacks = True
        noise = copy.deepcopy(model.action_noise) if self.has_exact_env else None
        total, root = type(model)._setup_learn(model, total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        if noise is not None and type(noise) is type(model.action_noise):  # SB3 has reset it
            vars(model.action_noise).update(vars(noise))
        if self.interruption is not None and self.interruption.step:  # the loop must run, even at or past its end
            total = max(total, model.num_timesteps + 1)
        return total, root

    def _init_callback(self, *args: Any, **kwargs: Any) -> BaseCallback:
        root = type(self._model)._init_callback(self._model, *args, **kwargs)
        start = root.on_training_start

        def start_and_restore(*given: Any, **named: Any) -> None:
            del vars(root)["on_training_start"]
            start(*given, **named)
            self._restore(root)

        if self._awaits_callbacks:  # and not those of pretraining
            self._awaits_callbacks, vars(root)["on_training_start"] = False, start_and_restore
        return root

    def _restore(self, root: BaseCallback) -> None:
        model = self._model
        if self.interruption is not None and self.interruption.position.is_started:
            root.on_rollout_start()  # new callbacks may rely on it. What it changes in their state is undone below.
        if any(isinstance(callback, KeepsCallbacks) for callback in depth_first(root)):
            Callbacks(root, Pickles(model, model.replay_buffer, self.saved_device)).load_state_dict(self.callbacks)
            self.callbacks = {}
        for owner, state in self.exact_pieces:
            owner(model).load_state_dict(state)
        self.exact_pieces, self.has_exact_env = [], False
        self.leave_if_done()

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        interruption, self.interruption = self.interruption, None
        self.leave_if_done()
        if interruption is None:
            return type(self._model).collect_rollouts(self._model, *args, **kwargs)
        return rollout.finish(self._model, interruption, RolloutSettings(*args, **kwargs))
