"""Between a buffer and its file: paths, and the class that a file names."""

from __future__ import annotations

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, TypeVar

from stable_baselines3.common.buffers import ReplayBuffer

import sb3_per
from sb3_per._store.exponents import SCHEDULED
from sb3_per._store.files.saved import Label, SavedStore
from sb3_per._store.options import OPTION_NAMES
from sb3_per._util import checks
from sb3_per._util.atomic import replacing
from sb3_per._util.warn import warn

_Buffer = TypeVar("_Buffer", bound=ReplayBuffer)


def _class_name(cls: type) -> str:
    """Our exports go by their public names, so that a file does not depend on the package's layout."""
    is_exported = cls.__module__.startswith("sb3_per.") and cls.__name__ in dir(sb3_per)
    module = "sb3_per" if is_exported else cls.__module__
    return f"{module}.{cls.__qualname__}"


def label_of(buffer: ReplayBuffer) -> Label:
    names = [name for name in map(_class_name, type(buffer).__mro__) if not name.startswith("sb3_per._")]
    return Label(names, bool(buffer.optimize_memory_usage))


def warn_about_functions(names: Iterable[str]) -> None:
    """Only about schedules. Without any other function, the loaded buffer refuses what needs it."""
    for name in names:
        if name in SCHEDULED:
            warn(
                f"{name} is a function, which a file cannot hold, so its current value is saved. "
                f"Give it again with load(path, {name}=...) or by assigning buffer.{name}."
            )


def writing(path: Any) -> contextlib.AbstractContextManager[BinaryIO]:
    return contextlib.nullcontext(path) if hasattr(path, "write") else replacing(path)


@contextlib.contextmanager
def reading(path: Any) -> Iterator[SavedStore]:
    if hasattr(path, "read"):
        yield SavedStore(path, "the file")
    else:
        with open(checks.path("path", path), "rb") as file:
            yield SavedStore(file, repr(os.fspath(path)))


def blank_buffer(
    saved: SavedStore, base: type[_Buffer], options: Mapping[str, Any], has_saved_attributes: bool = False
) -> tuple[_Buffer, dict[str, Any]]:
    """An instance of the saved class, and those of ``load``'s options that its constructor has not taken.

    A file can choose among classes already imported, and no more.

    :param has_saved_attributes: whether the caller restores what a subclass adds, so that its constructor may fail
    """
    known = [base]
    for cls in known:
        known.extend(cls.__subclasses__())
    by_name = {_class_name(cls): cls for cls in known}
    cls = next((by_name[name] for name in saved.label.classes if name in by_name), base)
    buffer, blueprint = object.__new__(cls), saved.blueprint
    if cls.__init__ is base.__init__:
        return buffer, dict(options)
    ours = {*OPTION_NAMES, "keep", *inspect.signature(base).parameters}
    if blueprint.goals is not None:
        ours |= {"env", *vars(blueprint.goals)}
    theirs = {name: value for name, value in options.items() if name not in ours}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "When full")  # the store that this builds is thrown away
            spaces = blueprint.observation_space, blueprint.action_space
            n_envs = options.get("n_envs", blueprint.n_envs)
            cls.__init__(buffer, blueprint.buffer_size, *spaces, device="cpu", n_envs=n_envs, **theirs)
    except (TypeError, ValueError) as error:
        if has_saved_attributes:
            return buffer, dict(options)
        if theirs or _required_arguments(cls) - ours:
            raise TypeError(
                f"the file holds a {cls.__name__}, whose constructor could not run ({error}). Pass that class's own "
                "arguments to load()"
            ) from error
        # No argument would help, and the data must still open.
        warn(
            f"The constructor of {cls.__name__} does not take SB3's arguments ({error}), so it has not run. The "
            "loaded buffer has all of its data, and any attributes that the constructor adds are yours to assign."
        )
    return buffer, {name: value for name, value in options.items() if name in ours}


def _required_arguments(cls: type) -> set[str]:
    """Those that any constructor of the class needs, beyond the size and the two spaces."""
    required = set()
    for ancestor in cls.__mro__:
        if "__init__" in vars(ancestor):
            for place, parameter in enumerate(inspect.signature(vars(ancestor)["__init__"]).parameters.values()):
                is_keyword = parameter.kind is parameter.KEYWORD_ONLY
                is_later = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and place > 3
                if (is_keyword or is_later) and parameter.default is parameter.empty:
                    required.add(parameter.name)
    return required
