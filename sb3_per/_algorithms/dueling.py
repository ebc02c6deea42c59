"""Dueling heads (Wang et al. 2016) for any of DQN's policies."""

from __future__ import annotations

import functools
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn


class DuelingHead(nn.Module):
    """Q = V + A - mean(A), with one stream of layers for each."""

    def __init__(self, network: QNetwork) -> None:
        super().__init__()
        self.advantage = network.q_net
        self.value = nn.Sequential(*create_mlp(network.features_dim, 1, network.net_arch, network.activation_fn))

    def forward(self, features: th.Tensor) -> th.Tensor:
        advantages = self.advantage(features)
        return self.value(features) + advantages - advantages.mean(dim=1, keepdim=True)


@functools.cache
def with_dueling_option(policy_class: type[DQNPolicy]) -> type[DQNPolicy]:
    """A subclass that takes ``dueling``. It is never saved: a model's file names the plain class."""

    class Policy(policy_class):  # type: ignore[valid-type,misc]
        def __init__(self, *args: Any, dueling: bool = True, **kwargs: Any) -> None:
            object.__setattr__(self, "dueling", dueling)  # the base constructor builds the networks
            super().__init__(*args, **kwargs)

        def make_q_net(self) -> QNetwork:
            network = super().make_q_net()
            if self.dueling:
                network.q_net = DuelingHead(network).to(self.device)
            return network

        def _get_constructor_parameters(self) -> dict[str, Any]:
            return {**super()._get_constructor_parameters(), "dueling": self.dueling}

    Policy.__name__ = Policy.__qualname__ = policy_class.__name__
    return Policy
