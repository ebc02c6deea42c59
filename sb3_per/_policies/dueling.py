"""Dueling heads (Wang et al. 2016) for any of DQN's policies."""

from __future__ import annotations

import functools
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy, QNetwork
from torch import nn

from sb3_per._util.public import public


@public
class DuelingHead(nn.Module):
    """Q = V + A - mean(A), with one stream of layers for each."""

    def __init__(self, advantage: nn.Module, value: nn.Module) -> None:
        super().__init__()
        self.advantage, self.value = advantage, value

    def forward(self, features: th.Tensor) -> th.Tensor:
        return self._joined(self.value(features), self.advantage(features))

    def _joined(self, values: th.Tensor, advantages: th.Tensor) -> th.Tensor:
        if values.shape[1] > 1:  # one for each atom of a distribution
            values, advantages = values.unsqueeze(1), advantages.unflatten(1, (-1, values.shape[1]))
        return values + advantages - advantages.mean(dim=1, keepdim=True)


def layers_for(network: QNetwork, n_outputs: int) -> nn.Sequential:
    return nn.Sequential(*create_mlp(network.features_dim, n_outputs, network.net_arch, network.activation_fn))


@public
class DuelingQNetwork(QNetwork):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.q_net = DuelingHead(self.q_net, layers_for(self, 1))  # type: ignore[assignment]


class _DuelingOption(DQNPolicy):
    def __init__(self, *args: Any, dueling: bool = True, **kwargs: Any) -> None:
        object.__setattr__(self, "dueling", dueling)  # the base constructor builds the networks
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> QNetwork:
        network = super().make_q_net()
        if not self.dueling:
            return network
        if type(network) is not QNetwork:
            raise TypeError(f"dueling=True cannot add its heads to a custom network, {type(network).__name__}")
        return DuelingQNetwork(**network._get_constructor_parameters()).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "dueling": self.dueling}


@public
class DuelingMlpPolicy(_DuelingOption, DQNPolicy):
    """DQN's ``MlpPolicy`` with dueling heads. It takes the same arguments, and ``dueling=False`` to go without."""


@public
class DuelingCnnPolicy(_DuelingOption, CnnPolicy):
    """The same for DQN's ``CnnPolicy``."""


@public
class DuelingMultiInputPolicy(_DuelingOption, MultiInputPolicy):
    """The same for DQN's ``MultiInputPolicy``."""


_DUELING = {DQNPolicy: DuelingMlpPolicy, CnnPolicy: DuelingCnnPolicy, MultiInputPolicy: DuelingMultiInputPolicy}


@functools.cache
def with_dueling_option(policy_class: type[DQNPolicy]) -> type[DQNPolicy]:
    """A class that takes ``dueling``: one of those above, or a subclass made on the spot of a user's own policy."""
    if policy_class in _DUELING or issubclass(policy_class, _DuelingOption):
        return _DUELING.get(policy_class, policy_class)

    def reduce(self: DQNPolicy, protocol: int) -> Any:
        return _blank_policy, (policy_class,), object.__reduce_ex__(self, 2)[2]

    return type(policy_class.__name__, (_DuelingOption, policy_class), {"__reduce_ex__": reduce})


@public
def _blank_policy(policy_class: type[DQNPolicy]) -> DQNPolicy:
    return object.__new__(with_dueling_option(policy_class))
