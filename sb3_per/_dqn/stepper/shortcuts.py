"""Shorter ways through torch and SB3 to the same numbers, to rounding. benchmarks/training.py measures them.

With a small network, most of a step is Python between the kernels, which recordings leave out. Each shortcut checks on
every call that nothing would notice it: whatever has a hook, an override or an unknown type takes the plain way.
"""

from __future__ import annotations

import contextlib
import operator
import sys
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_per._core import interleaved
from sb3_per._dqn.stepper.plain import Stepper, Task, has_usual_zero_grad, parameters_of
from sb3_per._dqn.stepper.products import InOneDNN
from sb3_per._dqn.stepper.purity import is_library_code
from sb3_per._dqn.stepper.recorder import Recorder
from sb3_per._networks.encoders import DataEfficientCNN

# What we use of torch's private things. Where one is missing, the plain way is taken.
_GLOBAL_OPTIMIZER_HOOKS = [
    getattr(sys.modules[th.optim.Optimizer.__module__], f"_global_optimizer_{when}_hooks", True)
    for when in ("pre", "post")
]
_FUSED_ADAM = getattr(th, "_fused_adam_", None)
_ADD_TO_EACH = getattr(th, "_foreach_add_", None)
_RUN_BACKWARD = getattr(getattr(th.autograd.Variable, "_execution_engine", None), "run_backward", None)

# torch wraps an optimiser's step for the profiler when the first one is made.
_ADAM_STEPS = (th.optim.Adam.step, getattr(th.optim.Adam.step, "__wrapped__", th.optim.Adam.step))
_TRAIN = nn.Module.train
_ADAM_VARIANTS = ("amsgrad", "maximize", "weight_decay", "differentiable", "capturable")
_ADAM_STATE = operator.itemgetter("exp_avg", "exp_avg_sq", "step")
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_PLAIN_ADAM: dict[str, Any] = {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
_ONE = th.ones((), dtype=th.float32, device="cpu")


class FastStepper(Stepper):
    def __init__(self) -> None:
        self._recorders: dict[Task, Recorder] = {}
        self._products = InOneDNN()
        # glibc gives large blocks back, and faults them in again at the next step, until it has freed a larger one.
        np.empty(31 << 20, np.uint8)  # it does not adapt to 32 MiB or more

    def run(self, task: Task, method: Any, arguments: tuple, networks: tuple, settings: object = None) -> Any:
        if task not in self._recorders:
            self._recorders[task] = Recorder(task, type(method.__self__))
        return self._recorders[task].run(method, arguments, networks, settings)

    def set_training_mode(self, policy: DQNPolicy, mode: bool) -> None:
        """Writes each module's flag directly, since a module's own assignment is ten times slower."""
        network: Any = policy._modules.get("q_net")
        if network is None:  # torch.compile has wrapped the policy
            return policy.set_training_mode(mode)
        if not (is_library_code(policy.set_training_mode) and is_library_code(network.set_training_mode)):
            return policy.set_training_mode(mode)
        vars(policy)["training"] = mode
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

    def may_skip_predict(self, policy: DQNPolicy, predict: Any) -> bool:
        network: Any = policy._modules.get("q_net")
        if network is None:  # torch.compile has wrapped the policy
            return False
        return all(map(is_library_code, (predict, policy.predict, policy._predict, network._predict)))

    def as_batch(self, policy: DQNPolicy, obs: Any) -> tuple[Any, bool]:
        if _is_batch_of(policy.observation_space, obs) and is_library_code(policy.obs_to_tensor):
            return obs, True
        return policy.obs_to_tensor(obs)

    def arranged(self, obs: Any, network: nn.Module) -> Any:
        """The CPU convolves channel-last images fastest. A custom extractor may rely on the usual layout."""
        extractor = network._modules.get("features_extractor")
        return _channels_last(obs) if type(extractor) in (NatureCNN, DataEfficientCNN) and obs.is_cpu else obs

    def products(self, networks: tuple[nn.Module, ...]) -> contextlib.AbstractContextManager[None]:
        return self._products.of(networks)

    def _fuses_adam(self, device: th.device) -> bool:
        return device.type == "cuda" or (device.type == "cpu" and th.__version__ >= "2.4")

    def backward(self, loss: th.Tensor, optimizer: th.optim.Optimizer) -> None:
        if not has_usual_zero_grad(optimizer):
            return super().backward(loss, optimizer)
        for parameter in parameters_of(optimizer):
            parameter.grad = None
        if _RUN_BACKWARD and type(loss) is th.Tensor and loss.is_cpu and loss.dtype is _ONE.dtype and not loss.ndim:
            _RUN_BACKWARD((loss,), (_ONE,), False, False, (), allow_unreachable=True, accumulate_grad=True)
        else:
            loss.backward()

    def clip(self, optimizer: th.optim.Optimizer, max_norm: float, norm: float) -> None:
        """Gradients that are plainly short enough stay as they are."""
        if not norm + 1e-6 < 0.99 * max_norm:
            parameters = parameters_of(optimizer)
            nn.utils.clip_grad_norm_(parameters, max_norm, foreach=parameters[0].device.type in ("cpu", "cuda"))

    def step(self, optimizer: th.optim.Optimizer) -> None:
        """Calls fused Adam's kernel directly, if ``optimizer.step()`` would do no more."""
        _match_layouts(optimizer)
        group = optimizer.param_groups[0]
        parameters = group["params"]
        gradients = [parameter.grad for parameter in parameters]
        states: list[Any] = [optimizer.state.get(parameter) for parameter in parameters]
        are_usual = all(one is not None and one.is_cpu and one.dtype is th.float32 for one in gradients)
        if not (_FUSED_ADAM and _ADD_TO_EACH and are_usual and all(states) and _is_plain_fused_adam(optimizer)):
            return super().step(optimizer)
        means, squares, counts = zip(*map(_ADAM_STATE, states), strict=True)
        _ADD_TO_EACH(counts, [_ONE] * len(counts))
        beta1, beta2 = group["betas"]
        settings = {"lr": group["lr"], "beta1": beta1, "beta2": beta2, "eps": group["eps"]}
        _FUSED_ADAM(parameters, gradients, means, squares, [], counts, **settings, **_PLAIN_ADAM)


def _is_batch_of(space: Any, obs: Any) -> bool:
    if type(obs) is np.ndarray:
        return obs.ndim > 0 and obs.shape[1:] == space.shape
    if not (isinstance(obs, dict) and isinstance(space, spaces.Dict) and obs.keys() == space.spaces.keys()):
        return False
    return all(_is_batch_of(part, obs[key]) for key, part in space.spaces.items())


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
            strides = parameter.stride()
            gradient = parameter.grad
            if gradient is not None and gradient.stride() != strides:
                parameter.grad = th.empty_like(parameter).copy_(gradient)
            state = optimizer.state.get(parameter, {})
            for name in _MOMENTS:
                if name in state and state[name].stride() != strides:
                    state[name] = th.empty_like(parameter).copy_(state[name])


def _is_plain_fused_adam(optimizer: th.optim.Optimizer) -> bool:
    own = vars(optimizer)
    group = optimizer.param_groups[0]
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
