"""A log's action masks. It has the one under which each action was chosen, and a target needs the next."""

from __future__ import annotations

from typing import Any

import numpy as np

from sb3_per._store.layout import range_of
from sb3_per._store.store import Store

KEY = "action_mask"  # in an observation, an info or a log
NEXT, CURRENT = "next_action_mask", "current_action_mask"  # the buffer's extras


def names_for_own_masks(target: Store) -> tuple[str, ...]:
    """None unless a model with masks has claimed the store."""
    return (KEY, CURRENT) if NEXT in target.extras and target.extras[NEXT].default is not None else ()


def forbids(masks: np.ndarray, actions: np.ndarray, space: Any) -> np.ndarray:
    """For each row, whether its mask forbids a part of its action."""
    low, high = (np.broadcast_to(np.ravel(bound), actions.shape[1]) for bound in range_of(space))
    sizes = high - low + 1
    return np.asarray(np.take_along_axis(masks == 0, actions - low + sizes.cumsum() - sizes, axis=1).any(axis=1))
