"""Observations and actions as a network's inputs, whatever their units."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_per._store.layout import range_of, subspaces

MOST_INPUTS = 4_096
_CATEGORICAL = (spaces.Discrete, spaces.MultiDiscrete)
_LINEAR_RANGE = 3.0  # in standard deviations. Beyond it, outliers are drawn in.


class Encoded(NamedTuple):
    """``N`` rows of inputs. The one-hot part is spelt out only for the rows that are taken."""

    numbers: th.Tensor  # (N, columns), standardised
    hot_columns: th.Tensor  # (N, entries): where the one-hot part is not zero
    hot_values: th.Tensor  # (entries,): what each entry adds there
    n_categories: int

    def take(self, rows: th.Tensor) -> th.Tensor:
        """Return ``(*rows.shape, inputs)``, with the one-hot part first."""
        if not self.n_categories:
            return self.numbers[rows]
        inputs = self.numbers.new_zeros(*rows.shape, self.n_categories + self.numbers.shape[1])
        inputs[..., self.n_categories :] = self.numbers[rows]
        return inputs.scatter_add_(-1, self.hot_columns[rows], self.hot_values.expand(*rows.shape, -1))

    def beside(self, other: Encoded) -> Encoded:
        """Return the inputs of both."""
        return Encoded(
            numbers=th.hstack([self.numbers, other.numbers]),
            hot_columns=th.hstack([self.hot_columns, self.n_categories + other.hot_columns]),
            hot_values=th.hstack([self.hot_values, other.hot_values]),
            n_categories=self.n_categories + other.n_categories,
        )

    def less(self, other: Encoded) -> Encoded:
        """Return the difference from inputs of the same encoder."""
        return Encoded(
            numbers=self.numbers - other.numbers,
            hot_columns=th.hstack([self.hot_columns, other.hot_columns]),
            hot_values=th.hstack([self.hot_values, -other.hot_values]),
            n_categories=self.n_categories,
        )


class Encoder:
    """Standardises each column by the log's values. A categorical one also gets a one-hot code.

    The number stays beside its code, since choices are often amounts, such as the size of an order.
    """

    def __init__(self, parts: Sequence[spaces.Space], logged: Sequence[np.ndarray]) -> None:
        self._parts = parts
        columns = _side_by_side(logged)
        is_known = np.isfinite(columns)
        self._has_gaps = ~is_known.all(axis=0)
        self._centres = np.zeros(columns.shape[1])
        self._spreads = np.ones(columns.shape[1])
        for number in np.flatnonzero(is_known.any(axis=0)):
            values = columns[is_known[:, number], number]
            low, self._centres[number], high = np.quantile(values, [0.05, 0.5, 0.95])
            # For a normal distribution this is the standard deviation, but outliers do not move it.
            self._spreads[number] = (high - low) / 3.3 or values.std() or 1.0

    def encode(self, arrays: Sequence[np.ndarray]) -> Encoded:
        columns = _side_by_side(arrays)
        is_known = np.isfinite(columns)
        scores = np.where(is_known, columns - self._centres, 0) / self._spreads
        numbers = np.hstack([_LINEAR_RANGE * np.arcsinh(scores / _LINEAR_RANGE), ~is_known[:, self._has_gaps]])
        hot_columns = [np.empty((len(columns), 0), np.int64)]
        n_categories = 0
        for space, array in zip(self._parts, arrays, strict=True):
            if isinstance(space, _CATEGORICAL):
                sizes = sizes_of(space)
                hot_columns.append(n_categories + sizes.cumsum() - sizes + choices_in(array, space))
                n_categories += int(sizes.sum())
        places = th.from_numpy(np.hstack(hot_columns))
        return Encoded(as_floats(numbers), places, as_floats(np.ones(places.shape[1])), n_categories)


def _side_by_side(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.hstack([array.reshape(len(array), -1) for array in arrays], dtype=np.float64)


def as_floats(array: np.ndarray) -> th.Tensor:
    return th.from_numpy(array.astype(np.float32))


def sizes_of(space: spaces.Space) -> np.ndarray:
    """Return the number of choices in each column of a discrete space."""
    low, high = range_of(space)
    return np.broadcast_to(high - low + 1, space.shape or ()).ravel().astype(np.int64)


def choices_in(values: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Return the values of a discrete space as ``(N, columns)``, counted from 0."""
    low, _ = range_of(space)
    return values.reshape(len(values), -1).astype(np.int64) - np.ravel(low)


def check_can_encode(name: str, space: spaces.Space) -> None:
    parts = subspaces(space).values()
    if any(is_image_space(part) for part in parts):
        raise ValueError(
            "estimate_return cannot learn from images. Judge a policy whose observations are features of them, "
            "or play it in its env"
        )
    count = sum(sizes_of(part).sum() if isinstance(part, _CATEGORICAL) else np.prod(part.shape or ()) for part in parts)
    if count > MOST_INPUTS:
        raise ValueError(
            f"estimate_return takes {name} of at most {MOST_INPUTS:,} numbers or categories, and these have "
            f"{int(count):,}. Describe them by fewer features, or play the policy in its env"
        )
