"""Folders that belong to a running process, and that the next one clears away if that was killed.

A process id cannot tell who is alive, since containers reuse them. A file lock can: it ends with its holder.
But a lock need not reach other hosts that share the disk. So a folder's name says which host made it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import shutil
import socket
import sys
import weakref
from pathlib import Path
from typing import BinaryIO

_LOCK = ".lock"
_TOKEN_DIGITS = 12
_SEAL_DIGITS = 12
# On Windows a file that is moved out of a private folder would stay private.
_PRIVATE = 0o777 if sys.platform == "win32" else 0o700

if sys.platform == "win32":
    import msvcrt

    def _lock(file: BinaryIO) -> None:
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error
else:
    import fcntl

    def _lock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def claim(folder: Path, *, even_without_locks: bool = True) -> BinaryIO | None:
    """A file that marks the folder as ours while it is open, or None if the folder is another's or gone."""
    with contextlib.ExitStack() as closing, contextlib.suppress(BlockingIOError, FileNotFoundError):
        file = closing.enter_context(open(folder / _LOCK, "ab"))
        try:
            _lock(file)
        except OSError as error:  # some network file systems have no locks
            if isinstance(error, BlockingIOError) or not even_without_locks:
                raise
        if os.path.samestat(os.fstat(file.fileno()), os.stat(folder / _LOCK)):  # its last owner may have removed it
            closing.pop_all()
            return file
    return None


def release(folder: Path, lock: BinaryIO) -> None:
    with contextlib.suppress(OSError), lock:
        if os.fstat(lock.fileno()).st_size:  # ours are empty, so this one is the user's
            return
        if sys.platform == "win32":  # which deletes no open file, and so not one that another has claimed meanwhile
            lock.close()
        (folder / _LOCK).unlink()


def _remove(folder: Path, lock: BinaryIO, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's files alone
        release(folder, lock)
        shutil.rmtree(folder, ignore_errors=True)


def _seal(token: str) -> str:
    """The part of a name that no person would type, and that no other host would give."""
    return hashlib.sha256(os.fsencode(f"{socket.gethostname()}/{token}")).hexdigest()[:_SEAL_DIGITS]


def _was_made_here(name: str, prefix: str, suffix: str) -> bool:
    if not (name.startswith(prefix) and name.endswith(suffix)):
        return False
    sealed = name.removesuffix(suffix)
    token = sealed[-_SEAL_DIGITS - _TOKEN_DIGITS : -_SEAL_DIGITS]
    return sealed[-_SEAL_DIGITS:] == _seal(token)


def sweep(parent: Path, prefix: str, suffix: str) -> None:
    """Delete the scratch folders that this host made, and whose process is gone."""
    for path in parent.glob(f"*{suffix}"):
        if not _was_made_here(path.name, prefix, suffix):
            continue
        with contextlib.suppress(OSError):
            if not path.is_symlink() and (lock := claim(path, even_without_locks=False)):
                _remove(path, lock, os.getpid())


class ScratchFolder:
    """A new folder that only its owner can read, and that is deleted with this object or after its ``with`` block.

    Making it deletes abandoned ones. What is made inside has the usual permissions, which count once it is moved out.
    """

    def __init__(self, parent: Path, prefix: str, suffix: str) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        sweep(parent, prefix, suffix)
        lock = None
        while lock is None:  # another process may sweep it away before it is claimed
            token = secrets.token_hex(_TOKEN_DIGITS // 2)
            self.path = parent / f"{prefix}{token}{_seal(token)}{suffix}"
            self.path.mkdir(mode=_PRIVATE)
            lock = claim(self.path)
        self._remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self._remove()
