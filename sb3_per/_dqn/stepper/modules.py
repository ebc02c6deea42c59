"""Running modules without the Python that ``nn.Module`` puts between their kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from sb3_per._dqn.stepper import products
from sb3_per._networks.encoders import DataEfficientCNN
from sb3_per._networks.network import DuelingHead, DuelingQNetwork, HeadedQNetwork, RainbowQNetwork
from sb3_per._networks.noisy import NoisyLinear
from sb3_per._networks.policies import BranchingPolicy
from sb3_per._networks.recurrent import RecurrentPolicy

# torch's private tables of hooks on all modules. A table that this torch lacks counts as not empty.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}", True) for name in _HOOKS]
_GLOBAL_HOOKS += [not {*_HOOKS, "_modules", "_parameters"} <= vars(nn.Module()).keys()]

# The methods whose work a shortcut does instead of calling them.
_STOCK_METHODS = {
    *(HeadedQNetwork.last_layer, RainbowQNetwork.last_layer),
    *(BaseModel.extract_features, BaseModel.set_training_mode, QNetwork._predict, HeadedQNetwork._predict),
    *(DQN.predict, DQNPolicy.predict, DQNPolicy.obs_to_tensor, DQNPolicy._predict, DQNPolicy.set_training_mode),
    *(BranchingPolicy._predict, RecurrentPolicy.predict, HeadedQNetwork.extract_features),
}
_FUNCTION_OF = operator.attrgetter("__func__")
_TRAIN, _CALL = nn.Module.train, nn.Module.__call__


def are_stock(*methods: Any) -> bool:
    try:
        return _STOCK_METHODS.issuperset(map(_FUNCTION_OF, methods))
    except AttributeError:  # a plain function has taken a method's place
        return False


def call(module: nn.Module, inputs: Any) -> Any:
    """``module(inputs)``"""
    return module(inputs) if any(_GLOBAL_HOOKS) else _shortcut_of(module)(module, inputs)


def _shortcut_of(module: nn.Module) -> Callable[[Any, Any], Any]:
    kind, own = type(module), module.__dict__
    if (
        kind.__call__ is not _CALL
        or own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or "_compiled_call_impl" in own
    ):
        return kind.__call__
    return _SHORTCUTS.get(kind.forward, _CALL)


def has_hooks(module: nn.Module) -> bool:
    return any(_GLOBAL_HOOKS) or any(map(module.__dict__.get, _HOOKS))


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling it does no more than its class's ``forward``."""
    return not any(_GLOBAL_HOOKS) and _shortcut_of(module) is not type(module).__call__


def are_unhooked(*modules: nn.Module) -> bool:
    """The same, for modules of known classes that nobody has patched."""
    return not any(_GLOBAL_HOOKS) and _KNOWN_WAYS.issuperset(map(_shortcut_of, modules))


def is_unobserved(network: nn.Module) -> bool:
    is_ours = type(network) in (DuelingQNetwork, RainbowQNetwork) and not any(_GLOBAL_HOOKS)
    return is_ours and _shortcut_of(network) is _expected_values


def _in_sequence(layers: nn.Sequential, inputs: Any) -> Any:
    is_temporary = False  # whether nobody else holds `inputs`, so that it may be overwritten
    for layer in layers:
        shortcut = _shortcut_of(layer)
        inputs = inputs.relu_() if is_temporary and shortcut is _relu else shortcut(layer, inputs)
        is_temporary = shortcut is _linear or shortcut is _CONVOLVE
    return inputs


def _linear(layer: nn.Linear, inputs: th.Tensor) -> th.Tensor:
    held: Any = layer._parameters
    if type(layer) is nn.Linear and "weight" in held and "bias" in held:
        return products.linear(inputs, held["weight"], held["bias"])
    return layer.forward(inputs)


def _relu(layer: nn.ReLU, inputs: th.Tensor) -> th.Tensor:
    return layer.forward(inputs)


def scales_images(network: Any) -> bool:
    space = network.observation_space
    return network.normalize_images and type(space) is spaces.Box and len(space.shape) == 3 and is_image_space(space)


def _q_values(network: Any, obs: Any) -> th.Tensor:
    """``QNetwork.forward(network, obs)``"""
    if (
        type(obs) is not th.Tensor
        or type(network.observation_space) is not spaces.Box
        or not are_stock(network.extract_features)
    ):
        return QNetwork.forward(network, obs)
    features = call(child(network, "features_extractor"), _scaled(obs) if scales_images(network) else obs.float())
    return call(child(network, "q_net"), features)


def last_layer(network: HeadedQNetwork, obs: Any) -> th.Tensor:
    """``network.last_layer(obs)``"""
    is_as_in_sb3 = are_stock(network.last_layer) and not (network.is_recurrent or network.is_implicit)
    return _q_values(network, obs) if is_as_in_sb3 and network.is_plain() else network.last_layer(obs)


def _expected_values(network: HeadedQNetwork, obs: Any) -> th.Tensor:
    head = network.make_head()
    return head.values(head.shaped(last_layer(network, obs)))


def child(module: nn.Module, name: str) -> Any:
    try:
        return module.__dict__["_modules"][name]  # a module's own lookup is ten times slower
    except KeyError:
        return getattr(module, name)


def _scaled(images: th.Tensor) -> th.Tensor:
    if images.dtype is th.uint8 and images.is_cpu and not th.compiler.is_compiling():
        return th.from_numpy(np.divide(images.numpy(), 255, dtype=np.float32))  # one pass, where torch takes two
    return images.float() / 255.0


_CONVOLVE = nn.Conv2d.forward
_SHORTCUTS: dict[Any, Callable[[Any, Any], Any]] = {
    **{kind.forward: kind.forward for kind in (nn.Conv2d, nn.Flatten)},
    NoisyLinear.forward: lambda layer, inputs: layer._outputs(inputs, products.linear),
    nn.Linear.forward: _linear,
    nn.ReLU.forward: _relu,
    nn.Sequential.forward: _in_sequence,
    QNetwork.forward: _q_values,
    HeadedQNetwork.forward: _expected_values,
    FlattenExtractor.forward: lambda extractor, obs: call(child(extractor, "flatten"), obs),
    NatureCNN.forward: lambda extractor, obs: call(extractor.linear, call(extractor.cnn, obs)),
    DataEfficientCNN.forward: lambda extractor, obs: call(extractor.cnn, obs),
    DuelingHead.forward: lambda head, features: head._joined(
        call(head.value, features), call(head.advantage, features)
    ),
}
_KNOWN_WAYS = frozenset(_SHORTCUTS.values())


def set_training_mode(policy: DQNPolicy, mode: bool) -> None:
    """``policy.set_training_mode(mode)``"""
    network = child(policy, "q_net")
    if any(_GLOBAL_HOOKS) or not are_stock(policy.set_training_mode, network.set_training_mode):
        return policy.set_training_mode(mode)
    policy.__dict__["training"] = mode  # a module's own assignment is ten times slower
    modules = [network]
    for module in modules:
        if module is None:
            continue
        own = module.__dict__
        if type(module).train is _TRAIN and "train" not in own and "training" in own:
            own["training"] = mode
            modules += own["_modules"].values()
        else:
            module.train(mode)


def may_have_buffers(network: nn.Module) -> bool:
    """Asking ``network.buffers()`` takes ten times as long."""
    modules = [network]
    for module in modules:
        if module.__dict__.get("_buffers", True):
            return True
        modules += [child for child in module.__dict__["_modules"].values() if child is not None]
    return False
