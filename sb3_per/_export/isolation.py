"""Keeps an export from changing the model."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import nn
from torch.overrides import TorchFunctionMode

from sb3_per._networks.weights import uncompiled

_CPU = th.device("cpu")


def _on_cpu(tensor: th.Tensor) -> th.Tensor:
    return tensor.detach().to(_CPU, copy=True).contiguous()


class _CopyingToCPU(TorchFunctionMode):
    """Makes ``deepcopy`` put tensors on the CPU. It also takes those with a gradient's history, such as gSDE's."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is th.Tensor.__deepcopy__:
            return _on_cpu(args[0])
        return func(*args, **(kwargs or {}))


def policy_on_cpu(model: OffPolicyAlgorithm) -> BasePolicy:
    """Copy the model's policy for an exporter: on the CPU, in evaluation mode, not compiled, and with no optimiser."""
    modules = list(model.policy.modules())
    # deepcopy takes these in place of the objects with those ids. A hook may be a method of the model.
    replacements: dict[int, object] = {id(model): model}
    for parameter in model.policy.parameters():
        replacements[id(parameter)] = nn.Parameter(_on_cpu(parameter), requires_grad=False)
    for module in modules:
        for value in vars(module).values():
            if isinstance(value, th.optim.Optimizer):
                replacements[id(value)] = None
            elif isinstance(value, th.device):
                replacements[id(value)] = _CPU

    with _CopyingToCPU():
        for module in reversed(modules):  # the innermost first
            if uncompiled(module) is not module:
                replacements[id(module)] = copy.deepcopy(uncompiled(module), replacements)
        policy = copy.deepcopy(model.policy, replacements)
    policy.set_training_mode(False)
    return policy


@contextlib.contextmanager
def restored_afterwards(model: OffPolicyAlgorithm) -> Iterator[None]:
    """Undo what ``predict`` leaves behind, such as the layers' modes and an LSTM's last state, and all random draws."""
    owners = [model, *model.policy.modules()]
    attributes = [dict(vars(owner)) for owner in owners]
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = th.get_rng_state()
    try:
        yield
    finally:
        for owner, before in zip(owners, attributes, strict=True):
            for added in vars(owner).keys() - before.keys():
                del vars(owner)[added]
            vars(owner).update(before)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        th.set_rng_state(torch_state)
