"""Whether a buffer, or a batch, will fit."""

from __future__ import annotations

import contextlib
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil

from sb3_per._core.engine import Layout
from sb3_per._options import Options

# Atari frames shrink 15 to 50 times; this leaves room for busier pictures.
_EXPECTED_PICTURE_COMPRESSION = 10
_TREE_BYTES = 10
# The limit, the use, and the part of the use that the kernel can reclaim: cgroup v2, then v1.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def readable(nbytes: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def available_memory() -> int:
    """What this process may still take, given the machine, its container and its own limits."""
    return max(min([psutil.virtual_memory().available, *room_in_cgroups(), *_room_under_rlimits()]), 0)


def room_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _CGROUP_FILES:
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):  # any ancestor may set the limit
                    yield from _room_in(root / "sys/fs/cgroup" / controller / group, *_CGROUP_FILES[controller])


def _room_in(group: Path, limit: str, usage: str, reclaimable: str) -> Iterator[int]:
    with contextlib.suppress(OSError, ValueError):  # no such group, or "max"
        room = int((group / limit).read_text()) - int((group / usage).read_text())
        with contextlib.suppress(OSError):
            room += int(dict(map(str.split, (group / "memory.stat").read_text().splitlines())).get(reclaimable, 0))
        yield room


def _room_under_rlimits() -> Iterator[int]:
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for limit, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (soft := process.rlimit(limit)[0]) != psutil.RLIM_INFINITY:
                yield soft - taken


def warn_unless_it_fits(layout: Layout, depths: Sequence[int], options: Options, capacity: int) -> None:
    frame_bytes = 0.0
    for field, depth in zip(layout.observations, depths, strict=True):
        shrinks = options.compress and field.dtype in (np.uint8, np.bool_) and len(field.shape) > 1
        frame_bytes += field.nbytes / depth / (_EXPECTED_PICTURE_COMPRESSION if shrinks else 1)
    groups = 1 if options.rewarded_share is None else 2
    trees = 1 + groups * (1 + (options.normalize_weights == "buffer")) + (options.prioritization == "rank")
    frames, rest = capacity * frame_bytes, capacity * (layout.row_bytes + trees * _TREE_BYTES)

    needed, available = rest + (frames if options.directory is None else 0), available_memory()
    remedies = [
        *(["frame_stack= if observations are stacks"] if max(depths) == 1 else []),
        *([] if options.compress else ["compress=True"]),
        "a smaller buffer_size",
    ]
    if needed > available:
        advice = ", ".join([*remedies, *(["directory= to keep observations on disk"] * (options.directory is None))])
        place = "memory"
    elif options.directory is not None and frames > (available := shutil.disk_usage(options.directory).free):
        needed, advice, place = frames, ", ".join(remedies), f"space in {options.directory}"
    else:
        return
    warnings.warn(
        f"When full, this replay buffer of {capacity:,} transitions will need about {readable(needed)} of {place}, "
        f"but only {readable(available)} is available. Remedies: {advice}.",
        stacklevel=4,
    )
