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
  --conf-file FILE      your own settings. The file can run code, so use only one that you trust
  --save-freq STEPS     checkpoints with the buffer; also at the end, on SIGTERM and on Ctrl-C
  -i PATH               go on from a run's folder or a model, with the run's settings
  --actors N            play in that many processes, while this one learns
  --ray ADDRESS         put the actors on that Ray cluster
  --ray-options K:V     Ray's options for each actor, such as num_cpus:1
  --optimize            search for settings with Optuna
  -tb FOLDER            log to TensorBoard
  -P                    show a progress bar

settings:
  A file is YAML 1.2, but yes, no, on and off are flags, as in the Zoo. In the
  keywords of an env, a wrapper or a callback, whatever is in quotes stays text.
  A replay_buffer_class alone keeps the buffer's keywords, and one that comes
  with replay_buffer_kwargs replaces them.
  For an off-policy algorithm, normalize applies after frame_stack. It leaves
  images to the policy, unless you name norm_obs or norm_obs_keys, or
  policy_kwargs has normalize_images: false.
  A game that skips frames itself, such as ALE/Pong-v5, gets frameskip: 1 under
  AtariWrapper, so a step is four frames under every id.

--optimize:
  For our algorithms, the search covers the Zoo's settings for DQN, n_steps,
  the kind of priority, alpha and beta. A noisy Rainbow gets noise_std in place
  of the exploration rate.

--run-dir:
  A later command may change -n (upwards), --device, --num-threads, --verbose,
  -P, --actors, --ray and --ray-options. Until the run has saved anything, it
  may change all settings. A stock algorithm without a replay_buffer_class gets
  SumTreeReplayBuffer, which samples as SB3's buffer does.

-i:
  The new run keeps the old settings, --algo, --env, --gym-packages, --vec-env,
  -n, --log-interval, and the flags for evaluating and saving. Without --algo,
  per-dqn takes over a stock DQN. A checkpoint's buffer keeps its options, but
  for n_steps and gamma. Without one of our buffers, steps count from 0 again.
  A model of the Zoo or of a release before 0.3.0 must stay in its run's
  folder, which has its settings."""

_ENJOY_FLAGS = """common flags:
  --algo NAME           per-dqn by default
  --env ID              CartPole-v1 by default
  -f FOLDER             where the runs are (default: logs)
  --run-dir DIR         the run of train --run-dir, in place of the three above
  --load-best           the best model, in place of the newest
  -n STEPS              how long to play
  --no-render           only print the returns

A model plays with the VecNormalize statistics of its own step. Of a run that
is not finished, the newest checkpoint plays."""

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
    inspect.add_argument("--json", action="store_true", help="print JSON, with infinities and NaN as strings")
    inspect.add_argument("--plot", metavar="OUT.png", help="draw priorities, their ages, and surprising transitions")
    inspect.add_argument("--episode", type=int, metavar="K", help="show one (-1: the last); --plot then adds a GIF")

    export = commands.add_parser("export", help="write a saved buffer as a Minari dataset")
    export.add_argument("file", metavar="BUFFER", help="a buffer's file, a checkpoint, or a run's folder")
    export.add_argument("dataset_id", metavar="DATASET_ID", help="such as cartpole/replay-v0")
    export.add_argument("--stream", help="export this stream alone")
    export.add_argument(
        "--env",
        metavar="ID",
        help="record this env in place of the run's, and lay images out as it does; MODULE:ID for an env of your own",
    )
    return parser
