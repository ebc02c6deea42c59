"""A small, plain MLP's choices, in NumPy, whose calls take a third of the time of torch's."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_per._dqn.stepper.modules import are_stock, are_unhooked, child

_MOST_WORK = 2**17  # multiplications in a layer; with more, NumPy would start threads of its own
_ZERO = np.zeros((), np.float32)
_PARTS = (QNetwork, FlattenExtractor, nn.Flatten, nn.Sequential)


def best_actions(network: Any, obs: Any) -> np.ndarray | None:
    """``network(obs).argmax(1)``, or None for any other network than SB3's default with ReLU."""
    if type(network) is not QNetwork or type(obs) is not th.Tensor or obs.ndim != 2 or not obs.is_cpu:
        return None
    extractor, layers = child(network, "features_extractor"), child(network, "q_net")
    parts = network, extractor, extractor._modules.get("flatten"), layers
    if not (
        tuple(map(type, parts)) == _PARTS
        and type(network.observation_space) is spaces.Box
        and are_stock(network.extract_features)
        and are_unhooked(*parts, *layers._modules.values())
    ):
        return None
    return _through_layers(layers, obs.numpy().astype(np.float32))


@np.errstate(all="ignore")  # as torch does
def _through_layers(layers: nn.Module, values: np.ndarray) -> np.ndarray | None:
    for layer in layers._modules.values():
        if type(layer) is nn.ReLU:
            np.maximum(values, _ZERO, out=values)
            continue
        if type(layer) is not nn.Linear:
            return None
        weight = layer._parameters.get("weight")
        bias = layer._parameters.get("bias")
        if not (type(weight) is nn.Parameter and type(bias) is nn.Parameter):
            return None
        if weight.dtype is not th.float32 or len(values) * weight.numel() > _MOST_WORK:
            return None
        values = values.dot(weight.numpy(force=True).T)
        values += bias.numpy(force=True)
    return values.argmax(1)
