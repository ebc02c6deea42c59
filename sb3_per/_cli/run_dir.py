"""The folder of ``--run-dir``, and the record in it that makes a command safe to repeat."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import pickle
import pprint
import re
from pathlib import Path
from typing import Any

import cloudpickle

from sb3_per._cli import runs
from sb3_per._store.disk import sweep_workspaces
from sb3_per._util import atomic, credentials, scratch

Flags = dict[str, Any]  # the command's flags, by argparse's names for them
Settings = dict[str, Any]  # what the Zoo calls hyperparameters: one block of a settings file

_RECORD = "run.pkl"
_CHANGEABLE_FLAGS = {"device", "num_threads", "progress", "verbose", "run_dir", "n_timesteps"}
_SETTINGS_FLAGS = {"conf_file", "hyperparams"}  # compared by the settings that they give
_ACTOR_FLAGS = {"actors", "ray", "ray_options"}  # kept, unless they are given anew
_MONITOR_WITHOUT_EPISODES = re.compile(rb"(#.*\n.*\n)?")
_OBJECTS_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclasses.dataclass
class Record:
    """What a run was started with, and whether it has reached its end."""

    flags: Flags
    settings: Settings
    n_timesteps: int
    working_directory: str | None  # the buffer's
    is_finished: bool = False
    as_typed: Settings | None = None  # None in the record of an earlier release

    def typed_settings(self) -> Settings:
        """Return the settings as the user gave them, before the command completed them."""
        return self.as_typed or self.settings


def read_record(folder: Path) -> Record | None:
    """Return the record of the run in this folder, or None if no run with ``--run-dir`` has begun there."""
    path = folder / _RECORD
    if not path.exists():
        return None
    try:
        return Record(**pickle.loads(path.read_bytes()))
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"{path} is damaged, or needs code that is missing ({error!r:.200}). Restore it, or go on in a new "
            f"folder with train -i {folder} and the run's other flags"
        ) from error


class RunDir:
    """The folder of one run. It belongs to this process until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        lock = scratch.claim(path)
        if lock is None:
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
        """Delete the half-written files and the buffers' working files that killed processes have left."""
        for folder in (self.path, self.path / runs.CHECKPOINTS):
            scratch.sweep(folder, ".", atomic.PARTIAL)
        if self.record is not None and self.record.working_directory is not None:
            sweep_workspaces(self.record.working_directory)

    def write(self, record: Record) -> None:
        with atomic.replacing(self.path / _RECORD) as file:
            cloudpickle.dump(vars(record), file)
        self.record = record

    def keep_flags(self, args: argparse.Namespace, given: Flags) -> None:
        """Put the run's recorded flags into ``args``, and refuse any that the user has ``given`` differently."""
        work = self._saved_work(args)
        if self.record is None:
            self._refuse_another_runs(work)
            return
        describes_a_run = bool(given.keys() - _CHANGEABLE_FLAGS - _ACTOR_FLAGS)
        if describes_a_run and not work and not self.record.is_finished:
            # The run saved nothing, perhaps because of a wrong setting, so this command replaces it.
            self._forget_the_run()
            return
        recorded = {"exact": False, **self.record.flags}  # the record of an earlier release lacks that flag
        free = _CHANGEABLE_FLAGS | _SETTINGS_FLAGS | (_ACTOR_FLAGS & given.keys())
        for name, kept in recorded.items():
            if name in free:
                continue
            asks_for_any_seed = name == "seed" and given.get("seed", 0) < 0
            if name in given and not asks_for_any_seed:
                self._check_same(f"--{name.replace('_', '-')}", given[name], kept)
            setattr(args, name, kept)

    def check_settings(self, settings: Settings) -> None:
        """Refuse settings that differ from the recorded ones in anything but the run's length."""
        assert self.record is not None
        kept = self.record.settings
        typed = self.record.typed_settings()
        names = (settings.keys() | kept.keys()) - {"n_timesteps"}
        for name in sorted(names):
            if not _mean_the_same(settings.get(name), typed.get(name)):
                self._check_same(name, settings.get(name), kept.get(name))

    def length(self, by_flag: int, by_settings: int) -> int:
        """Return how many steps the run is to have, which may grow but not shrink.

        :param by_flag: ``-n``, which is not positive if it was left out
        :param by_settings: ``n_timesteps``, which counts only if it has changed since the run began
        """
        assert self.record is not None
        flags = self.record.flags
        # The first command's -n may have been added to the steps of the model that -i named.
        is_repeated = bool(flags.get("trained_agent")) and by_flag == flags.get("n_timesteps")
        if by_flag > 0 and not is_repeated:
            length = by_flag
        elif by_settings != self.record.settings["n_timesteps"]:
            length = by_settings
        else:
            length = self.record.n_timesteps
        if length < self.record.n_timesteps:
            self._check_same("-n", length, self.record.n_timesteps)
        return int(length)

    def _saved_work(self, args: argparse.Namespace) -> list[Path]:
        """List the checkpoints, models and evaluations that are in the folder."""
        work = [checkpoint.folder for checkpoint in runs.checkpoints_in(self.path)]
        for path in self.path.glob("*.zip"):
            would_be_replaced = path.stem == runs.env_name_of(args.env) or runs.EARLIER_MODEL.fullmatch(path.stem)
            is_started_from = path.resolve() == Path(args.trained_agent).resolve()
            if would_be_replaced or (not is_started_from and runs.is_model(path)):
                work.append(path)
        work.extend(self.path.glob("evaluations.npz"))
        return work

    def _refuse_another_runs(self, work: list[Path]) -> None:
        """Refuse a folder without a record if it holds saved work, or a monitor file with episodes."""
        monitors = self.path.glob("*monitor.csv")
        found = work + [path for path in monitors if not _MONITOR_WITHOUT_EPISODES.fullmatch(path.read_bytes())]
        if found:
            raise ValueError(
                f"{self.path} holds {found[0].name} of a run that did not use --run-dir: pass another --run-dir. "
                "To go on with that run's model or checkpoint, pass it as -i too"
            )

    def _forget_the_run(self) -> None:
        self.record = None
        for path in self.path.glob("[0-9]*.monitor.csv"):
            path.unlink()

    def _check_same(self, name: str, given: object, kept: object) -> None:
        if _mean_the_same(given, kept):
            return
        if shown(given) == shown(kept):
            raise ValueError(
                f"the run in {self.path} has another secret in {name}: leave that out to go on with it, or pass "
                f"-i {self.path} and another --run-dir"
            )
        raise ValueError(
            f"the run in {self.path} has {name} {shown(kept):.200}, not {shown(given):.200}: "
            "leave that out to go on with it, or pass another --run-dir"
        )


def described(value: object) -> str:
    """Return a value as text that is the same in every process, and so without the addresses of objects."""
    return _OBJECTS_ADDRESS.sub("", pprint.pformat(value, width=10_000))


def shown(value: object) -> str:
    """Return a value as a message may quote it, with its secrets hidden."""
    return described(credentials.hidden(value))


def _mean_the_same(first: object, second: object) -> bool:
    return described(_with_floats(first)) == described(_with_floats(second))


def _with_floats(value: object) -> object:
    """Make a float of all that can be one, since releases differ in which text they read as a number."""
    if isinstance(value, dict):
        return {key: _with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    if type(value) is str or type(value) is int:
        with contextlib.suppress(ValueError):
            return float(value)
    return value
