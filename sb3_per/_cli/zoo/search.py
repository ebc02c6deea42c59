"""What ``--optimize`` searches for our DQN."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import optuna
from rl_zoo3 import hyperparams_opt

from sb3_per._util.patching import Overlay, temporarily

_OF_THE_BUFFER = ("prioritization", "alpha", "beta", "n_sampled_goal", "goal_selection_strategy")


def locking_without_symlinks(storage: str | None) -> contextlib.AbstractContextManager[None]:
    """Optuna locks a ``--storage`` that ends in .log with a symbolic link, which Windows lets few users make."""
    if not (sys.platform == "win32" and storage and storage.endswith(".log")):
        return contextlib.nullcontext()
    journal = optuna.storages.journal
    backend = functools.partial(journal.JournalFileBackend, lock_obj=journal.JournalFileOpenLock(storage))
    return temporarily(journal, JournalFileBackend=backend)


def sample(trial: Any, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    hyperparams_opt.sample_dqn_params(trial, n_actions, n_envs, additional_args)
    if "n_steps" not in additional_args["her_kwargs"]:  # the Zoo's name for replay_buffer_kwargs
        trial.suggest_categorical("n_steps", [1, 3, 5, 10])
    trial.suggest_float("alpha", 0.2, 1.0)
    if trial.suggest_categorical("prioritization", ["proportional", "rank", "lap"]) != "lap":
        trial.suggest_float("beta", 0.2, 1.0)
    return convert(trial.params)


def sample_with_noise(sampler: Callable[..., dict[str, Any]], trial: Any, *args: Any) -> dict[str, Any]:
    """A noisy network explores without epsilon, so the scale of its noise is searched instead."""

    def suggest_float(name: str, *bounds: Any, **options: Any) -> float:
        return 0.0 if name.startswith("exploration_") else trial.suggest_float(name, *bounds, **options)

    sampled = sampler(Overlay(trial, suggest_float=suggest_float), *args)
    sampled["noise_std"] = trial.suggest_float("noise_std", 0.05, 1.0, log=True)
    return {name: value for name, value in sampled.items() if not name.startswith("exploration_")}


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """From a trial's parameters to settings."""
    buffer = {name: sampled_params[name] for name in _OF_THE_BUFFER if name in sampled_params}
    rest = {name: value for name, value in sampled_params.items() if name not in buffer}
    if "beta" in buffer:
        buffer["beta"] = [buffer["beta"], 1.0]
    return {**hyperparams_opt.convert_offpolicy_params(rest), "replay_buffer_kwargs": buffer}
