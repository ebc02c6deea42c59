"""``--optimize``: which settings a search tries, and how they join the run's others."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import optuna
from rl_zoo3 import ALGOS, hyperparams_opt
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER

from sb3_per._buffers.hindsight import HindsightReplayBuffer
from sb3_per._cli.run_dir import Settings
from sb3_per._cli.zoo.algorithms import ZOO_ALGORITHMS
from sb3_per._cli.zoo.settings import with_other_keywords
from sb3_per._dqn.rainbow import Rainbow
from sb3_per._util.patching import Overlay, temporarily

_OF_THE_BUFFER = ("prioritization", "alpha", "beta", "n_sampled_goal", "goal_selection_strategy")


def sample_changes(
    algo: str, settings: Settings, trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]
) -> Settings:
    """Return what one trial changes in the run's ``settings``. The other arguments are those of the Zoo's samplers."""
    if settings.get("replay_buffer_class") is HindsightReplayBuffer:
        additional_args["using_her_replay_buffer"] = True  # the Zoo knows only its very own class

    def sample(trial: optuna.Trial) -> Settings:
        return HYPERPARAMS_SAMPLER[algo](trial, n_actions, n_envs, additional_args)

    is_noisy = issubclass(ALGOS[algo], Rainbow) and settings.get("noisy", True)
    changes = _sample_noise_for_exploration(sample, trial) if is_noisy else sample(trial)
    if algo in ZOO_ALGORITHMS:
        return changes
    return with_other_keywords(settings, changes)


def _sample_noise_for_exploration(sample: Callable[[optuna.Trial], Settings], trial: optuna.Trial) -> Settings:
    """Search the scale of a noisy network's noise, in place of the exploration rate that it does not use."""

    def suggest_float(name: str, *bounds: float, **options: Any) -> float:
        if name.startswith("exploration_"):
            return 0.0
        return trial.suggest_float(name, *bounds, **options)

    sampled = sample(cast(optuna.Trial, Overlay(trial, suggest_float=suggest_float)))
    sampled["noise_std"] = trial.suggest_float("noise_std", 0.05, 1.0, log=True)
    return {name: value for name, value in sampled.items() if not name.startswith("exploration_")}


def sample_our_dqn(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> Settings:
    """Sample the Zoo's settings for DQN, and with them the length of returns and the priorities."""
    hyperparams_opt.sample_dqn_params(trial, n_actions, n_envs, additional_args)
    buffer_keywords = additional_args["her_kwargs"]  # the Zoo's name for replay_buffer_kwargs
    if "n_steps" not in buffer_keywords:
        trial.suggest_categorical("n_steps", [1, 3, 5, 10])
    trial.suggest_float("alpha", 0.2, 1.0)
    prioritization = trial.suggest_categorical("prioritization", ["proportional", "rank", "lap"])
    if prioritization != "lap":
        trial.suggest_float("beta", 0.2, 1.0)
    return settings_of_trial(trial.params)


def settings_of_trial(sampled_params: dict[str, Any]) -> Settings:
    """Turn the parameters that ``sample_our_dqn`` has drawn into settings."""
    of_the_buffer = {name: sampled_params[name] for name in _OF_THE_BUFFER if name in sampled_params}
    of_the_model = {name: value for name, value in sampled_params.items() if name not in of_the_buffer}
    if "beta" in of_the_buffer:
        of_the_buffer["beta"] = [of_the_buffer["beta"], 1.0]  # it rises to 1 over the run
    return hyperparams_opt.convert_offpolicy_params(of_the_model) | {"replay_buffer_kwargs": of_the_buffer}


def locking_without_symlinks(storage: str | None) -> contextlib.AbstractContextManager[None]:
    """Have Optuna lock a ``--storage`` that ends in .log without a symbolic link, which Windows lets few users make."""
    if not (sys.platform == "win32" and storage and storage.endswith(".log")):
        return contextlib.nullcontext()
    journal = optuna.storages.journal
    backend = functools.partial(journal.JournalFileBackend, lock_obj=journal.JournalFileOpenLock(storage))
    return temporarily(journal, JournalFileBackend=backend)
