"""Working files for ``directory=``.

They use ordinary reads and writes, because a full disk under mmap is a SIGBUS. No file is held
open, so any number of streams stays within the limit on open files.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
import weakref

from sb3_per._core import Segment

# Space comes back a segment at a time, so this bounds the waste to about one part in 32.
_SEGMENTS_PER_STREAM = 32


class Workspace:
    """A private subfolder that goes when this object does."""

    def __init__(self, directory: str) -> None:
        try:
            os.makedirs(directory, exist_ok=True)
            self.path = tempfile.mkdtemp(prefix="sb3-per-", dir=directory)
        except OSError as error:
            raise OSError(error.errno, f"cannot use directory={directory!r} for replay: {error.strerror}") from None
        self._numbers = itertools.count()
        weakref.finalize(self, _remove, self.path, os.getpid())

    def new_path(self) -> str:
        return os.path.join(self.path, f"{next(self._numbers)}.frames")


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must leave its parent's files alone
        shutil.rmtree(path, ignore_errors=True)


class StreamFiles:
    """The files of one stream. Streams share none, so one that is never evicted pins only its own."""

    def __init__(self, workspace: Workspace, frames_when_full: int) -> None:
        self._workspace = workspace
        self._frames_per_segment = frames_when_full // _SEGMENTS_PER_STREAM
        self._segments: list[Segment] = []

    @property
    def nbytes(self) -> int:
        return sum(segment.size for segment in self._segments)

    def write(self, data: bytes, n_frames: int) -> tuple[Segment, int]:
        """Store a chunk and say where. A failed write leaves nothing that the next does not overwrite."""
        try:
            self._delete_unused()
            if not self._segments or self._segments[-1].n_frames > self._frames_per_segment:
                self._segments.append(Segment(self._workspace.new_path()))
            segment = self._segments[-1]
            with open(segment.path, "r+b" if segment.size else "wb") as file:
                file.seek(segment.size)
                file.write(data)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write replay data to {self._workspace.path}: {error.strerror}. This call added nothing, "
                "and the buffer can still be sampled and saved. If the disk is full, free some space and add again",
            ) from None
        offset = segment.size
        segment.size += len(data)
        segment.n_frames += n_frames
        return segment, offset

    def read(self, segment: Segment, offset: int, size: int) -> bytes:
        with open(segment.path, "rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)

    def _delete_unused(self) -> None:
        for segment in [segment for segment in self._segments if not segment.live]:
            self._segments.remove(segment)
            with contextlib.suppress(FileNotFoundError):
                os.remove(segment.path)
