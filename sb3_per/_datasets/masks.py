"""A log's action masks. It has the one under which each action was chosen, and a target needs the next."""

from __future__ import annotations

from typing import Any

import numpy as np

from sb3_per._datasets.doubts import Doubts, Kind
from sb3_per._datasets.frames import unboxed
from sb3_per._store.layout import range_of
from sb3_per._store.store import Store
from sb3_per._util import checks

KEY = "action_mask"  # in an observation, an info or a log
NEXT, CURRENT = "next_action_mask", "current_action_mask"  # the buffer's extras

_FORBIDDEN = Kind(
    "A mask is true for what is allowed, in the state in which the action was chosen. Correct one of the two.",
    share=0.5,
)


def are_claimed(target: Store) -> bool:
    """Whether a model with masks uses the store."""
    return NEXT in target.extras and target.extras[NEXT].default is not None


def are_needed(target: Store) -> bool:
    """Whether the store keeps masks that its observations do not show."""
    return are_claimed(target) and KEY not in (target.layout.keys or ())


def names_for_own_masks(target: Store) -> tuple[str, ...]:
    return (KEY, CURRENT) if are_claimed(target) else ()


def is_mask(name: str, target: Store) -> bool:
    return name in (NEXT, CURRENT) and are_claimed(target)


def flat_rows(name: str, value: Any, target: Store) -> np.ndarray:
    """One flat mask for each row. Several decisions may each have their own, padded to one length or not."""
    sizes = _sizes_of(target.blueprint.action_space)
    value = unboxed(value)
    if len(sizes) > 1 and isinstance(value, (list, tuple)):
        value = [np.hstack(row) if isinstance(row, (list, tuple)) else row for row in value]
    rows = checks.numeric_array(name, value)
    if rows.ndim < 3:
        return rows
    rows = rows.reshape(len(rows), np.prod(rows.shape[1:]))
    if rows.shape[1] == len(sizes) * sizes.max() > sizes.sum():
        is_choice = np.arange(sizes.max()) < sizes[:, None]
        return rows[:, is_choice.ravel()]
    return rows


def _sizes_of(space: Any) -> np.ndarray:
    """The number of choices in each decision."""
    low, high = range_of(space)
    return np.broadcast_to(high - low + 1, space.shape).ravel()


def note_forbidden(
    masks: np.ndarray, actions: np.ndarray, space: Any, rows: range | np.ndarray, doubts: Doubts
) -> None:
    """Note the rows whose mask forbids a part of their action."""
    sizes = _sizes_of(space)
    chosen = actions - np.ravel(range_of(space)[0]) + sizes.cumsum() - sizes
    is_forbidden = np.take_along_axis(masks == 0, chosen, axis=1).any(axis=1)
    if is_forbidden.any():
        row = rows[int(is_forbidden.argmax())]
        doubts.note(_FORBIDDEN, f"The action in row {row} is forbidden by that row's mask.", int(is_forbidden.sum()))
