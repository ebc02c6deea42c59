"""Our one Q-network: SB3's encoder and layers, with a head, and optionally an LSTM, dueling streams and noise."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_per._networks.branches import branches_with
from sb3_per._networks.heads import SCALAR, CategoricalHead, Head, ImplicitHead, QuantileHead
from sb3_per._networks.noisy import NoisyLinear, fresh_noise, make_noisy
from sb3_per._store.layout import subspaces
from sb3_per._util.patching import temporarily

_DEFAULT_PARTS = {
    **{"n_atoms": 1, "v_min": 0.0, "v_max": 0.0, "noisy": False, "noise_std": 0.0, "dueling": True},
    **{"distribution": "categorical", "branch_sizes": None, "lstm_hidden_size": 0},
}
_N_COSINES = 64

State = tuple[th.Tensor, th.Tensor]  # the LSTM's h and c, each (1, B, lstm_hidden_size)


def starts_of(space: spaces.Space) -> dict[Any, list[int]]:
    """Of the discrete observations that are not counted from 0. The key is ``None`` if there is only one."""
    starts = {key: np.ravel(getattr(part, "start", 0)) for key, part in subspaces(space).items()}
    return {key: start.tolist() for key, start in starts.items() if start.any()}


class DuelingHead(nn.Module):
    """Q = V + A - mean(A), with one stream of layers for each (Wang et al. 2016). Each branch has its own mean."""

    branch_sizes: tuple[int, ...] | None = None  # for one branch

    def __init__(self, advantage: nn.Module, value: nn.Module, branch_sizes: tuple[int, ...] | None = None) -> None:
        super().__init__()
        self.advantage, self.value, self.branch_sizes = advantage, value, branch_sizes

    def forward(self, features: th.Tensor) -> th.Tensor:
        return self._joined(self.value(features), self.advantage(features))

    def _joined(self, values: th.Tensor, advantages: th.Tensor) -> th.Tensor:
        if values.shape[1] > 1:  # one for each of the head's numbers
            values, advantages = values.unsqueeze(1), advantages.unflatten(1, (-1, values.shape[1]))
        if self.branch_sizes is None:
            return values + advantages - advantages.mean(dim=1, keepdim=True)
        branches = branches_with(self.branch_sizes)
        return values + advantages - branches.spread(branches.reduce(th.mean, advantages))


class FractionEmbedding(nn.Module):
    """Gives each row's features once for each fraction, times an embedding of it. ``layers`` come before that."""

    def __init__(self, layers: nn.Module, width: int) -> None:
        super().__init__()
        self.layers, self.linear = layers, nn.Linear(_N_COSINES, width)

    def forward(self, features: th.Tensor, fractions: th.Tensor) -> th.Tensor:
        """``(B, size, width)``, from ``(B, size)`` fractions or ``(size,)`` for all rows."""
        cosines = (fractions.unsqueeze(-1) * (th.pi * th.arange(_N_COSINES, device=fractions.device))).cos_()
        return self.layers(features).unsqueeze(1) * self.linear(cosines).relu_()


class HeadedQNetwork(QNetwork):
    """Called, it gives expected values, as any ``QNetwork`` does. ``parts`` has its own keywords.

    Its ``action_space`` is ``Discrete``, with a value for each choice of each of the policy's decisions.
    """

    # Networks that a release pickled lack some of these.
    parts: dict[str, Any] = _DEFAULT_PARTS
    noisy_layers: Sequence[NoisyLinear] = ()
    is_recurrent = has_quantiles = is_implicit = False
    support: th.Tensor  # the atoms, or the fixed fractions
    _recall: Callable[[PyTorchObs], th.Tensor] | None = None
    _starts: dict[Any, list[int]] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        parts = self.parts = {name: kwargs.pop(name, default) for name, default in _DEFAULT_PARTS.items()}
        super().__init__(*args, **kwargs)
        self._starts = starts_of(self.observation_space)
        self.n_atoms = size = parts["n_atoms"]
        self.is_recurrent, self.is_implicit = parts["lstm_hidden_size"] > 0, parts["distribution"] == "implicit"
        atoms, fractions = th.linspace(parts["v_min"], parts["v_max"], size), (th.arange(size) + 0.5) / size
        self.has_quantiles = parts["distribution"] != "categorical"
        self.register_buffer("support", fractions if self.has_quantiles else atoms, persistent=False)

        width, hidden, size = int(self.features_dim), self.net_arch, self.make_head().size
        if self.is_recurrent:
            self.lstm, width = nn.LSTM(width, parts["lstm_hidden_size"]), parts["lstm_hidden_size"]
            # With torch's biases, a gradient halves at each step back. These cells start out keeping 2 to 55 steps.
            self.lstm.get_parameter("bias_hh_l0").detach()[width : 2 * width] += th.linspace(0, 4, width)
        if self.is_implicit:  # the fractions enter before the last hidden layer, but never meet raw observations
            is_raw = not (self.is_recurrent or list(self.features_extractor.parameters()))
            earlier = hidden[: max(len(hidden) - 1, is_raw)]
            self.embedding = FractionEmbedding(self._layers(width, 0, earlier), [width, *earlier][-1])
            width, hidden, size = [width, *earlier][-1], hidden[len(earlier) :], 1
        if size > 1 or self.is_recurrent or self.is_implicit:
            self.q_net = self._layers(width, int(self.action_space.n) * size, hidden)
        if parts["dueling"]:
            self.q_net = DuelingHead(self.q_net, self._layers(width, size, hidden), parts["branch_sizes"])  # type: ignore[assignment]
        if parts["noisy"]:  # SB3's CNN holds the hidden layer. A custom extractor may rely on its layers being plain.
            hosts = [*(module for module in self.modules() if type(module) is NatureCNN), self.q_net]
            hosts += [self.embedding.layers] if self.is_implicit else []
            self.noisy_layers = [layer for host in hosts for layer in make_noisy(host, parts["noise_std"])]

    def _layers(self, n_inputs: int, n_outputs: int, hidden: list[int]) -> nn.Sequential:
        return nn.Sequential(*create_mlp(n_inputs, n_outputs, hidden, self.activation_fn))

    def make_head(self) -> Head:
        parts = self.parts
        if self.has_quantiles:
            return (ImplicitHead if self.is_implicit else QuantileHead)(parts["n_atoms"], self.support)
        if parts["n_atoms"] == 1:
            return SCALAR
        return CategoricalHead(parts["n_atoms"], self.support, parts["v_min"], parts["v_max"])

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        head = self.make_head()
        return head.values(head.shaped(self.last_layer(obs)))

    def last_layer(self, obs: PyTorchObs, fractions: th.Tensor | None = None) -> th.Tensor:
        if not self.is_recurrent:
            features = self.encode(obs)
        else:  # an observation whose past is not known begins an episode
            features = self.lstm(self.encode(obs)[None])[0][0] if self._recall is None else self._recall(obs)
        if not self.is_implicit:
            return self.q_net(features)
        per_fraction = self.embedding(features, self.support if fractions is None else fractions)
        return self.q_net(per_fraction.flatten(0, 1)).unflatten(0, per_fraction.shape[:2]).transpose(1, 2)

    def extract_features(self, obs: PyTorchObs, features_extractor: Any) -> th.Tensor:
        """SB3 encodes a discrete observation as if it were counted from 0."""
        if self._starts and isinstance(obs, dict):
            obs = obs | {key: obs[key] - obs[key].new_tensor(starts) for key, starts in self._starts.items()}
        elif self._starts and isinstance(obs, th.Tensor):
            obs = obs - obs.new_tensor(self._starts[None])
        return super().extract_features(obs, features_extractor)

    def encode(self, obs: PyTorchObs) -> th.Tensor:
        return self.extract_features(obs, self.features_extractor)

    def recalling(self, recall: Callable[[PyTorchObs], th.Tensor]) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, ``recall`` gives the LSTM's outputs for the observations that the network is called with."""
        return temporarily(self, _recall=recall)

    def step(self, obs: PyTorchObs, state: State | None) -> tuple[th.Tensor, State]:
        """A recurrent network's expected values for one more step, and its state after that."""
        outputs, next_state = self.lstm(self.encode(obs)[None], state)
        with self.recalling(lambda _: outputs[0]):
            return self(obs), next_state

    def is_plain(self) -> bool:
        """Whether the head reads its layers' outputs as they are."""
        return True

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        with fresh_noise(() if deterministic else self.noisy_layers):
            return super()._predict(observation, deterministic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), **self.parts}


class DuelingQNetwork(HeadedQNetwork):
    """The name that the files of dueling policies give it."""


class RainbowQNetwork(HeadedQNetwork):
    def _outputs(self, obs: PyTorchObs, fractions: th.Tensor | None = None) -> th.Tensor:
        return super().last_layer(obs, fractions).reshape(-1, int(self.action_space.n), self.n_atoms)

    def _logits(self, obs: PyTorchObs) -> th.Tensor:
        if self.has_quantiles:
            raise TypeError("this network learns quantiles, not probabilities: call its quantiles(obs)")
        return self._outputs(obs)

    def log_distribution(self, obs: PyTorchObs) -> th.Tensor:
        return self._logits(obs).log_softmax(dim=2)

    def distribution(self, obs: PyTorchObs) -> th.Tensor:
        """Probabilities, ``(B, n_actions, n_atoms)``."""
        return self._logits(obs).softmax(dim=2)

    def quantiles(self, obs: PyTorchObs, fractions: th.Tensor | None = None) -> th.Tensor:
        """``(B, n_actions, n_atoms)``, at those in ``support``. The implicit head takes any other ``fractions`` too."""
        if not self.has_quantiles or (fractions is not None and not self.is_implicit):
            raise TypeError("quantiles() needs distribution='quantile', or with fractions distribution='implicit'")
        return self._outputs(obs) if fractions is None else super().last_layer(obs, fractions)

    def is_plain(self) -> bool:
        """An override of ``distribution`` or ``log_distribution`` is what the network learns and acts by."""
        kind, base, own = type(self), RainbowQNetwork, self.__dict__  # torch.compile cannot compare bound methods
        is_inherited = kind.distribution is base.distribution and kind.log_distribution is base.log_distribution
        is_replaced = "distribution" in own or "log_distribution" in own
        return self.n_atoms == 1 or self.has_quantiles or (is_inherited and not is_replaced)

    def last_layer(self, obs: PyTorchObs, fractions: th.Tensor | None = None) -> th.Tensor:
        return super().last_layer(obs, fractions) if self.is_plain() else self.distribution(obs).log()


def noisy_layers_of(network: nn.Module) -> Sequence[NoisyLinear]:
    if type(network) is QNetwork:  # the usual case, which is asked at every step
        return ()
    if not isinstance(network, HeadedQNetwork):
        network = getattr(network, "_orig_mod", network)  # torch.compile wraps it
    return network.noisy_layers if isinstance(network, HeadedQNetwork) else ()
