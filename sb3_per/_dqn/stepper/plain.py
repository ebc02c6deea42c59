"""The stepper's contract, as plain torch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

_ZERO_GRAD = th.optim.Optimizer.zero_grad


def parameters_of(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_usual_zero_grad(optimizer: th.optim.Optimizer) -> bool:
    return getattr(optimizer.zero_grad, "__func__", None) is _ZERO_GRAD


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """Describes a method that computes tensors from tensors, so that it can be recorded."""

    uses: tuple[str, ...]  # the attributes and methods of its owner on which it depends, besides a model's settings
    keep: Callable[[Any], Any]  # turns the method's result, which its next call may overwrite, into the caller's
    suits: Callable[[Any], bool] = bool  # whether an owner is fit for a recording, beyond those members
    has_gradients: bool = False  # whether it finds those of the first network


class Stepper:
    """All of a learner's work that has a quicker way goes through one of these."""

    def run(self, task: Task, method: Any, arguments: tuple, networks: tuple, settings: object = None) -> Any:
        """Call a method, whose result may also depend on the ``networks`` and on these other ``settings``."""
        return task.keep(method(*arguments))

    def set_training_mode(self, policy: DQNPolicy, mode: bool) -> None:
        policy.set_training_mode(mode)

    def may_skip_predict(self, policy: DQNPolicy, predict: Any) -> bool:
        """Whether SB3's ``predict`` would do no more than choose the network's best actions."""
        return False

    def as_batch(self, policy: DQNPolicy, obs: Any) -> tuple[Any, bool]:
        """The observations as a batch of tensors or arrays in the policy's layout, and whether they were a batch."""
        return policy.obs_to_tensor(obs)

    def arranged(self, obs: Any, network: nn.Module) -> Any:
        """The same observations, in the memory layout that suits the network."""
        return obs

    def products(self, networks: tuple[nn.Module, ...]) -> contextlib.AbstractContextManager[None]:
        """A context for the passes of a gradient step, in which large layers multiply as fast as they can."""
        return contextlib.nullcontext()

    def prepare(self, optimizer: th.optim.Optimizer, device: th.device) -> None:
        """Choose the kernel of an optimiser that the user did not configure, whatever its state's file says."""
        if type(optimizer) is th.optim.Adam:
            state = optimizer.state_dict()
            for group in state["param_groups"]:
                group["fused"] = self._fuses_adam(device) or None
            optimizer.load_state_dict(state)  # which puts the step counts where that kernel needs them

    def _fuses_adam(self, device: th.device) -> bool:
        return False

    def backward(self, loss: th.Tensor, optimizer: th.optim.Optimizer) -> None:
        optimizer.zero_grad()
        loss.backward()

    def clip(self, optimizer: th.optim.Optimizer, max_norm: float, norm: float) -> None:
        """Shorten the gradients to ``max_norm``. Their length is about ``norm``."""
        nn.utils.clip_grad_norm_(parameters_of(optimizer), max_norm)

    def step(self, optimizer: th.optim.Optimizer) -> None:
        optimizer.step()
