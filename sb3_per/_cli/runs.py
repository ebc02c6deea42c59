"""A run's folder: its checkpoints, and with ``--run-dir`` the record that makes a command safe to repeat."""

from __future__ import annotations

import argparse
import contextlib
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

from sb3_per._checkpoints import folders
from sb3_per._checkpoints.folders import MODEL, Checkpoint
from sb3_per._store.disk import sweep_workspaces
from sb3_per._util import atomic, credentials, scratch
from sb3_per._util.warn import warn

CHECKPOINTS = "checkpoints"
_RECORD = "run.pkl"
_CHANGEABLE_FLAGS = {"device", "num_threads", "progress", "verbose", "run_dir", "n_timesteps"}
_FREE_FLAGS = {*_CHANGEABLE_FLAGS, "conf_file", "hyperparams"}  # those two are compared by the settings that they give
_EARLIER_MODEL = re.compile(r"best_model|rl_model_\d+_steps")
_NO_EPISODES = re.compile(rb"(#.*\n.*\n)?")  # in a monitor file
_ACTOR_FLAGS = ("actors", "ray", "ray_options")  # kept, unless given anew


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """Of a run's folder, a folder of checkpoints, or a checkpoint."""
    return folders.list_checkpoints(folder / CHECKPOINTS) or folders.list_checkpoints(folder)


def _is_final(model: Path) -> bool:
    """The Zoo names a run's last model after the env, as it does the folder with the run's settings."""
    return (model.parent / model.stem).is_dir()


def last_model_in(folder: Path) -> Path:
    """Of a run without checkpoints."""
    models = [path for path in folder.glob("*.zip") if _is_final(path) or _EARLIER_MODEL.fullmatch(path.stem)]
    if not (models := list(filter(_is_model, models))):
        raise ValueError(f"there is no checkpoint or model of a run in {folder}: pass a run's own folder, or a .zip")
    return max(models, key=lambda model: (_is_final(model), data_of(model)["num_timesteps"]))


def checkpoint_of(model: Path, env_name: str) -> Path | None:
    """The checkpoint of the moment at which this model was saved, if that is still kept."""
    if model.name == MODEL and (own := folders.list_checkpoints(model.parent)):
        return folders.newest_whole(own).folder
    for _, steps, folder in reversed(folders.list_checkpoints(model.parent / CHECKPOINTS)):
        is_copy = (folder / MODEL).exists() and filecmp.cmp(model, folder / MODEL, shallow=False)
        if is_copy or ((model.stem == env_name or _is_final(model)) and _ends_at(model, steps)):
            if (damage := folders.damage_of(folder)) is None:
                return folder
            warn(f"The checkpoint that goes with {model} is not used, since {damage}.")
    return None


def data_of(model: Path) -> dict[str, Any]:
    """A saved model's attributes, with nothing unpickled."""
    try:
        with zipfile.ZipFile(model) as archive:
            return json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"{model} is damaged, or is no saved model: {error}") from error


def _is_model(path: Path) -> bool:
    with contextlib.suppress(ValueError, OSError):
        return "policy_class" in data_of(path)
    return False


def _ends_at(model: Path, steps: int) -> bool:
    """A run that is interrupted has counted one step of its envs more than its checkpoint."""
    data = data_of(model)
    return data["num_timesteps"] - steps in (0, data["n_envs"])


@dataclasses.dataclass
class Record:
    flags: dict[str, Any]
    settings: dict[str, Any]
    n_timesteps: int
    working_directory: str | None  # the buffer's
    is_finished: bool = False
    as_typed: dict[str, Any] | None = None  # the settings before they were completed


def read_record(folder: Path) -> Record | None:
    if not (path := folder / _RECORD).exists():
        return None
    try:
        return Record(**pickle.loads(path.read_bytes()))
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"{path} is damaged, or needs code that is missing ({error!r:.200}). Restore it, or go on in a new "
            f"folder with train -i {folder} and the run's other flags"
        ) from error


def described(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", pprint.pformat(value, width=10_000))


def shown(value: Any) -> str:
    return described(credentials.hidden(value))


def _comparable(value: Any) -> Any:
    """Releases differ in which text they read as a number."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    with contextlib.suppress(ValueError):
        return float(value) if type(value) in (str, int) else value
    return value


class RunFolder:
    """Belongs to this process until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        if (lock := scratch.claim(path)) is None:
            raise ValueError(f"another process is running in {path}: wait for it, or pass another --run-dir")
        self._lock = lock
        try:
            self.record = read_record(path)
        except ValueError:
            self.close()
            raise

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

    def _check_same(self, name: str, given: Any, kept: Any, *also: Any) -> None:
        if all(described(_comparable(given)) != described(_comparable(one)) for one in (kept, *also)):
            if shown(given) == shown(kept):
                raise ValueError(
                    f"the run in {self.path} has another secret in {name}: leave that out to go on with it, or pass "
                    f"-i {self.path} and another --run-dir"
                )
            raise ValueError(
                f"the run in {self.path} has {name} {shown(kept):.200}, not {shown(given):.200}: "
                "leave that out to go on with it, or pass another --run-dir"
            )

    def _saved_work(self, args: argparse.Namespace) -> list[Path]:
        ours = re.compile(rf"{_EARLIER_MODEL.pattern}|{re.escape(args.env.replace('/', '-'))}")
        models = [
            path
            for path in self.path.glob("*.zip")
            if ours.fullmatch(path.stem) or (path.resolve() != Path(args.trained_agent).resolve() and _is_model(path))
        ]
        return [*(one.folder for one in checkpoints_in(self.path)), *models, *self.path.glob("evaluations.npz")]

    def keep_flags(self, args: argparse.Namespace, given: Mapping[str, Any]) -> None:
        """Those left out are the run's, and those given must be."""
        work = self._saved_work(args)
        if self.record is None:
            work += [path for path in self.path.glob("*monitor.csv") if not _NO_EPISODES.fullmatch(path.read_bytes())]
            if work:
                raise ValueError(
                    f"{self.path} holds {work[0].name} of a run that did not use --run-dir: pass another --run-dir. "
                    "To go on with that run's model or checkpoint, pass it as -i too"
                )
            return
        if not work and not self.record.is_finished and given.keys() - {*_CHANGEABLE_FLAGS, *_ACTOR_FLAGS}:
            # The run saved nothing, perhaps because of a wrong setting, so this command describes it anew.
            self.record = None
            for path in self.path.glob("[0-9]*.monitor.csv"):
                path.unlink()
            return
        for name, kept in {"exact": False, **self.record.flags}.items():  # older runs lack that flag
            if name not in _FREE_FLAGS and not (name in _ACTOR_FLAGS and name in given):
                if name in given and (name != "seed" or given[name] >= 0):  # a negative one asks for any
                    self._check_same(f"--{name.replace('_', '-')}", given[name], kept)
                setattr(args, name, kept)

    def length_for(self, n_timesteps: int, settings: Mapping[str, Any]) -> int:
        """Checks the settings that this command gives against the run's. Only the length may change, and only grow."""
        assert self.record is not None
        kept, typed = self.record.settings, self.record.as_typed or self.record.settings
        for name in sorted((settings.keys() | kept.keys()) - {"n_timesteps"}):
            self._check_same(name, settings.get(name), kept.get(name), typed.get(name))
        if n_timesteps <= 0:
            n_timesteps = (
                settings["n_timesteps"] if settings["n_timesteps"] != kept["n_timesteps"] else self.record.n_timesteps
            )
        if n_timesteps < self.record.n_timesteps:
            self._check_same("-n", n_timesteps, self.record.n_timesteps)
        return int(n_timesteps)
