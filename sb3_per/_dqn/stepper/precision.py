"""Mixed precision: while a gradient step lasts, the layers that gain by it multiply in bfloat16.

Each of them takes and gives float32, so the code around it, which may be the user's, need not know. torch's autocast
would also cast the small layers, where that is slower, and a small last one, whose rounding would reach the targets.
Weights are cast at each use, since SB3 and users' hooks can change them without a trace.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.dqn.policies import QNetwork
from torch import nn
from torch.nn import functional

from sb3_per._dqn.stepper import purity
from sb3_per._dqn.stepper.products import LARGE_LAYER, LEAST_WEIGHTS, LEAST_WORK
from sb3_per._dqn.stepper.substitutes import Method, Substitutes
from sb3_per._networks.encoders import DataEfficientCNN
from sb3_per._networks.noisy import NoisyLinear
from sb3_per._util.warn import warn


def has_fast_bfloat16(device: th.device) -> bool:
    if device.type == "cuda":
        return th.cuda.get_device_capability(device) >= (8, 0)
    # Without the instructions, torch emulates it slowly. A torch that lacks these private functions cannot tell.
    has_instructions = any(getattr(th.cpu, f"_is_{name}_supported", bool)() for name in ("avx512_bf16", "amx_tile"))
    is_possible = device.type == "cpu" and has_instructions and th.backends.mkldnn.is_available()
    return is_possible and th.ops.mkldnn._is_mkldnn_bf16_supported()


class MixedPrecision(Substitutes):
    def __init__(self, device: th.device) -> None:
        self._device = device
        self._is_fast = has_fast_bfloat16(device)
        if not self._is_fast:
            warn(
                f"torch finds no fast bfloat16 on {device}, so mixed_precision=True trains in float32. It needs a CPU "
                "with avx512_bf16 or AMX and torch 2.5 or later, or a GPU of compute capability 8 or higher."
            )

    def _find_methods(self, network: nn.Module) -> Iterator[Method]:
        if not self._is_fast:
            return
        sequences = [list(module) for module in network.modules() if isinstance(module, nn.Sequential)]
        hidden = {layer for layers in sequences for layer in layers[:-1] if self._device.type == "cpu"}
        for module in cast(Iterator[Any], network.modules()):
            forward = type(module).forward
            if forward in (nn.Linear.forward, NoisyLinear.forward):
                if module.weight.numel() >= (LEAST_WEIGHTS if module in hidden else LARGE_LAYER):
                    yield module, "forward", self._linear_layer
            elif forward is nn.Sequential.forward and any(map(_is_usual_convolution, module.children())):
                yield module, "forward", self._sequence
            elif isinstance(module, QNetwork) and _scales_images(module):
                yield module, "extract_features", self._features

    def _linear(self, inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
        is_worth_it = weight.numel() >= LARGE_LAYER or inputs.numel() * len(weight) >= LEAST_WORK
        if not (is_worth_it and inputs.dtype is th.float32):
            return functional.linear(inputs, weight, bias)
        products = functional.linear(inputs.bfloat16(), weight.bfloat16())
        return products.float() if bias is None else products + bias

    def _features(self, network: QNetwork, obs: th.Tensor, features_extractor: Any) -> th.Tensor:
        """A known CNN takes the bytes as they are, which bfloat16 holds exactly, and its first weights are scaled."""
        extractor = features_extractor
        is_known = type(extractor) in (NatureCNN, DataEfficientCNN) and purity.is_unobserved(extractor)
        if not is_known or purity.has_hooks(extractor.cnn) or not _is_worth_convolving(extractor.cnn[0], obs, th.uint8):
            return QNetwork.extract_features(network, obs, extractor)
        first, *others = extractor.cnn
        features = self._after(others, self._convolved(first, first.weight / 255, obs), are_ours=True)
        return extractor.linear(features) if type(extractor) is NatureCNN else features

    def _sequence(self, layers: nn.Sequential, input: Any) -> Any:
        return self._after(layers, input, are_ours=False)

    def _after(self, layers: Iterable[Any], features: Any, are_ours: bool) -> Any:
        """From one convolution to the next, the features are our own, in bfloat16."""
        for layer in layers:
            if _is_worth_convolving(layer, features, th.bfloat16 if are_ours else th.float32):
                features = self._convolved(layer, layer.weight, features)
                are_ours = True
            elif are_ours and type(layer) in (nn.ReLU, nn.Flatten) and purity.is_unobserved(layer):
                features = features.relu_() if type(layer) is nn.ReLU else layer.forward(features)
            else:
                features = layer(features.float() if are_ours else features)
                are_ours = False
        return features.float() if are_ours else features

    def _convolved(self, layer: Any, weight: th.Tensor, images: th.Tensor) -> th.Tensor:
        bias = None if layer.bias is None else layer.bias.bfloat16()
        return functional.conv2d(
            images.bfloat16(), weight.bfloat16(), bias, layer.stride, layer.padding, layer.dilation
        )


def _scales_images(network: QNetwork) -> bool:
    space = network.observation_space
    is_image = isinstance(space, spaces.Box) and is_image_space(space)
    return is_image and network.normalize_images


def _is_usual_convolution(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"


def _is_worth_convolving(layer: Any, images: th.Tensor, dtype: th.dtype) -> bool:
    if not (_is_usual_convolution(layer) and purity.is_unobserved(layer) and images.dtype is dtype):
        return False
    n_places = images.numel() // (layer.in_channels * layer.stride[0] * layer.stride[1])
    return dtype is th.bfloat16 or n_places * layer.weight.numel() >= LEAST_WORK
