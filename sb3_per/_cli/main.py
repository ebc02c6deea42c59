"""Arguments and errors. Each command imports what it needs, so that ``--help`` need not wait for torch."""

from __future__ import annotations

import argparse
import contextlib
import errno
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from sb3_per import __version__
from sb3_per._cli.text import printable
from sb3_per._util.credentials import hidden_in_text

_TRACEBACK_VARIABLE = "SB3_PER_TRACEBACK"
_ZOO_COMMANDS = {
    "train": (
        "train with RL Zoo",
        """common flags:
  --algo NAME           per-dqn (the default), rainbow, dqfd, any of the Zoo's, or a path such as my_module.MyDQN
  --env ID              such as CartPole-v1 (the default) or PongNoFrameskip-v4
  --preset NAME         der or drq: published settings, with the Atari-100k protocol
  -n STEPS              the length of the whole run
  -f FOLDER             where runs go (default: logs)
  --run-dir DIR         starts the run there or goes on with it: repeat the command until it exits 0
  --exact               with --run-dir: end with the same bits however often the run is killed
  --hyperparams K:V ... such as n_steps:3 'replay_buffer_kwargs:dict(compress=True)'
  --conf-file FILE      your own settings
  --save-freq STEPS     checkpoints with the buffer; also at the end, on SIGTERM and on Ctrl-C
  -i PATH               go on from a run's folder or a model, with the run's settings
  --actors N            play in that many processes, while this one learns
  --ray ADDRESS         put the actors on that Ray cluster
  --ray-options K:V     Ray's options for each actor, such as num_cpus:1
  --optimize            search for settings with Optuna
  -tb FOLDER            log to TensorBoard
  -P                    show a progress bar""",
    ),
    "enjoy": (
        "watch a trained agent with RL Zoo",
        """common flags:
  --algo NAME           per-dqn by default
  --env ID              CartPole-v1 by default
  -f FOLDER             where the runs are (default: logs)
  --run-dir DIR         the run of train --run-dir, in place of the three above
  --load-best           the best model, in place of the newest
  -n STEPS              how long to play
  --no-render           only print the returns""",
    ),
}


def _line(kind: str, message: object) -> str:
    """Gymnasium's errors quote all of an env's keywords, and ours quote names from files."""
    return f"sb3-per: {kind}: {printable(hidden_in_text(' '.join(str(message).split())))}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, _line("error", message) + "\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sb3-per", description="Prioritized replay for Stable-Baselines3.")
    parser.add_argument("--version", action="version", version=f"sb3-per {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, flags) in _ZOO_COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            usage=f"sb3-per {name} [RL Zoo's flags]",
            epilog=flags,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_argument("--zoo-help", action="store_true", help="list all of RL Zoo's flags")
    commands.add_parser("list", help="show the registered buffers and algorithms")
    inspect = commands.add_parser("inspect", help="describe a saved buffer")
    inspect.add_argument("file", help="from save() or save_replay_buffer(), a checkpoint, or a run's folder")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.add_argument("--plot", metavar="OUT.png", help="draw priorities, their ages, and surprising transitions")
    inspect.add_argument("--episode", type=int, metavar="K", help="show that one alone; --plot then writes a GIF too")
    export = commands.add_parser("export", help="write a saved buffer as a Minari dataset")
    export.add_argument("file", metavar="BUFFER", help="a buffer's file, a checkpoint, or a run's folder")
    export.add_argument("dataset_id", metavar="DATASET_ID", help="such as cartpole/replay-v0")
    export.add_argument("--stream", help="export this stream alone")
    export.add_argument("--env", metavar="ID", help="record this env, and lay images out as it does")
    return parser


def _list() -> None:
    from sb3_per import _registry

    for title, group, get in (
        ("Buffers", _registry.BUFFERS, _registry.get_buffer_class),
        ("Algorithms", _registry.ALGORITHMS, _registry.get_algorithm_class),
    ):
        print(f"{title}:")
        for name, point in _registry.registered(group).items():
            try:
                get(name)
                print(f"  {name:<18}{point.value}")
            except (ImportError, TypeError) as error:
                print(f"  {name:<18}broken: {error}")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(_line("warning", message), file=sys.stderr)


@contextlib.contextmanager
def _reader_may_leave() -> Iterator[None]:
    """It is no error when ``head`` has read enough."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        # Windows says EINVAL, as it does of a file with a name that it forbids.
        has_left_on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
        if not (isinstance(error, BrokenPipeError) or has_left_on_windows):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit


def _run(args: argparse.Namespace, zoo_flags: list[str]) -> None:
    if args.command == "list":
        with _reader_may_leave():
            _list()
    elif args.command == "export":
        from sb3_per._cli.opening import env_of_run, opened
        from sb3_per._datasets.to_minari import write_dataset

        with opened(args.file) as (store, _, path):
            dataset = write_dataset(store, args.dataset_id, args.stream, args.env or env_of_run(path), {})
        print(
            f"Wrote {dataset.total_steps:,} steps in {dataset.total_episodes:,} episodes to {dataset.storage.data_path}"
        )
    elif args.command == "inspect" and args.episode is not None:
        from sb3_per._cli.inspect.episode import show_episode

        with _reader_may_leave():
            show_episode(args.file, args.episode, args.json, args.plot)
    elif args.command == "inspect":
        from sb3_per._cli.inspect.summary import inspect

        with _reader_may_leave():
            inspect(args.file, args.json, args.plot)
    else:
        from sb3_per._util.optional import require

        require("rl_zoo3", "zoo")
        require("ruamel.yaml", "zoo")
        from sb3_per._cli.zoo import commands

        commands.run(args.command, ["--help"] if args.zoo_help else zoo_flags, _Parser)


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a file or a pipe gets only a code page
    parser = _parser()
    args, zoo_flags = parser.parse_known_args(arguments)
    if zoo_flags and args.command not in _ZOO_COMMANDS:
        parser.error(f"unrecognized arguments: {' '.join(zoo_flags)}")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run(args, zoo_flags)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get(_TRACEBACK_VARIABLE):
            raise
        message = str(error).strip()
        if not message or not isinstance(error, (ValueError, TypeError, OSError, ImportError, AssertionError)):
            message = f"{type(error).__name__}: {message} (set {_TRACEBACK_VARIABLE}=1 for the traceback)"
        print(_line("error", message), file=sys.stderr)
        return 1
    return 0
