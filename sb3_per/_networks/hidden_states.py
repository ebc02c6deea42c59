"""A recurrent agent's state as it plays, and as the buffer keeps it."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

STATE = "lstm_state"  # the buffer's extra: h and c before the step
_LARGEST = float(np.finfo(np.float16).max)


def space_for(hidden_size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (2, hidden_size), np.float16)


def stored(states: Any) -> np.ndarray:
    """``(n_envs, 2, hidden)``, from what ``predict`` takes. ``c`` has no bound, and infinity would become NaN."""
    return np.clip(np.asarray(states)[:, 0].swapaxes(0, 1), -_LARGEST, _LARGEST).astype(np.float16)


def after_step(states: Any, dones: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.where(dones[:, None], np.float32(0), one) for one in states)


def zeros(n_envs: int, hidden_size: int) -> tuple[np.ndarray, ...]:
    return tuple(np.zeros((2, 1, n_envs, hidden_size), np.float32))
