"""The Zoo's *notes* of a run: its flags in ``args.yml`` and its settings in ``config.yml``."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import IO, Any, NamedTuple

import yaml

from sb3_per._cli.run_dir import Flags, Settings


class Notes(NamedTuple):
    flags: Flags
    settings: Settings  # with those that flags gave


def notes_folder(run: Path, env_name: str) -> Path:
    """Return the folder with a run's notes. It is named after the run's env, which need not be this one."""
    if not (run / env_name).is_dir():
        for path in run.glob("*/args.yml"):
            return path.parent
    return run / env_name


def notes_in(folder: Path) -> Notes:
    """Read both notes. They are empty if either is missing, or was cut short by a kill."""
    try:
        flags = read_note((folder / "args.yml").read_bytes())
        settings = read_note((folder / "config.yml").read_bytes())
    except (OSError, yaml.YAMLError, AttributeError):
        return Notes({}, {})
    for name in ("env_kwargs", "eval_env_kwargs"):
        if flags.get(name):
            settings.setdefault(name, flags[name])
    if flags.get("n_timesteps", 0) > 0:
        settings["n_timesteps"] = flags["n_timesteps"]
    return Notes(flags, settings)


def read_note(text: bytes | IO[str]) -> dict[str, Any]:
    """Read one note, without the entries that the Zoo wrote but cannot read, such as a lambda."""
    document = yaml.compose(text, yaml.SafeLoader)
    if document is None:
        raise yaml.YAMLError("the note is empty")
    if isinstance(document, yaml.MappingNode):
        pairs = document.value
    else:  # an OrderedDict, whose one argument is its pairs
        pairs = [pair.value for pair in document.value[0].value]
    entries = {}
    for key, value in pairs:
        with contextlib.suppress(yaml.YAMLError):
            entries[key.value] = yaml.UnsafeLoader("").construct_document(value)
    return entries
