"""A saved model's *origin*: the flags, settings and ``VecNormalize`` statistics of the run that trained it.

The command stamps them into the model's file. For a file without a stamp, they come from the Zoo's notes beside it.
"""

from __future__ import annotations

import dataclasses
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_per._checkpoints.folders import NORMALIZER
from sb3_per._cli import runs
from sb3_per._cli.run_dir import Flags, Settings
from sb3_per._cli.zoo.notes import notes_folder, notes_in
from sb3_per._envs.normalizers import STATISTICS, saved_attribute
from sb3_per._util import credentials
from sb3_per._util.warn import warn

ENV_SETTINGS = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack")
TASK_SETTINGS = (*ENV_SETTINGS, "normalize", "eval_env_wrapper", "eval_epsilon", "eval_fire_on_life_loss")

_STAMP = "_sb3_per_origin"  # the model's attribute
_INHERITED_FLAGS = (
    "algo",
    "env",
    "gym_packages",
    "vec_env",
    "eval_freq",
    "eval_episodes",
    "n_eval_envs",
    "save_freq",
    "save_replay_buffer",
    "log_interval",
)


@dataclasses.dataclass
class Origin:
    path: Path  # of the model
    data: dict[str, Any]  # the model's attributes, as JSON
    flags: Flags = dataclasses.field(default_factory=dict)
    settings: Settings | None = None  # None if the command did not train this model
    statistics: bytes | None = None  # a pickled VecNormalize

    def has_all_settings(self) -> bool:
        """Say whether the settings are whole. The stamp of an earlier release has only ``TASK_SETTINGS``."""
        return self.settings is not None and "policy" in self.settings

    def attribute(self, name: str) -> Any:
        """Return one of the model's attributes, unpickled, or None if it has none of that name."""
        return saved_attribute(self.data, name)


# Writing


class _StampContent(NamedTuple):
    """A file holds this as a plain tuple."""

    steps: int
    flags: Flags
    settings: Settings  # with their secrets hidden
    statistics: bytes | None


class _Stamp:
    """An attribute of the model, so that whoever saves the model also saves the statistics of that moment."""

    __slots__ = ("_flags", "_model", "_settings")  # SB3 would write a __dict__ into the file as text

    def __init__(self, model: BaseAlgorithm, flags: Flags, settings: Settings) -> None:
        self._model = model
        self._flags = flags
        self._settings = settings

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        """Pickle the stamp as bytes, so that loading the model needs neither this class nor the env's wrappers."""
        normalizer = self._model.get_vec_normalize_env()
        statistics = None if normalizer is None else cloudpickle.dumps(normalizer)
        content = _StampContent(self._model.num_timesteps, self._flags, self._settings, statistics)
        return bytes, (cloudpickle.dumps(tuple(content)),)


def stamp(model: BaseAlgorithm, flags: Flags, settings: Settings) -> None:
    """Have every file of this model hold its origin, with the secrets left out."""
    shareable = credentials.hidden(settings)
    callbacks = settings.get("callback")
    if not isinstance(callbacks, list):
        callbacks = [callbacks]
    if any(isinstance(callback, BaseCallback) for callback in callbacks):
        shareable["callback"] = credentials.HIDDEN  # an object may hold anything
    setattr(model, _STAMP, _Stamp(model, _inherited_flags(flags), shareable))


# Reading


def origin_of(model: Path, checkpoint: Path | None, env_name: str) -> Origin:
    """Read a saved model's origin. ``checkpoint`` is the one that was saved with the model, if any."""
    origin = Origin(model, runs.data_of(model))
    folder = notes_folder(_run_folder_of(model), env_name)
    notes = notes_in(folder)
    has_the_runs_seed = notes.flags.get("seed", -1) == origin.data.get("seed")
    pickled = origin.attribute(_STAMP)
    stamped = None if pickled is None else _StampContent(*pickle.loads(pickled))

    # A stamp of another step means that a script has trained the model since, in an env of its own.
    if stamped is not None and stamped.steps == origin.data["num_timesteps"]:
        origin.flags = stamped.flags
        origin.settings = credentials.restored(stamped.settings, notes.settings)  # only the notes have the secrets
        origin.statistics = stamped.statistics
        if has_the_runs_seed:
            origin.flags = _inherited_flags(notes.flags) | origin.flags
            if not origin.has_all_settings():
                origin.settings = notes.settings | origin.settings
        return origin

    if notes.flags:
        origin.flags = _inherited_flags(notes.flags)
        if has_the_runs_seed and stamped is None:
            origin.settings = notes.settings
        else:
            origin.settings = {key: notes.settings[key] for key in TASK_SETTINGS if key in notes.settings}
    origin.statistics = _statistics_without_a_stamp(origin, checkpoint, folder)
    return origin


def _run_folder_of(model: Path) -> Path:
    absolute = model.absolute()
    if absolute.parent.parent.name == runs.CHECKPOINTS:
        return absolute.parents[2]
    return model.parent


def _inherited_flags(flags: Flags) -> Flags:
    return {name: flags[name] for name in _INHERITED_FLAGS if name in flags}


def _statistics_without_a_stamp(origin: Origin, checkpoint: Path | None, notes: Path) -> bytes | None:
    """Find the statistics in the model's own file, in its checkpoint, or in the folder with its run's notes."""
    in_the_file = origin.attribute(STATISTICS)
    if in_the_file is not None:  # our algorithms' files say what they were trained under, if only that it was nothing
        return in_the_file or None
    path = (checkpoint or notes) / NORMALIZER
    if not path.exists():
        return None
    # The Zoo writes that file with each best model, and with the final one.
    has_final_model = (notes.parent / f"{notes.name}.zip").exists()
    saved_with = notes.name if has_final_model else "best_model"
    if checkpoint is None and origin.flags and origin.path.stem != saved_with:
        warn(
            f"{origin.path} was saved without the VecNormalize statistics of its step, so it gets the run's last ones."
        )
    return path.read_bytes()
