"""Chosen transitions, read into new NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from sb3_per._core import Transitions
from sb3_per._store.options import Options

Normalize = Callable[[np.ndarray], np.ndarray] | None  # maps rewards, before they are summed
Arrays = tuple[Any, ...]  # plain, since a named tuple would cost a fiftieth of a cycle


def read_batch(starts: Transitions, options: Options, gamma: float, normalize: Normalize) -> Arrays:
    """In the order of ``ReplaySamples``."""
    if options.n_steps == 1:
        ends, discounts = starts, None
        rewards = starts.rewards() if normalize is None else _rewards(starts, normalize)
    else:
        ends, rewards, discounts = starts.windows(options.n_steps, gamma, normalize)
    obs, next_obs = starts.observations(ends)
    weights, indices, streams = starts.identities()
    extras = _extras(starts, ends, options.extras) if options.extras else {}
    one_step = _one_step(starts, options.extras, normalize) if options.one_step else None
    return (
        obs,
        starts.column(0),
        next_obs,
        ends.dones(),
        rewards,
        discounts,
        weights,
        indices,
        streams,
        extras,
        one_step,
    )


def read_sequences(ends: Transitions, length: int, extras: Collection[str], normalize: Normalize) -> Arrays:
    """In the order of ``SequenceSamples``."""
    steps, mask = ends.histories(length)
    obs, next_obs = steps.observations(steps)
    rows = obs, steps.column(0), next_obs, steps.dones(), _rewards(steps, normalize), _extras(steps, steps, extras)
    return *rows, mask, *ends.identities()


def _one_step(steps: Transitions, extras: Collection[str], normalize: Normalize) -> Arrays:
    return _rewards(steps, normalize), steps.observations(steps)[1], steps.dones(), _extras(steps, steps, extras)


def _rewards(steps: Transitions, normalize: Normalize) -> np.ndarray:
    return steps.rewards() if normalize is None else normalize(steps.rewards()).astype(np.float32)


def _extras(starts: Transitions, ends: Transitions, names: Collection[str]) -> dict[str, np.ndarray]:
    return {
        name: (ends if name.startswith("next_") else starts).column(number)
        for number, name in enumerate(names, start=1)
    }
