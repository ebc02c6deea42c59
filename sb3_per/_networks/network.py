"""Our one Q-network: SB3's encoder and layers, with a head, and optionally an LSTM, dueling streams and noise."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_per._networks import atoms
from sb3_per._networks.branches import branches_with
from sb3_per._networks.heads import SCALAR, CategoricalHead, Head, ImplicitHead, QuantileHead
from sb3_per._networks.noisy import NoisyLinear, fresh_noise, make_noisy
from sb3_per._networks.tracing import refuse_export_without_memory
from sb3_per._store.layout import subspaces
from sb3_per._util.patching import temporarily

_DEFAULT_PARTS: dict[str, Any] = {
    "n_atoms": 1,
    "v_min": 0.0,
    "v_max": 0.0,
    "noisy": False,
    "noise_std": 0.0,
    "dueling": True,
    "distribution": "categorical",
    "branch_sizes": None,
    "lstm_hidden_size": 0,
}
_N_COSINES = 64

State = tuple[th.Tensor, th.Tensor]  # the LSTM's h and c, each (1, B, lstm_hidden_size)


def n_rows_of(obs: PyTorchObs | np.ndarray) -> int:
    """Count the observations in a batch, which may be a dict of parts."""
    if isinstance(obs, dict):
        return len(next(iter(obs.values())))
    return len(obs)


def starts_of(space: spaces.Space) -> dict[Any, list[int]]:
    """Find where the discrete observations that are not counted from 0 start, by a Dict's key or under ``None``."""
    starts = {key: np.ravel(getattr(part, "start", 0)) for key, part in subspaces(space).items()}
    return {key: start.tolist() for key, start in starts.items() if start.any()}


class DuelingHead(nn.Module):
    """Q = V + A - mean(A), with one stream of layers for each (Wang et al. 2016). Each branch has its own mean."""

    branch_sizes: tuple[int, ...] | None = None  # for one branch

    def __init__(self, advantage: nn.Module, value: nn.Module, branch_sizes: tuple[int, ...] | None = None) -> None:
        super().__init__()
        self.advantage = advantage
        self.value = value
        self.branch_sizes = branch_sizes

    def forward(self, features: th.Tensor) -> th.Tensor:
        values = self.value(features)
        advantages = self.advantage(features)
        if values.shape[1] > 1:  # one for each of the head's numbers
            advantages = advantages.unflatten(1, (-1, values.shape[1]))
            values = values.unsqueeze(1)
        if self.branch_sizes is None:
            return values + advantages - advantages.mean(dim=1, keepdim=True)
        branches = branches_with(self.branch_sizes)
        return values + advantages - branches.spread(branches.reduce(th.mean, advantages))


class FractionEmbedding(nn.Module):
    """Multiplies what ``layers`` make of a row by an embedding of each of its fractions (Dabney et al. 2018b)."""

    def __init__(self, layers: nn.Module, width: int) -> None:
        super().__init__()
        self.layers = layers
        self.linear = nn.Linear(_N_COSINES, width)

    def forward(self, features: th.Tensor, fractions: th.Tensor) -> th.Tensor:
        """Give ``(B, size, width)`` features, from ``(B, size)`` fractions or ``(size,)`` for all rows."""
        frequencies = th.pi * th.arange(_N_COSINES, device=fractions.device)
        cosines = (fractions.unsqueeze(-1) * frequencies).cos_()
        return self.layers(features).unsqueeze(1) * self.linear(cosines).relu_()


class HeadedQNetwork(QNetwork):
    """A ``QNetwork`` that also takes the keywords in ``parts``. Called, it gives expected values, as any does.

    Its ``action_space`` is ``Discrete``, with a value for each choice of each of the policy's decisions.
    """

    # Networks that a release pickled lack some of these.
    parts: dict[str, Any] = _DEFAULT_PARTS
    noisy_layers: Sequence[NoisyLinear] = ()
    is_recurrent = False
    has_quantiles = False
    is_implicit = False
    support: th.Tensor  # the atoms, or the fixed fractions
    _recall: Callable[[PyTorchObs], th.Tensor] | None = None
    _starts: dict[Any, list[int]] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        parts = {name: kwargs.pop(name, default) for name, default in _DEFAULT_PARTS.items()}
        super().__init__(*args, **kwargs)
        self.parts = parts
        self._starts = starts_of(self.observation_space)
        self.n_atoms = parts["n_atoms"]
        self.is_recurrent = parts["lstm_hidden_size"] > 0
        self.has_quantiles = parts["distribution"] != "categorical"
        self.is_implicit = parts["distribution"] == "implicit"
        self.register_buffer("support", self._first_support(), persistent=False)

        width = int(self.features_dim)
        hidden = self.net_arch
        size = self.make_head().size
        if self.is_recurrent:
            width = self._add_lstm(width)
        if self.is_implicit:
            width, hidden = self._add_embedding(width)
            size = 1  # the last layers run once for each fraction
        if size > 1 or self.is_recurrent or self.is_implicit:
            self.q_net = self._layers(width, int(self.action_space.n) * size, hidden)
        if parts["dueling"]:
            value = self._layers(width, size, hidden)
            self.q_net = DuelingHead(self.q_net, value, parts["branch_sizes"])  # type: ignore[assignment]
        if parts["noisy"]:
            self._add_noise()

    def _first_support(self) -> th.Tensor:
        if self.has_quantiles:
            return (th.arange(self.n_atoms) + 0.5) / self.n_atoms
        return th.linspace(self.parts["v_min"], self.parts["v_max"], self.n_atoms)

    def _layers(self, n_inputs: int, n_outputs: int, hidden: list[int]) -> nn.Sequential:
        return nn.Sequential(*create_mlp(n_inputs, n_outputs, hidden, self.activation_fn))

    def _add_lstm(self, n_inputs: int) -> int:
        """Put an LSTM after the extractor, and return its width."""
        width = self.parts["lstm_hidden_size"]
        self.lstm = nn.LSTM(n_inputs, width)
        # With torch's biases, a gradient halves at each step back. These cells start out keeping 2 to 55 steps.
        forget_biases = self.lstm.get_parameter("bias_hh_l0").detach()[width : 2 * width]
        forget_biases += th.linspace(0, 4, width)
        return width

    def _add_embedding(self, n_inputs: int) -> tuple[int, list[int]]:
        """Let the fractions in before the last hidden layer. Return their width, and the layers that are left."""
        n_earlier = max(len(self.net_arch) - 1, 0)
        if not (self.is_recurrent or list(self.features_extractor.parameters())):
            n_earlier = max(n_earlier, 1)  # the fractions never meet raw observations
        earlier = self.net_arch[:n_earlier]
        width = earlier[-1] if earlier else n_inputs
        self.embedding = FractionEmbedding(self._layers(n_inputs, 0, earlier), width)
        return width, self.net_arch[n_earlier:]

    def _add_noise(self) -> None:
        # SB3's CNN holds the hidden layer. A custom extractor may rely on its layers being plain.
        hosts: list[nn.Module] = [module for module in self.modules() if type(module) is NatureCNN]
        hosts.append(self.q_net)
        if self.is_implicit:
            hosts.append(self.embedding.layers)
        self.noisy_layers = [layer for host in hosts for layer in make_noisy(host, self.parts["noise_std"])]

    def make_head(self) -> Head:
        n_atoms = self.parts["n_atoms"]
        if self.is_implicit:
            return ImplicitHead(n_atoms, self.support)
        if self.has_quantiles:
            return QuantileHead(n_atoms, self.support)
        if n_atoms > 1:
            return CategoricalHead(n_atoms, self.support)
        return SCALAR

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        head = self.make_head()
        return head.values(head.shaped(self.last_layer(obs)))

    def last_layer(self, obs: PyTorchObs, fractions: th.Tensor | None = None) -> th.Tensor:
        """Give the outputs that the head reads. Only the implicit head has a use for ``fractions``."""
        if not self.is_recurrent:
            features = self.encode(obs)
        elif self._recall is not None:
            features = self._recall(obs)
        else:  # an observation whose past is not known begins an episode
            refuse_export_without_memory()
            outputs, _ = self.lstm(self.encode(obs)[None])
            features = outputs[0]
        if not self.is_implicit:
            return self.q_net(features)
        per_fraction = self.embedding(features, self.support if fractions is None else fractions)
        quantiles = self.q_net(per_fraction.flatten(0, 1))
        return quantiles.unflatten(0, per_fraction.shape[:2]).transpose(1, 2)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        """Count discrete observations from 0, as SB3's encoding expects, and then extract as SB3 does."""
        if self._starts and isinstance(obs, dict):
            obs = obs | {key: obs[key] - obs[key].new_tensor(starts) for key, starts in self._starts.items()}
        elif self._starts and isinstance(obs, th.Tensor):
            obs = obs - obs.new_tensor(self._starts[None])
        return super().extract_features(obs, features_extractor)

    def encode(self, obs: PyTorchObs) -> th.Tensor:
        return self.extract_features(obs, self.features_extractor)

    def recalling(self, recall: Callable[[PyTorchObs], th.Tensor]) -> contextlib.AbstractContextManager[None]:
        """Within this context, ``recall`` gives the LSTM's outputs for the observations that the network gets."""
        return temporarily(self, _recall=recall)

    def step(self, obs: PyTorchObs, state: State | None) -> tuple[th.Tensor, State]:
        """Give a recurrent network's expected values for one more step, and its state after that."""
        outputs, next_state = self.lstm(self.encode(obs)[None], state)
        with self.recalling(lambda _: outputs[0]):
            return self(obs), next_state

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        with fresh_noise(() if deterministic else self.noisy_layers):
            return super()._predict(observation, deterministic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), **self.parts}


class DuelingQNetwork(HeadedQNetwork):
    """The network of a dueling policy, under the name that its files give it."""


class RainbowQNetwork(HeadedQNetwork):
    """Rainbow's network, which also shows its whole distribution. Atoms that have moved count among its weights."""

    def _outputs(self, obs: PyTorchObs) -> th.Tensor:
        return self.last_layer(obs).reshape(-1, int(self.action_space.n), self.n_atoms)

    def _logits(self, obs: PyTorchObs) -> th.Tensor:
        if self.has_quantiles:
            raise TypeError("this network learns quantiles, not probabilities: call its quantiles(obs)")
        return self._outputs(obs)

    def log_distribution(self, obs: PyTorchObs) -> th.Tensor:
        """Give the logarithms of ``distribution``."""
        return self._logits(obs).log_softmax(dim=2)

    def distribution(self, obs: PyTorchObs) -> th.Tensor:
        """Give the probabilities of the returns in ``support``, as ``(B, n_actions, n_atoms)``."""
        return self._logits(obs).softmax(dim=2)

    def quantiles(self, obs: PyTorchObs, fractions: th.Tensor | None = None) -> th.Tensor:
        """Give ``(B, n_actions, n_atoms)`` quantiles, at the fractions in ``support``. The implicit head takes any."""
        if not self.has_quantiles or (fractions is not None and not self.is_implicit):
            raise TypeError("quantiles() needs distribution='quantile', or with fractions distribution='implicit'")
        if fractions is None:
            return self._outputs(obs)
        return self.last_layer(obs, fractions)

    @th.no_grad()
    def move_atoms(self, v_min: float, v_max: float, keeps_values: bool = True) -> None:
        """Spread the atoms over another range. The last layers change too, if they are to predict about the same."""
        support = th.linspace(v_min, v_max, self.n_atoms).to(self.support)
        if keeps_values:
            self._transfer_logits(support)
        self.support.copy_(support)
        self.register_buffer("support", self.support, persistent=True)

    def _transfer_logits(self, support: th.Tensor) -> None:
        mixing, offsets = atoms.transfer(self.support, support)
        layers = [last_linear(stream) for stream in streams_of(self)]
        for layer in layers:
            for parameter in layer.parameters():
                by_atom = parameter.reshape(len(parameter) // self.n_atoms, self.n_atoms, -1)
                parameter.copy_((mixing @ by_atom).reshape(parameter.shape))
        layers[-1].bias.view(-1, self.n_atoms).add_(offsets)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take the atoms too if the weights bring them. Other weights were learned on the first atoms."""
        has_moved = f"{prefix}support" in state_dict
        is_loaded = any(key.startswith(prefix) for key in state_dict)  # an actor may get no target network
        if is_loaded and not has_moved and "support" not in self._non_persistent_buffers_set:
            self.support.copy_(self._first_support())
        if is_loaded:
            self.register_buffer("support", self.support, persistent=has_moved)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def streams_of(network: QNetwork) -> list[nn.Module]:
    """List the sequences of layers that end in a network's outputs. With dueling heads, the value's is the last."""
    layers: nn.Module = network.q_net
    if isinstance(layers, DuelingHead):
        return [layers.advantage, layers.value]
    return [layers]


def last_linear(stream: nn.Module) -> nn.Linear | NoisyLinear:
    """Find the layer that gives a stream's outputs."""
    return [layer for layer in stream.modules() if isinstance(layer, (nn.Linear, NoisyLinear))][-1]


def noisy_layers_of(network: nn.Module) -> Sequence[NoisyLinear]:
    if type(network) is QNetwork:  # the usual case, which is asked at every step
        return ()
    if not isinstance(network, HeadedQNetwork):
        network = getattr(network, "_orig_mod", network)  # torch.compile wraps it
    return network.noisy_layers if isinstance(network, HeadedQNetwork) else ()
