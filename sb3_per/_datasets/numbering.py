"""Keeping the meaning of numbered actions, when they go from a table or a buffer into another buffer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._datasets.table_log import TableLog
from sb3_per._store.labels import labels_by_decision, labels_of, numbers_by_label


def actions_for(source: Mapping[Any, Any], actions: object, space: spaces.Space) -> object:
    """Return a mapping's actions with the numbers that they have in ``space``, or refuse them if they have none."""
    if not isinstance(source, TableLog) or source.action_labels is None:
        return actions
    offered = numbers_by_label(source.action_space)
    needed = numbers_by_label(space)
    if offered == needed:
        return actions
    if not needed:
        _check_fit_without_labels(source, space)
        return actions
    if len(offered) != len(needed) or any(
        own.keys() - known.keys() for own, known in zip(offered, needed, strict=True)
    ):
        raise ValueError(
            f"this table has the actions {source.action_labels!r:.200}, but the model or buffer knows only "
            f"{labels_of(space)!r:.200}, from another table. Rename the others, or leave their episodes out. For new "
            "actions, join the tables with pd.concat before read_log, and build a new model"
        )
    columns = np.reshape(np.asarray(actions), (-1, len(offered))).T
    renumbered = []
    for column, own, known in zip(columns, offered, needed, strict=True):
        numbers = np.array([known[label] for label in own])
        renumbered.append(numbers[column])
    return np.column_stack(renumbered)


def _check_fit_without_labels(log: TableLog, space: spaces.Space) -> None:
    are_own_values = all(names == list(range(len(names))) for names in labels_by_decision(log.action_space))
    if log.action_space != space and not are_own_values:
        raise ValueError(
            f"read_log has numbered the actions {log.action_labels!r:.200} from 0, as {log.action_space}, so they "
            f"would mean something else in {space}. Give read_log that space as action_space=, with a column that "
            "holds its actions"
        )


def check_same_labels(offered: spaces.Space, needed: spaces.Space) -> None:
    """Refuse a buffer whose actions were numbered for a table with other labels."""
    own = numbers_by_label(offered)
    known = numbers_by_label(needed)
    if own and known and own != known:
        raise ValueError(
            f"the source's actions stand for {labels_of(offered)!r:.200}, but these stand for "
            f"{labels_of(needed)!r:.200}. Join the two tables with pd.concat before read_log, and build a new model"
        )
