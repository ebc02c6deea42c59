"""Sends a whole batch to another device in one copy, since each copy waits for the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_per._buffers.batches import Batch


def in_one_copy(batch: Batch, device: th.device) -> Batch:
    """Return the same tuples and dicts, with each of their tensors on the device."""
    bytes_of_each: list[np.ndarray] = []

    def collect(tensor: th.Tensor) -> None:
        bytes_of_each.append(tensor.numpy().ravel().view(np.uint8))

    _map_tensors(batch, collect)
    block = th.from_numpy(np.concatenate(bytes_of_each)).to(device)
    pieces = iter(block.split([len(part) for part in bytes_of_each]))

    def rebuild(original: th.Tensor) -> th.Tensor:
        # A view would keep the whole block alive, and autograd would take a change to one field for a change to all.
        piece = next(pieces).clone(memory_format=th.contiguous_format)
        return piece.view(original.dtype).view(original.shape)

    return _map_tensors(batch, rebuild)


def _map_tensors(nest: object, change: Callable[[th.Tensor], object]) -> Any:
    """Return a copy of nested dicts and named tuples, in which each tensor is replaced by ``change(tensor)``."""
    if isinstance(nest, dict):
        return {name: _map_tensors(part, change) for name, part in nest.items()}
    if isinstance(nest, tuple):
        return tuple.__new__(type(nest), [_map_tensors(part, change) for part in nest])
    if isinstance(nest, th.Tensor):
        return change(nest)
    return nest
