"""Shorter ways through torch and SB3 to the very same numbers. benchmarks/training.py measures them.

With a small network, most of a step is Python between the kernels. Each function here checks on every call that nothing
would notice its shortcut: whatever has a hook, an override or a type that is not listed takes the usual way.
"""

from __future__ import annotations

import math
import sys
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
from torch.nn import functional

from sb3_per._buffers.batches import ReplaySamples
from sb3_per._core import interleaved
from sb3_per._policies.dueling import DuelingHead
from sb3_per._policies.images import DataEfficientCNN
from sb3_per._policies.noisy import NoisyLinear

# What we use of torch's private things. Where one is missing, the usual way is always taken.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_ALL_MODULES_ARE_WATCHED = [getattr(nn.modules.module, f"_global{name}", True) for name in _HOOKS]
_ALL_MODULES_ARE_WATCHED += [not {*_HOOKS, "_modules", "_parameters"} <= vars(nn.Module()).keys()]
_ALL_OPTIMIZERS_ARE_WATCHED = [
    getattr(sys.modules[th.optim.Optimizer.__module__], f"_global_optimizer_{when}_hooks", True)
    for when in ("pre", "post")
]
_FUSED_ADAM = getattr(th, "_fused_adam_", None)
_NORMS = getattr(th, "_foreach_norm", None)
_ADD_TO_EACH = getattr(th, "_foreach_add_", None)
_RUN_BACKWARD = getattr(getattr(th.autograd.Variable, "_execution_engine", None), "run_backward", None)

# The methods whose work is done here instead of by calling them.
_KNOWN_METHODS = {
    *(BaseModel.extract_features, BaseModel.set_training_mode, QNetwork._predict, DQN.predict),
    *(DQNPolicy.predict, DQNPolicy.obs_to_tensor, DQNPolicy._predict, DQNPolicy.set_training_mode),
}
_TRAIN, _CALL = nn.Module.train, nn.Module.__call__
# torch wraps an optimiser's step for the profiler when the first one is made.
_ADAM_STEPS = (th.optim.Adam.step, getattr(th.optim.Adam.step, "__wrapped__", th.optim.Adam.step))
_ADAM_VARIANTS = ("amsgrad", "maximize", "weight_decay", "differentiable", "capturable")
_ONE = th.ones((), dtype=th.float32, device="cpu")


def _are_known(*methods: Any) -> bool:
    return all(getattr(method, "__func__", None) in _KNOWN_METHODS for method in methods)


# Forward passes


def call(module: nn.Module, inputs: Any) -> Any:
    """``module(inputs)``"""
    return module(inputs) if any(_ALL_MODULES_ARE_WATCHED) else _shortcut_of(module)(module, inputs)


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


def _in_sequence(layers: nn.Sequential, inputs: Any) -> Any:
    is_unseen = False  # whether nobody else holds `inputs`, so that it may be overwritten
    for layer in layers:
        shortcut = _shortcut_of(layer)
        inputs = inputs.relu_() if is_unseen and shortcut is _relu else shortcut(layer, inputs)
        is_unseen = shortcut is _linear or shortcut is _CONVOLVE
    return inputs


def _linear(layer: nn.Linear, inputs: th.Tensor) -> th.Tensor:
    held: Any = layer._parameters
    if type(layer) is nn.Linear and "weight" in held and "bias" in held:
        return functional.linear(inputs, held["weight"], held["bias"])
    return layer.forward(inputs)


def _relu(layer: nn.ReLU, inputs: th.Tensor) -> th.Tensor:
    return layer.forward(inputs)


def q_values(network: Any, obs: Any) -> th.Tensor:
    """``QNetwork.forward(network, obs)``"""
    space = network.observation_space
    if type(obs) is not th.Tensor or type(space) is not spaces.Box or not _are_known(network.extract_features):
        return QNetwork.forward(network, obs)
    is_image = network.normalize_images and len(space.shape) == 3 and is_image_space(space)
    features = call(_child(network, "features_extractor"), _scaled(obs) if is_image else obs.float())
    return call(_child(network, "q_net"), features)


def _child(module: nn.Module, name: str) -> Any:
    child = module.__dict__.get("_modules", {}).get(name)  # a module's own lookup is ten times slower
    return getattr(module, name) if child is None else child


def _scaled(images: th.Tensor) -> th.Tensor:
    if images.dtype is th.uint8 and images.is_cpu and not th.jit.is_tracing() and not th.compiler.is_compiling():
        return th.from_numpy(np.divide(images.numpy(), 255, dtype=np.float32))  # one pass, where torch takes two
    return images.float() / 255.0


_CONVOLVE = nn.Conv2d.forward
_SHORTCUTS: dict[Any, Callable[[Any, Any], Any]] = {
    **{kind.forward: kind.forward for kind in (nn.Conv2d, nn.Flatten, NoisyLinear)},
    nn.Linear.forward: _linear,
    nn.ReLU.forward: _relu,
    nn.Sequential.forward: _in_sequence,
    QNetwork.forward: q_values,
    FlattenExtractor.forward: lambda extractor, obs: call(_child(extractor, "flatten"), obs),
    NatureCNN.forward: lambda extractor, obs: call(extractor.linear, call(extractor.cnn, obs)),
    DataEfficientCNN.forward: lambda extractor, obs: call(extractor.cnn, obs),
    DuelingHead.forward: lambda head, features: head._joined(
        call(head.value, features), call(head.advantage, features)
    ),
}


# Acting


def needs_no_conversion(policy: DQNPolicy, predict: Any, obs: Any) -> bool:
    """Whether ``predict`` is SB3's own, and ``obs`` a batch that it would hand to the network as it is."""
    space = policy.observation_space
    return (
        type(obs) is np.ndarray
        and type(space) is spaces.Box
        and obs.shape[1:] == space.shape != ()
        and _are_known(predict, policy.predict, policy.obs_to_tensor, policy._predict)
    )


def best_actions(policy: DQNPolicy, obs: np.ndarray, deterministic: bool, device: th.device) -> np.ndarray:
    """``policy.predict(obs, deterministic=deterministic)[0]``, for what ``needs_no_conversion``."""
    set_training_mode(policy, False)
    network, tensor = _child(policy, "q_net"), th.from_numpy(np.array(obs))  # a network may write to its input
    with th.no_grad():
        if device.type == "cpu" and _are_known(network._predict):
            return call(network, tensor).argmax(1).numpy()
        return network._predict(tensor.to(device), deterministic=deterministic).numpy(force=True)


def set_training_mode(policy: DQNPolicy, mode: bool) -> None:
    """``policy.set_training_mode(mode)``"""
    network = _child(policy, "q_net")
    if any(_ALL_MODULES_ARE_WATCHED) or not _are_known(policy.set_training_mode, network.set_training_mode):
        return policy.set_training_mode(mode)
    policy.__dict__["training"] = mode  # a module's own assignment is ten times slower
    modules = [network]
    for module in modules:
        own = module.__dict__
        if type(module).train is _TRAIN and "train" not in own and "training" in own:
            own["training"] = mode
            if own["_modules"]:
                modules += [child for child in own["_modules"].values() if child is not None]
        else:
            module.train(mode)


# Memory


def keep_freed_memory() -> None:
    """glibc gives large blocks back, and faults them in again at the next step, until it has freed a larger one."""
    np.empty(31 << 20, np.uint8)  # it does not adapt to 32 MiB or more


def channels_last(batch: ReplaySamples, extractor: nn.Module | None) -> ReplaySamples:
    """The same images in the memory layout in which the CPU convolves fastest.

    The weights keep theirs, so saved models stay plain. A custom network may rely on the usual layout.
    """
    if type(extractor) not in (NatureCNN, DataEfficientCNN) or not batch.observations.is_cpu:
        return batch
    return batch._replace(
        observations=_interleaved(batch.observations), next_observations=_interleaved(batch.next_observations)
    )


def _interleaved(images: th.Tensor) -> th.Tensor:
    if images.dtype is th.uint8 and images.is_contiguous():
        return th.from_numpy(interleaved(images.numpy())).permute(0, 3, 1, 2)
    return images.contiguous(memory_format=th.channels_last)


# The gradient, and the step along it


def backward(loss: th.Tensor) -> None:
    """``loss.backward()``"""
    if _RUN_BACKWARD and type(loss) is th.Tensor and loss.is_cpu and loss.dtype is _ONE.dtype and not loss.ndim:
        _RUN_BACKWARD((loss,), (_ONE,), False, False, (), allow_unreachable=True, accumulate_grad=True)
    else:
        loss.backward()


def clip_gradients(parameters: list[th.Tensor], max_norm: float) -> None:
    """``clip_grad_norm_``, which on the CPU leaves gradients that are plainly short enough as they are."""
    if _NORMS and parameters[0].is_cpu:
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        if not gradients or math.hypot(*th.stack(_NORMS(gradients)).tolist()) + 1e-6 < 0.99 * max_norm:
            return
    nn.utils.clip_grad_norm_(parameters, max_norm, foreach=parameters[0].device.type in ("cpu", "cuda"))


def fuse_where_possible(optimizer: th.optim.Optimizer, device: th.device) -> None:
    """Run Adam as one kernel where torch has that, whatever the file that its state came from says."""
    if type(optimizer) is th.optim.Adam:
        state = optimizer.state_dict()
        for group in state["param_groups"]:
            group["fused"] = device.type == "cuda" or (device.type == "cpu" and th.__version__ >= "2.4") or None
        optimizer.load_state_dict(state)  # which puts the step counts where that kernel needs them


def step(optimizer: th.optim.Optimizer) -> None:
    """``optimizer.step()``"""
    own, group = vars(optimizer), optimizer.param_groups[0]
    parameters = group["params"]
    gradients = [parameter.grad for parameter in parameters]
    states: list[Any] = [optimizer.state.get(parameter) for parameter in parameters]
    if (
        type(optimizer) is not th.optim.Adam
        or getattr(th.optim.Adam.step, "__wrapped__", None) not in _ADAM_STEPS
        or not (_FUSED_ADAM and _ADD_TO_EACH and group["fused"] and len(optimizer.param_groups) == 1)
        or any(map(group.get, _ADAM_VARIANTS))
        or any(map(own.__contains__, ("step", "grad_scale", "found_inf")))
        or own.get("_optimizer_step_pre_hooks", True)
        or own.get("_optimizer_step_post_hooks", True)
        or any(_ALL_OPTIMIZERS_ARE_WATCHED)
        or not all(states)
        or not all(each is not None and each.is_cpu and each.dtype is th.float32 for each in gradients)
    ):
        optimizer.step()
        return
    means, squares, counts = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
    _ADD_TO_EACH(counts, [_ONE] * len(counts))
    (beta1, beta2), plain = group["betas"], {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
    _FUSED_ADAM(
        parameters,
        gradients,
        means,
        squares,
        [],
        counts,
        lr=group["lr"],
        beta1=beta1,
        beta2=beta2,
        eps=group["eps"],
        **plain,
    )
