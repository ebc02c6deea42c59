"""Follows which axis holds a batch's rows, in the tensors that are computed from the batch.

Axes are negative numbers: they count from the end, as in broadcasting.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch as th

TorchFunction = Callable[..., Any]


def functions_named(*names: str) -> set[TorchFunction]:
    """Return the functions of ``torch`` and the methods of its tensors that have these names."""
    return {getattr(owner, name) for owner in (th, th.Tensor) for name in names if hasattr(owner, name)}


_REORDERINGS = functions_named("flip", "flipud", "roll", "index_select", "take")
_GATHERINGS = functions_named("gather")


def reorders_rows(function: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any], row_axis: int) -> bool:
    """Return whether a call may put the rows in another order. Weights and errors would then go to the wrong rows."""
    if function in _GATHERINGS:
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        return dim in (row_axis, args[0].ndim + row_axis)
    if function is th.Tensor.__getitem__:
        index = args[1]
        if isinstance(index, tuple) and index:
            index = index[0]
        keeps_order = index is None or index is Ellipsis or isinstance(index, (int, slice))
        return not keeps_order
    return function in _REORDERINGS


def axis_of_rows(result: th.Tensor, n_rows: int, source: th.Tensor, source_axis: int, stride: int) -> int | None:
    """Return the axis of ``result`` that holds the rows, or ``None`` if none is as long as the batch.

    :param source: the tensor that ``result`` was computed from
    :param source_axis: the axis of its rows
    :param stride: how far apart its rows lay before the computation
    """
    shape = tuple(result.shape)
    n_candidates = shape.count(n_rows)
    if n_candidates == 0:
        return None
    if n_candidates == 1 or n_rows == 1:
        return shape.index(n_rows) - len(shape)

    # There are as many critics or quantiles as rows.
    candidates = [axis for axis in range(-len(shape), 0) if shape[axis] == n_rows]
    if result.data_ptr() == source.data_ptr():  # this is a view, whose rows lie as far apart as before
        with_same_stride = [axis for axis in candidates if result.stride(axis) == stride]
        candidates = with_same_stride or candidates
    return source_axis if source_axis in candidates else candidates[0]


def quantile_axes(target: th.Tensor, values: th.Tensor, row_axis: int) -> tuple[int, ...]:
    """Return the axes along which each of the target's quantiles meets each of the values', or none without quantiles.

    In QR-DQN a target of shape ``(B, 1, N)`` meets values of shape ``(B, N, 1)``, so these are the last two.
    """
    n_axes = max(target.ndim, values.ndim)
    others = [axis for axis in reversed(range(-n_axes, 0)) if axis != row_axis]
    of_target = [axis for axis in others if _varies(target, axis) and not _varies(values, axis)]
    of_values = [axis for axis in others if _varies(values, axis) and not _varies(target, axis)]
    if not of_target:
        return ()
    return tuple(of_target[:1] + of_values[:1])


def _varies(tensor: th.Tensor, axis: int) -> bool:
    """Return whether a tensor has several values along an axis, and is not merely broadcast or expanded there."""
    return tensor.ndim >= -axis and tensor.shape[axis] > 1 and tensor.stride(axis) != 0
