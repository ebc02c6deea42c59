"""A store's blueprint as the keys of a file's header."""

from __future__ import annotations

from sb3_per._store.files.spaces import space_from_json, space_to_json
from sb3_per._store.goals import Goals
from sb3_per._store.hints import Json
from sb3_per._store.keeping import scored_by_function
from sb3_per._store.options import Blueprint, Options, parse_options
from sb3_per._store.routing import LOST
from sb3_per._util import checks

_FUNCTION = "function"  # in place of a stream's keep


def blueprint_to_json(blueprint: Blueprint) -> Json:
    """Describe a blueprint. A schedule that is a function is left for the caller to replace."""
    header = {
        "buffer_size": blueprint.buffer_size,
        "n_envs": blueprint.n_envs,
        "observation_space": space_to_json(blueprint.observation_space),
        "action_space": space_to_json(blueprint.action_space),
        "handle_timeout_termination": bool(blueprint.handle_timeout_termination),
        "options": _options_to_json(blueprint.options),
    }
    if blueprint.has_assigned_shares:
        header["has_assigned_shares"] = True
    if blueprint.goals is not None:
        header["hindsight"] = blueprint.goals.to_json()
    return header


def blueprint_from_json(header: Json) -> Blueprint:
    """Build the blueprint that a header describes, and check all of it."""
    n_envs = checks.integer("n_envs", header["n_envs"], 1, checks.MAX_ENVS)
    return Blueprint(
        buffer_size=checks.size("buffer_size", header["buffer_size"]),
        observation_space=space_from_json(header["observation_space"]),
        action_space=space_from_json(header["action_space"]),
        n_envs=n_envs,
        handle_timeout_termination=checks.flag("a flag", header["handle_timeout_termination"]),
        options=_options_from_json(header["options"], n_envs),
        goals=Goals.from_json(header["hindsight"]) if "hindsight" in header else None,
        has_assigned_shares="has_assigned_shares" in header,
    )


def _options_to_json(options: Options) -> Json:
    keywords = options.keywords()
    keywords["extras"] = {name: space_to_json(space) for name, space in options.extras.items()}
    if isinstance(options.frame_stack, dict):
        keywords["frame_stack"] = list(options.frame_stack.items())  # JSON would turn integer keys into strings
    streams = dict(options.streams)
    for name in scored_by_function(options.streams):
        streams[name] = streams[name] | {"keep": _FUNCTION}
    keywords["streams"] = streams
    return keywords


def _options_from_json(saved: Json, n_envs: int) -> Options:
    keywords = dict(saved)
    keywords["extras"] = {name: space_from_json(space) for name, space in saved["extras"].items()}
    if isinstance(saved["frame_stack"], list):
        keywords["frame_stack"] = dict(saved["frame_stack"])
    streams = {}
    for name, settings in saved["streams"].items():
        has_lost_function = settings.get("keep") == _FUNCTION
        streams[name] = settings | {"keep": LOST} if has_lost_function else settings
    keywords["streams"] = streams
    return parse_options(keywords, n_envs)
