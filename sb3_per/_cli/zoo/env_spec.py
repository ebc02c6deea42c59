"""The env of a run, for ``export``. It is read from the Zoo's notes without running any code that they name."""

from __future__ import annotations

import dataclasses
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from sb3_per._cli.run_dir import Flags, Settings
from sb3_per._cli.runs import CHECKPOINTS
from sb3_per._util.optional import require
from sb3_per._util.warn import warn

if TYPE_CHECKING:
    from yaml import SafeLoader, SequenceNode

_KEYWORDS_OF_GYM_MAKE = ("max_episode_steps", "disable_env_checker")  # which it does not hand to the env
_PYTHON_TAGS = "tag:yaml.org,2002:python/"
_HARMLESS_TAGS = ("tuple", "object/apply:collections.OrderedDict")


def env_of_run(buffer: Path) -> EnvSpec | None:
    """Return the env of the run that saved this buffer, or None if that is not known."""
    notes = _notes_folder(buffer.resolve())
    if notes is None:
        return None
    try:
        return _spec(flags=_read_inertly(notes / "args.yml"), settings=_read_inertly(notes / "config.yml"))
    except Exception as error:
        warn(f"The dataset records no env: pass --env ID, or --env MODULE:ID. The run's own is not known here: {error}")
        return None


def _notes_folder(buffer: Path) -> Path | None:
    if buffer.parent.parent.name == CHECKPOINTS:
        run = buffer.parents[2]
    elif buffer.match("*replay_buffer*.pkl"):
        run = buffer.parent
    else:
        return None
    found = list(run.glob("*/args.yml"))
    return found[0].parent if len(found) == 1 else None


def _spec(flags: Flags, settings: Settings) -> EnvSpec:
    env_id = flags["env"].rpartition(":")[2]  # the module before a colon is not imported: a file chose it
    if env_id not in gym.registry:
        importlib.import_module("rl_zoo3.import_envs")  # registers the envs of the packages that the Zoo knows
    spec = gym.spec(env_id)
    keywords = dict(settings.get("env_kwargs") or flags.get("env_kwargs") or {})
    of_gym_make = {name: keywords.pop(name) for name in _KEYWORDS_OF_GYM_MAKE if name in keywords}
    entries = settings.get("env_wrapper") or []
    if not isinstance(entries, list):
        entries = [entries]
    wrappers = spec.additional_wrappers + tuple(_wrapper_spec(entry) for entry in entries)
    return dataclasses.replace(spec, kwargs=spec.kwargs | keywords, additional_wrappers=wrappers, **of_gym_make)


def _wrapper_spec(entry: object) -> WrapperSpec:
    """Name the wrapper of one entry of ``env_wrapper``. The spec has no entry point, so nothing can build it."""
    name = next(iter(entry)) if isinstance(entry, dict) else entry
    if not isinstance(name, str):
        name = "env_wrapper"
    return WrapperSpec(name=name, entry_point="", kwargs=None)


def _read_inertly(path: Path) -> dict[str, Any]:
    """Read one of the Zoo's notes. They have Python's tags, which a loader could run, so objects are left empty."""
    yaml = require("yaml", "zoo")

    class Loader(yaml.SafeLoader):  # type: ignore[name-defined]
        pass

    Loader.add_multi_constructor(_PYTHON_TAGS, _construct_inertly)
    content = yaml.load(path.read_text(), Loader)
    if isinstance(content, list):  # an OrderedDict, whose one argument is its pairs
        content = content[0]
    return dict(content)


def _construct_inertly(loader: SafeLoader, tag: str, node: SequenceNode) -> object:
    if tag in _HARMLESS_TAGS:
        return loader.construct_sequence(node, deep=True)
    return object()
