"""Box actions, which SB3 stores in [-1, 1]: their units, and whether they lie within their space."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from sb3_per._datasets.doubts import Doubts, Kind, RowLabels
from sb3_per._store.inputs import can_be_scaled, needs_scaling

# These two are in stored units, where the bounds are -1 and 1.
_LARGEST_ROUNDED = 1.01
_LARGEST_NOISY = 3.0
_OUTSIDE = Kind("Convert the actions to the env's units, or clip them if the env did.", share=1 / 3, fewest=5)


def in_env_units(stored: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Undo SB3's scaling. Each row may be flat, or have the space's shape."""
    if not (isinstance(space, spaces.Box) and can_be_scaled(space) and needs_scaling(space)):
        return stored
    low = space.low.astype(np.float64).reshape(stored.shape[1:])
    high = space.high.astype(np.float64).reshape(stored.shape[1:])
    share_of_range = (stored + np.float64(1)) / 2
    return low + share_of_range * (high - low)


def are_stored_alike(one: spaces.Space, other: spaces.Space) -> bool:
    """Tell whether a stored action means the same in both spaces, which have one shape."""
    if not (isinstance(one, spaces.Box) and isinstance(other, spaces.Box)):
        return True
    if can_be_scaled(one) and can_be_scaled(other):
        return bool(np.allclose([one.low, one.high], [other.low, other.high], rtol=1e-6, atol=0))
    return not (can_be_scaled(one) or can_be_scaled(other))


def overshoots(stored: np.ndarray) -> bool:
    """Tell whether any scaled action lies outside [-1, 1] by more than rounding explains."""
    return bool(max(stored.max(initial=0), -stored.min(initial=0)) > _LARGEST_ROUNDED)


def check_bounds(stored: np.ndarray, space: spaces.Space, rows: RowLabels, doubts: Doubts, were_scaled: bool) -> None:
    """Refuse flat actions that lie far outside their space, and note those that overshoot it as noise does.

    :param were_scaled: whether we scaled them. Otherwise a user's own loop may have stored the env's units.
    """
    if not (isinstance(space, spaces.Box) and can_be_scaled(space) and overshoots(stored)):
        return
    if not were_scaled and (space.low.ravel() <= stored).all() and (stored <= space.high.ravel()).all():
        return
    sizes = abs(stored).max(axis=1)
    is_far_outside = sizes > _LARGEST_NOISY
    if is_far_outside.any():
        row = rows[int(is_far_outside.argmax())]
        raise ValueError(f"in row {row}, the action is far outside {space}. {_OUTSIDE.remedy}")
    is_outside = sizes > _LARGEST_ROUNDED
    row = rows[int(is_outside.argmax())]
    doubts.note(_OUTSIDE, f"The action in row {row} is outside {space}.", int(is_outside.sum()))
