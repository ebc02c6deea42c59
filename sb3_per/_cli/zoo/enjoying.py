"""``enjoy``: which model plays, and in what env."""

from __future__ import annotations

import argparse
import contextlib
import functools
from pathlib import Path
from typing import Any

import yaml
from rl_zoo3 import ALGOS
from rl_zoo3.utils import EnvironmentName, create_test_env, get_latest_run_id, get_model_path, get_saved_hyperparams
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._checkpoints.folders import MODEL, newest_whole
from sb3_per._cli import runs
from sb3_per._cli.run_dir import Flags, read_record
from sb3_per._cli.zoo import inheriting, normalizing, origins, plugins
from sb3_per._cli.zoo.notes import read_note
from sb3_per._cli.zoo.scripts import run_script
from sb3_per._loop.evaluation import giving_masks
from sb3_per._loop.playing import load_to_play
from sb3_per._util.patching import Overlay, with_globals


class Player:
    """Runs the Zoo's script for playing. Its methods stand in for what that script calls, and are in that order."""

    def __init__(self) -> None:
        self._algorithms: dict[str, type[BaseAlgorithm] | Overlay] = dict(ALGOS)
        self._closing = contextlib.ExitStack()

    def enjoy(self, arguments: list[str]) -> None:
        tolerant_yaml = Overlay(yaml, load=lambda file, **_: read_note(file))
        with self._closing:
            run_script(
                "enjoy",
                arguments,
                self._adjust_flags,
                get_model_path=self._get_model_path,
                get_saved_hyperparams=with_globals(get_saved_hyperparams, yaml=tolerant_yaml),
                yaml=tolerant_yaml,
                create_test_env=self._create_env,
                ALGOS=self._algorithms,
            )

    def _adjust_flags(self, args: argparse.Namespace, given: Flags) -> None:
        self._args = args
        if args.run_dir is not None:
            record = read_record(Path(args.run_dir))
            if record is None:
                raise ValueError(f"{args.run_dir} holds no run of train --run-dir: name others with -f and --exp-id")
            args.algo = record.flags["algo"]
            args.env = EnvironmentName(record.flags["env"])
            args.gym_packages = args.gym_packages or record.flags["gym_packages"]
        plugins.register_if_dotted(args.algo)
        algorithm = ALGOS[args.algo]
        self._algorithms[args.algo] = Overlay(algorithm, load=functools.partial(self._load_model, algorithm))

    def _get_model_path(
        self, exp_id: int, folder: str, algo: str, env_name: EnvironmentName, *which_model: Any
    ) -> tuple[str, str, str]:
        """Return what the Zoo's function does: a name for the model, the model's file, and the run's folder."""
        if self._args.run_dir is not None:  # with these three, the Zoo takes the folder as it is
            exp_id = -1
            folder = self._args.run_dir
            algo = ""
        run = Path(folder, algo)
        number = exp_id or get_latest_run_id(str(run), env_name)
        if number > 0:
            run /= f"{env_name}_{number}"

        checkpoint = self._checkpoint_to_play(run, env_name)
        if checkpoint is None:
            found = get_model_path(exp_id, folder, algo, env_name, *which_model)
        else:
            found = ("", str(checkpoint / MODEL), str(run))
        model = Path(found[1])
        self._origin = origins.origin_of(model, runs.checkpoint_of(model, env_name), env_name)
        return found

    def _checkpoint_to_play(self, run: Path, env_name: str) -> Path | None:
        """Return the checkpoint whose model the flags ask for, or None if that is one of the Zoo's own files."""
        args = self._args
        step = args.load_checkpoint
        checkpoints = [one for one in runs.checkpoints_in(run) if step is None or one.steps == step]
        if args.load_best or not checkpoints:
            return None
        if step is not None:
            if (run / f"rl_model_{step}_steps.zip").exists():
                return None
        elif not args.load_last_checkpoint:
            # A run that was made longer still has the final model of its earlier end.
            final = run / f"{env_name}.zip"
            if final.exists() and runs.data_of(final)["num_timesteps"] >= checkpoints[-1].steps:
                return None
        return newest_whole(checkpoints).folder

    def _create_env(self, env_id: str, **options: Any) -> VecEnv:
        """Build the env with the keywords that the model was trained with, and the statistics of the model's step."""
        origin = self._origin
        if origin.settings is not None:  # Zoo 2.7 forgets the env_kwargs of a file
            options["env_kwargs"] = (origin.settings.get("env_kwargs") or {}) | (self._args.env_kwargs or {})
            inheriting.check_secrets(origin, {"env_kwargs": options["env_kwargs"]})
        if origin.statistics is None:
            self._env = create_test_env(env_id, **options)
        else:
            options["stats_path"] = None  # the Zoo then neither normalises nor stacks
            env = create_test_env(env_id, **options)
            settings = origin.settings or options["hyperparams"]
            self._env = normalizing.wrapped_to_play(env, origin.statistics, settings.get("frame_stack"))
        return self._env

    def _load_model(self, algorithm: type[BaseAlgorithm], path: str, **kwargs: Any) -> BaseAlgorithm:
        model = load_to_play(algorithm, path, **kwargs)
        self._closing.enter_context(giving_masks(model, self._env))
        return model
