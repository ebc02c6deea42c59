"""A whole buffer to a file and back."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import struct
import warnings
from collections.abc import Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

import torch as th

from sb3_per._store.disk import Workspace
from sb3_per._store.files.container import Reader, UnreadableFileError, Writer
from sb3_per._store.files.spaces import space_from_json, space_to_json
from sb3_per._store.files.streams import describe_stream, read_stream, write_stream
from sb3_per._store.options import Options, parse_directory, parse_options
from sb3_per._store.schedule import Schedule
from sb3_per._util import checks
from sb3_per._util.progress import progress_bar

if TYPE_CHECKING:
    from sb3_per._buffers.buffer import SumTreeReplayBuffer

_SCHEDULES = ("alpha", "beta")
_REPLACEABLE = ("n_envs", "directory", *_SCHEDULES)
# What a header that passed its checksum but makes no sense can raise.
_NONSENSE = (ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def _class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def write_buffer(buffer: SumTreeReplayBuffer, file: BinaryIO) -> None:
    memory, options = buffer._memory, buffer._options
    keywords = options.keywords()
    keywords["extras"] = {name: space_to_json(space) for name, space in options.extras.items()}
    if isinstance(options.frame_stack, dict):
        keywords["frame_stack"] = list(options.frame_stack.items())  # JSON would turn integer keys into strings
    for name in _SCHEDULES:
        if callable(keywords[name]):
            keywords[name] = getattr(buffer, name)
    header: dict[str, Any] = {
        "classes": [_class_name(cls) for cls in type(buffer).__mro__],
        "buffer_size": buffer._shared_capacity,
        "n_envs": buffer.n_envs,
        "observation_space": space_to_json(buffer.observation_space),
        "action_space": space_to_json(buffer.action_space),
        "optimize_memory_usage": bool(buffer.optimize_memory_usage),
        "handle_timeout_termination": bool(buffer.handle_timeout_termination),
        "options": keywords,
        "progress_remaining": buffer._progress_remaining,
        "schedules": {
            name: {"value": getattr(buffer, name), "calls": getattr(options, name).calls} for name in _SCHEDULES
        },
        "generator": memory.bit_generator.state,
        "streams": [describe_stream(memory, stream) for stream in memory.streams],
    }
    with progress_bar("Saving replay buffer", buffer.nbytes + buffer._disk_bytes, "B") as bar:
        writer = Writer(file, bar.update)
        writer.block(json.dumps(header).encode())
        for stream, described in zip(memory.streams, header["streams"], strict=True):
            write_stream(writer, memory, stream, described)


def warn_about_functions(options: Options, unless: Container[str] = ()) -> None:
    for name in _SCHEDULES:
        if getattr(options, name).function is not None and name not in unless:
            warnings.warn(
                f"{name} is a function, which a file cannot hold, so its current value is saved. "
                f"Give it again with load(path, {name}=...) or by assigning buffer.{name}.",
                stacklevel=3,
            )


@contextlib.contextmanager
def opened(path: Any) -> Iterator[tuple[BinaryIO, str]]:
    if isinstance(path, (str, os.PathLike)):
        with open(path, "rb") as file:
            yield file, repr(os.fspath(path))
    elif hasattr(path, "read"):
        yield path, "the file"
    else:
        raise TypeError(f"path must be a path or a binary file, got {path!r}")


class SavedBuffer:
    """A file whose header has been read."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._reader = Reader(file, name)
        with self._reporting_damage():
            self._header = header = json.loads(self._reader.block())
            self.classes = [str(name) for name in header["classes"]]
            self.n_envs = checks.integer("n_envs", header["n_envs"], 1, checks.MAX_ENVS)
            self.observation_space = space_from_json(header["observation_space"])
            self.action_space = space_from_json(header["action_space"])
            keywords = dict(header["options"])
            keywords["extras"] = {name: space_from_json(space) for name, space in keywords["extras"].items()}
            if isinstance(keywords["frame_stack"], list):
                keywords["frame_stack"] = dict(keywords["frame_stack"])
            self.options = parse_options(keywords, self.n_envs)

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except UnreadableFileError:
            raise
        except (*_NONSENSE, struct.error) as error:
            raise self._reader.damaged(error if isinstance(error, ValueError) else repr(error)) from error

    def blank_buffer(self, base: type[SumTreeReplayBuffer]) -> SumTreeReplayBuffer:
        """An instance of the saved class. A file can choose among classes already imported, and no more."""
        importlib.import_module("sb3_per._buffers.presets")
        known = [base]
        for cls in known:
            known.extend(cls.__subclasses__())
        by_name = {_class_name(cls): cls for cls in known}
        cls = next((by_name[name] for name in self.classes if name in by_name), base)
        buffer = object.__new__(cls)
        if cls.__init__ is not base.__init__:
            # Let a subclass set its own attributes, if it can be built the way SB3 builds buffers.
            with contextlib.suppress(TypeError, ValueError):
                cls.__init__(buffer, 1, self.observation_space, self.action_space, device="cpu", n_envs=self.n_envs)
        return buffer

    def restore(self, buffer: SumTreeReplayBuffer, device: th.device | str, replacements: Mapping[str, Any]) -> None:
        """Set ``buffer`` up as the saved one."""
        for name in replacements:
            if name not in _REPLACEABLE:
                raise TypeError(f"load() cannot replace {name!r}.{checks.suggestion(name, _REPLACEABLE)}")
        header, options, reader = self._header, self.options, self._reader
        n_envs = checks.integer("n_envs", replacements.get("n_envs", self.n_envs), 1, checks.MAX_ENVS)
        if n_envs != self.n_envs and any(settings.get("envs") for settings in options.streams.values()):
            raise ValueError(
                f"this buffer's streams are routed by env, so it cannot go from n_envs={self.n_envs} to {n_envs}: "
                "load it as it is, make a new buffer, and copy the data with add_from()"
            )
        schedules = {name: Schedule(name, replacements[name]).setting for name in _SCHEDULES if name in replacements}
        if "directory" in replacements:
            options.directory = parse_directory(replacements["directory"])
        elif options.directory is not None:
            options.directory = _if_still_usable(options.directory)

        with self._reporting_damage(), progress_bar("Loading replay buffer", reader.remaining, "B") as bar:
            reader.on_bytes = bar.update
            buffer.optimize_memory_usage = checks.flag("a flag", header["optimize_memory_usage"])
            buffer.handle_timeout_termination = checks.flag("a flag", header["handle_timeout_termination"])
            buffer._set_up(
                checks.size("buffer_size", header["buffer_size"]),
                self.observation_space,
                self.action_space,
                device,
                n_envs,
                options,
                first_counters=[described["oldest"] for described in header["streams"]],
            )
            self._restore_schedules(buffer)
            memory = buffer._memory
            memory.bit_generator.state = header["generator"]
            for stream, described in zip(memory.streams, header["streams"], strict=True):
                read_stream(reader, memory, stream, described)
            reader.finish()
        if n_envs != self.n_envs:
            buffer.end_episodes()
        for name, setting in schedules.items():
            setattr(buffer, name, setting)
        buffer._is_newly_loaded = True

    def _restore_schedules(self, buffer: SumTreeReplayBuffer) -> None:
        saved = self._header["schedules"]
        buffer._progress_remaining = checks.number("progress_remaining", self._header["progress_remaining"], 0, 1)
        for name in _SCHEDULES:
            getattr(self.options, name).calls = checks.integer("a count of calls", saved[name]["calls"], 0, 2**62)
        buffer._memory.set_alpha(checks.number("alpha", saved["alpha"]["value"]))
        buffer._beta = checks.number("beta", saved["beta"]["value"], 0, 1)


def _if_still_usable(directory: str) -> str | None:
    try:
        Workspace(directory)
    except (OSError, ValueError) as error:
        warnings.warn(
            f"The saved buffer kept its observations on disk, but {error}. They are loaded into memory; "
            "pass directory= to load() to choose another place.",
            stacklevel=4,
        )
        return None
    return directory
