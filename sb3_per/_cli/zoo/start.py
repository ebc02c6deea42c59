"""What the flags of ``train`` say about where a run lives, and from where it goes on."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from sb3_per._cli.run_dir import Flags, Record, RunDir
from sb3_per._cli.zoo.origins import Origin
from sb3_per._cli.zoo.termination import Termination


@dataclasses.dataclass
class Start:
    """``training.py`` fills this in when the Zoo's script has parsed its flags, and the manager reads it."""

    run_dir: RunDir | None = None
    checkpoint: Path | None = None  # the one that training goes on from
    is_own_checkpoint: bool = False  # whether that is in the run's own folder, and does not come from -i
    origin: Origin | None = None  # of the model that training goes on with
    flags: Flags = dataclasses.field(default_factory=dict)  # to be recorded: -i is still as the user gave it
    secret_flags: Flags = dataclasses.field(default_factory=dict)  # the Zoo's script sees these with secrets hidden
    termination: Termination = dataclasses.field(default_factory=Termination)

    @property
    def record(self) -> Record | None:
        """The record of ``--run-dir``, once a command has begun to train there."""
        return None if self.run_dir is None else self.run_dir.record
