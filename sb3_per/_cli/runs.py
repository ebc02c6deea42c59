"""A run's folder: its checkpoints, and with ``--run-dir`` the record that makes a command safe to repeat."""

from __future__ import annotations

import argparse
import dataclasses
import filecmp
import json
import pickle
import pprint
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from sb3_per._store.disk import sweep_workspaces
from sb3_per._training.checkpoints import folders
from sb3_per._training.checkpoints.folders import MODEL, Checkpoint
from sb3_per._util import atomic, scratch
from sb3_per._util.warn import warn

CHECKPOINTS = "checkpoints"
_RECORD = "run.pkl"
# These describe the machine or the terminal, or are compared by what they make of the settings.
_FREE_FLAGS = {"device", "num_threads", "progress", "verbose", "run_dir", "n_timesteps", "conf_file", "hyperparams"}
_ACTOR_FLAGS = ("actors", "ray")  # kept, unless given anew


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """Of a run's folder, a folder of checkpoints, or a checkpoint."""
    return folders.list_checkpoints(folder / CHECKPOINTS) or folders.list_checkpoints(folder)


def checkpoint_of(model: Path, env_name: str) -> Path | None:
    """The checkpoint of the moment at which this model was saved, if that is still kept."""
    if model.name == MODEL and (own := folders.list_checkpoints(model.parent)):
        return folders.newest_whole(own).folder
    for _, steps, folder in reversed(folders.list_checkpoints(model.parent / CHECKPOINTS)):
        is_copy = (folder / MODEL).exists() and filecmp.cmp(model, folder / MODEL, shallow=False)
        if is_copy or (model.stem == env_name and _ends_at(model, steps)):
            if (damage := folders.damage_of(folder)) is None:
                return folder
            warn(f"The checkpoint that goes with {model} is not used, since {damage}.")
    return None


def _ends_at(model: Path, steps: int) -> bool:
    """A run that is interrupted has counted one step of its envs more than its checkpoint."""
    with zipfile.ZipFile(model) as archive:
        data = json.loads(archive.read("data"))
    return data["num_timesteps"] - steps in (0, data["n_envs"])


@dataclasses.dataclass
class Record:
    flags: dict[str, Any]
    settings: dict[str, Any]
    n_timesteps: int
    working_directory: str | None  # the buffer's
    is_finished: bool = False


def read_record(folder: Path) -> Record | None:
    return Record(**pickle.loads((folder / _RECORD).read_bytes())) if (folder / _RECORD).exists() else None


def _described(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", pprint.pformat(value, width=10_000))


class RunFolder:
    """Belongs to this process until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        if (lock := scratch.claim(path)) is None:
            raise ValueError(f"another process is running in {path}: wait for it, or pass another --run-dir")
        self._lock = lock
        self.record = read_record(path)

    def close(self) -> None:
        scratch.release(self.path, self._lock)

    def clear_remains(self) -> None:
        """Of processes that were killed."""
        for folder in (self.path, self.path / CHECKPOINTS):
            scratch.sweep(folder, ".", atomic.PARTIAL)
        if self.record is not None and self.record.working_directory is not None:
            sweep_workspaces(self.record.working_directory)

    def write(self, record: Record) -> None:
        with atomic.replacing(self.path / _RECORD) as file:
            cloudpickle.dump(vars(record), file)
        self.record = record

    def _check_same(self, name: str, given: Any, kept: Any) -> None:
        if given is not kept and _described(given) != _described(kept):
            raise ValueError(
                f"the run in {self.path} has {name} {_described(kept):.200}, not {_described(given):.200}: "
                "leave that out to go on with it, or pass another --run-dir"
            )

    def keep_flags(self, args: argparse.Namespace, given: Mapping[str, Any]) -> None:
        """Those left out are the run's, and those given must be."""
        if self.record is None:
            if checkpoints_in(self.path):
                raise ValueError(
                    f"{self.path} holds a run that did not use --run-dir: pass it as -i, and a new --run-dir"
                )
            return
        for name, kept in self.record.flags.items():
            if name not in _FREE_FLAGS and not (name in _ACTOR_FLAGS and name in given):
                if name in given and (name != "seed" or given[name] >= 0):  # a negative one asks for any
                    self._check_same(f"--{name.replace('_', '-')}", given[name], kept)
                setattr(args, name, kept)

    def length_for(self, n_timesteps: int, settings: Mapping[str, Any]) -> int:
        """Checks the settings that this command gives against the run's. Only the length may change, and only grow."""
        assert self.record is not None
        kept = self.record.settings
        for name in sorted((settings.keys() | kept.keys()) - {"n_timesteps"}):
            self._check_same(name, settings.get(name), kept.get(name))
        if n_timesteps <= 0:
            n_timesteps = (
                settings["n_timesteps"] if settings["n_timesteps"] != kept["n_timesteps"] else self.record.n_timesteps
            )
        if n_timesteps < self.record.n_timesteps:
            self._check_same("-n", n_timesteps, self.record.n_timesteps)
        return int(n_timesteps)
