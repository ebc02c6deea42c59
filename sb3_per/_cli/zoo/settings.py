"""Settings as users type them: read from a file of RL Zoo's kind, checked, and joined with others."""

from __future__ import annotations

import importlib
import re
import runpy
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rl_zoo3 import exp_manager

from sb3_per._cli.run_dir import Settings
from sb3_per._cli.zoo.algorithms import parameters_of
from sb3_per._cli.zoo.settings_yaml import MOST_LEVELS, number, read_yaml, too_deep
from sb3_per._util import checks, credentials

KEYWORD_GROUPS = ("policy_kwargs", "replay_buffer_kwargs")  # each is a dict, or text that the Zoo evaluates to one

_NUMBER = re.compile(r"\s*[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_NUMBER_WITH_SEPARATORS = re.compile(r"(lin_)?[-+]?\d+([,. '\u00a0\u202f]\d+)+([eE][-+]?\d+)?")
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
_ANNOTATION_WITHOUT_TEXT = re.compile(r"(<class '|typing.Optional\[)?(int|float|bool)\b(?!.*\| str)")
_NUMBERS_OF_THE_MANAGER = ("n_timesteps", "n_envs", "frame_stack", "noise_std", "eval_epsilon")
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


# Reading


def read_settings(source: str, env_id: str, is_atari: bool) -> Settings:
    """Return the block of a file or a module that is for this env: its own, or else ``atari`` or ``default``."""
    blocks = _read_blocks(source)
    if not isinstance(blocks, dict):
        blocks = {}
    general_key = "atari" if is_atari else "default"
    for key in (env_id, general_key):
        if isinstance(blocks.get(key), dict):
            _check_size(blocks[key], source)
            return with_numbers(blocks[key], source)
        for written in blocks:
            if _letters_and_digits(written) == _letters_and_digits(key):
                remedy = "indent its settings below it" if written == key else f"spell it {key}"
                raise ValueError(f"{source} has no settings for {env_id} under the key {written!r}: {remedy}")
    suggestion = checks.suggestion(env_id, map(str, blocks)) if blocks else ""
    raise ValueError(f"{source} has no settings under the key {env_id} or {general_key}.{suggestion}")


def _read_blocks(source: str) -> object:
    suffix = Path(source).suffix.lower()
    if suffix in (".yml", ".yaml"):
        return read_yaml(source)
    if suffix == ".py":
        return runpy.run_path(source).get("hyperparams")
    if Path(source).is_file():
        raise ValueError(f"the name of {source} must end in .yml, .yaml or .py")
    return getattr(importlib.import_module(source), "hyperparams", None)


def _letters_and_digits(key: object) -> str:
    return re.sub(r"[\W_]", "", str(key)).lower()


def _check_size(settings: Settings, source: str) -> None:
    """Refuse settings that hold themselves, or more than memory does. YAML's aliases let a short file do either."""
    level: list[object] = [settings]
    for _ in range(MOST_LEVELS):
        containers = [value for value in level if isinstance(value, (dict, list))]
        n_values = sum(len(container) for container in containers)
        has_repeats = len({id(value) for value in level}) < len(containers)
        if n_values > _MOST_VALUES and has_repeats:
            raise ValueError(f"the aliases in {source} repeat too much: they may give at most {_MOST_VALUES:,} values")
        level = [value for container in containers for value in _values_in(container)]
    if level:
        raise too_deep(source)


def _values_in(container: dict[object, object] | list[object]) -> Collection[object]:
    return container.values() if isinstance(container, dict) else container


# Checking


def with_numbers(settings: Settings, source: str) -> Settings:
    """Return the settings with numbers in the place of text that spells them, at any depth."""
    return {key: _with_numbers(key, value, source) for key, value in settings.items()}


def _with_numbers(key: str | None, value: object, source: str) -> object:
    if key == "streams" and isinstance(value, dict):  # its keys are the user's names, which say nothing of the values
        return {name: _with_numbers(None, stream, source) for name, stream in value.items()}
    if key in _TEXT_KEYS or credentials.is_secret(key, value):
        return value
    if isinstance(value, dict):
        return with_numbers(value, source)
    if isinstance(value, list):
        return [_with_numbers(key, item, source) for item in value]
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


def checked(settings: Settings, algorithm: type, source: str) -> Settings:
    """Refuse text where a number belongs, and return the settings with their constant schedules as numbers.

    Such text would otherwise fail later and without its key, or be misread by the Zoo.
    """
    annotations = dict.fromkeys(_NUMBERS_OF_THE_MANAGER, "float")
    annotations |= {name: str(parameter.annotation) for name, parameter in parameters_of(algorithm).items()}
    result = dict(settings)
    for key, value in settings.items():
        if not isinstance(value, str):
            continue
        if key in _SCHEDULES:
            result[key] = _schedule(key, value, source)
        elif _ANNOTATION_WITHOUT_TEXT.match(annotations.get(key, "")):
            remedy = "true or false" if "bool" in annotations[key] else "a number, such as 1000 or 1e3"
            raise ValueError(f"in {source}, {key} is the text {value!r}: write {remedy}")
    return result


def _schedule(key: str, text: str, source: str) -> float | str:
    """Return a constant schedule as a number, since the Zoo takes any text for a linear one."""
    kind, _, start = text.partition("_")
    if _NUMBER.fullmatch(start):
        if kind.lower() in ("const", "constant"):
            return float(start)
        if kind.lower() in ("lin", "linear"):
            return text
    raise ValueError(f"in {source}, {key} is {text!r}: write a number, or lin_ and a number for one that falls to 0")


# Joining


def evaluated(value: object) -> Any:
    """Evaluate a setting that is text as the Zoo does, and return any other as it is."""
    return eval(value, vars(exp_manager)) if isinstance(value, str) else value


def joined_groups(base: Settings, asked: Settings) -> Settings:
    """Return each group of keywords that both have, with the ``asked`` keywords added to those of the base.

    An empty group is not joined, and so replaces the base's. Neither are the buffer's keywords if its class is asked.
    """
    groups = ["policy_kwargs", "env_kwargs"]
    if "replay_buffer_class" not in asked:
        groups.append("replay_buffer_kwargs")
    shared = [key for key in groups if base.get(key) and asked.get(key)]
    return {key: evaluated(base[key]) | evaluated(asked[key]) for key in shared}


def with_other_keywords(settings: Settings, changes: Settings) -> Settings:
    """Return a search's ``changes``, with the other keywords that ``settings`` has for the policy and the buffer."""
    changes = dict(changes)
    for key in KEYWORD_GROUPS:
        if key in changes and key in settings:
            old = settings[key] or {}
            if isinstance(old, str):  # it stays text, which the Zoo evaluates
                changes[key] = f"{{**({old}), **{changes[key]!r}}}"
            else:
                changes[key] = {**old, **changes[key]}
    return changes
