"""The commands and their flags. RL Zoo's scripts parse those of ``train`` and ``enjoy`` themselves."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from sb3_per import __version__
from sb3_per._cli.reporting import BriefParser

_TRAIN_FLAGS = """common flags:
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
  -P                    show a progress bar"""

_ENJOY_FLAGS = """common flags:
  --algo NAME           per-dqn by default
  --env ID              CartPole-v1 by default
  -f FOLDER             where the runs are (default: logs)
  --run-dir DIR         the run of train --run-dir, in place of the three above
  --load-best           the best model, in place of the newest
  -n STEPS              how long to play
  --no-render           only print the returns"""

# For each command that RL Zoo runs: its summary, and its help.
_ZOO_COMMANDS = {
    "train": ("train with RL Zoo", _TRAIN_FLAGS),
    "enjoy": ("watch a trained agent with RL Zoo", _ENJOY_FLAGS),
}


def parse(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """Return the flags that we parse, and the arguments that are left for the Zoo's script."""
    parser = _parser()
    flags, zoo_arguments = parser.parse_known_args(arguments)
    if zoo_arguments and flags.command not in _ZOO_COMMANDS:
        parser.error(f"unrecognized arguments: {' '.join(zoo_arguments)}")
    return flags, zoo_arguments


def _parser() -> argparse.ArgumentParser:
    parser = BriefParser(prog="sb3-per", description="Prioritized replay for Stable-Baselines3.")
    parser.add_argument("--version", action="version", version=f"sb3-per {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    for name, (summary, common_flags) in _ZOO_COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            usage=f"sb3-per {name} [RL Zoo's flags]",
            epilog=common_flags,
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
