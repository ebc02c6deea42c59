"""A log's action masks. A log has the mask under which each action was chosen, and learning needs the next one."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from sb3_per._datasets.doubts import Doubts, Kind, RowLabels
from sb3_per._datasets.frames import unboxed
from sb3_per._store.layout import range_of
from sb3_per._store.store import Store
from sb3_per._util import checks

KEY = "action_mask"  # in an observation, an info or a log
NEXT = "next_action_mask"  # the buffer's extra with the mask that an action led to
CURRENT = "current_action_mask"  # the buffer's extra with the mask under which an action was chosen

_FORBIDDEN = Kind(
    "A mask is true for what is allowed, in the state in which the action was chosen. Correct one of the two.",
    share=0.5,
)


def are_claimed(target: Store) -> bool:
    """Tell whether a model with masks uses the store."""
    return NEXT in target.extras and target.extras[NEXT].default is not None


def are_needed(target: Store) -> bool:
    """Tell whether the store keeps masks that its observations do not show."""
    return are_claimed(target) and KEY not in (target.layout.keys or ())


def names_for_own_masks(target: Store) -> tuple[str, ...]:
    """Return the names under which a log may give the mask of each row's own state."""
    return (KEY, CURRENT) if are_claimed(target) else ()


def is_mask(name: str, target: Store) -> bool:
    return name in (NEXT, CURRENT) and are_claimed(target)


def flat_rows(name: str, value: object, space: spaces.Space) -> np.ndarray:
    """Return one flat mask for each row. Several decisions may each have their own, padded to one length or not."""
    sizes = sizes_of(space)
    value = unboxed(value)
    if len(sizes) > 1 and isinstance(value, (list, tuple)):
        value = [np.hstack(row) if isinstance(row, (list, tuple)) else row for row in value]
    rows = checks.numeric_array(name, value)
    if rows.ndim < 3:
        return rows
    rows = rows.reshape(len(rows), np.prod(rows.shape[1:]))
    padded_size = len(sizes) * sizes.max()
    if rows.shape[1] == padded_size and padded_size > sizes.sum():
        is_choice = np.arange(sizes.max()) < sizes[:, None]
        return rows[:, is_choice.ravel()]
    return rows


def sizes_of(space: spaces.Space) -> np.ndarray:
    """Return the number of choices in each decision."""
    low, high = range_of(space)
    return np.broadcast_to(high - low + 1, space.shape or ()).ravel()


def forbidden_rows(masks: np.ndarray, actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Tell for each row whether its flat mask forbids a part of its flat action."""
    sizes = sizes_of(space)
    lowest_choices = np.ravel(range_of(space)[0])
    first_flags = sizes.cumsum() - sizes
    chosen_flags = actions - lowest_choices + first_flags
    return np.asarray(np.take_along_axis(masks == 0, chosen_flags, axis=1).any(axis=1))


def note_forbidden(
    masks: np.ndarray, actions: np.ndarray, space: spaces.Space, rows: RowLabels, doubts: Doubts
) -> None:
    """Note the rows whose mask forbids a part of their action."""
    is_forbidden = forbidden_rows(masks, actions, space)
    if is_forbidden.any():
        row = rows[int(is_forbidden.argmax())]
        doubts.note(_FORBIDDEN, f"The action in row {row} is forbidden by that row's mask.", int(is_forbidden.sum()))
