"""The values of the arguments that a user leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

SB3S = {
    "learning_rate": 1e-4,
    "learning_starts": 100,
    "batch_size": 32,
    "target_update_interval": 10_000,
    "exploration_fraction": 0.1,
    "exploration_initial_eps": 1.0,
    "exploration_final_eps": 0.05,
}


def n_steps_or(default: int, n_steps: int | None, replay_buffer_kwargs: Mapping[str, Any] | None) -> int:
    """Choose a model's ``n_steps``. An algorithm's default yields to the buffer's keyword, to which 1 defers."""
    if n_steps is not None:
        return n_steps
    if "n_steps" in (replay_buffer_kwargs or {}):
        return 1
    return default
