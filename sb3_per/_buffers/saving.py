"""Between a buffer and its file: paths, and the class that a file names."""

from __future__ import annotations

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, TypeVar, cast

from stable_baselines3.common.buffers import ReplayBuffer

import sb3_per
from sb3_per._store.exponents import SCHEDULED
from sb3_per._store.files.saved import Label, SavedStore
from sb3_per._store.options import OPTION_NAMES, Blueprint
from sb3_per._util import checks
from sb3_per._util.atomic import replacing
from sb3_per._util.warn import warn

PathOrFile = str | os.PathLike[str] | BinaryIO

_Buffer = TypeVar("_Buffer", bound=ReplayBuffer)
_N_LEADING_PARAMETERS = 4  # self, the size and the two spaces


def label_of(buffer: ReplayBuffer) -> Label:
    """Return what a file says of the buffer: its class and its public bases, from the nearest on."""
    names = [_class_name(cls) for cls in type(buffer).__mro__]
    public_names = [name for name in names if not name.startswith("sb3_per._")]
    return Label(public_names, bool(buffer.optimize_memory_usage))


def warn_about_functions(names: Iterable[str]) -> None:
    """Warn that schedules among these functions are not saved.

    Any other function needs no warning, since the loaded buffer refuses what it cannot do without it.
    """
    for name in names:
        if name in SCHEDULED:
            warn(
                f"{name} is a function, which a file cannot hold, so its current value is saved. "
                f"Give it again with load(path, {name}=...) or by assigning buffer.{name}."
            )


def writing(path: PathOrFile) -> contextlib.AbstractContextManager[BinaryIO]:
    """Open a file that replaces ``path`` once it is whole. An open file is written as it is, and stays open."""
    if hasattr(path, "write"):
        return contextlib.nullcontext(cast(BinaryIO, path))
    return replacing(path)


@contextlib.contextmanager
def reading(path: PathOrFile) -> Iterator[SavedStore]:
    """Open a saved buffer and read its header. An open file stays open."""
    if hasattr(path, "read"):
        yield SavedStore(cast(BinaryIO, path), "the file")
    else:
        with open(checks.path("path", path), "rb") as file:
            yield SavedStore(file, repr(os.fspath(path)))


def blank_buffer(
    saved: SavedStore, base: type[_Buffer], options: Mapping[str, Any], has_saved_attributes: bool = False
) -> tuple[_Buffer, dict[str, Any]]:
    """Return an instance of the saved class, and those of ``load``'s options that its constructor has not taken.

    The instance has no store yet. A subclass's constructor runs only for the attributes that it adds.

    :param has_saved_attributes: whether the caller restores those attributes, so that the constructor may fail
    """
    cls = _saved_class(saved.label, base)
    buffer = object.__new__(cls)
    if cls.__init__ is base.__init__:
        return buffer, dict(options)

    our_names = _our_keywords(base, saved.blueprint)
    our_options = {name: value for name, value in options.items() if name in our_names}
    subclass_options = {name: value for name, value in options.items() if name not in our_names}
    try:
        _run_constructor(buffer, saved.blueprint, options.get("n_envs", saved.blueprint.n_envs), subclass_options)
    except (TypeError, ValueError) as error:
        if has_saved_attributes:
            return buffer, dict(options)
        if subclass_options or _required_arguments(cls) - our_names:
            raise TypeError(
                f"the file holds a {cls.__name__}, whose constructor could not run ({error}). Pass that class's own "
                "arguments to load()"
            ) from error
        # No argument would help, and the data must still open.
        warn(
            f"The constructor of {cls.__name__} does not take SB3's arguments ({error}), so it has not run. The "
            "loaded buffer has all of its data, and any attributes that the constructor adds are yours to assign."
        )
    return buffer, our_options


def _class_name(cls: type) -> str:
    """Return a class's name in a file. Ours go by their public names, which do not depend on the package's layout."""
    is_exported = cls.__module__.startswith("sb3_per.") and cls.__name__ in dir(sb3_per)
    module = "sb3_per" if is_exported else cls.__module__
    return f"{module}.{cls.__qualname__}"


def _saved_class(label: Label, base: type[_Buffer]) -> type[_Buffer]:
    """Return the first of a file's classes that has been imported. A file cannot make Python import anything."""
    known = [base]
    for cls in known:  # the list grows until it holds all descendants
        known.extend(cls.__subclasses__())
    by_name = {_class_name(cls): cls for cls in known}
    for name in label.classes:
        if name in by_name:
            return by_name[name]
    return base


def _our_keywords(base: type, blueprint: Blueprint) -> set[str]:
    """Return the keywords that ``load`` does not pass on to a subclass's constructor."""
    names = {*OPTION_NAMES, "keep", *inspect.signature(base).parameters}
    if blueprint.goals is not None:
        names |= {"env", *vars(blueprint.goals)}
    return names


def _run_constructor(buffer: ReplayBuffer, blueprint: Blueprint, n_envs: int, keywords: Mapping[str, Any]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When full")  # the store that this builds is thrown away
        type(buffer).__init__(
            buffer,
            blueprint.buffer_size,
            blueprint.observation_space,
            blueprint.action_space,
            device="cpu",
            n_envs=n_envs,
            **keywords,
        )


def _required_arguments(cls: type) -> set[str]:
    """Return the arguments that any constructor of the class needs, beyond the size and the two spaces."""
    constructors = [vars(ancestor)["__init__"] for ancestor in cls.__mro__ if "__init__" in vars(ancestor)]
    required = set()
    for constructor in constructors:
        for place, parameter in enumerate(inspect.signature(constructor).parameters.values()):
            is_keyword = parameter.kind is parameter.KEYWORD_ONLY
            is_later = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and place >= _N_LEADING_PARAMETERS
            if (is_keyword or is_later) and parameter.default is parameter.empty:
                required.add(parameter.name)
    return required
