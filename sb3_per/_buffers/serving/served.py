"""What this package asks of a buffer. It cannot import the buffer's class, which imports it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_per._store.store import Store


class Served(Protocol):
    """As much of ``SumTreeReplayBuffer`` as this package uses. That class describes the public methods."""

    action_space: spaces.Space
    device: th.device
    _store: Store

    @property
    def beta(self) -> float: ...

    def end_episodes(self) -> None: ...

    def set_progress(self, progress_remaining: float) -> None: ...

    def stats(self) -> dict[str, float]: ...

    def update_priorities(self, indices: np.ndarray, errors: th.Tensor) -> None: ...

    def _overrides_sample(self) -> bool:
        """Return whether a subclass overrides ``sample``."""

    def _changes_batches(self) -> bool:
        """Return whether a subclass overrides ``sample`` or ``_get_samples``, and so may set weights of its own."""

    def _takes_errors(self) -> bool:
        """Return whether the buffer has priorities, or a subclass overrides ``update_priorities``."""

    def _huber_threshold(self) -> float | None:
        """Return the threshold of the Huber loss that LAP calls for, or ``None`` without LAP."""

    def _default_stack(self) -> int | Mapping[str, int]:
        """Return the ``frame_stack`` that the buffer's class has if nobody gives one."""
