"""``train`` and ``enjoy``: RL Zoo's own scripts, with our classes registered and resuming made whole."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import itertools
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import yaml
from rl_zoo3 import ALGOS, exp_manager, hyperparams_opt
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import VecEnv

import sb3_per
from sb3_per import _registry
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._cli.runs import CHECKPOINTS, newest_checkpoint
from sb3_per._training.checkpoints import MODEL, AtomicCheckpointCallback, list_checkpoints, restore_run
from sb3_per._training.stock.patching import Overlay, temporarily, with_globals
from sb3_per._util.warn import warn

_SETTINGS = Path(__file__).parent / "hyperparams"
_DEFAULT_FLAGS = {"train": ["--algo", "per-dqn"], "enjoy": ["--algo", "per-dqn", "-f", "logs"]}
_ZOO_ALGORITHMS = dict(ALGOS)


def run(command: str, flags: list[str], parser_class: type[argparse.ArgumentParser]) -> None:
    _register()
    script = importlib.import_module(f"rl_zoo3.{command}")
    argv = [f"sb3-per {command}", *_DEFAULT_FLAGS[command], *_with_model_path(flags)]
    parsing = Overlay(argparse, ArgumentParser=parser_class)
    with temporarily(sys, argv=argv):
        with_globals(getattr(script, command), ExperimentManager=_Manager, argparse=parsing)()


def _register() -> None:
    # The Zoo evaluates strings from YAML, and from --hyperparams, in these two namespaces.
    for module in (exp_manager, importlib.import_module("rl_zoo3.utils")):
        vars(module).update({name: getattr(sb3_per, name) for name in vars(sb3_per)["__all__"]}, sb3_per=sb3_per)
    for name in _registry.registered(_registry.ALGORITHMS).keys() - _ZOO_ALGORITHMS.keys():
        try:
            ALGOS[name] = _registry.get_algorithm_class(name)
        except (ImportError, TypeError) as error:
            warn(str(error))
            continue
        if (relative := _nearest(name, _ZOO_ALGORITHMS)) in hyperparams_opt.HYPERPARAMS_SAMPLER:
            hyperparams_opt.HYPERPARAMS_SAMPLER[name] = hyperparams_opt.HYPERPARAMS_SAMPLER[relative]
            hyperparams_opt.HYPERPARAMS_CONVERTER[name] = hyperparams_opt.HYPERPARAMS_CONVERTER[relative]
    hyperparams_opt.HYPERPARAMS_SAMPLER["per-dqn"] = _sample_prioritized_dqn


def _nearest(name: str, known: dict[str, type]) -> str | None:
    """The closest base of an algorithm, from which it takes its settings and its search space."""
    names = {cls: name for name, cls in known.items()}
    return next((names[cls] for cls in ALGOS[name].__mro__ if cls in names), None)


def _sample_prioritized_dqn(trial: Any, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    settings = hyperparams_opt.sample_dqn_params(trial, n_actions, n_envs, additional_args)
    if "n_steps" not in additional_args["her_kwargs"]:  # the Zoo's name for replay_buffer_kwargs
        settings["n_steps"] = trial.suggest_categorical("n_steps", [1, 3, 5, 10])
    return settings


def _with_model_path(flags: list[str]) -> list[str]:
    """Let -i name a folder, which stands for its newest checkpoint. The Zoo takes only a model."""
    flags = [part for flag in flags for part in (flag.split("=", 1) if flag.startswith("--trained-agent=") else [flag])]
    for place, (flag, value) in enumerate(itertools.pairwise(flags), start=1):
        if flag in ("-i", "--trained-agent") and (folder := Path(value)).is_dir():
            model = newest_checkpoint(folder) / MODEL
            if not model.exists():
                raise ValueError(f"there is no checkpoint in {value}: train with --save-freq, or pass a model's .zip")
            flags[place] = str(model)
    return flags


def _checkpoint_of(model: Path) -> Path | None:
    """The checkpoint that holds a model of a run, if it is still kept."""
    if model.name == MODEL:
        return model.parent if model.parent in (one.folder for one in list_checkpoints(model.parent.parent)) else None
    checkpoints = list_checkpoints(model.parent / CHECKPOINTS)
    if match := re.fullmatch(r"rl_model_(\d+)_steps", model.stem):
        checkpoints = [one for one in checkpoints if one.steps == int(match[1])]
    return checkpoints[-1].folder if checkpoints and model.stem != "best_model" else None


def _with_numbers(value: Any) -> Any:
    """PyYAML reads ``1e-6`` as a string."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE][-+]?\d+", value):
        return int(float(value)) if float(value).is_integer() else float(value)
    return value


class _Checkpoints(AtomicCheckpointCallback):
    def _on_saved(self, folder: Path, steps: int) -> None:
        shutil.copy(folder / MODEL, self.directory.parent / f"rl_model_{steps}_steps.zip")  # for enjoy
        super()._on_saved(folder, steps)


class _Manager(exp_manager.ExperimentManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args.conf_file is None and self.algo not in _ZOO_ALGORITHMS:
            ours = {path.stem: _SETTINGS / path.name for path in _SETTINGS.glob("*.yml")}
            relative = _nearest(self.algo, {**_ZOO_ALGORITHMS, **{name: ALGOS[name] for name in ours}})
            if relative is None:
                raise ValueError(f"there are no settings for {self.algo}: pass --conf-file")
            self.config: str = str(ours.get(relative) or Path(self.config).with_name(f"{relative}.yml"))
        self._resumes = False

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if Path(self.config).is_file() and not self.config.endswith((".yml", ".yaml", ".py")):
            raise ValueError(f"the name of {self.config} must end in .yml, .yaml or .py")
        try:
            settings, saved = self._read_or_take_default()
        except yaml.YAMLError as error:
            raise ValueError(f"{self.config} is not valid YAML: {error}") from error
        except (AttributeError, KeyError) as error:
            raise ValueError(f"{self.config} has no settings under the key {self.env_name.gym_id}") from error
        for name in ("n_timesteps", "policy"):
            if settings.get(name) is None:
                raise ValueError(f"{self.config} must set {name} for {self.env_name.gym_id}")
        settings = _with_numbers(settings)
        buffer = settings.get("replay_buffer_class")
        # Anything but a name that the Zoo could evaluate must be a registered one.
        if isinstance(buffer, str) and re.fullmatch(r"[\w-]+", buffer) and not hasattr(exp_manager, buffer):
            settings["replay_buffer_class"] = _registry.get_buffer_class(buffer)
        return settings, saved

    def _read_or_take_default(self) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            return super().read_hyperparameters()
        except ValueError:  # RL Zoo 2.7 does not look under the key "default" by itself
            with (
                contextlib.suppress(ValueError),
                temporarily(self, env_name=SimpleNamespace(gym_id="default")),
            ):
                return super().read_hyperparameters()
            raise

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        # The Zoo's enjoy expects a string here.
        if isinstance(cls := saved_hyperparams.get("replay_buffer_class"), type):
            saved_hyperparams["replay_buffer_class"] = cls.__name__
        super()._save_config(saved_hyperparams)

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> Any:
        checkpoint = _checkpoint_of(Path(self.trained_agent))
        if checkpoint is not None:
            self.trained_agent: str = str(checkpoint / MODEL)
        model: Any = super()._load_pretrained_agent(hyperparams, env)
        if checkpoint is not None:
            restore_run(model, checkpoint)
        self._resumes = isinstance(getattr(model, "replay_buffer", None), SumTreeReplayBuffer)
        return model

    def learn(self, model: Any) -> None:
        if isinstance(getattr(model, "replay_buffer", None), SumTreeReplayBuffer):
            self.callbacks[:] = [
                _Checkpoints(callback.save_freq, Path(self.save_path, CHECKPOINTS), verbose=self.verbose)
                if type(callback) is CheckpointCallback and callback.save_path == self.save_path
                else callback
                for callback in self.callbacks
            ]
        if not self._resumes:
            super().learn(model)
            return
        # A run that has reached its length gets that many steps more, as in the Zoo.
        remaining = (
            self.n_timesteps - model.num_timesteps if self.n_timesteps > model.num_timesteps else self.n_timesteps
        )
        print(
            f"Resuming at step {model.num_timesteps} with {model.replay_buffer.n_transitions} transitions, "
            f"for {remaining} more steps"
        )

        def learn(_: int, **kwargs: Any) -> None:
            model.learn(remaining, reset_num_timesteps=False, **kwargs)

        super().learn(cast(Any, SimpleNamespace(learn=learn, env=model.env)))
