"""``train``: checking its flags, and finding the run and the model that they name."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
from pathlib import Path

from sb3_per._checkpoints.folders import MODEL, newest_whole
from sb3_per._cli import runs
from sb3_per._cli.run_dir import Flags, RunDir
from sb3_per._cli.zoo import actors, plugins
from sb3_per._cli.zoo.manager import Manager
from sb3_per._cli.zoo.origins import origin_of
from sb3_per._cli.zoo.scripts import run_script
from sb3_per._cli.zoo.start import Start
from sb3_per._util import credentials

_PRESET_FLAGS = {"algo": "rainbow", "eval_freq": 100_000, "eval_episodes": 100}
_FLAGS_WITH_SECRETS = ("hyperparams", "env_kwargs", "eval_env_kwargs")


class Trainer:
    """Runs the Zoo's training script with our manager, and prepares the ``Start`` that the manager needs."""

    def __init__(self) -> None:
        self._start = Start()
        self._closing = contextlib.ExitStack()

    def train(self, arguments: list[str]) -> None:
        make_manager = functools.partial(Manager, self._start)
        with self._start.termination, self._closing:
            run_script("train", arguments, self._adjust_flags, ExperimentManager=make_manager)

    def _adjust_flags(self, args: argparse.Namespace, given: Flags) -> None:
        start = self._start
        if args.preset is not None:
            _apply_preset(args, given)
        if args.run_dir is not None:
            self._open_run_dir(args, given)
        _check_combinations(args)
        if args.ray is not None or args.ray_options is not None:
            self._closing.enter_context(actors.on_cluster(args.ray, args.actors))

        model = self._find_model(args)
        if start.origin is not None and start.record is None:
            _inherit_flags(args, given, start.origin.flags)
        start.flags = dict(vars(args))
        plugins.register_if_dotted(args.algo)  # it may have come from a record or a model, and not through the parser
        args.trained_agent = model

        # With --track, the Zoo's script uploads its flags.
        start.secret_flags = {name: getattr(args, name) for name in _FLAGS_WITH_SECRETS}
        vars(args).update(credentials.hidden(start.secret_flags))
        if start.run_dir is None:  # a --run-dir has its checkpoints, and no final model until it is finished
            start.termination.listen()

    def _open_run_dir(self, args: argparse.Namespace, given: Flags) -> None:
        if args.optimize_hyperparameters or not args.run_dir:
            raise ValueError("--run-dir needs a folder for one run; a search is resumed with --storage instead")
        run_dir = RunDir(Path(args.run_dir))
        self._closing.callback(run_dir.close)
        run_dir.keep_flags(args, given)
        run_dir.clear_remains()
        self._start.run_dir = run_dir
        self._start.is_own_checkpoint = bool(runs.checkpoints_in(run_dir.path))

    def _find_model(self, args: argparse.Namespace) -> str:
        """Return the file of the model to go on with, or "" for a new one, and note its checkpoint and its origin."""
        start = self._start
        env_name = runs.env_name_of(args.env)
        source = args.run_dir if start.is_own_checkpoint else args.trained_agent
        if os.path.isdir(source):
            checkpoints = runs.checkpoints_in(Path(source))
            if checkpoints:
                start.checkpoint = newest_whole(checkpoints).folder
                source = str(start.checkpoint / MODEL)
            else:
                source = str(runs.last_model_in(Path(source)))
        elif source.endswith(".zip") and os.path.isfile(source):
            start.checkpoint = runs.checkpoint_of(Path(source), env_name)
        else:
            return source  # the script refuses it, unless it is empty
        start.origin = origin_of(Path(source), start.checkpoint, env_name)
        return source


def _apply_preset(args: argparse.Namespace, given: Flags) -> None:
    if args.conf_file is not None or given.get("algo", "rainbow") != "rainbow":
        raise ValueError("--preset has its own settings, for --algo rainbow: change them with --hyperparams")
    for name in _PRESET_FLAGS.keys() - given.keys():
        setattr(args, name, _PRESET_FLAGS[name])


def _check_combinations(args: argparse.Namespace) -> None:
    if args.exact and args.run_dir is None:
        raise ValueError("--exact is for a run that can be resumed: pass --run-dir too")
    if args.exact and args.actors is not None:
        raise ValueError("--exact cannot go with --actors, whose steps arrive in no fixed order: leave one out")
    if args.actors is not None and args.optimize_hyperparameters:
        raise ValueError("--actors is for one run: a search runs its trials side by side with --n-jobs")


def _inherit_flags(args: argparse.Namespace, given: Flags, inherited: Flags) -> None:
    """Give the flags that the user has left out the values that they had in the model's own run."""
    left_out = inherited.keys() - given.keys()
    if args.preset is not None:
        left_out -= _PRESET_FLAGS.keys()
    if inherited.get("algo") == "dqn":  # per-dqn takes over a stock DQN
        left_out.discard("algo")
    for name in left_out:
        setattr(args, name, inherited[name])
