"""How much memory the system has left for this process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class _CgroupNames(NamedTuple):
    """Where one version of Linux's control groups keeps its figures."""

    limit_file: str
    usage_file: str
    reclaimable_key: str  # in memory.stat: the part of the usage that the kernel can take back


_NAMES_BY_CONTROLLER = {
    "": _CgroupNames("memory.max", "memory.current", "inactive_file"),  # version 2
    "memory": _CgroupNames("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),  # version 1
}


def readable(nbytes: float) -> str:
    """Write a number of bytes for a message, as in "1.5 GB"."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def available_memory() -> int:
    """Return the bytes that this process may still take, given the machine, its container and its own limits."""
    rooms = _rooms_under_limits()
    rooms.append(psutil.virtual_memory().available)
    return max(min(rooms), 0)


def free_swap() -> int:
    """Return the bytes that the machine's swap adds to ``available_memory()``, as far as the limits let it."""
    available = psutil.virtual_memory().available
    rooms = [room - available for room in _rooms_under_limits()]
    rooms.append(psutil.swap_memory().free)
    return max(min(rooms), 0)


def _rooms_under_limits() -> list[int]:
    return [*room_in_cgroups(), *_room_under_rlimits()]


def room_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """Yield the bytes left in each control group that limits this process."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller not in _NAMES_BY_CONTROLLER:
                continue
            mount = root / "sys/fs/cgroup" / controller
            own_group = Path(path.lstrip("/"))
            for group in (own_group, *own_group.parents):  # any ancestor may set the limit
                with contextlib.suppress(OSError, ValueError):  # there is no such group, or its limit is "max"
                    yield _room_in(mount / group, _NAMES_BY_CONTROLLER[controller])


def _room_in(group: Path, names: _CgroupNames) -> int:
    limit = int((group / names.limit_file).read_text())
    usage = int((group / names.usage_file).read_text())
    with contextlib.suppress(OSError):
        figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        usage -= int(figures.get(names.reclaimable_key, 0))
    return limit - usage


def _room_under_rlimits() -> Iterator[int]:
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                yield soft_limit - taken
