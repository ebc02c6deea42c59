"""The buffer's figures in SB3's log."""

from __future__ import annotations

from collections.abc import Mapping

from stable_baselines3.common.logger import Logger

_LOG_PREFIX = "replay/"


def log_stats(logger: Logger, stats: Mapping[str, float]) -> None:
    for name, value in stats.items():
        key = _LOG_PREFIX + name.replace("\r", "\\r").replace("\n", "\\n")
        # There may be hundreds of streams, and SB3's table fails on long names that begin alike.
        hidden: tuple[str, ...] = ("stdout", "log") if "/" in name else ()
        if "," in key or '"' in key:  # SB3 writes the header of its CSV file as it is given
            logger.record('"{}"'.format(key.replace('"', '""')), value, exclude=(*hidden, "json", "tensorboard"))
            hidden += ("csv",)
        logger.record(key, value, exclude=hidden or None)


def has_stats(logger: Logger) -> bool:
    """Whether stats have been recorded since the logger last wrote."""
    return _LOG_PREFIX + "beta" in logger.name_to_value
