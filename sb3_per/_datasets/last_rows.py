"""What a log without next observations loses: the last row of each episode that does not terminate."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sb3_per._datasets.doubts import RowLabels

_FEWEST_TO_COMPARE = 3  # One or two rewards may be the log's extremes by chance.
_DROPPING = "without 'next_observations', an episode that does not terminate loses its last row"


class Remedies(NamedTuple):
    """What keeps the rows, and what keeps the rewards, in the terms of the function that the user has called."""

    for_rows: str
    for_rewards: str


def check_dropped_rows(
    is_dropped: np.ndarray, rewards: np.ndarray, rows: RowLabels, remedies: Remedies, column: str = ""
) -> None:
    """Refuse to drop most of a log, or rewards of a kind that the rest of it lacks.

    :param column: the words that follow a row's name in a message
    """
    dropped_rows = np.flatnonzero(is_dropped)
    n_kept = len(rewards) - len(dropped_rows)
    if len(dropped_rows) == 0:
        return
    if n_kept < len(dropped_rows):
        raise ValueError(f"{_DROPPING}. That would leave {n_kept:,} of {len(rewards):,} rows. {remedies.for_rows}")
    rewards = rewards.reshape(-1)
    dropped = rewards[dropped_rows].astype(np.float32)
    # Logs pad a last row, which has only an observation, with 0 or NaN.
    is_reward = (dropped != 0) & ~np.isnan(dropped)
    if not is_reward.any():
        return
    kept = rewards[~is_dropped]
    low = np.float32(kept.min())
    high = np.float32(kept.max())
    margin = high - low if is_reward.sum() < _FEWEST_TO_COMPARE else 0
    is_outside = is_reward & ((dropped < low - margin) | (dropped > high + margin))
    if 2 * is_outside.sum() > is_reward.sum():
        first = is_outside.argmax()
        raise ValueError(
            f"{_DROPPING}. That would drop rewards such as {dropped[first]:g} in row {rows[dropped_rows[first]]}"
            f"{column}, while all that stay lie between {low:g} and {high:g}. To keep them, {remedies.for_rewards}. "
            "To drop them, set them to 0"
        )
