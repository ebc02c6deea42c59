"""A checkpoint on disk: its folder's name, its list of files, and whether those are whole."""

from __future__ import annotations

import json
import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypedDict

from sb3_per._store.files.container import check_blocks, last_checksum
from sb3_per._util import atomic
from sb3_per._util.warn import warn

MODEL = "model.zip"
BUFFER = "replay_buffer.sb3per"
ALGORITHM = "algorithm.pkl"
NORMALIZER = "vecnormalize.pkl"
STATE = "state.pkl"  # the first release wrote neither this nor the manifest
_MANIFEST = "manifest.json"

_FOLDER_NAME = re.compile(r"checkpoint-(?P<number>\d+)-(?P<steps>\d+)-steps")
_SIGNS_OF_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, OverflowError, zipfile.BadZipFile, zlib.error)


# The folders


class Checkpoint(NamedTuple):
    number: int  # counts up even if a new learn() starts its steps from 0
    steps: int
    folder: Path


def list_checkpoints(directory: Path) -> list[Checkpoint]:
    """Return the checkpoints in a directory, oldest first. A checkpoint's own folder gives just that checkpoint."""
    candidates = [directory] if _FOLDER_NAME.fullmatch(directory.name) else directory.glob("checkpoint-*")
    checkpoints = []
    for folder in candidates:
        match = _FOLDER_NAME.fullmatch(folder.name)
        if match and folder.is_dir():
            checkpoints.append(Checkpoint(int(match["number"]), int(match["steps"]), folder))
    return sorted(checkpoints)


def next_folder(directory: Path, steps: int) -> Path:
    """Return the path for a new checkpoint of a run that has taken so many steps."""
    last_number = max((checkpoint.number for checkpoint in list_checkpoints(directory)), default=0)
    return directory / f"checkpoint-{last_number + 1:06d}-{steps}-steps"


# The manifest


class Fingerprint(TypedDict):
    crc32: int
    bytes: int


class Manifest(NamedTuple):
    """Says which run a checkpoint belongs to, and which files it has."""

    run: str
    files: dict[str, Fingerprint]  # by name


def write_manifest(folder: Path, run: str, names: Iterable[str]) -> None:
    """Write the manifest of the files with these names, with a checksum of its own."""
    content = Manifest(run, {name: _fingerprint(folder / name) for name in names})._asdict()
    text = json.dumps({**content, "crc32": _checksum_of_json(content)}, indent=2)
    with atomic.synced(folder / _MANIFEST) as file:
        file.write(text.encode())


def read_manifest(folder: Path) -> Manifest | None:
    """Return a checkpoint's manifest, or None if that is missing or damaged."""
    try:
        content = json.loads((folder / _MANIFEST).read_bytes())
        checksum = content.pop("crc32")
        if checksum != _checksum_of_json(content):
            return None
        return Manifest(content["run"], content["files"])
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        return None


def _checksum_of_json(content: Mapping[str, object]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _fingerprint(path: Path) -> Fingerprint:
    """Return a file's checksum and size.

    The two large files hold checksums of their data. Only those and the bytes around the data are read here, so a
    save does not have to read all that it has written.
    """
    with path.open("rb") as file:
        if path.name == BUFFER:
            checksum = last_checksum(file)
        elif path.name == MODEL:
            checksum = _checksum_of_zip_headers(file)
        else:
            checksum = 0
        checksum = zlib.crc32(file.read(), checksum)  # whatever follows
        return Fingerprint(crc32=checksum, bytes=file.tell())


def _checksum_of_zip_headers(file: BinaryIO) -> int:
    """Return a checksum of the header before each member's data, and leave the file at the archive's directory."""
    archive = zipfile.ZipFile(file)
    members = archive.infolist()
    ends = [member.header_offset for member in members[1:]] + [archive.start_dir]
    checksum = 0
    for member, end in zip(members, ends, strict=False):  # a damaged archive may have no member
        header_size = end - member.compress_size - member.header_offset
        file.seek(member.header_offset)
        checksum = zlib.crc32(file.read(max(header_size, 0)), checksum)
    file.seek(archive.start_dir)
    return checksum


# Damage


def newest_whole(checkpoints: Sequence[Checkpoint]) -> Checkpoint:
    """Return the newest checkpoint that is not damaged, with a warning if a newer one is."""
    damages: list[str] = []
    for checkpoint in reversed(checkpoints):
        damage = damage_of(checkpoint.folder)
        if damage is None:
            if damages:
                warn(f"Using an older checkpoint, that of step {checkpoint.steps:,}, since {'; '.join(damages)}.")
            return checkpoint
        damages.append(damage)
    # This must be no FileNotFoundError, on which a script would start again from step 0.
    raise ValueError(
        f"no checkpoint is whole: {'; '.join(damages)}. Restore the files or, to go on without the rest, "
        f"load a {MODEL} with its algorithm's load()"
    )


def damage_of(folder: Path) -> str | None:
    """Return a text that says what is wrong with a checkpoint, or None if it is whole."""
    manifest = read_manifest(folder)
    expected: Mapping[str, Fingerprint | None]
    if manifest is not None:
        expected = manifest.files
    elif (folder / _MANIFEST).exists() or (folder / STATE).exists():
        return f"{folder / _MANIFEST} is missing or damaged"
    else:
        expected = dict.fromkeys(_files_of_first_release(folder))
    for name, fingerprint in expected.items():
        try:
            _check_file(folder / name, fingerprint)
        except _SIGNS_OF_DAMAGE as error:
            reason = getattr(error, "strerror", None) or error
            return f"{folder / name} cannot be read: {reason}"
    return None


def _files_of_first_release(folder: Path) -> list[str]:
    names = [MODEL, BUFFER, ALGORITHM]
    if (folder / NORMALIZER).exists():
        names.append(NORMALIZER)
    return names


def _check_file(path: Path, fingerprint: Fingerprint | None) -> None:
    """Raise one of the signs of damage if a file is not as it was written."""
    if fingerprint is not None and _fingerprint(path) != fingerprint:
        raise ValueError("it is damaged: its checksum does not match")
    with path.open("rb") as file:
        if path.name == BUFFER:
            check_blocks(file, "it")
        elif path.name == MODEL:
            if zipfile.ZipFile(file).testzip() is not None:
                raise ValueError("a checksum does not match")
        elif fingerprint is None:  # a pickle has no checksum of its own, but it must at least parse to its end
            list(pickletools.genops(file))
