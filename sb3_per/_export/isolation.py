"""Keeps an export from changing the model."""

from __future__ import annotations

import collections
import contextlib
import copy
import random
from collections.abc import Callable, Iterator, MutableSequence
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
    # deepcopy takes these in place of the objects with those ids. A hook may be a method of the model.
    replacements: dict[int, object] = {id(model): model}
    for parameter in model.policy.parameters():
        replacements[id(parameter)] = nn.Parameter(_on_cpu(parameter), requires_grad=False)

    with _CopyingToCPU():
        for module in reversed(list(model.policy.modules())):  # the innermost first
            if uncompiled(module) is module:
                _replace_attributes(module, replacements)
            else:
                replacements[id(module)] = copy.deepcopy(uncompiled(module), replacements)
        policy = copy.deepcopy(model.policy, replacements)
    policy.set_training_mode(False)
    return policy


def _replace_attributes(module: nn.Module, replacements: dict[int, object]) -> None:
    """Add a replacement for each of the module's attributes that should not or cannot be copied."""
    for value in vars(module).values():
        if isinstance(value, th.optim.Optimizer):
            replacements[id(value)] = None
        elif isinstance(value, th.device):
            replacements[id(value)] = _CPU
        else:
            try:
                copy.deepcopy(value, dict(replacements))
            except (TypeError, RuntimeError):  # a lock or an open file, as in a logger: the copy shares it
                replacements[id(value)] = value


@contextlib.contextmanager
def restored_afterwards(model: OffPolicyAlgorithm) -> Iterator[None]:
    """Undo what ``predict`` leaves behind: the layers' modes, an LSTM's state, a subclass's notes, random draws."""
    with contextlib.ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(np.random.set_state, np.random.get_state())
        restoring.callback(th.set_rng_state, th.get_rng_state())
        for buffer in model.policy.buffers():
            restoring.callback(_restore_tensor, buffer, buffer.clone())
        for owner in (model, *model.policy.modules()):
            for value in (vars(owner), *vars(owner).values()):
                if isinstance(value, dict):
                    restoring.callback(_restore_dict, value, dict(value))
                elif isinstance(value, (list, collections.deque)):
                    restoring.callback(_restore_sequence, value, list(value))
        yield


def _restore_tensor(tensor: th.Tensor, before: th.Tensor) -> None:
    if not th.equal(tensor, before):
        tensor.detach().copy_(before)


def _restore_dict(entries: dict[Any, Any], before: dict[Any, Any]) -> None:
    for added in entries.keys() - before.keys():
        del entries[added]
    for key, value in before.items():
        entries[key] = value


def _restore_sequence(items: MutableSequence[object], before: list[object]) -> None:
    items.clear()
    items.extend(before)
