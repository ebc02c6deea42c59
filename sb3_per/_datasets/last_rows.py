"""What a log without next observations loses: the last row of each episode that does not terminate."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sb3_per._datasets.table_log import Origin

_FEWEST_TO_COMPARE = 3  # One or two rewards may be the log's extremes by chance.
_MARGIN = 0.25  # of the kept rewards' range. Rewards that grow or shrink with time end just outside it.
_DROPPING = "without 'next_observations', an episode that does not terminate loses its last row"


class _Remedies(NamedTuple):
    """What keeps the rows, and what keeps the rewards, in the terms of the function that the user has called."""

    for_rows: str
    for_rewards: str


_FOR_MAPPINGS = _Remedies(
    for_rows=(
        "Sort the rows by episode and then by time, and mark only each episode's last, or give 'next_observations'"
    ),
    for_rewards="give 'next_observations', or set 'terminals' in those rows if nothing follows them",
)
_FOR_TABLES = _Remedies(
    for_rows="Give read_log an episode= that names whole series, or next_observations=, or terminated=True",
    for_rewards="give read_log next_observations=, or terminated= with flags for those rows if nothing follows them",
)


def check_dropped_rows(is_dropped: np.ndarray, rewards: np.ndarray, origin: Origin | None) -> None:
    """Refuse to drop most of a log, or rewards of a kind that the rest of it lacks."""
    remedies = _FOR_MAPPINGS if origin is None else _FOR_TABLES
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
    margin = high - low
    if is_reward.sum() >= _FEWEST_TO_COMPARE:
        margin *= _MARGIN
    is_outside = is_reward & ((dropped < low - margin) | (dropped > high + margin))
    if 2 * is_outside.sum() > is_reward.sum():
        first = is_outside.argmax()
        row = dropped_rows[first]
        place = row if origin is None else f"{origin.rows[row]} of the column {origin.rewards!r}"
        raise ValueError(
            f"{_DROPPING}. That would drop rewards such as {dropped[first]:g} in row {place}, while all that stay lie "
            f"between {low:g} and {high:g}. To keep them, {remedies.for_rewards}. To drop them, set them to 0"
        )
