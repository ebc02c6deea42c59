"""Writes that a kill cannot leave half done."""

from __future__ import annotations

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

_SUFFIX = ".partial"


def partial_path(folder: Path, name: str) -> Path:
    """A new name for work in progress. What dead processes left under such names is removed."""
    prefix = f".{name[:100]}."
    for old in folder.glob(f"{glob.escape(prefix)}*{_SUFFIX}"):
        owner = old.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and int(owner) < 2**31 and not psutil.pid_exists(int(owner)):
            discard(old)
    return folder / f"{prefix}{os.getpid()}-{secrets.token_hex(4)}{_SUFFIX}"


def discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once it is complete."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a path or a binary file, got {path!r}")
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a regular file, and {os.fspath(path)!r} is a folder or a device")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(target.parent, target.name)
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        discard(partial)
    sync_folder(target.parent)
