"""Box actions, which SB3 stores in [-1, 1]: their units, and whether they lie within their space."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._datasets.doubts import Doubts, Kind, RowLabels
from sb3_per._store.inputs import can_be_scaled, needs_scaling

# In stored units, where the bounds are -1 and 1.
_LARGEST_ROUNDED = 1.01
_LARGEST_NOISY = 3.0
_OUTSIDE = Kind("Convert the actions to the env's units, or clip them if the env did.", share=1 / 3, fewest=5)


def in_env_units(stored: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Undo SB3's scaling. Each row may be flat, or have the space's shape."""
    if not (isinstance(space, spaces.Box) and can_be_scaled(space) and needs_scaling(space)):
        return stored
    low = space.low.astype(np.float64).reshape(stored.shape[1:])
    high = space.high.astype(np.float64).reshape(stored.shape[1:])
    return low + (stored + np.float64(1)) / 2 * (high - low)


def are_stored_alike(one: spaces.Space, other: spaces.Space) -> bool:
    """Whether a stored action means the same in both spaces, which have one shape."""
    if not (isinstance(one, spaces.Box) and isinstance(other, spaces.Box)):
        return True
    if can_be_scaled(one) and can_be_scaled(other):
        return bool(np.allclose([one.low, one.high], [other.low, other.high], rtol=1e-6, atol=0))
    return not (can_be_scaled(one) or can_be_scaled(other))


def overshoots(stored: np.ndarray) -> bool:
    return bool(max(stored.max(initial=0), -stored.min(initial=0)) > _LARGEST_ROUNDED)


def check_bounds(stored: np.ndarray, space: Any, rows: RowLabels, doubts: Doubts, were_scaled: bool) -> None:
    """Refuse flat actions that lie far outside their space, and note those that overshoot it as noise does.

    :param were_scaled: whether we scaled them. Otherwise a user's own loop may have stored the env's units.
    """
    if not (can_be_scaled(space) and overshoots(stored)):
        return
    if not were_scaled and (space.low.ravel() <= stored).all() and (stored <= space.high.ravel()).all():
        return
    sizes = abs(stored).max(axis=1)
    if (sizes > _LARGEST_NOISY).any():
        row = rows[int(np.argmax(sizes > _LARGEST_NOISY))]
        raise ValueError(f"in row {row}, the action is far outside {space}. {_OUTSIDE.remedy}")
    is_outside = sizes > _LARGEST_ROUNDED
    row = rows[int(is_outside.argmax())]
    doubts.note(_OUTSIDE, f"The action in row {row} is outside {space}.", int(is_outside.sum()))
