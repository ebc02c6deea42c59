"""Finds the TD error in a ``train()`` that knows nothing of priorities, weights it, and feeds it back.

The batch's ``rewards`` are a marked tensor, and so is whatever is computed from them, including the target. Where the
target meets values that need gradients, in a subtraction or a loss, that is the TD error. Each row's loss depends on
its own values alone, so scaling their gradient weights it. With weights of 1, every bit stays as in the stock model.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch as th
from torch.nn import functional

_LOSSES = {functional.mse_loss, functional.smooth_l1_loss, functional.huber_loss, functional.l1_loss}
_SUBTRACTIONS = {th.sub, th.subtract, th.rsub, th.Tensor.sub, th.Tensor.subtract, th.Tensor.__sub__, th.Tensor.__rsub__}
_ADDITIONS = {th.add, th.Tensor.add, th.Tensor.add_, th.Tensor.sub_, th.Tensor.__add__, th.Tensor.__radd__}
_REORDERINGS = {
    getattr(owner, name) for owner in (th, th.Tensor) for name in ("flip", "flipud", "roll", "index_select", "take")
}


class Role(enum.IntEnum):
    """What a marked tensor was computed from. Where two meet, the result has the greater."""

    WEIGHTS = 0
    REWARDS = 1  # and nothing else, as for a network that predicts rewards
    TARGET = 2
    DIFFERENCE = 3  # between a target and values


@dataclasses.dataclass
class Comparison:
    """One meeting of a target with values."""

    difference: th.Tensor | None  # None if it turned out to be a step in making a target
    row_axis: int
    is_pairwise: bool  # whether each quantile meets each of the target's
    is_bootstrapped: bool

    def errors(self) -> th.Tensor:
        """Each row's largest absolute error."""
        assert self.difference is not None
        difference = self.difference.mean(dim=(-2, -1)) if self.is_pairwise else self.difference
        rows = difference.shape[self.row_axis]
        if difference.numel() == rows:
            return difference.abs().reshape(rows)
        return difference.abs().movedim(self.row_axis, 0).flatten(1).amax(dim=1)


@dataclasses.dataclass
class Habits:
    """What all of a model's batches have shown."""

    bootstraps: bool = False  # if so, the rewards alone are no target: some other network predicts them


@dataclasses.dataclass(eq=False)
class Draw:
    """One batch of a ``train()``, while that computes with it."""

    weights: th.Tensor
    huber_threshold: float | None  # with LAP
    habits: Habits
    feed_back: Callable[[th.Tensor], None]
    is_training: Callable[[], bool]
    is_open: bool = True
    is_left_alone: bool = False
    is_weighted_by_train: bool = False
    is_compared: bool = False
    has_bare_subtraction: bool = False  # which LAP cannot turn into Huber's loss
    function: Any = None  # that of the comparison whose errors came in first
    _learned: list[Comparison] = dataclasses.field(default_factory=list)
    _is_feed_queued: bool = False

    def marked(self, tensor: th.Tensor, role: Role) -> th.Tensor:
        return _marked(tensor, _Mark(self, role))

    def accepts(self, function: Any) -> bool:
        """Once the errors are in, only another critic's like comparison counts, and not an actor's loss."""
        return self.function is None or (function is self.function and self.is_training())

    def counts(self, comparison: Comparison) -> bool:
        if comparison.difference is None or self.is_left_alone:
            return False
        return comparison.is_bootstrapped or not self.habits.bootstraps

    def watched(self, values: th.Tensor, comparison: Comparison, weights: th.Tensor, function: Any) -> th.Tensor:
        """The same values, whose gradient will be weighted. A comparison that no gradient reaches has no effect."""

        def on_gradient(gradient: th.Tensor) -> th.Tensor:
            if not self.counts(comparison):
                return gradient
            self.function = function
            self._learned.append(comparison)
            if not self._is_feed_queued:
                self._is_feed_queued = True
                # This runs when the backward pass ends, and so before the optimiser's step.
                th.autograd.Variable._execution_engine.queue_callback(self._feed)
            return gradient if self.is_weighted_by_train else gradient * weights

        view = values.view_as(values)  # other losses may use the values too
        view.register_hook(on_gradient)
        return view

    def _feed(self) -> None:
        self._is_feed_queued = False
        errors = [comparison.errors() for comparison in self._learned if self.counts(comparison)]
        largest = errors[0] if len(errors) == 1 else th.stack(errors).amax(dim=0)
        # An infinite value marks a forbidden action, and teaches nothing.
        self.feed_back(largest.nan_to_num(nan=math.nan, posinf=0))


class _Mark(NamedTuple):
    draw: Draw
    role: Role
    comparison: Comparison | None = None  # of a difference


class Marked(th.Tensor):
    """A tensor that was computed from a batch's rewards or weights, and still has a row for each of the batch's."""

    mark: _Mark | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with th._C.DisableTorchFunctionSubclass():
            return _call(function, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> th.Tensor:
        return copy.deepcopy(_plain(self), memo)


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


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    operands = _tensors_in((*args, *kwargs.values()))
    marks = [mark for mark in map(_mark_of, operands) if mark is not None]
    if not marks or any(mark.draw is not marks[0].draw for mark in marks):
        return function(*args, **kwargs)
    draw = marks[0].draw
    roles = {mark.role for mark in marks}
    if Role.WEIGHTS in roles and th.is_grad_enabled() and any(operand.requires_grad for operand in operands):
        draw.is_weighted_by_train = True
    if Role.DIFFERENCE in roles:
        return _continue_difference(function, args, kwargs, operands)
    if (function in _LOSSES or function in _SUBTRACTIONS) and th.is_grad_enabled() and draw.accepts(function):
        compared = _compare(function, args, kwargs)
        if compared is not None:
            return compared
    result = function(*args, **kwargs)
    if _reorders_rows(function, args):
        return result
    role = max(roles)
    if role is Role.REWARDS and any(operand.ndim and _mark_of(operand) is None for operand in operands):
        role = Role.TARGET
    return _with_mark(result, _Mark(draw, role))


def _tensors_in(arguments: Sequence[Any]) -> list[th.Tensor]:
    found = []
    for argument in arguments:
        if isinstance(argument, th.Tensor):
            found.append(argument)
        elif isinstance(argument, (list, tuple)):
            found += _tensors_in(argument)
    return found


def _reorders_rows(function: Any, args: Sequence[Any]) -> bool:
    """Such a result loses its mark, since weights and errors would go to the wrong rows."""
    if function is not th.Tensor.__getitem__:
        return function in _REORDERINGS
    first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    return not (first is None or first is Ellipsis or isinstance(first, (int, slice)))


def _with_mark(result: Any, mark: _Mark) -> Any:
    """A sum or a part of the rows is no target, and may outlive the batch, as in a running mean."""
    if isinstance(result, th.Tensor):
        return _marked(result, mark) if len(mark.draw.weights) in result.shape else result
    if isinstance(result, (list, tuple)) and result and isinstance(result[0], th.Tensor):
        return type(result)([_with_mark(part, mark) for part in result])
    return result


def _place_of_target(function: Any, pair: Sequence[Any]) -> int | None:
    """Which of two operands is a target for the other. With gradients, a subtraction may still be making the target."""
    if len(pair) < 2 or not all(isinstance(operand, th.Tensor) for operand in pair):
        return None
    places = []
    for place in (1, 0):
        mark = _mark_of(pair[place])
        if mark is not None and mark.role is not Role.WEIGHTS and pair[1 - place].requires_grad:
            places.append(place)
    if function not in _LOSSES:
        places = [place for place in places if not pair[place].requires_grad]
    return places[0] if places else None


def _axis_of_rows(target: th.Tensor, values: th.Tensor, rows: int) -> int | None:
    """Counted from the end, as broadcasting does. An ensemble's members may come before it."""
    for axis in range(-target.ndim, 0):
        if target.shape[axis] == rows and (target.stride(axis) or rows == 1):
            return axis if values.ndim >= -axis and values.shape[axis] == rows else None
    return None


def _compare(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> th.Tensor | None:
    """The function's result, unless this is no comparison of a target with values."""
    place = _place_of_target(function, args[:2])
    if place is None:
        return None
    target = args[place]
    values = args[1 - place]
    draw, role, _ = target.mark
    axis = _axis_of_rows(target, values, len(draw.weights))
    if axis is None:
        return None
    is_loss = function in _LOSSES
    if draw.huber_threshold is not None and not is_loss:
        draw.has_bare_subtraction = True
        return None

    comparison = Comparison(
        difference=values.detach() - target.detach() if is_loss else None,
        row_axis=max(target.ndim, values.ndim) + axis,
        is_pairwise=axis <= -3 and any(target.shape[last] > values.shape[last] for last in (-2, -1)),
        is_bootstrapped=role is Role.TARGET,
    )
    draw.is_compared = True
    draw.habits.bootstraps |= comparison.is_bootstrapped
    weights = draw.weights.reshape(-1, *[1] * (-1 - axis))
    pair = [draw.watched(one, comparison, weights, function) if one.requires_grad else one for one in args[:2]]
    if not is_loss:
        difference = function(*pair, *args[2:], **kwargs)
        comparison.difference = difference.detach()
        return _marked(difference, _Mark(draw, Role.DIFFERENCE, comparison))
    if not draw.counts(comparison):
        return function(*pair, *args[2:], **kwargs)
    if draw.huber_threshold is not None:
        function = functional.huber_loss
        kwargs = {"reduction": kwargs.get("reduction", "mean"), "delta": draw.huber_threshold}
    loss = function(*pair, **kwargs)
    if loss.ndim == 0 and not draw.is_weighted_by_train:  # the gradient is weighted already; this is for the log
        with th.no_grad():
            by_row = function(*pair, **kwargs | {"reduction": "none"}) * weights
            loss.copy_(by_row.sum() if kwargs.get("reduction") == "sum" else by_row.mean())
    return loss


def _continue_difference(function: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: list[th.Tensor]) -> Any:
    """In ``values - rewards - discounted``, the error is known only after the last term."""
    result = function(*args, **kwargs)
    if not (function in _SUBTRACTIONS or function in _ADDITIONS) or len(operands) != 2 or not result.requires_grad:
        return result
    for own, other in (operands, operands[::-1]):
        mark = _mark_of(own)
        if mark is None or mark.comparison is None or other.ndim == 0 or result.shape != own.shape:
            continue
        if other.requires_grad:
            mark.comparison.difference = None
            return _marked(result, _Mark(mark.draw, Role.TARGET))
        mark.comparison.difference = result.detach()
        mark.comparison.is_bootstrapped = True
        mark.draw.habits.bootstraps = True
        return _marked(result, mark)
    return result
