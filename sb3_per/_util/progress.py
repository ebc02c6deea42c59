"""A progress bar for long loads and saves."""

from __future__ import annotations

import threading

from tqdm import tqdm

from sb3_per._util import forks

_DELAY_SECONDS = 1.0


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would otherwise start a thread, even for a bar that never shows

    @classmethod
    def renew_lock(cls) -> None:
        """Use a lock of this process alone. tqdm's own is shared, so a holder that is killed would hang the others."""
        cls.set_lock(threading.RLock())


_Bar.renew_lock()
forks.call_in_children(_Bar.renew_lock)


def progress_bar(description: str, total: int, unit: str) -> tqdm:
    """Make a bar that shows only in a terminal, and only once the work has taken a while."""
    return _Bar(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=_DELAY_SECONDS,
        disable=None,  # which tqdm reads as: unless the output is a terminal
        leave=False,
    )
