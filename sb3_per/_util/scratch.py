"""Folders that belong to a running process, and that the next process clears away if their owner was killed.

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

import filelock

_LOCK = ".lock"
_TOKEN_DIGITS = 12
_SEAL_DIGITS = 12
# On Windows a file that is moved out of a private folder would stay private.
_PRIVATE = 0o777 if sys.platform == "win32" else 0o700


def claim(folder: Path, *, even_without_locks: bool = True) -> BinaryIO | None:
    """Return a file that marks the folder as ours while it is open, or None if the folder is another's or gone.

    :param even_without_locks: whether to claim a folder on a file system that has no locks, as on some networks
    """
    with contextlib.ExitStack() as closing, contextlib.suppress(FileNotFoundError):
        # A FileLock would open the file itself, and make the folder again if it had just been removed.
        file = closing.enter_context(open(folder / _LOCK, "ab"))
        try:
            is_free = filelock.lock_descriptor(file.fileno(), blocking=False)
        except OSError:
            is_free = even_without_locks
        # The last owner may have removed the file since it was opened here.
        if is_free and os.path.samestat(os.fstat(file.fileno()), os.stat(folder / _LOCK)):
            closing.pop_all()
            return file
    return None


def release(folder: Path, lock: BinaryIO) -> None:
    """Give up a folder that ``claim`` returned ``lock`` for, and delete the lock's file."""
    with contextlib.suppress(OSError), lock:
        if os.fstat(lock.fileno()).st_size:  # ours are empty, so this one is the user's
            return
        if sys.platform == "win32":  # which deletes no open file, and so not one that another has claimed meanwhile
            lock.close()
        (folder / _LOCK).unlink()


def _remove(folder: Path, lock: BinaryIO, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child must leave its parent's files alone
        release(folder, lock)
        shutil.rmtree(folder, ignore_errors=True)


def _seal(token: str) -> str:
    """Compute the part of a folder's name that no person would type, and that no other host would give."""
    digest = hashlib.sha256(os.fsencode(f"{socket.gethostname()}/{token}"))
    return digest.hexdigest()[:_SEAL_DIGITS]


def _was_made_here(name: str, prefix: str, suffix: str) -> bool:
    if not (name.startswith(prefix) and name.endswith(suffix)):
        return False
    stem = name.removesuffix(suffix)
    seal = stem[-_SEAL_DIGITS:]
    token = stem.removesuffix(seal)[-_TOKEN_DIGITS:]
    return seal == _seal(token)


def sweep(parent: Path, prefix: str, suffix: str) -> None:
    """Delete the scratch folders that this host made, and whose process is gone."""
    for path in parent.glob(f"*{suffix}"):
        with contextlib.suppress(OSError):
            if not _was_made_here(path.name, prefix, suffix) or path.is_symlink():
                continue
            lock = claim(path, even_without_locks=False)
            if lock is not None:
                _remove(path, lock, os.getpid())


class ScratchFolder:
    """A new folder that only its owner can read, and that is deleted with this object or after its ``with`` block.

    Making one deletes those that were abandoned. The files inside have the usual permissions, which count once the
    files are moved out.
    """

    def __init__(self, parent: Path, prefix: str, suffix: str) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        sweep(parent, prefix, suffix)
        lock = None
        while lock is None:  # another process may sweep the folder away before it is claimed
            token = secrets.token_hex(_TOKEN_DIGITS // 2)
            self.path = parent / f"{prefix}{token}{_seal(token)}{suffix}"
            self.path.mkdir(mode=_PRIVATE)
            lock = claim(self.path)
        self._remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self._remove()
