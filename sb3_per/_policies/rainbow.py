"""Rainbow's networks: a distribution over returns, noisy layers and dueling heads, each optional."""

from __future__ import annotations

from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy, QNetwork

from sb3_per._policies import speedups
from sb3_per._policies.dueling import DuelingHead, layers_for
from sb3_per._policies.noisy import NoisyLinear, fresh_noise, make_noisy
from sb3_per._util.public import public

_ADAM_EPSILON = 1.5e-4


@public
class RainbowQNetwork(QNetwork):
    """Called, it gives expected values, as any ``QNetwork`` does."""

    support: th.Tensor

    def __init__(
        self,
        *args: Any,
        n_atoms: int,
        v_min: float,
        v_max: float,
        noisy: bool,
        noise_std: float,
        dueling: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.parts = {
            "n_atoms": n_atoms,
            "v_min": v_min,
            "v_max": v_max,
            "noisy": noisy,
            "noise_std": noise_std,
            "dueling": dueling,
        }
        self.n_atoms = n_atoms
        self.register_buffer("support", th.linspace(v_min, v_max, n_atoms), persistent=False)
        if n_atoms > 1:
            self.q_net = layers_for(self, int(self.action_space.n) * n_atoms)
        if dueling:
            self.q_net = DuelingHead(self.q_net, layers_for(self, n_atoms))  # type: ignore[assignment]
        self.noisy_layers: list[NoisyLinear] = []
        if noisy:  # SB3's CNN holds the hidden layer. A custom extractor may rely on its layers being plain.
            for part in (*(module for module in self.modules() if type(module) is NatureCNN), self.q_net):
                self.noisy_layers += make_noisy(part, noise_std)

    def _outputs(self, obs: PyTorchObs) -> th.Tensor:
        return speedups.q_values(self, obs).reshape(-1, int(self.action_space.n), self.n_atoms)

    def log_distribution(self, obs: PyTorchObs) -> th.Tensor:
        return self._outputs(obs).log_softmax(dim=2)

    def distribution(self, obs: PyTorchObs) -> th.Tensor:
        """Probabilities, ``(B, n_actions, n_atoms)``."""
        return self._outputs(obs).softmax(dim=2)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return speedups.q_values(self, obs) if self.n_atoms == 1 else self.distribution(obs) @ self.support

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        with fresh_noise(() if deterministic else self.noisy_layers):
            return super()._predict(observation, deterministic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), **self.parts}


class RainbowParts(DQNPolicy):
    q_net: RainbowQNetwork
    q_net_target: RainbowQNetwork

    def __init__(
        self,
        *args: Any,
        n_atoms: int = 51,
        v_min: float = -10.0,
        v_max: float = 10.0,
        noisy: bool = True,
        noise_std: float = 0.5,
        dueling: bool = True,
        **kwargs: Any,
    ) -> None:
        parts = {
            "n_atoms": n_atoms,
            "v_min": v_min,
            "v_max": v_max,
            "noisy": noisy,
            "noise_std": noise_std,
            "dueling": dueling,
        }
        object.__setattr__(self, "parts", parts)  # the base constructor builds the networks
        if not {"optimizer_class", "optimizer_kwargs"} & kwargs.keys():
            kwargs["optimizer_kwargs"] = {"eps": _ADAM_EPSILON}
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> RainbowQNetwork:
        arguments = self._update_features_extractor(self.net_args, features_extractor=None)
        return RainbowQNetwork(**arguments, **vars(self)["parts"]).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), **vars(self)["parts"]}


@public
class RainbowMlpPolicy(RainbowParts, DQNPolicy):
    """``Rainbow``'s ``MlpPolicy``. It takes the arguments of DQN's, and ``dueling``."""


@public
class RainbowCnnPolicy(RainbowParts, CnnPolicy):
    """The same for ``CnnPolicy``."""


@public
class RainbowMultiInputPolicy(RainbowParts, MultiInputPolicy):
    """The same for ``MultiInputPolicy``."""
