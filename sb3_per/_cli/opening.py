"""Opening whatever holds a buffer, without running any of its code."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import io
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from sb3_per._checkpoints.folders import BUFFER, newest_whole
from sb3_per._cli.runs import CHECKPOINTS, checkpoints_in
from sb3_per._store.files.saved import SavedStore
from sb3_per._store.store import Store
from sb3_per._util import checks
from sb3_per._util.optional import require
from sb3_per._util.warn import warn

_PICKLE_MARK = b"\x80"


class _Wrapper:
    """Stands in for whatever a pickle names, so that looking into one runs none of its code."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *args: Any) -> None:
        pass

    __setitem__ = append = extend = _ignore


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Wrapper


def _wrapped_file(path: Path, file: Any) -> bytes:
    try:
        return bytes(memoryview(_InertUnpickler(file).load().state["file"]))
    except Exception:
        raise ValueError(
            f"{path} is a pickle, but not a whole one of an sb3-per buffer. A stock SB3 buffer can be converted "
            "with add_from()"
        ) from None


def _buffer_in(folder: Path) -> Path:
    if checkpoints := checkpoints_in(folder):
        return newest_whole(checkpoints).folder / BUFFER
    for name in (BUFFER, "replay_buffer.pkl"):
        if (folder / name).exists():
            return folder / name
    raise ValueError(
        f"{folder} holds no saved replay buffer. To get one, train with --save-replay-buffer, --save-freq or "
        "--run-dir, and pass that run's own folder"
    )


@contextlib.contextmanager
def opened(name: str) -> Iterator[tuple[Store, SavedStore, Path]]:
    """A buffer's file or pickle, a checkpoint, or a run's folder."""
    path = checks.path("file", name)
    if path.is_dir():
        path = _buffer_in(path)
    # Looking at a file must not create the folders that it names.
    with path.open("rb") as file, tempfile.TemporaryDirectory() as scratch:
        is_pickle = file.peek(1)[:1] == _PICKLE_MARK
        saved = SavedStore(io.BytesIO(_wrapped_file(path, file)) if is_pickle else file, str(path))
        yield Store.load(saved, {"directory": saved.blueprint.options.directory and scratch}), saved, path


def env_of_run(buffer: Path) -> EnvSpec | None:
    """The env of the run that saved this buffer, by the notes that RL Zoo keeps in a run's folder."""
    buffer = buffer.resolve()
    is_checkpoint = buffer.parent.parent.name == CHECKPOINTS
    notes = list(buffer.parents[2 if is_checkpoint else 0].glob("*/args.yml"))
    if len(notes) != 1 or not (is_checkpoint or buffer.match("*replay_buffer*.pkl")):
        return None
    try:
        flags, settings = _plain_yaml(notes[0]), _plain_yaml(notes[0].with_name("config.yml"))
        name = flags["env"].rpartition(":")[2]  # the module before a colon is not imported: a file chose it
        if name not in gym.registry:
            importlib.import_module("rl_zoo3.import_envs")  # registers the envs of the packages that the Zoo knows
        spec, listed = gym.spec(name), settings.get("env_wrapper") or []
        kwargs = dict(settings.get("env_kwargs") or flags.get("env_kwargs") or {})
        # gym.make takes these two for itself.
        own = {key: kwargs.pop(key) for key in ("max_episode_steps", "disable_env_checker") if key in kwargs}
        entries = listed if isinstance(listed, list) else [listed]
        names = [next(iter(one)) if isinstance(one, dict) else one for one in entries]
        # These wrappers are only named, and never built.
        added = [WrapperSpec(one if isinstance(one, str) else "env_wrapper", "", None) for one in names]
        wrappers = (*spec.additional_wrappers, *added)
        return dataclasses.replace(spec, kwargs=spec.kwargs | kwargs, additional_wrappers=wrappers, **own)
    except Exception as error:
        warn(f"The dataset records no env: pass --env ID, or --env MODULE:ID. The run's own is not known here: {error}")
        return None


def _plain_yaml(path: Path) -> dict[str, Any]:
    """The Zoo writes Python's tags, which a loader could run. Here any object becomes an inert stand-in."""
    yaml = require("yaml", "zoo")

    def content(loader: Any, tag: str, node: Any) -> Any:
        is_plain = tag in ("tuple", "object/apply:collections.OrderedDict")
        return loader.construct_sequence(node, deep=True) if is_plain else _Wrapper()

    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    loader.add_multi_constructor("tag:yaml.org,2002:python/", content)
    loaded = yaml.load(path.read_text(), loader)
    return dict(loaded[0] if isinstance(loaded, list) else loaded)  # an OrderedDict's one argument is its pairs
