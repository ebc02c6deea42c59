"""Opening whatever holds a buffer, without running any of its code."""

from __future__ import annotations

import contextlib
import io
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sb3_per._checkpoints.folders import BUFFER, newest_whole
from sb3_per._cli.runs import checkpoints_in
from sb3_per._store.files.saved import SavedStore
from sb3_per._store.store import Store
from sb3_per._util import checks

_PICKLE_MARK = b"\x80"


class OpenedBuffer(NamedTuple):
    store: Store
    saved: SavedStore  # what the file says about itself
    path: Path  # of the buffer's own file


@contextlib.contextmanager
def opened(name: str) -> Iterator[OpenedBuffer]:
    """Load the buffer that is in a file, a pickle, a checkpoint or a run's folder."""
    path = checks.path("file", name)
    if path.is_dir():
        path = _buffer_in(path)
    with path.open("rb") as file, tempfile.TemporaryDirectory() as scratch:
        if file.peek(1).startswith(_PICKLE_MARK):
            saved = SavedStore(_file_in_pickle(file, path), str(path))
        else:
            saved = SavedStore(file, str(path))
        # Looking at a file must not create the folder that it names.
        directory = scratch if saved.blueprint.options.directory else None
        yield OpenedBuffer(Store.load(saved, {"directory": directory}), saved, path)


def _buffer_in(folder: Path) -> Path:
    checkpoints = checkpoints_in(folder)
    if checkpoints:
        return newest_whole(checkpoints).folder / BUFFER
    for name in (BUFFER, "replay_buffer.pkl"):
        if (folder / name).exists():
            return folder / name
    raise ValueError(
        f"{folder} holds no saved replay buffer. To get one, train with --save-replay-buffer, --save-freq or "
        "--run-dir, and pass that run's own folder"
    )


def _file_in_pickle(pickled: BinaryIO, path: Path) -> BinaryIO:
    """Return the file in our own format that the state of a pickled buffer holds."""
    try:
        state = _InertUnpickler(pickled).load().state
        return io.BytesIO(memoryview(state["file"]))
    except Exception:
        raise ValueError(
            f"{path} is a pickle, but not a whole one of an sb3-per buffer. A stock SB3 buffer can be converted "
            "with add_from()"
        ) from None


class _StandIn:
    """Takes the place of whatever a pickle names. It keeps the state that it is given, and does nothing else."""

    state: object = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def _ignore(self, *args: object) -> None:
        pass

    __setitem__ = _ignore
    append = _ignore
    extend = _ignore


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing, so that looking into a pickle runs none of its code."""

    def find_class(self, module: str, name: str) -> type:
        return _StandIn
