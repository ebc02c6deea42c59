"""``train`` and ``enjoy``: RL Zoo's own scripts, with our flags and classes."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rl_zoo3 import ALGOS
from rl_zoo3.utils import create_test_env, get_model_path

from sb3_per._cli import actors, plugins, runs
from sb3_per._cli.manager import Manager, Start
from sb3_per._training.checkpoints.folders import MODEL, newest_whole
from sb3_per._training.evaluation import MaskingEnv
from sb3_per._training.playing import load_to_play
from sb3_per._training.stock.patching import Overlay, with_globals

_DEFAULTS = {"train": {"algo": "per-dqn"}, "enjoy": {"algo": "per-dqn", "folder": "logs"}}
_PATHS = (
    "run_dir",
    "trained_agent",
    "log_folder",
    "folder",
    "conf_file",
    "tensorboard_log",
    "optimization_log_path",
    "reward_log",
    "storage",
)
_PRESET_FLAGS = {"algo": "rainbow", "eval_freq": 100_000, "eval_episodes": 100}
_NOT_GIVEN = object()

Adjust = Callable[[argparse.Namespace, Mapping[str, Any]], None]


def run(command: str, flags: list[str], parser_class: type[argparse.ArgumentParser]) -> None:
    plugins.register()

    def run_script(adjust: Adjust, **replaced: Any) -> None:
        """``adjust`` gets all flags, which it may change, and those that the user gave."""

        class Parser(parser_class):  # type: ignore[valid-type,misc]
            def parse_args(self) -> argparse.Namespace:
                self.prog = f"sb3-per {command}"
                self.add_argument("--run-dir", help="the run's own folder")
                if command == "train":
                    self.add_argument("--preset", choices=("der", "drq"), help="published settings for Atari-100k")
                    self.add_argument("--actors", type=int, help="train through learn_with_actors, with this many")
                    self.add_argument("--ray", metavar="ADDRESS", help="of the Ray cluster for the actors")
                self.set_defaults(**_DEFAULTS[command])
                args = super().parse_args(flags)
                marked = super().parse_args(flags, argparse.Namespace(**dict.fromkeys(vars(args), _NOT_GIVEN)))
                vars(args).update({name: os.path.expanduser(path) for name in _PATHS if (path := vars(args).get(name))})
                adjust(
                    args, {name: value for name, value in vars(args).items() if vars(marked)[name] is not _NOT_GIVEN}
                )
                return args

        script = getattr(importlib.import_module(f"rl_zoo3.{command}"), command)
        with_globals(script, argparse=Overlay(argparse, ArgumentParser=Parser), **replaced)()

    (_train if command == "train" else _enjoy)(run_script)


def _train(run_script: Callable[..., None]) -> None:
    start = Start()

    def adjust(args: argparse.Namespace, given: Mapping[str, Any]) -> None:
        if args.preset is not None:
            if args.conf_file is not None or given.get("algo", "rainbow") != "rainbow":
                raise ValueError("--preset has its own settings, for --algo rainbow: change them with --hyperparams")
            vars(args).update({name: value for name, value in _PRESET_FLAGS.items() if name not in given})
        if args.run_dir is not None:
            if args.optimize_hyperparameters or not args.run_dir:
                raise ValueError("--run-dir needs a folder for one run; a search is resumed with --storage instead")
            start.run = closing.enter_context(contextlib.closing(runs.RunFolder(Path(args.run_dir))))
            start.run.keep_flags(args, given)
            start.run.clear_remains()
            start.is_own_checkpoint = bool(runs.checkpoints_in(start.run.path))
        if args.actors is not None and args.optimize_hyperparameters:
            raise ValueError("--actors is for one run: a search runs its trials side by side with --n-jobs")
        if args.ray is not None:
            closing.callback(actors.join_cluster(args.ray, args.actors))
        start.flags = dict(vars(args))
        source = args.run_dir if start.is_own_checkpoint else args.trained_agent
        if os.path.isdir(source):
            if not (checkpoints := runs.checkpoints_in(Path(source))):
                raise ValueError(f"there is no checkpoint in {source}: train with --save-freq, or pass a model's .zip")
            start.checkpoint = newest_whole(checkpoints).folder
            args.trained_agent = str(start.checkpoint / MODEL)
        elif source.endswith(".zip") and os.path.isfile(source):
            start.checkpoint = runs.checkpoint_of(Path(source), args.env.replace("/", "-"))

    with contextlib.ExitStack() as closing:
        run_script(adjust, ExperimentManager=functools.partial(Manager, start))


def _enjoy(run_script: Callable[..., None]) -> None:
    run_dir = None
    envs: list[MaskingEnv] = []

    def adjust(args: argparse.Namespace, given: Mapping[str, Any]) -> None:
        nonlocal run_dir
        if (run_dir := args.run_dir) is not None:
            if (record := runs.read_record(Path(run_dir))) is None:
                raise ValueError(f"{run_dir} holds no run of train --run-dir: name other runs with -f and --exp-id")
            args.algo, args.env = record.flags["algo"], type(args.env)(record.flags["env"])
            args.gym_packages = args.gym_packages or record.flags["gym_packages"]

    def find_model(number: int, folder: str, algo: str, *rest: Any) -> Any:
        return (
            get_model_path(number, folder, algo, *rest) if run_dir is None else get_model_path(-1, run_dir, "", *rest)
        )

    def make_env(*args: Any, **kwargs: Any) -> MaskingEnv:
        envs.append(MaskingEnv(create_test_env(*args, **kwargs)))
        return envs[0]

    def load(algorithm: Any, path: str, **kwargs: Any) -> Any:
        return envs[0].serve(load_to_play(algorithm, path, **kwargs))

    players = {name: Overlay(cls, load=functools.partial(load, cls)) for name, cls in ALGOS.items()}
    run_script(adjust, ALGOS=players, get_model_path=find_model, create_test_env=make_env)
