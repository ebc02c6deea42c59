"""Putting a table's rows in order, by episode and then by time, and finding where its episodes end."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sb3_per._datasets.cells import Column, RowNames, ranked
from sb3_per._datasets.times import time_ranks

_MOST_CLEARED_FLAGS = 0.1  # A robot's flag for success may flicker.
_FEWEST_SIGNS = 3  # One or two odd rows say nothing about a table's order.
_MOST_STEPS_BACK = 0.25  # of a date's changes. Clocks do go back now and then.


class Arrangement(NamedTuple):
    """The table's rows in the log's order, and three flags for each of them.

    :param ends_group: whether the row is the last of those that ``split`` keeps together
    """

    order: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray
    ends_group: np.ndarray


def arrange(count: int, episode: Sequence[Column], time: Column | None, terminated: Column | bool) -> Arrangement:
    """Sort the rows, and refuse a table whose order cannot be known."""
    episodes = _episode_ranks(episode, count)
    keys = episodes
    if time is not None:
        times = time_ranks(time)
        keys = episodes * (times.max() + 1) + times
    order = _stable_order(keys)
    sorted_episodes = episodes[order]
    is_last = np.append(sorted_episodes[1:] != sorted_episodes[:-1], True)

    terminals = np.full(count, terminated is True)
    if isinstance(terminated, Column):
        terminals = terminated.single().flags()[order]
        if episode:
            _check_flags_mark_steps(terminated, terminals, order, is_last)
        if episode and time is None:
            _check_flags_mark_ends(terminated, terminals, order, is_last)
    if terminated is not True:  # Independent decisions have no order that could be wrong.
        if time is not None:
            _check_times_differ(time, keys[order], order, episode)
        elif episode:
            _check_order_is_plain(episode[0], order, is_last)
    if isinstance(terminated, Column):
        is_kept = ~_rows_after_the_end(terminals, is_last)
        if not is_kept.all():
            order = order[is_kept]
            terminals = terminals[is_kept]
            sorted_episodes = sorted_episodes[is_kept]
            is_last = np.append(sorted_episodes[1:] != sorted_episodes[:-1], True)
    ends_group = is_last if episode else is_last | terminals
    return Arrangement(order, terminals, is_last & ~terminals, ends_group)


def _rows_after_the_end(terminals: np.ndarray, is_last: np.ndarray) -> np.ndarray:
    """Find the rows that only repeat their episode's flag, as in robomimic's and LeRobot's files.

    There are none where flags are often cleared again or set from the start: those rows are episodes of one step.
    """
    is_first = np.roll(is_last, 1)
    follows_flag = np.roll(terminals, 1) & ~is_first
    is_repeat = follows_flag & terminals
    if not is_repeat.any():
        return is_repeat
    are_often_cleared = (~terminals[follows_flag]).mean() > _MOST_CLEARED_FLAGS
    are_set_from_start = terminals[is_first].mean() >= 0.5
    if are_often_cleared or are_set_from_start:
        return np.zeros_like(terminals)
    return is_repeat


def _episode_ranks(columns: Sequence[Column], count: int) -> np.ndarray:
    """Number the episodes by their sorted labels, so that the order of the table's rows changes nothing."""
    if not columns:
        return np.zeros(count, np.int64)
    episodes = _label_ranks(columns[0])
    for column in columns[1:]:
        ranks = _label_ranks(column)
        episodes = ranked(episodes * (ranks.max() + 1) + ranks).ranks
    return episodes


def _label_ranks(column: Column) -> np.ndarray:
    labels = column.single().labels()
    if column.texts is None or not all(map(str.isdecimal, column.texts)):
        return labels.ranks
    # Numbers that were read as text sort as numbers, but "07" is not "7".
    by_value = np.argsort([float(label) for label in labels.distinct], kind="stable")
    return np.argsort(by_value)[labels.ranks]


def _stable_order(keys: np.ndarray) -> np.ndarray:
    if (keys[1:] >= keys[:-1]).all():
        return np.arange(len(keys))
    position_bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + position_bits > 63:
        return np.argsort(keys, kind="stable")
    # Sorting keys that carry their positions is several times faster than argsort.
    packed = keys << position_bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << position_bits) - 1
    return packed


def _check_times_differ(time: Column, sorted_keys: np.ndarray, order: np.ndarray, episode: Sequence[Column]) -> None:
    repeats = sorted_keys[1:] == sorted_keys[:-1]
    if not repeats.any():
        return
    place = int(repeats.argmax())
    is_bad = np.arange(len(order)) == order[place + 1]
    remedy = "If the table holds several series, name the columns that tell them apart in episode="
    if episode:
        remedy = "Add the column that tells the two apart to episode=, or drop the row if it is a copy"
    other_row = time.rows[order[place]]
    raise time.single().error(is_bad, f"the same time as row {other_row} of the same episode. {remedy}")


def _check_order_is_plain(episode: Column, order: np.ndarray, is_last: np.ndarray) -> None:
    """Without times, each episode's rows must be together, or the episodes must take turns as in a table by date.

    Anything else may be shuffled, or may use one label for several episodes.
    """
    is_apart = (np.diff(order) != 1) & ~is_last[:-1]
    if not is_apart.any():
        return
    places = np.arange(len(order))
    is_first = np.roll(is_last, 1)
    turns = np.empty_like(order)
    turns[order] = places - np.maximum.accumulate(np.where(is_first, places, 0))
    if (np.diff(turns) >= 0).all():
        return
    raise episode.single().error(
        places == order[1:][is_apart].min(),
        "whose earlier rows lie elsewhere in the table, so their order is unknown. Name the column that orders them in "
        "time=. If they are in order, number them: table.assign(step=range(len(table))), with time='step'",
    )


def _check_flags_mark_steps(terminated: Column, terminals: np.ndarray, order: np.ndarray, is_last: np.ndarray) -> None:
    """Refuse a column that describes whole episodes, such as whether a customer left in the end."""
    goes_on = ~is_last[:-1]
    is_early = terminals[:-1] & goes_on
    changes_within_episodes = (terminals[:-1] != terminals[1:]) & goes_on
    if is_early.any() and not changes_within_episodes.any():
        raise terminated.single().error(
            np.arange(len(order)) == order[is_early.argmax()],
            "like every row of that episode, so each step would end it. Set the flag only in the row after which the "
            "episode was over. If the rows are independent decisions, pass terminated=True",
        )


def _check_flags_mark_ends(terminated: Column, terminals: np.ndarray, order: np.ndarray, is_last: np.ndarray) -> None:
    """Refuse flags that stand only at the starts of episodes, as in a table with the newest rows first."""
    is_first = np.roll(is_last, 1)
    is_at_start = terminals & is_first & ~is_last
    if np.count_nonzero(is_at_start) >= _FEWEST_SIGNS and not terminals[~is_first].any():
        raise terminated.single().error(
            np.arange(len(order)) == order[is_at_start].min(),
            "in its episode's first row, and no later row of any episode has a flag. If the newest rows come first, "
            "pass table[::-1]. Otherwise name the column that orders the rows in time=",
        )


def check_dates_rise(dates: Mapping[Hashable, np.ndarray], arrangement: Arrangement, rows: RowNames) -> None:
    """Refuse rows that were taken in the table's order, if its dates contradict that order and none bear it out.

    :param dates: the ranks of each column of dates
    """
    order = arrangement.order
    goes_on = ~(arrangement.terminals | arrangement.timeouts)[:-1]
    problem = None
    for name, ranks in dates.items():
        steps = np.diff(ranks[order]) * goes_on
        n_back = np.count_nonzero(steps < 0)
        n_changes = n_back + np.count_nonzero(steps > 0)
        if n_changes >= _FEWEST_SIGNS and n_back <= _MOST_STEPS_BACK * n_changes:
            return
        if n_back >= _FEWEST_SIGNS and problem is None:
            row = rows[order[1:][steps < 0].min()]
            holder = "the index" if name is None else f"the column {name!r}"
            problem = f"in row {row}, {holder} goes back in time within an episode, as in {n_back:,} rows in all."
    if problem is not None:
        raise ValueError(
            f"{problem} If the newest rows come first, pass table[::-1]. Otherwise name the column that orders the "
            "rows in time=. If they are in order, number them: table.assign(step=range(len(table))), with time='step'"
        )
