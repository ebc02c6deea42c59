"""``train`` and ``enjoy``: RL Zoo's own scripts, with our flags and classes."""

from __future__ import annotations

import sys
from typing import Literal

from sb3_per._cli.zoo import patterns, plugins
from sb3_per._cli.zoo.enjoying import Player
from sb3_per._cli.zoo.training import Trainer
from sb3_per._util.credentials import hidden_in_text
from sb3_per._util.patching import temporarily


def run(command: Literal["train", "enjoy"], arguments: list[str]) -> None:
    """Run the Zoo's script of that name with these arguments."""
    plugins.register()
    # The Zoo copies the command line into a search's storage, and to Weights & Biases.
    argv = [hidden_in_text(argument) for argument in sys.argv]
    orig_argv = [hidden_in_text(argument) for argument in sys.orig_argv]
    with patterns.taking_folders_literally(), temporarily(sys, argv=argv, orig_argv=orig_argv):
        if command == "train":
            Trainer().train(arguments)
        else:
            Player().enjoy(arguments)
