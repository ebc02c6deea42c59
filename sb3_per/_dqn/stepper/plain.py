"""The stepper's contract, as plain torch."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_per._networks.heads import SCALAR, Head


def parameters_of(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Stepper:
    """Every forward pass, backward pass and step of a learner goes through one of these."""

    def values(self, network: nn.Module, obs: Any) -> th.Tensor:
        """``(B, n_actions)`` expected returns."""
        return network(obs)

    def best_actions(self, policy: DQNPolicy, obs: Any) -> np.ndarray | None:
        """The actions with the highest ``values``, if there is a quicker way to them."""
        return None

    def outputs(self, network: nn.Module, obs: Any, head: Head) -> th.Tensor:
        """What ``head`` reads. Plain Q-values come from calling the network, which may be the user's own."""
        if head.drawn_fractions is not None:
            return cast(Any, network).last_layer(obs, head.drawn_fractions)
        return self.values(network, obs) if head is SCALAR else head.shaped(self._last_layer(network, obs))

    def _last_layer(self, network: Any, obs: Any) -> th.Tensor:
        return network.last_layer(obs)

    def set_training_mode(self, policy: DQNPolicy, mode: bool) -> None:
        policy.set_training_mode(mode)

    def may_have_buffers(self, network: nn.Module) -> bool:
        return True

    def is_unobserved(self, network: nn.Module) -> bool:
        """Whether only our own code sees what the network is called with."""
        return False

    def as_input(self, policy: DQNPolicy, predict: Any, obs: Any) -> th.Tensor | None:
        """``obs`` as a tensor, if nothing would notice that SB3's ``predict`` is passed over, or that is None."""
        return None

    def arranged(self, obs: Any, network: nn.Module) -> Any:
        """The same observations, in the memory layout that suits the network."""
        return obs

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

    def clip(self, optimizer: th.optim.Optimizer, max_norm: float) -> None:
        nn.utils.clip_grad_norm_(parameters_of(optimizer), max_norm)

    def step(self, optimizer: th.optim.Optimizer) -> None:
        optimizer.step()
