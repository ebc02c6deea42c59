"""Saves and restores what the callbacks of a run have counted and found."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import numpy as np
from stable_baselines3.common.callbacks import (
    BaseCallback,
    EvalCallback,
    EveryNTimesteps,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnNoModelImprovement,
)

from sb3_per._buffers.pickles import Pickles
from sb3_per._checkpoints.resuming import envs
from sb3_per._loop.callback_tree import depth_first
from sb3_per._util.warn import warn

# For each array in evaluations.npz, the list that EvalCallback makes it from.
_HISTORY = {
    "timesteps": "evaluations_timesteps",
    "results": "evaluations_results",
    "ep_lengths": "evaluations_length",
    "successes": "evaluations_successes",
}
# The attributes in which SB3's callbacks keep their state.
_STATEFUL_ATTRIBUTES = {
    EvalCallback: ("best_mean_reward", "last_mean_reward", *_HISTORY.values()),
    EveryNTimesteps: ("last_time_trigger",),
    StopTrainingOnMaxEpisodes: ("n_episodes",),
    StopTrainingOnNoModelImprovement: ("last_best_mean_reward", "no_improvement_evals"),
}


class SavedCallback(TypedDict, total=False):
    n_calls: int
    attributes: dict[str, Any]
    # These two are pickles, or None for something that could not be pickled.
    env: bytes | None  # the state of an EvalCallback's env, if that is Resumable
    own: bytes | None  # what the callback's state_dict() gave, if it has one


SavedCallbacks = dict[str, list[SavedCallback]]  # by the name of the class


def follow_evaluation_envs(root: BaseCallback) -> None:
    """Start to follow the env of each ``EvalCallback``, so that a checkpoint can hold those that are ``Resumable``."""
    for callback in depth_first(root):
        if isinstance(callback, EvalCallback):
            envs.follow(callback.eval_env)


def attributes_for_history(history: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Return the attributes of an ``EvalCallback`` that has written these arrays to ``evaluations.npz``."""
    attributes: dict[str, Any] = {name: history[key] for key, name in _HISTORY.items()}
    mean_returns = [float(np.mean(returns)) for returns in history["results"]]
    attributes["best_mean_reward"] = max(mean_returns, default=-np.inf)
    return attributes


class Callbacks(NamedTuple):
    """Saves and restores a tree of callbacks. The k-th callback of a class gets the k-th state saved for that class."""

    root: BaseCallback
    pickles: Pickles
    repeats_last_step: bool = False  # whether the resumed run plays a step anew that some callbacks have heard of

    def state_dict(self) -> SavedCallbacks:
        saved: SavedCallbacks = {}
        for callback in depth_first(self.root):
            saved.setdefault(type(callback).__name__, []).append(self._state_of(callback))
        return saved

    def load_state_dict(self, saved: SavedCallbacks) -> None:
        unused = {name: list(states) for name, states in saved.items()}
        for callback in depth_first(self.root):
            states = unused.get(type(callback).__name__)
            if states:
                self._restore(callback, states.pop(0))

    def _state_of(self, callback: BaseCallback) -> SavedCallback:
        name = type(callback).__name__
        state = SavedCallback(n_calls=callback.n_calls, attributes=_stateful_attributes(callback))
        if self._is_ahead(callback):
            state["n_calls"] -= 1
            state["attributes"] |= _history_before_last_call(callback)
        if isinstance(callback, EvalCallback) and envs.follow(callback.eval_env):
            state["env"] = self.pickles.dumps(envs.state_of(callback.eval_env), f"the env of {name}")
        own_state_dict = getattr(callback, "state_dict", None)
        if callable(own_state_dict):
            state["own"] = self.pickles.dumps(own_state_dict(), f"the state_dict() of {name}")
        return state

    def _is_ahead(self, callback: BaseCallback) -> bool:
        """Return whether a callback has heard of the step that the resumed run plays anew."""
        is_called_at_each_step = callback.parent is None
        has_heard = callback.num_timesteps > self.pickles.model.num_timesteps
        return self.repeats_last_step and is_called_at_each_step and has_heard

    def _restore(self, callback: BaseCallback, state: SavedCallback) -> None:
        name = type(callback).__name__
        if callback.n_calls == 0:  # or else the caller has set the count
            callback.n_calls = state["n_calls"]
        vars(callback).update(state["attributes"])

        env_state = state.get("env")
        if env_state is not None and isinstance(callback, EvalCallback):
            try:
                envs.restore(callback.eval_env, self.pickles.loads(env_state))
            except envs.InexactError as reason:
                warn(f"The env of {name} cannot go on from the checkpoint's, since {reason}.")

        own_state = state.get("own")
        if own_state is None:
            return
        if hasattr(callback, "load_state_dict"):
            callback.load_state_dict(self.pickles.loads(own_state))
        else:
            warn(f"{name} has no load_state_dict(), so it does not get back what its state_dict() gave.")


def _stateful_attributes(callback: BaseCallback) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for callback_class, names in _STATEFUL_ATTRIBUTES.items():
        if isinstance(callback, callback_class):
            attributes.update({name: getattr(callback, name) for name in names})
    return attributes


def _history_before_last_call(callback: BaseCallback) -> dict[str, Any]:
    """Return the attributes that take back an evaluation made in the callback's last call, if it made one."""
    if not isinstance(callback, EvalCallback) or callback.num_timesteps not in callback.evaluations_timesteps:
        return {}
    n_kept = callback.evaluations_timesteps.index(callback.num_timesteps)
    return attributes_for_history({key: getattr(callback, name)[:n_kept] for key, name in _HISTORY.items()})
