"""A recurrent agent's state as it plays, and as the buffer keeps it."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

STATE = "lstm_state"  # the buffer's extra: h and c before the step
_LARGEST_STORED = float(np.finfo(np.float16).max)

States = tuple[np.ndarray, ...]  # h and c as predict takes them, each (1, n_envs, hidden_size)


def space_for(hidden_size: int) -> spaces.Box:
    """Return the space of one stored state."""
    return spaces.Box(-np.inf, np.inf, (2, hidden_size), np.float16)


def zeros(n_envs: int, hidden_size: int) -> States:
    """Return the states at the start of an episode."""
    return tuple(np.zeros((2, 1, n_envs, hidden_size), np.float32))


def stored(states: States) -> np.ndarray:
    """Return the states as the buffer keeps them: ``(n_envs, 2, hidden_size)``, in float16."""
    by_env = np.asarray(states)[:, 0].swapaxes(0, 1)
    # c has no bound, and an infinite one would turn into NaN.
    return np.clip(by_env, -_LARGEST_STORED, _LARGEST_STORED).astype(np.float16)


def after_step(states: States, dones: np.ndarray) -> States:
    """Return the states with zeros for each env whose episode has ended."""
    return tuple(np.where(dones[:, None], np.float32(0), part) for part in states)
