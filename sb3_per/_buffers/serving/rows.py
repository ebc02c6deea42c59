"""Where a batch's rows are in the tensors that are computed from it. Axes count from the end, as in broadcasting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch as th


def functions_named(*names: str) -> set[Any]:
    """Those of ``torch`` and of its tensors."""
    return {getattr(owner, name) for owner in (th, th.Tensor) for name in names if hasattr(owner, name)}


_REORDERINGS = functions_named("flip", "flipud", "roll", "index_select", "take")
_GATHERINGS = functions_named("gather")


def reorders_rows(function: Any, args: Sequence[Any], kwargs: dict[str, Any], axis: int) -> bool:
    """Weights and errors would then go to the wrong rows."""
    if function in _GATHERINGS:
        return (args[1] if len(args) > 1 else kwargs.get("dim")) in (axis, args[0].ndim + axis)
    if function is not th.Tensor.__getitem__:
        return function in _REORDERINGS
    first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    return not (first is None or first is Ellipsis or isinstance(first, (int, slice)))


def axis_of_rows(result: th.Tensor, n_rows: int, source: th.Tensor, source_axis: int, stride: int) -> int | None:
    """In a tensor computed from ``source``, whose rows were ``stride`` apart."""
    shape = tuple(result.shape)
    if shape.count(n_rows) < 2:
        return shape.index(n_rows) - len(shape) if n_rows in shape else None
    # There are as many critics or quantiles as rows.
    candidates = [axis for axis in range(-len(shape), 0) if shape[axis] == n_rows]
    if n_rows > 1 and result.data_ptr() == source.data_ptr():  # a view, whose rows lie as far apart as before
        alike = [axis for axis in candidates if result.stride(axis) == stride]
        candidates = alike or candidates
    return source_axis if source_axis in candidates and n_rows > 1 else candidates[0]


def quantile_axes(target: th.Tensor, values: th.Tensor, row_axis: int) -> tuple[int, ...]:
    """The two along which each of the target's quantiles meets each of the values', or none."""
    others = [axis for axis in range(-1, -max(target.ndim, values.ndim) - 1, -1) if axis != row_axis]
    of_target = [axis for axis in others if _varies(target, axis) and not _varies(values, axis)]
    of_values = [axis for axis in others if _varies(values, axis) and not _varies(target, axis)]
    return (*of_target[:1], *of_values[:1]) if of_target else ()


def _varies(tensor: th.Tensor, axis: int) -> bool:
    return tensor.ndim >= -axis and tensor.shape[axis] > 1 and tensor.stride(axis) != 0
