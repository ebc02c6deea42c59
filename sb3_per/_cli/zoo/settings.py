"""Settings as users type them, from a file of RL Zoo's kind."""

from __future__ import annotations

import importlib
import inspect
import re
import runpy
from pathlib import Path
from typing import Any

from rl_zoo3 import exp_manager

from sb3_per._cli.zoo.settings_yaml import MOST_LEVELS, number, read_yaml, too_deep
from sb3_per._util import checks, credentials

_NUMBER = re.compile(r"\s*[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_NUMBER_WITH_SEPARATORS = re.compile(r"(lin_)?[-+]?\d+([,. '\u00a0\u202f]\d+)+([eE][-+]?\d+)?")
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
_NEVER_TEXT = re.compile(r"(<class '|typing.Optional\[)?(int|float|bool)\b(?!.*\| str)")  # a parameter's annotation
_ZOO_NUMBERS = ("n_timesteps", "n_envs", "frame_stack", "noise_std", "eval_epsilon")
# What is in quotes under these may be meant as text.
_TEXT_KEYS = (
    "env_kwargs",
    "eval_env_kwargs",
    "env_wrapper",
    "eval_env_wrapper",
    "vec_env_wrapper",
    "callback",
    "monitor_kwargs",
    "features_extractor_kwargs",
    "directory",
    "streams",
)
_MOST_VALUES = 100_000


def _read(source: str) -> Any:
    suffix = Path(source).suffix.lower()
    if suffix in (".yml", ".yaml"):
        return read_yaml(source)
    if suffix == ".py":
        return runpy.run_path(source).get("hyperparams")
    if Path(source).is_file():
        raise ValueError(f"the name of {source} must end in .yml, .yaml or .py")
    return getattr(importlib.import_module(source), "hyperparams", None)


def read_settings(source: str, env_id: str, is_atari: bool) -> dict[str, Any]:
    blocks = _read(source)
    blocks = blocks if isinstance(blocks, dict) else {}
    for key in (env_id, "atari" if is_atari else "default"):
        if isinstance(blocks.get(key), dict):
            _check_size(blocks[key], source)
            return with_numbers(blocks[key], source)
        for other in blocks:
            if _letters(other) == _letters(key):
                remedy = "indent its settings below it" if other == key else f"spell it {key}"
                raise ValueError(f"{source} has no settings for {env_id} under the key {other!r}: {remedy}")
    known = checks.suggestion(env_id, map(str, blocks)) if blocks else ""
    raise ValueError(f"{source} has no settings under the key {env_id} or {key}.{known}")


def _check_size(settings: dict[str, Any], source: str) -> None:
    """Through aliases, a short file can hold itself, or more than memory does."""
    level: list[Any] = [settings]
    for _ in range(MOST_LEVELS):
        groups = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, (dict, list))]
        if sum(map(len, groups)) > _MOST_VALUES and len({id(one) for one in level}) < len(groups):
            raise ValueError(f"the aliases in {source} repeat too much: they may give at most {_MOST_VALUES:,} values")
        level = [value for group in groups for value in group]
    if level:
        raise too_deep(source)


def _letters(key: object) -> str:
    return re.sub(r"[\W_]", "", str(key)).lower()


def with_numbers(value: Any, source: str, key: object = None) -> Any:
    if key == "streams" and isinstance(value, dict):  # its keys are the user's names
        return {name: with_numbers(stream, source) for name, stream in value.items()}
    if key in _TEXT_KEYS or credentials.is_secret(key, value):
        return value
    if isinstance(value, dict):
        return {name: with_numbers(item, source, name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item, source, key) for item in value]
    if not isinstance(value, str):
        return value
    if _NUMBER.fullmatch(value):
        return number(value)
    if _NUMBER_WITH_SEPARATORS.fullmatch(value) and not _NUMBER.fullmatch(value.removeprefix("lin_")):
        raise ValueError(
            f"in {source}, {key} is {value!r}, which is no number: write decimals with a point, as in 0.5, "
            "and thousands without a comma or a space, as in 10_000"
        )
    return value


def checked(settings: dict[str, Any], algorithm: type, source: str) -> dict[str, Any]:
    """Text where a number belongs would fail later and without its key, or be misread by the Zoo."""
    settings, types = dict(settings), dict.fromkeys(_ZOO_NUMBERS, "float")
    for cls in reversed(algorithm.__mro__):
        types |= {name: str(one.annotation) for name, one in inspect.signature(cls.__init__).parameters.items()}  # type: ignore[misc]
    for key, value in settings.items():
        if isinstance(value, str) and key in _SCHEDULES:
            kind, _, start = value.partition("_")
            if kind.lower() not in ("lin", "linear", "const", "constant") or not _NUMBER.fullmatch(start):
                raise ValueError(
                    f"in {source}, {key} is {value!r}: write a number, or lin_ and a number for one that falls to 0"
                )
            settings[key] = float(start) if kind.lower().startswith("const") else value
        elif isinstance(value, str) and _NEVER_TEXT.match(types.get(key, "")):
            remedy = "true or false" if "bool" in types[key] else "a number, such as 1000 or 1e3"
            raise ValueError(f"in {source}, {key} is the text {value!r}: write {remedy}")
    return settings


def evaluated(value: Any) -> Any:
    """As the Zoo reads text that stands for keywords."""
    return eval(value, vars(exp_manager)) if isinstance(value, str) else value


def added_to(shipped: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """The groups of keywords that both have, joined. An empty group clears ours, and so does another buffer class."""
    groups = ["policy_kwargs", "env_kwargs"]
    if "replay_buffer_class" not in asked:
        groups.append("replay_buffer_kwargs")
    return {
        key: evaluated(shipped[key]) | evaluated(asked[key]) for key in groups if shipped.get(key) and asked.get(key)
    }


def merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """``changes``, with the other keywords that ``settings`` has for the policy and the buffer."""
    changes = dict(changes)
    for name in changes.keys() & settings.keys() & {"policy_kwargs", "replay_buffer_kwargs"}:
        old, new = settings[name] or {}, changes[name]
        changes[name] = (
            f"{{**({old}), **{new!r}}}" if isinstance(old, str) else {**old, **new}
        )  # the Zoo evaluates text
    return changes
