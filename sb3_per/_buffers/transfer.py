"""A whole batch to another device in one copy, since each copy waits for the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th


def in_one_copy(batch: Any, device: th.device) -> Any:
    """The same tuples and dicts, with each of their tensors on the device."""
    parts: list[np.ndarray] = []
    _each_tensor(batch, lambda tensor: parts.append(tensor.numpy().ravel().view(np.uint8)))
    pieces = th.from_numpy(np.concatenate(parts)).to(device).split([len(part) for part in parts])
    # A view would keep the whole block alive, and autograd would take a change to one field for a change to all.
    copies = (piece.clone(memory_format=th.contiguous_format) for piece in pieces)
    return _each_tensor(batch, lambda tensor: next(copies).view(tensor.dtype).view(tensor.shape))


def _each_tensor(nest: Any, change: Callable[[th.Tensor], Any]) -> Any:
    if isinstance(nest, dict):
        return {name: _each_tensor(part, change) for name, part in nest.items()}
    if isinstance(nest, tuple):
        return tuple.__new__(type(nest), [_each_tensor(part, change) for part in nest])
    return change(nest) if isinstance(nest, th.Tensor) else nest
