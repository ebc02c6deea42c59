"""Running one of the Zoo's scripts with a parser of ours, which has more flags and other defaults."""

from __future__ import annotations

import argparse
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, Literal

from rl_zoo3 import ALGOS
from rl_zoo3.utils import StoreDict

from sb3_per._cli.reporting import BriefParser
from sb3_per._cli.run_dir import Flags
from sb3_per._cli.zoo import plugins
from sb3_per._util import credentials
from sb3_per._util.patching import Overlay, with_globals

Script = Literal["train", "enjoy"]
# Is called with all flags, which it may change, and with those that the user gave.
AdjustFlags = Callable[[argparse.Namespace, Flags], None]

_PATH_FLAGS = (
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
_NOT_GIVEN = object()


def run_script(script: Script, arguments: list[str], adjust: AdjustFlags, **replaced: object) -> None:
    """Run the script on these arguments.

    :param adjust: runs once the flags are parsed, before the script reads them
    :param replaced: what the script gets in place of its globals of these names
    """
    function = getattr(importlib.import_module(f"rl_zoo3.{script}"), script)
    make_parser = functools.partial(_ScriptParser, script, arguments, adjust)
    our_argparse = Overlay(argparse, ArgumentParser=make_parser)
    with_globals(function, argparse=our_argparse, StoreDict=_StoreKeywords, **replaced)()


class _ScriptParser(BriefParser):
    """The script adds the Zoo's flags to this parser, which adds ours when it is asked to parse."""

    def __init__(self, script: Script, arguments: list[str], adjust: AdjustFlags) -> None:
        super().__init__(prog=f"sb3-per {script}")
        self._script = script
        self._arguments = arguments
        self._adjust = adjust

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if names == ("--algo",):
            # argparse looks at the choices after the type, which has added a dotted path to them by then.
            options |= {"type": plugins.register_if_dotted, "choices": ALGOS}
        return super().add_argument(*names, **options)

    def parse_args(self) -> argparse.Namespace:  # type: ignore[override]
        self._add_our_flags()
        args = super().parse_args(self._arguments)
        for name in _PATH_FLAGS:
            path = getattr(args, name, None)
            if path:
                setattr(args, name, os.path.expanduser(path))
        self._adjust(args, self._given_flags(args))
        return args

    def _add_our_flags(self) -> None:
        self.set_defaults(algo="per-dqn")
        self.add_argument("--run-dir", help="the run's own folder")
        if self._script == "enjoy":
            self.set_defaults(folder="logs")
            return
        self.add_argument("--preset", choices=("der", "drq"), help="published settings for Atari-100k")
        self.add_argument("--exact", action="store_true", help="resume to the bits of an unbroken run")
        self.add_argument("--actors", type=int, help="train through learn_with_actors, with this many")
        self.add_argument("--ray", metavar="ADDRESS", help="of the Ray cluster for the actors")
        self.add_argument("--ray-options", nargs="+", action=_StoreKeywords, help="for each, such as num_cpus:1")

    def _given_flags(self, args: argparse.Namespace) -> Flags:
        """Return the flags that the user gave, even where the value is the default."""
        # argparse puts no default where the namespace has a value already.
        marked = argparse.Namespace(**dict.fromkeys(vars(args), _NOT_GIVEN))
        super().parse_args(self._arguments, marked)
        return {name: value for name, value in vars(args).items() if getattr(marked, name) is not _NOT_GIVEN}


class _StoreKeywords(StoreDict):
    """The Zoo's action for KEY:VALUE pairs, but an error names its pair, and a repeated flag adds to the first."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest)
        keywords = dict(earlier) if isinstance(earlier, dict) else {}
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
