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

    ```python
    from sb3_per import SumTree

    tree = SumTree(4)
    tree[[0, 1, 3]] = [1.0, 2.0, 5.0]
    assert tree.total == 8.0
    assert tree.find([0.5, 2.5, 3.0]).tolist() == [0, 1, 3]
    ```

    :param capacity: the number of values
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = checks.integer("capacity", capacity, 1, checks.MAX_CAPACITY)
        self._tree = Tree(self._capacity)

    def __len__(self) -> int:
        return self._capacity

    def __getitem__(self, indices: ArrayLike | slice) -> Any:
        slots = self._slots(indices)
        values = self._tree.read(slots.reshape(-1))
        return values.reshape(slots.shape)[()]  # one index gives a number, and not an array

    def __setitem__(self, indices: ArrayLike | slice, values: ArrayLike) -> None:
        slots = self._slots(indices)
        array = checks.numeric_array("values", values)
        if array.ndim and array.shape != slots.shape:
            raise ValueError(
                f"values must be one number or have the shape of indices, {slots.shape}: got {array.shape}"
            )
        one_for_each_slot = np.full(slots.shape, array, np.float64)
        self._tree.write(slots.reshape(-1), one_for_each_slot.reshape(-1))

    @property
    def total(self) -> float:
        """The sum of all values."""
        return self._tree.total()

    def find(self, prefix_sums: ArrayLike) -> Any:
        """Return, for each sum, the first index at which the running total exceeds it. Its value is never 0.

        :param prefix_sums: numbers from 0 to ``total``
        """
        sums = np.array(checks.numeric_array("prefix_sums", prefix_sums), np.float64, order="C")
        indices = self._tree.find(sums.reshape(-1))
        return indices.reshape(sums.shape)[()]

    def _slots(self, indices: ArrayLike | slice) -> np.ndarray:
        """Return the indices as an int64 array of their own shape."""
        if isinstance(indices, slice):
            return np.arange(*indices.indices(self._capacity), dtype=np.int64)
        array = checks.numeric_array("indices", indices)
        return checks.column("indices", array.reshape(-1), np.int64).reshape(array.shape)

    def __getstate__(self) -> dict[str, np.ndarray]:
        return {"values": self[:]}

    def __setstate__(self, state: dict[str, np.ndarray]) -> None:
        SumTree.__init__(self, len(state["values"]))
        self[:] = state["values"]
