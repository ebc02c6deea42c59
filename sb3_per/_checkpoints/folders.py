"""A checkpoint on disk: its name, its list of files, and whether it is whole."""

from __future__ import annotations

import json
import pickletools
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sb3_per._store.files.container import check_blocks, last_checksum
from sb3_per._util import atomic
from sb3_per._util.warn import warn

MODEL = "model.zip"
BUFFER = "replay_buffer.sb3per"
ALGORITHM = "algorithm.pkl"
NORMALIZER = "vecnormalize.pkl"
STATE = "state.pkl"  # the first release wrote neither this nor the manifest
_MANIFEST = "manifest.json"
_NAME = re.compile(r"checkpoint-(\d+)-(\d+)-steps")
_SIGNS_OF_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, OverflowError, zipfile.BadZipFile, zlib.error)


class Checkpoint(NamedTuple):
    number: int  # counts up even if a new learn() starts its steps from 0
    steps: int
    folder: Path


def list_checkpoints(directory: Path) -> list[Checkpoint]:
    """Oldest first. A checkpoint's own folder stands for itself."""
    folders = [directory] if _NAME.fullmatch(directory.name) else directory.glob("checkpoint-*")
    matches = ((_NAME.fullmatch(folder.name), folder) for folder in folders if folder.is_dir())
    return sorted(Checkpoint(int(match[1]), int(match[2]), folder) for match, folder in matches if match)


def next_folder(directory: Path, steps: int) -> Path:
    number = max((one.number for one in list_checkpoints(directory)), default=0) + 1
    return directory / f"checkpoint-{number:06d}-{steps}-steps"


def fingerprint(path: Path) -> dict[str, int]:
    """The two large files have checksums of their own for their data, which spares reading it again at each save."""
    with path.open("rb") as file:
        checksum = last_checksum(file) if path.name == BUFFER else 0
        if path.name == MODEL:
            archive = zipfile.ZipFile(file)
            ends = [member.header_offset for member in archive.infolist()[1:]] + [archive.start_dir]
            for member, end in zip(archive.infolist(), ends, strict=False):
                file.seek(member.header_offset)
                checksum = zlib.crc32(file.read(max(end - member.compress_size - member.header_offset, 0)), checksum)
            file.seek(archive.start_dir)
        return {"crc32": zlib.crc32(file.read(), checksum), "bytes": file.tell()}


def _checksum_of(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def write_manifest(folder: Path, run: str, files: dict[str, dict[str, int]]) -> None:
    content = {"run": run, "files": files}
    with atomic.synced(folder / _MANIFEST) as file:
        file.write(json.dumps({**content, "crc32": _checksum_of(content)}, indent=2).encode())


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        content = json.loads((folder / _MANIFEST).read_bytes())
        return content if content.pop("crc32") == _checksum_of(content) else None
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        return None


def _check_contents(path: Path) -> None:
    """As far as the file itself can tell."""
    with path.open("rb") as file:
        if path.name == BUFFER:
            check_blocks(file, "it")
        elif path.name == MODEL:
            if zipfile.ZipFile(file).testzip() is not None:
                raise ValueError("a checksum does not match")
        else:
            list(pickletools.genops(file))


def damage_of(folder: Path) -> str | None:
    manifest = read_manifest(folder)
    if manifest is None and any((folder / name).exists() for name in (_MANIFEST, STATE)):
        return f"{folder / _MANIFEST} is missing or damaged"
    listed = {} if manifest is None else manifest["files"]
    for name in listed or (MODEL, BUFFER, ALGORITHM, *[NORMALIZER] * (folder / NORMALIZER).exists()):
        try:
            if listed and fingerprint(folder / name) != listed[name]:
                raise ValueError("it is damaged: its checksum does not match")
            if not listed or name in (MODEL, BUFFER):
                _check_contents(folder / name)
        except _SIGNS_OF_DAMAGE as error:
            return f"{folder / name} cannot be read: {getattr(error, 'strerror', None) or error}"
    return None


def newest_whole(checkpoints: Sequence[Checkpoint]) -> Checkpoint:
    damages: list[str] = []
    for checkpoint in reversed(checkpoints):
        if (damage := damage_of(checkpoint.folder)) is None:
            if damages:
                warn(f"Using an older checkpoint, that of step {checkpoint.steps:,}, since {'; '.join(damages)}.")
            return checkpoint
        damages.append(damage)
    # Not FileNotFoundError, on which a script would start again from step 0.
    raise ValueError(
        f"no checkpoint is whole: {'; '.join(damages)}. Restore the files or, to go on without the rest, "
        f"load a {MODEL} with its algorithm's load()"
    )
