"""A wide linear layer's products. torch takes MKL's, which on AMD's processors take twice as long as oneDNN's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch as th
from torch import nn

from sb3_per._dqn.stepper.purity import is_known
from sb3_per._dqn.stepper.substitutes import Method, Substitutes
from sb3_per._networks.noisy import NoisyLinear

LARGE_LAYER = 2**20  # weights
# A smaller layer gains from so many weights and multiplications.
LEAST_WEIGHTS = 2**16
LEAST_WORK = 2**22
_CAPABILITIES: Any = getattr(th.cpu, "get_capabilities", dict)()
_IS_AMD = "AMD" in _CAPABILITIES.get("cpu_name", "")
ARE_QUICKER = _IS_AMD and th.backends.mkldnn.is_available() and hasattr(th.ops.mkldnn, "_linear_pointwise")


class InOneDNN(Substitutes):
    def _find_methods(self, network: Any) -> Iterator[Method]:
        if type(network) in (nn.Linear, NoisyLinear) and network.weight.numel() >= LEAST_WEIGHTS and ARE_QUICKER:
            yield network, "forward", self._linear_layer
        for child in network.children() if is_known(network) else ():  # a user's module may be compiled
            yield from self._find_methods(child)

    def _linear(self, inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
        if th.compiler.is_compiling() or th.is_autocast_enabled("cpu") or th._C._are_functorch_transforms_active():
            return nn.functional.linear(inputs, weight, bias)
        is_usual = inputs.is_cpu and inputs.ndim == 2 and inputs.dtype is weight.dtype is th.float32
        if is_usual and bias is not None and len(inputs) * weight.numel() >= LEAST_WORK:
            return _Linear.apply(inputs, weight, bias)
        return nn.functional.linear(inputs, weight, bias)


def _times_transposed(left: th.Tensor, right: th.Tensor, bias: th.Tensor | None = None) -> th.Tensor:
    if th.is_grad_enabled():  # for a gradient of a gradient, which oneDNN's lacks
        return left @ right.T
    return th.ops.mkldnn._linear_pointwise(left.contiguous(), right, bias, "none", [], "")


class _Linear(th.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor) -> th.Tensor:
        context.save_for_backward(inputs, weight)
        if weight.numel() < LARGE_LAYER:
            return _times_transposed(inputs, weight, bias)
        return _times_transposed(weight, inputs.contiguous()).T.contiguous() + bias  # it rearranges the right factor

    @staticmethod
    def backward(context: Any, gradient: th.Tensor) -> tuple[th.Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        of_inputs = _times_transposed(gradient, weight.T) if context.needs_input_grad[0] else None
        return of_inputs, _times_transposed(gradient.T, inputs.contiguous().T), gradient.sum(dim=0)
