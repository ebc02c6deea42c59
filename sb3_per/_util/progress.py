"""A progress bar for long loads and saves."""

from __future__ import annotations

import os
import threading

from tqdm import tqdm

_DELAY_SECONDS = 1.0


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would otherwise start a thread, even for a bar that never shows


def _renew_lock() -> None:
    """Processes share tqdm's own lock, so one that is killed while it holds it would hang the others."""
    _Bar.set_lock(threading.RLock())


_renew_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def progress_bar(description: str, total: int, unit: str) -> tqdm:
    """Shows only in a terminal, and only once the work has taken a while."""
    return _Bar(
        desc=description, total=total, unit=unit, unit_scale=True, delay=_DELAY_SECONDS, disable=None, leave=False
    )
