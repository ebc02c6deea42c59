"""``train`` and ``enjoy``: RL Zoo's own scripts, with our flags and classes."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rl_zoo3 import ALGOS
from rl_zoo3.utils import StoreDict

from sb3_per._checkpoints.folders import MODEL, newest_whole
from sb3_per._cli import runs
from sb3_per._cli.zoo import actors, patterns, plugins
from sb3_per._cli.zoo.enjoying import Player
from sb3_per._cli.zoo.manager import Manager, Start
from sb3_per._cli.zoo.origins import origin_of
from sb3_per._util import credentials
from sb3_per._util.patching import Overlay, temporarily, with_globals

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
_KEYWORD_FLAGS = ("hyperparams", "env_kwargs", "eval_env_kwargs")
_NOT_GIVEN = object()

Adjust = Callable[[argparse.Namespace, Mapping[str, Any]], None]


class _Keywords(StoreDict):
    """The Zoo's errors do not say which value they are about, and it forgets a flag that is given again."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        keywords: dict[str, Any] = dict(earlier) if isinstance(earlier, dict) else {}
        for pair in values:
            try:
                super().__call__(parser, namespace, [pair])
            except (SyntaxError, NameError, AttributeError) as error:
                is_secret = credentials.hidden_in_text(pair) != pair
                culprit = f"the value of {pair.partition(':')[0]}" if is_secret else f"{pair} ({error})"
                raise ValueError(
                    f"{option_string} cannot read {culprit}: write KEY:VALUE with a value as in Python, such as "
                    "1000 or True, and text or a dotted path in quotes, as in \"learning_rate:'lin_0.001'\""
                ) from error
            keywords |= getattr(namespace, self.dest)
        setattr(namespace, self.dest, keywords)


def run(command: str, flags: list[str], parser_class: type[argparse.ArgumentParser]) -> None:
    plugins.register()

    def run_script(adjust: Adjust, **replaced: Any) -> None:
        """``adjust`` gets all flags, which it may change, and those that the user gave."""

        class Parser(parser_class):  # type: ignore[valid-type,misc]
            def add_argument(self, *names: str, **options: Any) -> Any:
                if names == ("--algo",):
                    options |= {"type": plugins.known, "choices": ALGOS}
                return super().add_argument(*names, **options)

            def parse_args(self) -> argparse.Namespace:
                self.prog = f"sb3-per {command}"
                self.add_argument("--run-dir", help="the run's own folder")
                if command == "train":
                    self.add_argument("--preset", choices=("der", "drq"), help="published settings for Atari-100k")
                    self.add_argument("--exact", action="store_true", help="resume to the bits of an unbroken run")
                    self.add_argument("--actors", type=int, help="train through learn_with_actors, with this many")
                    self.add_argument("--ray", metavar="ADDRESS", help="of the Ray cluster for the actors")
                    self.add_argument("--ray-options", nargs="+", action=_Keywords, help="for each, such as num_cpus:1")
                self.set_defaults(**_DEFAULTS[command])
                args = super().parse_args(flags)
                marked = super().parse_args(flags, argparse.Namespace(**dict.fromkeys(vars(args), _NOT_GIVEN)))
                vars(args).update({name: os.path.expanduser(path) for name in _PATHS if (path := vars(args).get(name))})
                adjust(
                    args, {name: value for name, value in vars(args).items() if vars(marked)[name] is not _NOT_GIVEN}
                )
                return args

        script = getattr(importlib.import_module(f"rl_zoo3.{command}"), command)
        with_globals(script, argparse=Overlay(argparse, ArgumentParser=Parser), StoreDict=_Keywords, **replaced)()

    # The Zoo copies the command line into a search's storage, and to Weights & Biases.
    shown = {name: list(map(credentials.hidden_in_text, getattr(sys, name))) for name in ("argv", "orig_argv")}
    with patterns.folders_as_they_are_named(), temporarily(sys, **shown):
        (_train if command == "train" else Player().enjoy)(run_script)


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
        if args.exact and args.run_dir is None:
            raise ValueError("--exact is for a run that can be resumed: pass --run-dir too")
        if args.exact and args.actors is not None:
            raise ValueError("--exact cannot go with --actors, whose steps arrive in no fixed order: leave one out")
        if args.actors is not None and args.optimize_hyperparameters:
            raise ValueError("--actors is for one run: a search runs its trials side by side with --n-jobs")
        if args.ray is not None or args.ray_options is not None:
            closing.callback(actors.join_cluster(args.ray, args.actors))
        source = args.run_dir if start.is_own_checkpoint else args.trained_agent
        if os.path.isdir(source):
            checkpoints = runs.checkpoints_in(Path(source))
            start.checkpoint = newest_whole(checkpoints).folder if checkpoints else None
            source = str(start.checkpoint / MODEL if start.checkpoint else runs.last_model_in(Path(source)))
        elif source.endswith(".zip") and os.path.isfile(source):
            start.checkpoint = runs.checkpoint_of(Path(source), args.env.replace("/", "-"))
        if source.endswith(".zip") and os.path.isfile(source):
            start.origin = origin_of(Path(source), start.checkpoint, args.env.replace("/", "-"))
            if (start.run is None or start.run.record is None) and start.origin.flags:
                left_out = start.origin.flags.keys() - given.keys()
                if args.preset is not None:
                    left_out -= _PRESET_FLAGS.keys()
                if start.origin.flags["algo"] == "dqn":  # per-dqn takes over a stock DQN
                    left_out.discard("algo")
                vars(args).update({name: start.origin.flags[name] for name in left_out})
        start.flags = dict(vars(args))
        args.algo = plugins.known(args.algo)
        args.trained_agent = source
        # With --track, the Zoo's script uploads its flags. The manager takes the real ones from start.
        start.keywords = {name: vars(args)[name] for name in _KEYWORD_FLAGS}
        vars(args).update(credentials.hidden(start.keywords))
        if start.run is None:  # a --run-dir has its checkpoints, and no final model until it is finished
            start.termination.listen()

    with start.termination, contextlib.ExitStack() as closing:
        run_script(adjust, ExperimentManager=functools.partial(Manager, start))
