"""Where a run of ``sb3-per train`` keeps its checkpoints."""

from __future__ import annotations

from pathlib import Path

from sb3_per._training.checkpoints import list_checkpoints

CHECKPOINTS = "checkpoints"


def newest_checkpoint(folder: Path) -> Path:
    """In a run's folder or a folder of checkpoints. Any other folder is taken to be a checkpoint itself."""
    found = list_checkpoints(folder / CHECKPOINTS) or list_checkpoints(folder)
    return found[-1].folder if found else folder
