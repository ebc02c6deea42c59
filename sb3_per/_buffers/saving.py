"""Between a buffer and its file: paths, and the class that a file names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeVar

from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per._store.files.saved import Label, SavedStore
from sb3_per._util.atomic import replacing
from sb3_per._util.warn import warn

_Buffer = TypeVar("_Buffer", bound=ReplayBuffer)


def _class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def label_of(buffer: ReplayBuffer) -> Label:
    return Label([_class_name(cls) for cls in type(buffer).__mro__], bool(buffer.optimize_memory_usage))


def warn_about_functions(names: Iterable[str]) -> None:
    for name in names:
        warn(
            f"{name} is a function, which a file cannot hold, so its current value is saved. "
            f"Give it again with load(path, {name}=...) or by assigning buffer.{name}."
        )


def writing(path: Any) -> contextlib.AbstractContextManager[BinaryIO]:
    return contextlib.nullcontext(path) if hasattr(path, "write") else replacing(path)


@contextlib.contextmanager
def reading(path: Any) -> Iterator[SavedStore]:
    if isinstance(path, (str, os.PathLike)):
        with open(path, "rb") as file:
            yield SavedStore(file, repr(os.fspath(path)))
    elif hasattr(path, "read"):
        yield SavedStore(path, "the file")
    else:
        raise TypeError(f"path must be a path or a binary file, got {path!r}")


def blank_buffer(saved: SavedStore, base: type[_Buffer]) -> _Buffer:
    """An instance of the saved class. A file can choose among classes already imported, and no more."""
    known = [base]
    for cls in known:
        known.extend(cls.__subclasses__())
    by_name = {_class_name(cls): cls for cls in known}
    cls = next((by_name[name] for name in saved.label.classes if name in by_name), base)
    buffer, blueprint = object.__new__(cls), saved.blueprint
    if cls.__init__ is not base.__init__:
        # Let a subclass set its own attributes, if it can be built the way SB3 builds buffers.
        with contextlib.suppress(TypeError, ValueError):
            spaces = blueprint.observation_space, blueprint.action_space
            cls.__init__(buffer, 1, *spaces, device="cpu", n_envs=blueprint.n_envs)
    return buffer
