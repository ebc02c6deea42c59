"""What callbacks have counted and found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_per._buffers.pickles import Pickles
from sb3_per._checkpoints.resuming import envs
from sb3_per._loop.callback_tree import depth_first
from sb3_per._util.warn import warn

# The arrays in evaluations.npz, and EvalCallback's lists for them
_HISTORY = {
    "timesteps": "evaluations_timesteps",
    "results": "evaluations_results",
    "ep_lengths": "evaluations_length",
    "successes": "evaluations_successes",
}
_REMEMBERED = {
    EvalCallback: ("best_mean_reward", "last_mean_reward", *_HISTORY.values()),
    callbacks.EveryNTimesteps: ("last_time_trigger",),
    callbacks.StopTrainingOnMaxEpisodes: ("n_episodes",),
    callbacks.StopTrainingOnNoModelImprovement: ("last_best_mean_reward", "no_improvement_evals"),
}
Saved = dict[str, list[dict[str, Any]]]  # by the name of the class


def resumable_envs(root: BaseCallback) -> list[Any]:
    """Those of evaluations, which are followed from now on."""
    return [one.eval_env for one in depth_first(root) if isinstance(one, EvalCallback) and envs.follow(one.eval_env)]


def with_history(arrays: Mapping[str, list[Any]]) -> dict[str, Any]:
    """The attributes of an ``EvalCallback`` that has written these arrays."""
    best = max(map(np.mean, arrays["results"]), default=-np.inf)
    return {"best_mean_reward": float(best), **{name: arrays[key] for key, name in _HISTORY.items()}}


class Callbacks(NamedTuple):
    """The k-th callback of a class gets the k-th state that was saved for that class."""

    root: BaseCallback
    pickles: Pickles
    repeats_last_step: bool = False  # whether the resumed run plays the step anew that some callbacks have heard of

    def state_dict(self) -> Saved:
        saved, followed = defaultdict(list), resumable_envs(self.root)
        for callback in depth_first(self.root):
            name, state = type(callback).__name__, self._counters(callback)
            if isinstance(callback, EvalCallback) and callback.eval_env in followed:
                state["env"] = self.pickles.dumps(envs.state_of(callback.eval_env), f"the env of {name}")
            if callable(state_dict := getattr(callback, "state_dict", None)):
                state["own"] = self.pickles.dumps(state_dict(), f"the state_dict() of {name}")
            saved[name].append(state)
        return dict(saved)

    def _counters(self, callback: BaseCallback) -> dict[str, Any]:
        names = [name for cls, own in _REMEMBERED.items() if isinstance(callback, cls) for name in own]
        attributes, steps = {name: getattr(callback, name) for name in names}, self.pickles.model.num_timesteps
        is_ahead = self.repeats_last_step and callback.parent is None and callback.num_timesteps > steps
        if is_ahead and isinstance(callback, EvalCallback) and callback.num_timesteps in callback.evaluations_timesteps:
            kept = callback.evaluations_timesteps.index(callback.num_timesteps)
            attributes |= with_history({key: attributes[name][:kept] for key, name in _HISTORY.items()})
        return {"n_calls": callback.n_calls - is_ahead, "attributes": attributes}

    def load_state_dict(self, saved: Saved) -> None:
        left = {name: iter(states) for name, states in saved.items()}
        for callback in depth_first(self.root):
            name = type(callback).__name__
            if (state := next(left.get(name, iter(())), None)) is None:
                continue
            callback.n_calls = callback.n_calls or state["n_calls"]
            vars(callback).update(state["attributes"])
            if state.get("env") and isinstance(callback, EvalCallback):
                try:
                    envs.restore(callback.eval_env, self.pickles.loads(state["env"]))
                except envs.InexactError as reason:
                    warn(f"The env of {name} cannot go on from the checkpoint's, since {reason}.")
            if state.get("own") and hasattr(callback, "load_state_dict"):
                callback.load_state_dict(self.pickles.loads(state["own"]))
            elif state.get("own"):
                warn(f"{name} has no load_state_dict(), so it does not get back what its state_dict() gave.")
