"""Working files for ``directory=``.

They use ordinary reads and writes, because a full disk under mmap is a SIGBUS. No file is held
open, so any number of streams stays within the limit on open files.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from pathlib import Path

from sb3_per._core import Segment
from sb3_per._util import forks
from sb3_per._util.scratch import ScratchFolder, sweep

# Space comes back a segment at a time, so this bounds the waste to about one part in 32.
_SEGMENTS_PER_STREAM = 32
_PREFIX = "sb3-per-"
_SUFFIX = ".work"


def new_workspace(directory: str) -> ScratchFolder:
    """Make a private folder for one store's files inside ``directory``."""
    try:
        return ScratchFolder(Path(directory), _PREFIX, _SUFFIX)
    except OSError as error:
        raise OSError(error.errno, f"cannot use directory={directory!r} for replay: {error.strerror}") from None


def sweep_workspaces(directory: str) -> None:
    """Delete the folders that killed processes of this host have left in ``directory``."""
    sweep(Path(directory), _PREFIX, _SUFFIX)


class StreamFiles:
    """The files of one stream. Streams share none, so one that is never evicted pins only its own."""

    def __init__(self, workspace: ScratchFolder, frames_when_full: int) -> None:
        self._workspace = workspace
        self._frames_per_segment = frames_when_full // _SEGMENTS_PER_STREAM
        self._segments: list[Segment] = []
        self._inherited: list[Segment] = []
        forks.call_in_children(self._disown)

    def _disown(self) -> None:
        """Mark all files as inherited. A forked child reads its parent's, but writes and deletes only its own."""
        self._inherited += self._segments
        self._segments = []

    @property
    def nbytes(self) -> int:
        return sum(segment.size for segment in self._inherited + self._segments)

    def write(self, data: bytes, n_frames: int) -> tuple[Segment, int]:
        """Store a chunk, and return its file and its offset. The next write overwrites what a failed one left."""
        try:
            self._delete_unused()
            if not self._segments or self._segments[-1].n_frames > self._frames_per_segment:
                path = self._workspace.path / f"{secrets.token_hex(8)}.frames"
                self._segments.append(Segment(str(path)))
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
        """Read back some of the bytes that ``write`` stored."""
        try:
            with open(segment.path, "rb", buffering=0) as file:
                file.seek(offset)
                return file.read(size)
        except FileNotFoundError as error:
            if segment in self._inherited:
                error.strerror = (
                    "the process that this one was forked from has evicted or dropped these transitions: give a child "
                    "that must outlast them a copy.deepcopy() of the buffer"
                )
            raise

    def _delete_unused(self) -> None:
        unused = [segment for segment in self._segments if not segment.live]
        for segment in unused:
            self._segments.remove(segment)
            with contextlib.suppress(FileNotFoundError):
                os.remove(segment.path)
