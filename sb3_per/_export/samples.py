"""Made-up inputs, with which a file is captured and checked."""

from __future__ import annotations

import copy

import numpy as np
from gymnasium import spaces

from sb3_per._datasets.masks import KEY as MASK
from sb3_per._export.interface import STATE, Arrays, Interface, Observed

_FAR = 1e4  # A bound that is further out stands for none.
_REACH = 3.0  # how far samples go towards such a bound


def sample_inputs(interface: Interface, rows: int) -> Arrays:
    """Draw so many rows of each input, with a generator of their own."""
    generator = np.random.default_rng(0)
    inputs = {}
    for part in interface.observed:
        if interface.mask_format is not None and part.key == MASK:
            values = generator.integers(2, size=(rows, *(part.space.shape or ())))
        else:
            values = _observations(part, rows, generator)
        inputs[part.name] = values.astype(part.space.dtype)
    if interface.mask_format is not None and interface.takes_separate_mask:
        inputs[MASK] = generator.random((rows, interface.mask_format.n_actions)) < 0.5
    if interface.lstm_hidden_size:
        for name in STATE:
            inputs[name] = generator.uniform(-1, 1, (1, rows, interface.lstm_hidden_size)).astype(np.float32)
    return inputs


def _observations(part: Observed, rows: int, generator: np.random.Generator) -> np.ndarray:
    space = part.space
    if not isinstance(space, spaces.Box):
        space = copy.deepcopy(space)  # the model's own keeps its generator's state
        space.seed(int(generator.integers(2**31)))
        return np.array([space.sample() for _ in range(rows)])

    shape = (rows, *space.shape)
    if part.moments is not None:
        # The tails are heavy, so that some values are clipped.
        values = part.moments.mean + np.sqrt(part.moments.var) * generator.standard_t(3, shape)
        if np.issubdtype(space.dtype, np.floating):
            return values
        return values.clip(space.low, space.high).round()

    low = space.low.astype(np.float64)
    high = space.high.astype(np.float64)
    nearest_to_zero = np.clip(0, low, high)
    low = np.where(low < nearest_to_zero - _FAR, nearest_to_zero - _REACH, low)
    high = np.where(high > nearest_to_zero + _FAR, nearest_to_zero + _REACH, high)
    values = generator.uniform(low, high, shape)
    return values if np.issubdtype(space.dtype, np.floating) else values.round()
