"""A large linear layer's products. torch takes MKL's, which on AMD's processors take twice as long as oneDNN's."""

from __future__ import annotations

from typing import Any

import torch as th

LARGE_LAYER = 2**20  # weights
_CAPABILITIES: Any = getattr(th.cpu, "get_capabilities", dict)()
_IS_AMD = "AMD" in _CAPABILITIES.get("cpu_name", "")
ARE_QUICKER = _IS_AMD and th.backends.mkldnn.is_available() and hasattr(th.ops.mkldnn, "_linear_pointwise")


class InOneDNN(th.overrides.TorchFunctionMode):
    """Within this context, such layers multiply with oneDNN."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is th.nn.functional.linear and len(args) == 3 and args[2] is not None and _suits(*args[:2]):
            return _Product.apply(args[0], args[1]) + args[2]
        return function(*args, **kwargs or {})


def _suits(inputs: th.Tensor, weight: th.Tensor) -> bool:
    is_usual = inputs.is_cpu and inputs.dtype is weight.dtype is th.float32 and inputs.shape[1:] == weight.shape[1:]
    is_transformed = th.is_autocast_enabled("cpu") or th._C._are_functorch_transforms_active()
    return weight.numel() >= LARGE_LAYER and is_usual and len(inputs) > 0 and not is_transformed


def _times_transposed(left: th.Tensor, right: th.Tensor) -> th.Tensor:
    if th.is_grad_enabled():  # for a gradient of a gradient, which oneDNN's lacks
        return left @ right.T
    return th.ops.mkldnn._linear_pointwise(left.contiguous(), right, None, "none", [], "")


class _Product(th.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: th.Tensor, weight: th.Tensor) -> th.Tensor:
        context.save_for_backward(inputs, weight)
        return _times_transposed(weight, inputs.contiguous()).T.contiguous()  # oneDNN rearranges the right factor

    @staticmethod
    def backward(context: Any, gradient: th.Tensor) -> tuple[th.Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        of_inputs = _times_transposed(gradient, weight.T) if context.needs_input_grad[0] else None
        return of_inputs, _times_transposed(gradient.T, inputs.contiguous().T)
