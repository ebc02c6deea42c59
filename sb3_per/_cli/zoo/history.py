"""What a run writes besides its checkpoints: models that no kill leaves half written, and monitor files.

On resuming, the monitor files are wound back to the checkpoint.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._checkpoints.callback import AtomicCheckpointCallback
from sb3_per._checkpoints.folders import MODEL
from sb3_per._cli.runs import CHECKPOINTS
from sb3_per._util import atomic


def save_model(model: BaseAlgorithm, path: str | Path) -> None:
    """Save the model as ``path`` with ".zip" added. An earlier file stays until the new one is whole."""
    with atomic.replacing(f"{path}.zip") as file:
        model.save(file)  # type: ignore[arg-type]


class _SaveBest(BaseCallback):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def _on_step(self) -> bool:
        save_model(self.model, self._folder / "best_model")
        return True


def save_best_atomically(evaluation: EvalCallback, folder: Path) -> None:
    """Have the evaluation save its best model with ``save_model``, since SB3 would write over the last one."""
    on_new_best: list[BaseCallback] = [_SaveBest(folder)]
    if evaluation.callback_on_new_best is not None:
        on_new_best.append(evaluation.callback_on_new_best)
    evaluation.best_model_save_path = None
    evaluation.callback_on_new_best = CallbackList(on_new_best)


class RunCheckpoints(AtomicCheckpointCallback):
    """The checkpoints in a run's folder. Each notes how long the run's monitor files were.

    :param copies: which checkpoints' models are copied into the run's folder under the Zoo's name for them. The
        regular checkpoints are those that ``save_freq`` asks for, and not those at a signal or at the end.
    """

    def __init__(self, save_freq: int, folder: Path, copies: Literal["all", "regular", "none"], verbose: int) -> None:
        super().__init__(save_freq, folder / CHECKPOINTS, verbose=verbose)
        self._folder = folder
        self._copies = copies

    def _on_training_start(self) -> None:
        self._monitors = list(self._folder.glob("*monitor.csv"))
        self._measure_monitors()
        super()._on_training_start()

    def _on_step(self) -> bool:
        # At a save would be too late: a worker may by then have written the episode of a step that is played again.
        if self.locals["dones"].any():
            self._measure_monitors()
        return super()._on_step()

    def _measure_monitors(self) -> None:
        self._monitor_sizes = {path.name: path.stat().st_size for path in self._monitors}

    def _notes(self) -> dict[str, Any]:
        return {"monitors": self._monitor_sizes}

    def _on_saved(self, folder: Path, steps: int) -> None:
        if self._copies == "all" or (self._copies == "regular" and self._is_due):
            destination = self._folder / f"rl_model_{steps}_steps.zip"
            with (folder / MODEL).open("rb") as model, atomic.replacing(destination) as copy:
                shutil.copyfileobj(model, copy)
        super()._on_saved(folder, steps)


def rewind_monitors(folder: Path, checkpoint_notes: Mapping[str, Any]) -> bool:
    """Drop the episodes played after the checkpoint. Returns whether the files are still there to go on with."""
    sizes = {folder / name: size for name, size in checkpoint_notes.get("monitors", {}).items()}
    are_whole = all(path.exists() and path.stat().st_size >= size for path, size in sizes.items())
    if not sizes or not are_whole:
        return False
    for path, size in sizes.items():
        os.truncate(path, size)
    return True


def continue_clock(env: VecEnv, folder: Path) -> None:
    """Have each env's monitor count time from the start of its file, since SB3 sorts episodes by that time."""
    for number in range(env.num_envs):
        start_time = start_time_of(folder / f"{number}.monitor.csv")
        env.env_method("set_wrapper_attr", "t_start", start_time, indices=[number])


def start_time_of(monitor: Path) -> float:
    """Return the time at which a monitor file was begun, which its first line gives."""
    with monitor.open() as file:
        return json.loads(file.readline().removeprefix("#"))["t_start"]
