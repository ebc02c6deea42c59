"""What a run writes besides its checkpoints, kept whole at a kill and wound back to the checkpoint on resuming."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._checkpoints.callback import AtomicCheckpointCallback
from sb3_per._checkpoints.folders import MODEL
from sb3_per._cli.runs import CHECKPOINTS
from sb3_per._util import atomic


def save_model(model: BaseAlgorithm, path: str | Path) -> None:
    with atomic.replacing(f"{path}.zip") as file:
        model.save(file)  # type: ignore[arg-type]


class _SaveBest(BaseCallback):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def _on_step(self) -> bool:
        save_model(self.model, self._folder / "best_model")
        return True


def save_best_whole(evaluation: EvalCallback, folder: Path) -> None:
    others = [evaluation.callback_on_new_best] if evaluation.callback_on_new_best else []
    evaluation.best_model_save_path, evaluation.callback_on_new_best = None, CallbackList([_SaveBest(folder), *others])


class RunCheckpoints(AtomicCheckpointCallback):
    """``copies`` says which checkpoints' models are copied out for ``enjoy``: all, the regular ones, or none."""

    def __init__(self, save_freq: int, folder: Path, copies: str, verbose: int) -> None:
        super().__init__(save_freq, folder / CHECKPOINTS, verbose=verbose)
        self._folder, self._copies = folder, copies

    def _on_training_start(self) -> None:
        self._monitors = list(self._folder.glob("*monitor.csv"))
        self._measure_monitors()
        super()._on_training_start()

    def _on_step(self) -> bool:
        if self.locals["dones"].any():
            self._measure_monitors()
        return super()._on_step()

    def _measure_monitors(self) -> None:
        """Not at the save, when a worker may have written the episode of a step that will be played again."""
        self._monitor_sizes = {path.name: path.stat().st_size for path in self._monitors}

    def _notes(self) -> dict[str, Any]:
        return {"monitors": self._monitor_sizes}

    def _on_saved(self, folder: Path, steps: int) -> None:
        if self._copies == "all" or (self._copies == "regular" and self._is_due):
            with (
                (folder / MODEL).open("rb") as model,
                atomic.replacing(self._folder / f"rl_model_{steps}_steps.zip") as copy,
            ):
                shutil.copyfileobj(model, copy)
        super()._on_saved(folder, steps)


def rewind_monitors(folder: Path, notes: Mapping[str, Any]) -> bool:
    """Drop the episodes played after the checkpoint. False if the files are no longer there to go on with."""
    sizes = {folder / name: size for name, size in notes.get("monitors", {}).items()}
    if not sizes or not all(path.exists() and path.stat().st_size >= size for path, size in sizes.items()):
        return False
    for path, size in sizes.items():
        os.truncate(path, size)
    return True


def continue_clock(env: VecEnv, folder: Path) -> None:
    """SB3 sorts episodes by their time since the start that the file's first line gives."""
    for number in range(env.num_envs):
        with (folder / f"{number}.monitor.csv").open() as file:
            start = json.loads(file.readline().removeprefix("#"))["t_start"]
        env.env_method("set_wrapper_attr", "t_start", start, indices=[number])
