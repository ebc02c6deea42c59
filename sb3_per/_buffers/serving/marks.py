"""Finds the TD error in a ``train()`` that knows nothing of priorities.

The batch's ``rewards`` are a marked tensor, and so is whatever is computed from them, including the target. Where the
target meets values that need gradients, in a subtraction or a loss, that is the TD error.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch as th
from torch.nn import functional

from sb3_per._buffers.serving.draws import Comparison, Draw
from sb3_per._buffers.serving.rows import axis_of_rows, functions_named, quantile_axes, reorders_rows

_LOSSES = {functional.mse_loss, functional.smooth_l1_loss, functional.huber_loss, functional.l1_loss}
_SUBTRACTIONS = functions_named("sub", "subtract", "rsub", "__sub__", "__rsub__")
_SUMS = _SUBTRACTIONS | functions_named("add", "add_", "sub_", "__add__", "__radd__", "__iadd__", "__isub__")
_WAYS_TO_BOOTSTRAP = _SUMS | functions_named("addcmul", "addcmul_", "lerp", "where")
_RESHAPINGS = functions_named("squeeze", "unsqueeze", "flatten", "view", "reshape")
# These take no more than a shape or a type from a tensor: from their second, and from their first.
_ADAPTATIONS = functions_named("view_as", "reshape_as", "expand_as", "type_as", "to")
_CONSTRUCTORS = functions_named(
    *(f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn")),
    *(f"new_{kind}" for kind in ("zeros", "ones", "empty", "full", "tensor")),
)
_UNRELATED = _CONSTRUCTORS | th.overrides.get_default_nowrap_functions()  # a tensor's gradient, and a view's base


class Role(enum.IntEnum):
    """What a marked tensor was computed from. Where two meet, the result has the greater."""

    WEIGHTS = 0
    REWARDS = 1  # with nothing added to them, as for a network that predicts rewards
    TARGET = 2
    REORDERED = 3  # and so no target
    DIFFERENCE = 4  # between a target and values


class _Mark(NamedTuple):
    draw: Draw
    role: Role
    row_axis: int
    comparison: Comparison | None = None  # of a difference


class Marked(th.Tensor):
    """A tensor that was computed from a batch's rewards or weights, and still has a row for each of the batch's."""

    mark: _Mark | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        call = _call_uncompiled if th.compiler.is_compiling() else _call_unmarked
        return call(function, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> th.Tensor:
        return copy.deepcopy(_plain(self), memo)


def marked_column(column: th.Tensor, draw: Draw, role: Role) -> th.Tensor:
    """A field of a batch, with its rows along the first axis."""
    return _marked(column, _Mark(draw, role, -column.ndim))


def _plain(tensor: th.Tensor) -> th.Tensor:
    with th._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def _marked(tensor: th.Tensor, mark: _Mark) -> th.Tensor:
    marked = tensor if isinstance(tensor, Marked) else tensor.as_subclass(Marked)
    marked.mark = mark
    return marked


def _mark_of(thing: object) -> _Mark | None:
    mark = thing.mark if isinstance(thing, Marked) else None
    return mark if mark is not None and mark.draw.is_open else None


def _call_unmarked(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with th._C.DisableTorchFunctionSubclass():
        return _call(function, args, kwargs)


# torch.compile cannot trace the hooks. The public form of this decorator would import it at once.
_call_uncompiled = th._disable_dynamo(_call_unmarked)


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    operands = _tensors_in(args[:1] if function in _ADAPTATIONS else (*args, *kwargs.values()))
    found = None if function in _UNRELATED else _greatest_mark(operands)
    if found is None:
        return function(*args, **kwargs)
    mark, source = found
    draw = mark.draw
    if mark.role is Role.DIFFERENCE:
        return _continue_difference(function(*args, **kwargs), function, mark, source, operands)
    if (function in _LOSSES or function in _SUBTRACTIONS) and th.is_grad_enabled() and draw.accepts(function):
        compared = _compare(function, args, kwargs)
        if compared is not None:
            return compared

    if function is th.Tensor.__setitem__:
        return _set_rows(*args)
    stride = source.stride(mark.row_axis)  # first, since the function may reshape it in place
    result = function(*args, **kwargs)
    if reorders_rows(function, args, kwargs, mark.row_axis):
        mark = mark._replace(role=Role.REORDERED)
    elif mark.role is Role.REWARDS and function in _WAYS_TO_BOOTSTRAP and _adds_other_rows(operands, draw):
        mark = mark._replace(role=Role.TARGET)
    return _with_mark(result, mark, source, stride)


def _greatest_mark(operands: list[th.Tensor]) -> tuple[_Mark, th.Tensor] | None:
    """With its tensor. Those of two batches cancel. Weights that meet a gradient show that ``train()`` applies them."""
    found = None
    for operand in operands:
        mark = _mark_of(operand)
        if mark is None:
            continue
        if found is not None and mark.draw is not found[0].draw:
            return None
        if mark.role is Role.WEIGHTS and th.is_grad_enabled():
            mark.draw.is_weighted_by_train |= any(other.requires_grad for other in operands)
        if found is None or mark.role > found[0].role:
            found = mark, operand
    return found


def _tensors_in(arguments: Sequence[Any]) -> list[th.Tensor]:
    found = []
    for argument in arguments:
        if isinstance(argument, th.Tensor):
            found.append(argument)
        elif isinstance(argument, (list, tuple)):
            found += _tensors_in(argument)
    return found


def _adds_other_rows(operands: list[th.Tensor], draw: Draw) -> bool:
    """A mean that is taken off the rewards leaves them rewards."""
    others = [operand for operand in operands if _mark_of(operand) is None and operand.is_floating_point()]
    return any(draw.n_rows in operand.shape for operand in others)


def _set_rows(tensor: th.Tensor, index: Any, values: Any) -> None:
    """As in ``target[goes_on] += next_values``."""
    tensor[index] = values
    mark = _mark_of(tensor)
    if mark is not None and mark.role is Role.REWARDS and isinstance(values, th.Tensor) and values.ndim:
        _marked(tensor, mark._replace(role=Role.TARGET))


def _with_mark(result: Any, mark: _Mark, source: th.Tensor, stride: int) -> Any:
    """A sum or a part of the rows is no target, and may outlive the batch, as in a running mean."""
    if isinstance(result, th.Tensor):
        axis = axis_of_rows(result, mark.draw.n_rows, source, mark.row_axis, stride)
        return result if axis is None else _marked(result, _Mark(mark.draw, mark.role, axis, mark.comparison))
    if isinstance(result, (list, tuple)) and result and isinstance(result[0], th.Tensor):
        return type(result)([_with_mark(part, mark, source, stride) for part in result])
    return result


def _place_of_target(function: Any, pair: Sequence[Any]) -> int | None:
    """Which of two operands is a target for the other. With gradients, a subtraction may still be making the target."""
    if len(pair) < 2 or not all(isinstance(operand, th.Tensor) for operand in pair):
        return None
    places = []
    for place in (1, 0):
        mark = _mark_of(pair[place])
        if mark is not None and mark.role in (Role.REWARDS, Role.TARGET) and pair[1 - place].requires_grad:
            places.append(place)
    if function not in _LOSSES:
        places = [place for place in places if not pair[place].requires_grad]
    return places[0] if places else None


def _compare(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> th.Tensor | None:
    """The function's result, unless this is no comparison of a target with values."""
    place = _place_of_target(function, args[:2])
    if place is None:
        return None
    target = args[place]
    values = args[1 - place]
    draw, role, axis, _ = target.mark
    if values.ndim < -axis or values.shape[axis] != draw.n_rows:
        return None
    is_loss = function in _LOSSES
    if draw.huber_threshold is not None and not is_loss:
        draw.has_bare_subtraction = True
        return None

    comparison = Comparison(
        difference=values.detach() - target.detach() if is_loss else None,
        row_axis=axis,
        quantile_axes=() if target.numel() == draw.n_rows else quantile_axes(target, values, axis),
        is_bootstrapped=role is Role.TARGET,
    )
    draw.is_compared = True
    draw.habits.bootstraps |= comparison.is_bootstrapped
    weights = draw.weights if draw.weights.ndim == -axis else draw.weights.reshape(-1, *[1] * (-1 - axis))
    pair = [draw.watched(one, comparison, weights, function) if one.requires_grad else one for one in args[:2]]
    if is_loss and draw.counts(comparison):
        return _weighted_loss(function, pair, kwargs, draw, weights)
    result = function(*pair, *args[2:], **kwargs)
    if is_loss:
        return result
    comparison.difference = result.detach()
    return _marked(result, _Mark(draw, Role.DIFFERENCE, axis, comparison))


def _weighted_loss(
    function: Any, pair: list[th.Tensor], kwargs: dict[str, Any], draw: Draw, weights: th.Tensor
) -> th.Tensor:
    """Its gradient is weighted already. Its value is made to match, for the log."""
    if draw.huber_threshold is not None:
        function = functional.huber_loss
        kwargs = {"reduction": kwargs.get("reduction", "mean"), "delta": draw.huber_threshold}
    loss = function(*pair, **kwargs)
    if loss.ndim == 0 and not draw.is_weighted_by_train:
        with th.no_grad():
            by_row = function(*pair, **kwargs | {"reduction": "none"}) * weights
            loss.copy_(by_row.sum() if kwargs.get("reduction") == "sum" else by_row.mean())
    return loss


def _continue_difference(result: Any, function: Any, mark: _Mark, source: th.Tensor, operands: list[th.Tensor]) -> Any:
    """In ``values - rewards - discounted``, the error is known only after the last term."""
    comparison = mark.comparison
    if comparison is None or comparison.difference is None or not (function in _SUMS or function in _RESHAPINGS):
        return result
    if not result.requires_grad or result.numel() != source.numel():
        return result
    others = [operand for operand in operands if operand is not source and operand.ndim]
    if any(other.requires_grad for other in others):
        comparison.difference = None
        mark = _Mark(mark.draw, Role.TARGET, mark.row_axis)
    elif others:
        comparison.difference = result.detach().reshape(comparison.difference.shape)
        comparison.is_bootstrapped = True
        mark.draw.habits.bootstraps = True
    return _with_mark(result, mark, source, source.stride(mark.row_axis))
