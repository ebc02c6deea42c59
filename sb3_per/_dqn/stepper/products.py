"""A large linear layer's products. torch takes MKL's, which on AMD's processors are slower than oneDNN's."""

from __future__ import annotations

from typing import Any

import torch as th
from torch.nn import functional

LARGE_LAYER = 2**20  # weights

_CAPABILITIES: Any = getattr(th.cpu, "get_capabilities", dict)()
_IS_AMD = "AMD" in _CAPABILITIES.get("cpu_name", "")
_ONEDNN_LINEAR: Any = (
    _IS_AMD and th.backends.mkldnn.is_available() and getattr(th.ops.mkldnn, "_linear_pointwise", None)
)


def linear(inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
    """``functional.linear(inputs, weight, bias)``"""
    if weight.numel() < LARGE_LAYER or not _suits_onednn(inputs, weight):
        return functional.linear(inputs, weight, bias)
    products = _Product.apply(inputs, weight)
    return products if bias is None else products + bias


def _suits_onednn(inputs: th.Tensor, weight: th.Tensor) -> bool:
    return (
        bool(_ONEDNN_LINEAR and th.backends.mkldnn.enabled)
        and type(inputs) is th.Tensor
        and inputs.is_cpu
        and inputs.dtype is weight.dtype is th.float32
        and inputs.shape[1:] == weight.shape[1:]
        and len(inputs) > 0
        and not (th.compiler.is_compiling() or th.is_autocast_enabled("cpu"))
    )


def _times_transposed(left: th.Tensor, right: th.Tensor) -> th.Tensor:
    if th.is_grad_enabled():  # for a gradient of a gradient, which oneDNN's lacks
        return left @ right.T
    return _ONEDNN_LINEAR(left.contiguous(), right, None, "none", [], "")


class _Product(th.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: th.Tensor, weight: th.Tensor) -> th.Tensor:
        context.save_for_backward(inputs, weight)
        return _times_transposed(weight, inputs.contiguous()).T.contiguous()  # oneDNN rearranges the right factor

    @staticmethod
    def backward(context: Any, gradient: th.Tensor) -> tuple[th.Tensor | None, ...]:
        (inputs, weight), needs = context.saved_tensors, context.needs_input_grad
        of_inputs = _times_transposed(gradient, weight.T) if needs[0] else None
        return of_inputs, _times_transposed(gradient.T, inputs.contiguous().T) if needs[1] else None
