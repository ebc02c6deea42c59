"""Finds the TD error in a ``train()`` that knows nothing of priorities.

The batch's ``rewards`` are a marked tensor, and so is whatever is computed from them, including the target. Where the
target meets values that need gradients, in a subtraction or a loss, that is the TD error. Torch hands each operation
on a marked tensor to ``_call``, and ``_compare`` hands that meeting to ``weighting.py``.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import torch as th
from torch.nn import functional

from sb3_per._buffers.serving.axes import TorchFunction, axis_of_rows, functions_named, quantile_axes, reorders_rows
from sb3_per._buffers.serving.weighting import Comparison, Draw

_LOSSES = {functional.mse_loss, functional.smooth_l1_loss, functional.huber_loss, functional.l1_loss}
_SUBTRACTIONS = functions_named("sub", "subtract", "rsub", "__sub__", "__rsub__")
_SUMS = _SUBTRACTIONS | functions_named("add", "add_", "sub_", "__add__", "__radd__", "__iadd__", "__isub__")
_WAYS_TO_BOOTSTRAP = _SUMS | functions_named("addcmul", "addcmul_", "lerp", "where")
_RESHAPINGS = functions_named("squeeze", "unsqueeze", "flatten", "view", "reshape")
# These take only a shape or a type from their second tensor, so its mark does not pass on.
_ADAPTATIONS = functions_named("view_as", "reshape_as", "expand_as", "type_as", "to")
# These take no values from any tensor, so no mark passes on.
_CONSTRUCTORS = functions_named("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like")
_CONSTRUCTORS |= functions_named("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor")
# Torch's own list has the getters of a tensor's gradient and of a view's base.
_UNRELATED = _CONSTRUCTORS | th.overrides.get_default_nowrap_functions()


class Role(enum.IntEnum):
    """What a marked tensor is. Where two meet, the result has the greater role."""

    WEIGHTS = 0
    REWARDS = 1  # with nothing added to them, as for a network that predicts rewards
    TARGET = 2
    REORDERED = 3  # its rows may be in another order, so it is no target
    DIFFERENCE = 4  # between a target and values


class _Mark(NamedTuple):
    draw: Draw
    role: Role
    row_axis: int
    comparison: Comparison | None = None  # only a difference has one


class Marked(th.Tensor):
    """A tensor that was computed from a batch's rewards or weights, and still has a row for each of the batch's.

    Its pickles and deep copies are plain tensors.
    """

    mark: _Mark | None = None

    @classmethod
    def __torch_function__(
        cls,
        function: TorchFunction,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        call = _call_uncompiled if th.compiler.is_compiling() else _call_without_dispatch
        return call(function, args, kwargs or {})

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> th.Tensor:
        return copy.deepcopy(_plain(self), memo)


def marked_column(column: th.Tensor, draw: Draw, role: Role) -> th.Tensor:
    """Mark a field of a batch, whose rows lie along its first axis."""
    return _marked(column, _Mark(draw, role, row_axis=-column.ndim))


def _marked(tensor: th.Tensor, mark: _Mark) -> th.Tensor:
    """Return the tensor with this mark. One that is already marked is changed in place."""
    marked = tensor if isinstance(tensor, Marked) else tensor.as_subclass(Marked)
    marked.mark = mark
    return marked


def _mark_of(thing: object) -> _Mark | None:
    """Return the mark of an operand, unless it has none or its batch is over."""
    if isinstance(thing, Marked) and thing.mark is not None and thing.mark.draw.is_open:
        return thing.mark
    return None


def _plain(tensor: th.Tensor) -> th.Tensor:
    with th._C.DisableTorchFunctionSubclass():
        return tensor.detach()


# Passing a mark on


def _call_without_dispatch(function: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run ``_call`` so that its own operations do not come back to ``__torch_function__``."""
    with th._C.DisableTorchFunctionSubclass():
        return _call(function, args, kwargs)


# torch.compile cannot trace the hooks. The public form of this decorator would import the compiler at once.
_call_uncompiled = th._disable_dynamo(_call_without_dispatch)


def _call(function: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run one operation on marked tensors, and mark its result."""
    if function in _UNRELATED:
        return function(*args, **kwargs)
    arguments = args[:1] if function in _ADAPTATIONS else (*args, *kwargs.values())
    operands = _tensors_in(arguments)
    greatest = _greatest_mark(operands)
    if greatest is None:
        return function(*args, **kwargs)
    mark, source = greatest

    if mark.role is Role.DIFFERENCE:
        return _continue_difference(function(*args, **kwargs), function, mark, source, operands)
    may_compare = function in _LOSSES or function in _SUBTRACTIONS
    if may_compare and th.is_grad_enabled() and mark.draw.accepts(function):
        compared = _compare(function, args, kwargs)
        if compared is not None:
            return compared
    if function is th.Tensor.__setitem__:
        return _set_rows(*args)

    stride = source.stride(mark.row_axis)  # this comes first, since the function may reshape the source in place
    result = function(*args, **kwargs)
    if reorders_rows(function, args, kwargs, mark.row_axis):
        mark = mark._replace(role=Role.REORDERED)
    elif mark.role is Role.REWARDS and function in _WAYS_TO_BOOTSTRAP and _adds_other_rows(operands, mark.draw):
        mark = mark._replace(role=Role.TARGET)
    return _with_mark(result, mark, source, stride)


def _tensors_in(arguments: Sequence[object]) -> list[th.Tensor]:
    """Return the tensors among the arguments, and within their lists and tuples."""
    found = []
    for argument in arguments:
        if isinstance(argument, th.Tensor):
            found.append(argument)
        elif isinstance(argument, (list, tuple)):
            found += _tensors_in(argument)
    return found


def _greatest_mark(operands: list[th.Tensor]) -> tuple[_Mark, th.Tensor] | None:
    """Return the mark with the greatest role and its tensor, or ``None`` if there is none or two batches meet.

    This also notes when the weights meet a tensor that needs gradients: then the ``train()`` applies them itself.
    """
    greatest = None
    source = None
    for operand in operands:
        mark = _mark_of(operand)
        if mark is None:
            continue
        if greatest is not None and mark.draw is not greatest.draw:
            return None
        if mark.role is Role.WEIGHTS and th.is_grad_enabled() and any(other.requires_grad for other in operands):
            mark.draw.is_weighted_by_train = True
        if greatest is None or mark.role > greatest.role:
            greatest = mark
            source = operand
    if greatest is None or source is None:
        return None
    return greatest, source


def _adds_other_rows(operands: list[th.Tensor], draw: Draw) -> bool:
    """Return whether an unmarked operand has a value for each row, as next values do and a mean reward does not."""
    unmarked = [operand for operand in operands if _mark_of(operand) is None and operand.is_floating_point()]
    return any(draw.n_rows in operand.shape for operand in unmarked)


def _set_rows(tensor: th.Tensor, index: Any, values: th.Tensor | float) -> None:
    """Assign to part of a tensor. Rewards thereby become a target, as in ``target[goes_on] += next_values``."""
    tensor[index] = values
    mark = _mark_of(tensor)
    if mark is not None and mark.role is Role.REWARDS and isinstance(values, th.Tensor) and values.ndim > 0:
        _marked(tensor, mark._replace(role=Role.TARGET))


def _with_mark(result: object, mark: _Mark, source: th.Tensor, stride: int) -> object:
    """Mark each tensor of an operation's result that still has all the rows.

    A sum or a part of the rows stays plain. It is no target, and may outlive the batch, as in a running mean.
    """
    if isinstance(result, th.Tensor):
        axis = axis_of_rows(result, mark.draw.n_rows, source, mark.row_axis, stride)
        if axis is None:
            return result
        return _marked(result, _Mark(mark.draw, mark.role, axis, mark.comparison))
    if isinstance(result, (list, tuple)) and result and isinstance(result[0], th.Tensor):
        return type(result)([_with_mark(part, mark, source, stride) for part in result])
    return result


# Where the target meets the values


def _compare(function: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> th.Tensor | None:
    """Run a loss or a subtraction with weights. Return ``None`` if it does not compare a target with values."""
    place = _place_of_target(function, args[:2])
    if place is None:
        return None
    target = args[place]
    values = args[1 - place]
    draw, role, row_axis, _ = target.mark
    values_have_all_rows = values.ndim >= -row_axis and values.shape[row_axis] == draw.n_rows
    if not values_have_all_rows:
        return None
    is_loss = function in _LOSSES
    if draw.huber_threshold is not None and not is_loss:
        draw.has_bare_subtraction = True
        return None

    comparison = Comparison(
        difference=values.detach() - target.detach() if is_loss else None,  # a subtraction gives its own, below
        row_axis=row_axis,
        quantile_axes=() if target.numel() == draw.n_rows else quantile_axes(target, values, row_axis),
        is_bootstrapped=role is Role.TARGET,
    )
    draw.is_compared = True
    if comparison.is_bootstrapped:
        draw.habits.bootstraps = True

    weights = draw.weights
    if weights.ndim != -row_axis:
        axes_after_rows = (1,) * (-row_axis - 1)
        weights = weights.reshape(-1, *axes_after_rows)
    pair = []
    for operand in args[:2]:
        if operand.requires_grad:
            operand = draw.with_weighted_gradient(operand, comparison, weights, function)
        pair.append(operand)

    if is_loss and draw.is_td_error(comparison):
        return draw.loss(function, pair, kwargs, weights)
    result = function(*pair, *args[2:], **kwargs)
    if is_loss:
        return result
    comparison.difference = result.detach()
    return _marked(result, _Mark(draw, Role.DIFFERENCE, row_axis, comparison))


def _place_of_target(function: TorchFunction, pair: Sequence[Any]) -> int | None:
    """Return which of two operands is a target for the other: 0, 1, or ``None`` for neither."""
    if len(pair) < 2 or not (isinstance(pair[0], th.Tensor) and isinstance(pair[1], th.Tensor)):
        return None
    for place in (1, 0):  # torch's losses take the target second
        target = pair[place]
        values = pair[1 - place]
        mark = _mark_of(target)
        if mark is None or mark.role not in (Role.REWARDS, Role.TARGET) or not values.requires_grad:
            continue
        # A subtraction from a target that has gradients may still be making that target.
        if function in _LOSSES or not target.requires_grad:
            return place
    return None


def _continue_difference(
    result: Any, function: TorchFunction, mark: _Mark, source: th.Tensor, operands: list[th.Tensor]
) -> object:
    """Follow a difference through further sums, and return their result with its mark.

    In ``values - rewards - discounted``, the error is known only after the last term.
    """
    comparison = mark.comparison
    if comparison is None or comparison.difference is None:
        return result
    if function not in _SUMS and function not in _RESHAPINGS:
        return result
    if not result.requires_grad or result.numel() != source.numel():
        return result

    terms = [operand for operand in operands if operand is not source and operand.ndim > 0]
    if any(term.requires_grad for term in terms):  # so the subtraction was only a step in making a target
        comparison.difference = None
        mark = _Mark(mark.draw, Role.TARGET, mark.row_axis)
    elif terms:
        comparison.difference = result.detach().reshape(comparison.difference.shape)
        comparison.is_bootstrapped = True
        mark.draw.habits.bootstraps = True
    return _with_mark(result, mark, source, source.stride(mark.row_axis))
