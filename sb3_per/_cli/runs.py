"""Finding the checkpoints and the models in a run's folder, without unpickling anything."""

from __future__ import annotations

import filecmp
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from sb3_per._checkpoints import folders
from sb3_per._checkpoints.folders import MODEL, Checkpoint
from sb3_per._util.warn import warn

CHECKPOINTS = "checkpoints"
EARLIER_MODEL = re.compile(r"best_model|rl_model_\d+_steps")  # the stem of a model that is saved before a run's end


def env_name_of(env_id: str) -> str:
    """Return the name that the Zoo gives to a run's final model, and to the folder with the run's notes."""
    return env_id.replace("/", "-")


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """List the checkpoints of a run's folder, of a folder of checkpoints, or of one checkpoint. The newest is last."""
    return folders.list_checkpoints(folder / CHECKPOINTS) or folders.list_checkpoints(folder)


def last_model_in(folder: Path) -> Path:
    """Return the final model of a run without checkpoints, or else the one that has taken the most steps."""
    named_by_the_zoo = [path for path in folder.glob("*.zip") if _is_final(path) or EARLIER_MODEL.fullmatch(path.stem)]
    models = [path for path in named_by_the_zoo if is_model(path)]
    if not models:
        raise ValueError(f"there is no checkpoint or model of a run in {folder}: pass a run's own folder, or a .zip")
    return max(models, key=lambda model: (_is_final(model), data_of(model)["num_timesteps"]))


def checkpoint_of(model: Path, env_name: str) -> Path | None:
    """Return the checkpoint of the moment at which this model was saved, if that is still kept."""
    if model.name == MODEL:
        enclosing = folders.list_checkpoints(model.parent)
        if enclosing:
            return folders.newest_whole(enclosing).folder
    is_final = model.stem == env_name or _is_final(model)
    for checkpoint in reversed(folders.list_checkpoints(model.parent / CHECKPOINTS)):
        its_model = checkpoint.folder / MODEL
        is_copy = its_model.exists() and filecmp.cmp(model, its_model, shallow=False)
        if is_copy or (is_final and _ends_at(model, checkpoint.steps)):
            damage = folders.damage_of(checkpoint.folder)
            if damage is None:
                return checkpoint.folder
            warn(f"The checkpoint that goes with {model} is not used, since {damage}.")
    return None


def data_of(model: Path) -> dict[str, Any]:
    """Return a saved model's attributes as SB3 wrote them in JSON, where objects are still pickled."""
    try:
        with zipfile.ZipFile(model) as archive:
            return json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"{model} is damaged, or is no saved model: {error}") from error


def is_model(path: Path) -> bool:
    try:
        return "policy_class" in data_of(path)
    except (ValueError, OSError):
        return False


def _is_final(model: Path) -> bool:
    # The Zoo names a run's final model after the env, as it does the folder with the run's notes.
    return (model.parent / model.stem).is_dir()


def _ends_at(model: Path, steps: int) -> bool:
    data = data_of(model)
    # A run that is interrupted has counted one step of its envs more than its checkpoint.
    return data["num_timesteps"] in (steps, steps + data["n_envs"])
