"""The buffer's figures in SB3's log."""

from __future__ import annotations

from stable_baselines3.common.logger import Logger

from sb3_per._buffers.buffer import SumTreeReplayBuffer

_LOG_PREFIX = "replay/"


def log_stats(logger: Logger, buffer: SumTreeReplayBuffer) -> None:
    for name, value in buffer.stats().items():
        # There may be hundreds of streams, and SB3's table fails on long names that begin alike.
        logger.record(_LOG_PREFIX + name, value, exclude=("stdout", "log") if "/" in name else None)


def has_stats(logger: Logger) -> bool:
    """Whether stats have been recorded since the logger last wrote."""
    return _LOG_PREFIX + "beta" in logger.name_to_value
