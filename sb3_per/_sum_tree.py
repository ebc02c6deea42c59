"""The sum tree on its own."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_per._core import Tree
from sb3_per._util import checks


class SumTree:
    """Non-negative float64 values with a running total, searchable by prefix sum.

    Read and write with ``tree[indices]``. Values start at 0; among duplicate indices the last wins.

    :param capacity: the number of values
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = checks.integer("capacity", capacity, 1, checks.MAX_CAPACITY)
        self._tree = Tree(self._capacity)

    def __len__(self) -> int:
        return self._capacity

    def __getitem__(self, indices: ArrayLike | slice) -> Any:
        slots = self._slots(indices)
        return self._tree.read(slots.reshape(-1)).reshape(slots.shape)[()]

    def __setitem__(self, indices: ArrayLike | slice, values: ArrayLike) -> None:
        slots, array = self._slots(indices), checks.numeric_array("values", values)
        if array.ndim and array.shape != slots.shape:
            raise ValueError(
                f"values must be one number or have the shape of indices, {slots.shape}: got {array.shape}"
            )
        self._tree.write(slots.reshape(-1), np.full(slots.shape, array, np.float64).reshape(-1))

    @property
    def total(self) -> float:
        """The sum of all values."""
        return self._tree.total()

    def find(self, prefix_sums: ArrayLike) -> Any:
        """For each sum, the first index at which the running total exceeds it. Never one whose value is 0.

        :param prefix_sums: numbers from 0 to ``total``
        """
        sums = np.array(checks.numeric_array("prefix_sums", prefix_sums), np.float64, order="C")
        return self._tree.find(sums.reshape(-1)).reshape(sums.shape)[()]

    def _slots(self, indices: ArrayLike | slice) -> np.ndarray:
        if isinstance(indices, slice):
            return np.arange(*indices.indices(self._capacity), dtype=np.int64)
        array = checks.numeric_array("indices", indices)
        return checks.column("indices", array.reshape(-1), np.int64).reshape(array.shape)

    def __getstate__(self) -> dict[str, np.ndarray]:
        return {"values": self[:]}

    def __setstate__(self, state: dict[str, np.ndarray]) -> None:
        SumTree.__init__(self, len(state["values"]))
        self[:] = state["values"]
