"""A function's torch operations, kept with their tensors so that they can run again without Python or autograd.

Each operation writes to the memory that it wrote to the first time, so views need no replay. On a GPU the operations
become a CUDA graph.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Array = th.Tensor | np.ndarray
Call = Callable[[], object]

_LARGE_RESULT = 2**16  # bytes
_WITHOUT_AUTOGRAD = getattr(th._C, "_AutoDispatchBelowADInplaceOrView", contextlib.nullcontext)
_CAN_SWAP_MEMORY = hasattr(th.UntypedStorage, "_swap_data_ptr_")
_COPIES = ("clone", "_to_copy")
_CONSTANTS = ("arange", "full_like", "new_zeros", "ones_like", "scalar_tensor", "zeros", "zeros_like")


class NotRecordableError(Exception):
    pass


class Recording:
    """Raises ``NotRecordableError`` for a function that does more than compute new tensors on one device."""

    def __init__(self, function: Callable[..., Any], arguments: tuple, device: th.device, most_bytes: int) -> None:
        """The function gets copies of the tensors among its ``arguments``, and tensors for the arrays too."""
        given = arrays_in(arguments)
        arguments = tree_map_only(th.Tensor, th.clone, arguments)
        arguments = tree_map_only(np.ndarray, lambda array: th.tensor(np.array(array), device=device), arguments)
        with _Tape(device, most_bytes) as tape:
            result = function(*arguments)
        self.device = device
        self._result = _aliases(result)
        used = set(map(_address, _tensors_in((tape.operations, result))))
        self._writers = [
            (place, _writer(own, like=given[place]))
            for place, own in enumerate(_tensors_in(arguments))
            if _address(own) in used
        ]
        self._calls = [_quickest_call(*operation) for operation in tape.operations]
        # A graph holds only addresses. The calls must stay, since they keep that memory alive.
        self._steps = [_as_cuda_graph(self._calls, device)] if device.type == "cuda" else self._calls

    def replay(self, inputs: list[Array]) -> Any:
        """The function's result for other tensors and arrays of the same forms. The next replay overwrites it."""
        with _WITHOUT_AUTOGRAD():
            for place, write in self._writers:
                write(inputs[place])
            for step in self._steps:
                step()
        return self._result


def _writer(own: th.Tensor, like: Array) -> Callable[[Any], object]:
    if isinstance(like, th.Tensor):
        return own.copy_
    if own.is_cpu:
        return functools.partial(own.numpy().__setitem__, ...)
    return lambda array: own.copy_(th.from_numpy(np.array(array)))


class _Tape(TorchDispatchMode):
    """Notes each operation that computes something, with its arguments and its result."""

    def __init__(self, device: th.device, most_bytes: int) -> None:
        super().__init__()
        self.operations: list[tuple[Any, ...]] = []
        self._device = device
        self._bytes_left = most_bytes
        self._made: dict[int, th.UntypedStorage] = {}  # by address, and kept so that no address comes twice

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        only_reshapes = th.Tag.inplace_view in operator.tags
        writes = operator._schema.is_mutable and not only_reshapes
        if name == "lift_fresh" or (writes and not all(map(self._is_own, _tensors_in(kwargs.get("out", args[0]))))):
            raise NotRecordableError(f"{name} takes data from Python, or changes a tensor that outlives the call")
        result = operator(*args, **kwargs)
        if isinstance(result, float | bool):  # one_hot reads whole numbers, but only to check their range
            raise NotRecordableError(f"{name} gives data to Python")
        given = {_address(tensor) for tensor in _tensors_in((args, kwargs))}
        made = [tensor for tensor in _tensors_in(result) if _address(tensor) not in given]
        self._made |= {_address(tensor): tensor.untyped_storage() for tensor in made}
        self._bytes_left -= sum(tensor.nbytes for tensor in made)
        if self._bytes_left < 0 or any(tensor.device != self._device for tensor in made):
            raise NotRecordableError(f"{name} is on another device, or too large")
        if writes or (made and "empty" not in name):
            self.operations.append((operator, *_aliases((args, kwargs, None if writes else result))))
        return result

    def _is_own(self, tensor: th.Tensor) -> bool:
        return _address(tensor) in self._made


def _address(tensor: th.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def arrays_in(nested: Any) -> list[Array]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Array)]


def _tensors_in(nested: Any) -> list[th.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, th.Tensor)]


def _aliases(nested: Any) -> Any:
    """The same memory, unknown to autograd."""
    return tree_map_only(th.Tensor, th.Tensor.detach, nested)


def _quickest_call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Call:
    """Runs the operation once more, in the first of its forms that torch takes."""
    for call in _forms(operator, args, kwargs, result):
        try:
            call()
        except (TypeError, RuntimeError):
            continue
        return call
    raise NotRecordableError(f"{operator} cannot run again")


def _forms(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Call]:
    """``torch.addmm`` and its kin take half the time to call that ``torch.ops.aten`` takes."""
    name = operator.overloadpacket.__name__
    if result is None:  # it works in place
        if hasattr(th.Tensor, name):
            yield functools.partial(getattr(th.Tensor, name), *args, **kwargs)
        yield functools.partial(operator, *args, **kwargs)
        return
    if name in _COPIES:
        yield functools.partial(result.copy_, args[0])
    if name in _CONSTANTS:
        yield functools.partial(result.copy_, operator(*args, **kwargs))
    if name == "relu":  # which has no out=, and is made of this
        yield functools.partial(th.clamp_min, args[0], 0, out=result)
    for functions in (th._C._VariableFunctions, th._C._nn):
        if hasattr(functions, name):
            yield functools.partial(getattr(functions, name), *args, **kwargs, out=result)
    if hasattr(operator.overloadpacket, "grad_input"):
        yield functools.partial(operator.overloadpacket.grad_input._op, *args, **kwargs, grad_input=result)
    for function in (getattr(th._C._VariableFunctions, name, operator._op), operator._op):
        yield functools.partial(_move_result, functools.partial(function, *args, **kwargs), result)


def _move_result(call: Callable[[], Any], result: Any) -> None:
    """Run an operation that makes new tensors, and put their values where the recording expects them."""
    pairs = [(result, call())] if isinstance(result, th.Tensor) else zip(result, call(), strict=True)
    for kept, new in pairs:
        if kept is not None and not _swapped(kept, new):
            kept.copy_(new)


def taken_out(result: th.Tensor) -> th.Tensor:
    """A tensor of the caller's own, from a result that the next replay writes anew."""
    if result.nbytes <= _LARGE_RESULT:
        return result.clone()
    own = th.empty_like(result)
    return own if _swapped(result, own) else own.copy_(result)


def _swapped(one: th.Tensor, other: th.Tensor) -> bool:
    """Exchange the memory of two tensors and of all their views, if that is possible and quicker than a copy."""
    if not (_CAN_SWAP_MEMORY and one.nbytes > _LARGE_RESULT and one.is_cpu and one.stride() == other.stride()):
        return False
    storage: Any = one.untyped_storage()
    if not storage.nbytes() == one.nbytes == other.untyped_storage().nbytes():
        return False
    storage._swap_data_ptr_(other.untyped_storage())
    return True


def _as_cuda_graph(calls: list[Call], device: th.device) -> Call:
    graph = th.cuda.CUDAGraph()
    with th.cuda.device(device), th.cuda.graph(graph, stream=th.cuda.Stream(), capture_error_mode="thread_local"):
        for call in calls:
            call()
    return graph.replay
