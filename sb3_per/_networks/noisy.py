"""Linear layers with factorised Gaussian noise (Fortunato et al. 2018)."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch as th
from torch import nn
from torch.nn import functional

# The weights' noise is an outer product. For fewer rows, a second matrix product costs less than building it.
_ROWS_WORTH_NEW_WEIGHTS = 64
_NO_NOISE = contextlib.nullcontext()


class NoisyLinear(nn.Module):
    """A linear layer that has noise inside ``fresh_noise``, and none elsewhere.

    ``weight`` and ``bias`` are the means, under a plain layer's names.
    """

    def __init__(self, plain: nn.Linear, noise_std: float) -> None:
        super().__init__()
        self.weight = plain.weight  # torch starts it in the paper's range
        self.bias = plain.bias
        scale = noise_std / plain.in_features**0.5
        self.weight_std = nn.Parameter(th.full_like(plain.weight, scale))
        self.bias_std = nn.Parameter(th.full_like(plain.bias, scale))
        self.noise: tuple[th.Tensor, ...] | None = None  # of the outputs, and of the inputs

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return self._outputs(inputs, functional.linear)

    def _outputs(self, inputs: th.Tensor, linear: Callable[..., th.Tensor]) -> th.Tensor:
        if self.noise is None:
            return linear(inputs, self.weight, self.bias)
        of_outputs, of_inputs = self.noise
        if inputs.shape[:-1].numel() >= _ROWS_WORTH_NEW_WEIGHTS:
            weight = th.addcmul(self.weight, self.weight_std, th.outer(of_outputs, of_inputs))
            return linear(inputs, weight, th.addcmul(self.bias, self.bias_std, of_outputs))
        means = linear(inputs, self.weight, self.bias)
        return th.addcmul(means, linear(inputs * of_inputs, self.weight_std, self.bias_std), of_outputs)


def make_noisy(module: nn.Module, noise_std: float) -> list[NoisyLinear]:
    """Replace all of a module's linear layers with noisy ones, and return those."""
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, NoisyLinear(child, noise_std))
    return [layer for layer in module.modules() if isinstance(layer, NoisyLinear)]


def fresh_noise(layers: Sequence[NoisyLinear]) -> contextlib.AbstractContextManager[None]:
    """A context in which these layers have one new draw of noise."""
    return _fresh_noise(layers) if layers else _NO_NOISE


@contextlib.contextmanager
def _fresh_noise(layers: Sequence[NoisyLinear]) -> Iterator[None]:
    before = [(layer, layer.noise) for layer in layers]
    try:
        for layer, _ in before:
            normal = th.randn(sum(layer.weight.shape), dtype=layer.weight.dtype, device=layer.weight.device)
            vars(layer)["noise"] = normal.abs().sqrt_().copysign_(normal).split_with_sizes(layer.weight.shape)
        yield
    finally:
        for layer, noise in before:
            vars(layer)["noise"] = noise  # a module's own assignment is ten times slower
