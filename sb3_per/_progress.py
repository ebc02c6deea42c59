"""A progress bar for long loads and saves."""

from __future__ import annotations

from tqdm import tqdm

_DELAY_SECONDS = 1.0


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would otherwise start a thread, even for a bar that never shows


def progress_bar(description: str, total: int, unit: str) -> tqdm:
    """Shows only in a terminal, and only once the work has taken a while."""
    return _Bar(
        desc=description, total=total, unit=unit, unit_scale=True, delay=_DELAY_SECONDS, disable=None, leave=False
    )
