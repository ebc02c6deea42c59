"""Opening whatever holds a buffer, without running any of its code."""

from __future__ import annotations

import contextlib
import io
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sb3_per._cli.runs import checkpoints_in
from sb3_per._store.files.saved import SavedStore
from sb3_per._store.store import Store
from sb3_per._training.checkpoints.folders import BUFFER, newest_whole
from sb3_per._util import checks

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


@contextlib.contextmanager
def opened(name: str) -> Iterator[tuple[Store, SavedStore, Path]]:
    """A buffer's file or pickle, a checkpoint, or a folder with checkpoints."""
    path = checks.path("file", name)
    if path.is_dir():
        path = (newest_whole(found).folder if (found := checkpoints_in(path)) else path) / BUFFER
    # Looking at a file must not create the folders that it names.
    with path.open("rb") as file, tempfile.TemporaryDirectory() as scratch:
        is_pickle = file.peek(1)[:1] == _PICKLE_MARK
        saved = SavedStore(io.BytesIO(_wrapped_file(path, file)) if is_pickle else file, str(path))
        yield Store.load(saved, {"directory": saved.blueprint.options.directory and scratch}), saved, path
