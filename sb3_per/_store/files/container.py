"""A signature, a version, and checksummed blocks."""

from __future__ import annotations

import math
import os
import struct
import zlib
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

SIGNATURE = b"\x89SB3PER\n"
VERSION = 1

_WORD = struct.Struct("<I")
_LENGTH = struct.Struct("<Q")
_START_OF_PICKLE = b"\x80"


class UnreadableFileError(ValueError):
    """The file is foreign, newer than this release, or damaged. The message is complete, and names the file."""


def _ignore(nbytes: int) -> None:
    """Stand in for a progress bar."""


class BlockWriter:
    """Writes the start of a file, and then its blocks. ``on_bytes`` is told the size of each."""

    def __init__(self, file: BinaryIO, on_bytes: Callable[[int], object] = _ignore) -> None:
        self._file = file
        self._on_bytes = on_bytes
        start = SIGNATURE + _WORD.pack(VERSION)
        self._checksum = zlib.crc32(start)
        file.write(start)

    def block(self, data: bytes) -> None:
        length = _LENGTH.pack(len(data))
        # Each checksum goes on from the last, so blocks cannot be dropped or swapped.
        self._checksum = zlib.crc32(data, zlib.crc32(length, self._checksum))
        self._file.writelines((length, data, _WORD.pack(self._checksum)))
        self._on_bytes(len(data))

    def array(self, array: np.ndarray) -> None:
        self.block(bytes_of(array))


class BlockReader:
    """Reads and checks a file's blocks. It never takes more memory for a block than the file has bytes left."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self.name = name
        self.on_bytes: Callable[[int], object] = _ignore
        start = file.tell()
        self.remaining = file.seek(0, os.SEEK_END) - start
        file.seek(start)
        signature = self._read(min(len(SIGNATURE), self.remaining))
        if not SIGNATURE.startswith(signature):
            message = f"{name} is not a replay buffer written by sb3-per's save()."
            if signature.startswith(_START_OF_PICKLE):
                message += " It looks like a pickle: open it with load_replay_buffer()."
            raise UnreadableFileError(message)
        version_bytes = self._read(_WORD.size)
        (version,) = _WORD.unpack(version_bytes)
        if version != VERSION:
            raise UnreadableFileError(
                f"{name} has format version {version}, and this sb3-per reads version {VERSION}: "
                "it is damaged or comes from a newer release, so upgrade sb3-per"
            )
        self._checksum = zlib.crc32(signature + version_bytes)

    def damaged(self, reason: object) -> UnreadableFileError:
        """Make the error that says why the file is damaged."""
        return UnreadableFileError(f"{self.name} is damaged: {reason}")

    def expect(self, size: int) -> None:
        """Refuse a file with fewer than ``size`` bytes left. Call this before taking memory for them."""
        if size > self.remaining:
            raise self.damaged("it is cut short")

    def _read(self, size: int) -> bytes:
        self.expect(size)
        data = self._file.read(size)
        if len(data) != size:
            raise self.damaged("it is cut short")
        self.remaining -= size
        return data

    def block(self) -> bytes:
        length = self._read(_LENGTH.size)
        data = self._read(_LENGTH.unpack(length)[0])
        self._checksum = zlib.crc32(data, zlib.crc32(length, self._checksum))
        if self._read(_WORD.size) != _WORD.pack(self._checksum):
            raise self.damaged("a checksum does not match")
        self.on_bytes(len(data))
        return data

    def array(self, dtype: DTypeLike, *shape: int) -> np.ndarray:
        return array_from(self.block(), dtype, shape)

    def finish(self) -> None:
        """Refuse a file that goes on after its last block."""
        if self.remaining:
            raise self.damaged("there are bytes after its end")


def bytes_of(array: np.ndarray) -> bytes:
    """Return an array's items in C order and little-endian."""
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def array_from(data: bytes, dtype: DTypeLike, shape: tuple[int, ...]) -> np.ndarray:
    """Make a new array from what ``bytes_of`` returned."""
    if len(data) != math.prod(shape) * np.dtype(dtype).itemsize:
        raise ValueError("a block has the wrong size")
    little_endian = np.frombuffer(data, np.dtype(dtype).newbyteorder("<"))
    return little_endian.astype(dtype).reshape(shape)


def last_checksum(file: BinaryIO) -> int:
    """Read a file's last checksum. Checksums are chained, so that one covers the whole file."""
    file.seek(-_WORD.size, os.SEEK_END)
    return _WORD.unpack(file.read())[0]


def check_blocks(file: BinaryIO, name: str) -> None:
    """Raise ``UnreadableFileError`` unless every block of the file matches its checksum."""
    reader = BlockReader(file, name)
    while reader.remaining:
        reader.block()
