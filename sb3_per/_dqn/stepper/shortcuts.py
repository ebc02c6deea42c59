"""Shorter ways through torch and SB3 to the same numbers. benchmarks/training.py measures them.

With a small network, most of a step is Python between the kernels. Each shortcut checks on every call that nothing
would notice it: whatever has a hook, an override or a type that is not listed takes the plain way.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_per._core import interleaved
from sb3_per._dqn.stepper import acting, modules
from sb3_per._dqn.stepper.plain import Stepper, parameters_of
from sb3_per._networks.encoders import DataEfficientCNN

# What we use of torch's private things. Where one is missing, the plain way is taken.
_GLOBAL_OPTIMIZER_HOOKS = [
    getattr(sys.modules[th.optim.Optimizer.__module__], f"_global_optimizer_{when}_hooks", True)
    for when in ("pre", "post")
]
_FUSED_ADAM = getattr(th, "_fused_adam_", None)
_NORMS = getattr(th, "_foreach_norm", None)
_ADD_TO_EACH = getattr(th, "_foreach_add_", None)
_RUN_BACKWARD = getattr(getattr(th.autograd.Variable, "_execution_engine", None), "run_backward", None)

# torch wraps an optimiser's step for the profiler when the first one is made.
_ADAM_STEPS = (th.optim.Adam.step, getattr(th.optim.Adam.step, "__wrapped__", th.optim.Adam.step))
_ZERO_GRAD = th.optim.Optimizer.zero_grad
_ADAM_VARIANTS = ("amsgrad", "maximize", "weight_decay", "differentiable", "capturable")
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_PLAIN_ADAM: dict[str, Any] = {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
_ONE = th.ones((), dtype=th.float32, device="cpu")


class FastStepper(Stepper):
    values = staticmethod(modules.call)  # type: ignore[assignment]
    _last_layer = staticmethod(modules.last_layer)
    set_training_mode = staticmethod(modules.set_training_mode)
    is_unobserved = staticmethod(modules.is_unobserved)
    may_have_buffers = staticmethod(modules.may_have_buffers)

    def __init__(self) -> None:
        # glibc gives large blocks back, and faults them in again at the next step, until it has freed a larger one.
        np.empty(31 << 20, np.uint8)  # it does not adapt to 32 MiB or more

    def as_input(self, policy: DQNPolicy, predict: Any, obs: Any) -> th.Tensor | None:
        space, network = policy.observation_space, modules.child(policy, "q_net")
        skipped = () if predict is None else (predict, policy.predict, policy._predict, network._predict)
        if (
            type(obs) is np.ndarray
            and type(space) is spaces.Box
            and obs.shape[1:] == space.shape != ()
            and modules.are_stock(policy.obs_to_tensor, *skipped)
            and policy.optimizer.param_groups[0]["params"][0].is_cpu  # quicker to ask than policy.device
        ):
            return th.from_numpy(np.array(obs))  # a network may write to its input
        return None

    def best_actions(self, policy: DQNPolicy, obs: Any) -> np.ndarray | None:
        if policy.training:
            self.set_training_mode(policy, False)
        return acting.best_actions(modules.child(policy, "q_net"), obs)

    def arranged(self, obs: Any, network: nn.Module) -> Any:
        """The CPU convolves channel-last images fastest. A custom extractor may rely on the usual layout."""
        extractor = modules.child(network, "features_extractor")
        return _channels_last(obs) if type(extractor) in (NatureCNN, DataEfficientCNN) and obs.is_cpu else obs

    def _fuses_adam(self, device: th.device) -> bool:
        return device.type == "cuda" or (device.type == "cpu" and th.__version__ >= "2.4")

    def backward(self, loss: th.Tensor, optimizer: th.optim.Optimizer) -> None:
        if getattr(optimizer.zero_grad, "__func__", None) is _ZERO_GRAD:
            for parameter in parameters_of(optimizer):
                parameter.grad = None
        else:
            optimizer.zero_grad()
        if _RUN_BACKWARD and type(loss) is th.Tensor and loss.is_cpu and loss.dtype is _ONE.dtype and not loss.ndim:
            _RUN_BACKWARD((loss,), (_ONE,), False, False, (), allow_unreachable=True, accumulate_grad=True)
        else:
            loss.backward()

    def clip(self, optimizer: th.optim.Optimizer, max_norm: float) -> None:
        """On the CPU, gradients that are plainly short enough stay as they are."""
        parameters = parameters_of(optimizer)
        if _NORMS and parameters[0].is_cpu:
            gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
            if not gradients or math.hypot(*th.stack(_NORMS(gradients)).tolist()) + 1e-6 < 0.99 * max_norm:
                return
        nn.utils.clip_grad_norm_(parameters, max_norm, foreach=parameters[0].device.type in ("cpu", "cuda"))

    def step(self, optimizer: th.optim.Optimizer) -> None:
        """Fused Adam's kernel, called directly."""
        _match_layouts(optimizer)
        group = optimizer.param_groups[0]
        parameters = group["params"]
        gradients = [parameter.grad for parameter in parameters]
        states: list[Any] = [optimizer.state.get(parameter) for parameter in parameters]
        if not (
            _FUSED_ADAM
            and _ADD_TO_EACH
            and _is_plain_fused_adam(optimizer)
            and all(states)
            and all(each is not None and each.is_cpu and each.dtype is th.float32 for each in gradients)
        ):
            return super().step(optimizer)
        means, squares, counts = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        _ADD_TO_EACH(counts, [_ONE] * len(counts))
        settings = {"lr": group["lr"], "beta1": group["betas"][0], "beta2": group["betas"][1], "eps": group["eps"]}
        _FUSED_ADAM(parameters, gradients, means, squares, [], counts, **settings, **_PLAIN_ADAM)


def _channels_last(images: th.Tensor) -> th.Tensor:
    if images.dtype is th.uint8 and images.is_contiguous():
        return th.from_numpy(interleaved(images.numpy())).permute(0, 3, 1, 2)
    return images.contiguous(memory_format=th.channels_last)


def _match_layouts(optimizer: th.optim.Optimizer) -> None:
    """A fused kernel pairs numbers by their place in memory, and ``module.to`` can lay a weight out anew."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            if parameter.ndim < 2:
                continue
            strides, gradient = parameter.stride(), parameter.grad
            if gradient is not None and gradient.stride() != strides:
                parameter.grad = th.empty_like(parameter).copy_(gradient)
            state = optimizer.state.get(parameter, {})
            for name in _MOMENTS:
                if name in state and state[name].stride() != strides:
                    state[name] = th.empty_like(parameter).copy_(state[name])


def _is_plain_fused_adam(optimizer: th.optim.Optimizer) -> bool:
    own, group = vars(optimizer), optimizer.param_groups[0]
    return (
        type(optimizer) is th.optim.Adam
        and getattr(th.optim.Adam.step, "__wrapped__", None) in _ADAM_STEPS
        and group["fused"]
        and len(optimizer.param_groups) == 1
        and not any(map(group.get, _ADAM_VARIANTS))
        and not any(map(own.__contains__, ("step", "grad_scale", "found_inf")))
        and not own.get("_optimizer_step_pre_hooks", True)
        and not own.get("_optimizer_step_post_hooks", True)
        and not any(_GLOBAL_OPTIMIZER_HOOKS)
    )
