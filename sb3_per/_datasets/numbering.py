"""Refusing numbered actions that would mean something else in another space."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from sb3_per._datasets.table_log import TableLog
from sb3_per._store.labels import labels_by_decision, labels_of, numbers_by_label


def check_numbering(source: Mapping[Any, Any], space: spaces.Space) -> None:
    """Refuse a log whose actions ``read_log`` has numbered for another space."""
    if not isinstance(source, TableLog) or source.action_labels is None:
        return
    check_same_labels(source.action_space, space)
    are_own_values = all(names == list(range(len(names))) for names in labels_by_decision(source.action_space))
    if labels_of(space) is None and source.action_space != space and not are_own_values:
        raise ValueError(
            f"read_log has numbered the actions {source.action_labels!r:.200} from 0, as {source.action_space}, so "
            f"they would mean something else in {space}. Give read_log that space as action_space=, with a column that "
            "holds its actions"
        )


def check_same_labels(offered: spaces.Space, needed: spaces.Space) -> None:
    """Refuse actions if both spaces have labels, and any of the offered ones has another number or none."""
    own = numbers_by_label(offered)
    known = numbers_by_label(needed)
    if not (own and known):
        return
    if len(own) != len(known) or not all(one.items() <= other.items() for one, other in zip(own, known, strict=True)):
        raise ValueError(
            f"the source's actions are numbered as {labels_of(offered)!r:.200}, but they are needed as "
            f"{labels_of(needed)!r:.200}. Give read_log the same columns of actions as before, and "
            "action_space=model.action_space"
        )
