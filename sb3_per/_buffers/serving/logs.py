"""Puts the buffer's figures into SB3's log."""

from __future__ import annotations

from collections.abc import Mapping

from stable_baselines3.common.logger import Logger

_LOG_PREFIX = "replay/"


def log_stats(logger: Logger, stats: Mapping[str, float]) -> None:
    """Record what the buffer's ``stats()`` returned. A name with a slash is a stream's, and may hold any character."""
    for name, value in stats.items():
        key = _LOG_PREFIX + name.replace("\r", "\\r").replace("\n", "\\n")
        excluded: tuple[str, ...] = ()
        if "/" in name:  # there may be hundreds of streams, and SB3's table fails on long names that begin alike
            excluded = ("stdout", "log")
        if "," in key or '"' in key:  # SB3 does not quote the header of its CSV file, so that file gets its own key
            escaped = key.replace('"', '""')
            logger.record(f'"{escaped}"', value, exclude=(*excluded, "json", "tensorboard"))
            excluded += ("csv",)
        logger.record(key, value, exclude=excluded or None)


def has_stats(logger: Logger) -> bool:
    """Return whether the buffer's figures have been recorded since the logger last wrote."""
    return _LOG_PREFIX + "beta" in logger.name_to_value
