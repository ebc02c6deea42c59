"""A whole store to a file and back."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sb3_per._core import Core
from sb3_per._store.disk import new_workspace
from sb3_per._store.exponents import SCHEDULED, Exponents
from sb3_per._store.files.container import BlockReader, BlockWriter, UnreadableFileError
from sb3_per._store.files.infos import read_infos, write_infos
from sb3_per._store.files.spaces import space_from_json, space_to_json
from sb3_per._store.files.streams import describe_stream, read_stream, write_stream
from sb3_per._store.goals import ASSIGNABLE, GoalEvidence, Goals
from sb3_per._store.infos import Infos
from sb3_per._store.keeping import scored_by_function
from sb3_per._store.options import Blueprint, parse_option, parse_options
from sb3_per._store.routing import LOST
from sb3_per._util import checks
from sb3_per._util.progress import progress_bar
from sb3_per._util.warn import warn

_REPLACEABLE = ("n_envs", "directory", "keep", *SCHEDULED)
_FUNCTION = "function"  # in place of a stream's keep
# What a header that passed its checksum but makes no sense can raise.
_NONSENSE = (ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Label(NamedTuple):
    """What a file says of the buffer around the store."""

    classes: list[str]
    optimize_memory_usage: bool


def write_file(
    file: BinaryIO,
    label: Label,
    blueprint: Blueprint,
    exponents: Exponents,
    core: Core,
    infos: Infos | None,
    goal_evidence: GoalEvidence,
    generators: Mapping[str, np.random.BitGenerator],
    size: int,
) -> None:
    options, state = blueprint.options, exponents.state(core)
    keywords = options.keywords()
    keywords["extras"] = {name: space_to_json(space) for name, space in options.extras.items()}
    functions = scored_by_function(options.streams)
    keywords["streams"] = options.streams | {name: {**options.streams[name], "keep": _FUNCTION} for name in functions}
    if isinstance(options.frame_stack, dict):
        keywords["frame_stack"] = list(options.frame_stack.items())  # JSON would turn integer keys into strings
    for name in ("priority_cap", "random_shift"):
        if not keywords[name]:
            del keywords[name]  # so that the first release reads the file too
    keywords |= {name: state["schedules"][name]["value"] for name in SCHEDULED if callable(keywords[name])}
    header: dict[str, Any] = {
        **label._asdict(),
        "buffer_size": blueprint.buffer_size,
        "n_envs": blueprint.n_envs,
        "observation_space": space_to_json(blueprint.observation_space),
        "action_space": space_to_json(blueprint.action_space),
        "handle_timeout_termination": bool(blueprint.handle_timeout_termination),
        "options": keywords,
        **state,
        **{key: generator.state for key, generator in generators.items()},
        "streams": [describe_stream(core, stream) for stream in core.streams],
    }
    if blueprint.has_assigned_shares:
        header["has_assigned_shares"] = True
    if core.keepers:
        header["keepers"] = [{"scores": keeper.scores, "bar": keeper.bar} for keeper in core.keepers]
    if blueprint.goals is not None:
        header["hindsight"] = blueprint.goals.to_json()
        header["goal_evidence"] = dataclasses.asdict(goal_evidence)
    with progress_bar("Saving replay buffer", size, "B") as bar:
        writer = BlockWriter(file, bar.update)
        writer.block(json.dumps(header).encode())
        for stream, described in zip(core.streams, header["streams"], strict=True):
            write_stream(writer, core, stream, described)
        if infos is not None:
            write_infos(writer, infos)


class SavedStore:
    """A file whose header has been read."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._reader = BlockReader(file, name)
        with self.reporting_damage():
            self._header = header = json.loads(self._reader.block())
            classes = list(map(str, header["classes"]))
            self.label = Label(classes, checks.flag("a flag", header["optimize_memory_usage"]))
            self.first_counters = [described["oldest"] for described in header["streams"]]
            n_envs = checks.integer("n_envs", header["n_envs"], 1, checks.MAX_ENVS)
            keywords = dict(header["options"])
            keywords["extras"] = {name: space_from_json(space) for name, space in keywords["extras"].items()}
            if isinstance(keywords["frame_stack"], list):
                keywords["frame_stack"] = dict(keywords["frame_stack"])
            keywords["streams"] = {
                name: {**settings, "keep": LOST} if settings.get("keep") == _FUNCTION else settings
                for name, settings in keywords["streams"].items()
            }
            self.blueprint = Blueprint(
                checks.size("buffer_size", header["buffer_size"]),
                space_from_json(header["observation_space"]),
                space_from_json(header["action_space"]),
                n_envs,
                checks.flag("a flag", header["handle_timeout_termination"]),
                parse_options(keywords, n_envs),
                Goals.from_json(header["hindsight"]) if "hindsight" in header else None,
                "has_assigned_shares" in header,
            )

    @contextlib.contextmanager
    def reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except UnreadableFileError:
            raise
        except (*_NONSENSE, struct.error) as error:
            raise self._reader.damaged(error if isinstance(error, ValueError) else repr(error)) from error

    def adapted_blueprint(self, replacements: Mapping[str, Any]) -> Blueprint:
        """With another ``n_envs`` or ``directory``. New schedules are only checked: they apply once it is filled."""
        replaceable = _REPLACEABLE + (() if self.blueprint.goals is None else ASSIGNABLE)
        for name, value in replacements.items():
            if name not in replaceable:
                raise TypeError(f"load() cannot replace {name!r}.{checks.suggestion(name, replaceable)}")
            if name in SCHEDULED:
                parse_option(name, value)
        saved, options = self.blueprint, dataclasses.replace(self.blueprint.options)
        n_envs = checks.integer("n_envs", replacements.get("n_envs", saved.n_envs), 1, checks.MAX_ENVS)
        if n_envs != saved.n_envs and any(settings.get("envs") for settings in options.streams.values()):
            raise ValueError(
                f"this buffer's streams are routed by env, so it cannot go from n_envs={saved.n_envs} to {n_envs}: "
                "load it as it is, make a new buffer, and copy the data with add_from()"
            )
        if "directory" in replacements:
            options.directory = parse_option("directory", replacements["directory"])
        elif options.directory is not None:
            options.directory = _if_still_usable(options.directory)
        return dataclasses.replace(saved, n_envs=n_envs, options=options)

    def size(self) -> tuple[int, int]:
        """Its transitions, and the bytes that follow the header."""
        nbytes = self._reader.remaining
        count = sum(described["count"] for described in self._header["streams"])
        return min(count, nbytes), nbytes  # a count beyond that is damage, which filling reports

    def fill(
        self,
        core: Core,
        exponents: Exponents,
        infos: Infos | None,
        goal_evidence: GoalEvidence,
        generators: Mapping[str, np.random.BitGenerator],
    ) -> None:
        """Read the rest of the file into an empty store's parts."""
        header, reader = self._header, self._reader
        with progress_bar("Loading replay buffer", reader.remaining, "B") as bar:
            reader.on_bytes = bar.update
            exponents.restore(core, header)
            for key, generator in generators.items():
                generator.state = header[key]
            for stream, described in zip(core.streams, header["streams"], strict=True):
                read_stream(reader, core, stream, described)
            for keeper, saved in zip(core.keepers, header.get("keepers", ()), strict=True):
                keeper.restore(core.streams[keeper.number], saved["scores"], saved["bar"])
            if infos is not None:
                read_infos(reader, infos, core)
            if "goal_evidence" in header:
                goal_evidence.restore(header["goal_evidence"])
            else:  # the file was saved without any, and draws what its buffer would have drawn
                goal_evidence.examined = [stream.first_index + stream.ring.count for stream in core.streams]
            reader.finish()


def _if_still_usable(directory: str) -> str | None:
    """A file may be anybody's, so it does not decide which folders are made."""
    reason = f"its directory {directory!r} does not exist here"
    if os.path.isdir(directory):
        try:
            new_workspace(directory)
        except OSError as error:
            reason = str(error)
        else:
            return directory
    warn(
        f"The saved buffer kept its observations on disk, but {reason}. They are loaded into memory; "
        "pass directory= to load() to choose another place."
    )
    return None
