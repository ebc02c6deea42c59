"""Settings as users type them, from a file of RL Zoo's kind."""

from __future__ import annotations

import importlib
import re
import runpy
from pathlib import Path
from typing import Any

import yaml

from sb3_per._util import checks

_EXPONENTIAL = re.compile(r"\d+(\.\d*)?[eE][-+]?\d+")  # PyYAML reads 1e-6 as text
_NUMBER = re.compile(r"\s*[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_NUMBER_WITH_SEPARATORS = re.compile(r"(lin_)?[-+]?\d+([,. '\u00a0\u202f]\d+)+([eE][-+]?\d+)?")
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
# What is in quotes under these may be meant as text.
_TEXT_KEYS = (
    "env_kwargs",
    "env_wrapper",
    "eval_env_wrapper",
    "vec_env_wrapper",
    "callback",
    "monitor_kwargs",
    "directory",
    "streams",
)


def _read(source: str) -> Any:
    suffix = Path(source).suffix.lower()
    if suffix in (".yml", ".yaml"):
        try:
            return yaml.safe_load(Path(source).read_bytes())
        except yaml.YAMLError as error:
            raise ValueError(f"{source} is not valid YAML: {error}") from error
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
            return with_numbers(blocks[key], source)
        for other in blocks:
            if _letters(other) == _letters(key):
                remedy = "indent its settings below it" if other == key else f"spell it {key}"
                raise ValueError(f"{source} has no settings for {env_id} under the key {other!r}: {remedy}")
    known = checks.suggestion(env_id, map(str, blocks)) if blocks else ""
    raise ValueError(f"{source} has no settings under the key {env_id} or {key}.{known}")


def _letters(key: object) -> str:
    return re.sub(r"[\W_]", "", str(key)).lower()


def with_numbers(value: Any, source: str, key: object = None, may_be_text: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            name: with_numbers(item, source, name, may_be_text or name in _TEXT_KEYS) for name, item in value.items()
        }
    if isinstance(value, list):
        return [with_numbers(item, source, key, may_be_text) for item in value]
    if not isinstance(value, str):
        return value
    if (_EXPONENTIAL if may_be_text else _NUMBER).fullmatch(value):
        return int(float(value)) if float(value).is_integer() else float(value)
    if may_be_text or (key in _SCHEDULES and _NUMBER.fullmatch(value.partition("_")[2])):
        return value
    if _NUMBER_WITH_SEPARATORS.fullmatch(value):
        raise ValueError(
            f"in {source}, {key} is {value!r}, which is no number: write decimals with a point, as in 0.5, "
            "and thousands without a comma or a space, as in 10_000"
        )
    if key in _SCHEDULES:
        raise ValueError(
            f"in {source}, {key} is {value!r}: write a number, or lin_ and a number for one that falls to 0"
        )
    return value


def merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """``changes``, with the other keywords that ``settings`` has for the policy and the buffer."""
    changes = dict(changes)
    for name in changes.keys() & settings.keys() & {"policy_kwargs", "replay_buffer_kwargs"}:
        old, new = settings[name] or {}, changes[name]
        changes[name] = (
            f"{{**({old}), **{new!r}}}" if isinstance(old, str) else {**old, **new}
        )  # the Zoo evaluates text
    return changes
