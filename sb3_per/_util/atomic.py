"""Writes that a kill cannot leave half done."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from sb3_per._util import checks
from sb3_per._util.scratch import ScratchFolder

PARTIAL = ".partial"
_WAITS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # seconds


def workbench(folder: Path, name: str) -> ScratchFolder:
    """Make a hidden folder inside ``folder``, for work that will become ``name``."""
    return ScratchFolder(folder, f".{name[:50]}.", PARTIAL)


def rename(source: Path, target: Path) -> None:
    """Rename a file or a folder, and wait if need be: on Windows, a virus scanner or an indexer may have it open."""
    for seconds in _WAITS:
        with contextlib.suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(seconds)
    os.replace(source, target)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            # Some file systems, such as network shares, offer nothing beyond fsync.
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):
                raise


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, where the system can."""
    access = os.O_RDWR if sys.platform == "win32" else os.O_RDONLY  # on Windows, fsync needs the right to write
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, access)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def synced(path: Path) -> Iterator[BinaryIO]:
    """Open a new file that is on the disk when the block ends."""
    with open(path, "xb") as file:
        yield file
        file.flush()
        _sync(file.fileno())


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of ``path`` if the block ends without an error."""
    target = checks.path("path", path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a regular file, and {os.fspath(path)!r} is a folder or a device")
    with workbench(target.parent, target.name) as folder:
        draft = folder / "file"
        with synced(draft) as file:
            yield file
        if target.exists():
            shutil.copymode(target, draft)
        rename(draft, target)
    sync_folder(target.parent)
