"""How much memory the system has left for this process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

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


def free_swap() -> int:
    """What the machine's swap adds to ``available_memory()``, as far as this process's limits let it."""
    available = psutil.virtual_memory().available
    limits = [room - available for room in (*room_in_cgroups(), *_room_under_rlimits())]
    return max(min([psutil.swap_memory().free, *limits]), 0)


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
