"""A whole store to a file and back."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import struct
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

import numpy as np

from sb3_per._core import Core
from sb3_per._store.disk import new_workspace
from sb3_per._store.exponents import SCHEDULED, Exponents
from sb3_per._store.files.blueprints import blueprint_from_json, blueprint_to_json
from sb3_per._store.files.container import BlockReader, BlockWriter, UnreadableFileError
from sb3_per._store.files.infos import read_infos, write_infos
from sb3_per._store.files.streams import describe_stream, read_stream, write_stream
from sb3_per._store.goals import ASSIGNABLE, GoalEvidence
from sb3_per._store.hints import Json
from sb3_per._store.infos import Infos
from sb3_per._store.options import Blueprint, parse_option
from sb3_per._util import checks
from sb3_per._util.progress import progress_bar
from sb3_per._util.warn import warn

_REPLACEABLE = ("n_envs", "directory", "keep", *SCHEDULED)
# What a block that passed its checksum but makes no sense can raise.
_NONSENSE = (ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, TypeError, struct.error)


class Label(NamedTuple):
    """What a file says of the buffer around the store."""

    classes: list[str]
    optimize_memory_usage: bool


class Contents(NamedTuple):
    """The parts of a store whose state a file holds."""

    core: Core
    exponents: Exponents
    infos: Infos | None
    goal_evidence: GoalEvidence
    generators: Mapping[str, np.random.BitGenerator]  # those in use, by their keys in the header


def write_file(file: BinaryIO, label: Label, blueprint: Blueprint, contents: Contents, nbytes: int) -> None:
    """Write the header, the streams and the infos. ``nbytes`` is the expected size, for the progress bar."""
    core = contents.core
    header = _header(label, blueprint, contents)
    with progress_bar("Saving replay buffer", nbytes, "B") as bar:
        writer = BlockWriter(file, on_bytes=bar.update)
        writer.block(json.dumps(header).encode())
        for stream, description in zip(core.streams, header["streams"], strict=True):
            write_stream(writer, core, stream, description)
        if contents.infos is not None:
            write_infos(writer, contents.infos)


def _header(label: Label, blueprint: Blueprint, contents: Contents) -> Json:
    core = contents.core
    header = label._asdict() | blueprint_to_json(blueprint) | contents.exponents.state(core)
    options = header["options"]
    for name in SCHEDULED:
        if callable(options[name]):  # JSON cannot hold a function, so its present value stands in
            options[name] = header["schedules"][name]["value"]
    for key, generator in contents.generators.items():
        header[key] = generator.state
    header["streams"] = [describe_stream(core, stream) for stream in core.streams]
    if core.keepers:
        header["keepers"] = [{"scores": keeper.scores, "bar": keeper.bar} for keeper in core.keepers]
    if blueprint.goals is not None:
        header["goal_evidence"] = dataclasses.asdict(contents.goal_evidence)
    return header


class SavedStore:
    """A file whose header has been read. ``Store.load`` builds an empty store from it, and then has it filled."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        """Read the header of an open file, which messages call ``name``."""
        self._reader = BlockReader(file, name)
        with self.reporting_damage():
            header = json.loads(self._reader.block())
            self._header = header
            self.label = Label(
                classes=[str(cls) for cls in header["classes"]],
                optimize_memory_usage=checks.flag("a flag", header["optimize_memory_usage"]),
            )
            self.first_counters = [description["oldest"] for description in header["streams"]]
            self.blueprint = blueprint_from_json(header)

    @contextlib.contextmanager
    def reporting_damage(self) -> Iterator[None]:
        """Turn whatever nonsense in the file raises into an ``UnreadableFileError``."""
        try:
            yield
        except UnreadableFileError:
            raise
        except ValueError as error:
            raise self._reader.damaged(error) from error
        except _NONSENSE as error:
            raise self._reader.damaged(repr(error)) from error

    def adapted_blueprint(self, replacements: Mapping[str, object]) -> Blueprint:
        """Return the file's blueprint with another ``n_envs`` or ``directory``.

        New schedules are only checked here, since they apply once the store is filled.
        """
        saved = self.blueprint
        replaceable = _REPLACEABLE if saved.goals is None else _REPLACEABLE + ASSIGNABLE
        for name, value in replacements.items():
            if name not in replaceable:
                raise TypeError(f"load() cannot replace {name!r}.{checks.suggestion(name, replaceable)}")
            if name in SCHEDULED:
                parse_option(name, value)

        n_envs = checks.integer("n_envs", replacements.get("n_envs", saved.n_envs), 1, checks.MAX_ENVS)
        is_routed_by_env = any(settings.get("envs") for settings in saved.options.streams.values())
        if n_envs != saved.n_envs and is_routed_by_env:
            raise ValueError(
                f"this buffer's streams are routed by env, so it cannot go from n_envs={saved.n_envs} to {n_envs}: "
                "load it as it is, make a new buffer, and copy the data with add_from()"
            )
        directory = saved.options.directory
        if "directory" in replacements:
            directory = parse_option("directory", replacements["directory"])
        elif directory is not None:
            directory = _if_still_usable(directory)
        options = dataclasses.replace(saved.options, directory=directory)
        return dataclasses.replace(saved, n_envs=n_envs, options=options)

    def size(self) -> tuple[int, int]:
        """Return the number of the file's transitions, and that of the bytes after its header."""
        nbytes = self._reader.remaining
        count = sum(description["count"] for description in self._header["streams"])
        return min(count, nbytes), nbytes  # a count beyond that is damage, which filling reports

    def fill(self, contents: Contents) -> None:
        """Read the rest of the file into the parts of an empty store."""
        header = self._header
        reader = self._reader
        core = contents.core
        with progress_bar("Loading replay buffer", reader.remaining, "B") as bar:
            reader.on_bytes = bar.update
            contents.exponents.restore(core, header)
            for key, generator in contents.generators.items():
                generator.state = header[key]
            for stream, description in zip(core.streams, header["streams"], strict=True):
                read_stream(reader, core, stream, description)
            for keeper, saved in zip(core.keepers, header.get("keepers", ()), strict=True):
                keeper.restore(core.streams[keeper.number], saved["scores"], saved["bar"])
            if contents.infos is not None:
                read_infos(reader, contents.infos, core)
            if "goal_evidence" in header:
                contents.goal_evidence.restore(header["goal_evidence"])
            else:  # only later steps count, so that the store draws what the saved one would have drawn
                contents.goal_evidence.examined = [stream.first_index + stream.ring.count for stream in core.streams]
            reader.finish()


def _if_still_usable(directory: str) -> str | None:
    """Return a file's ``directory`` if that can be used, or else warn. A file may be anybody's, so none is made."""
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
