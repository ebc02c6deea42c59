"""DQN's policies with our network in place of SB3's."""

from __future__ import annotations

import functools
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy, QNetwork

from sb3_per._networks.branches import branches_of
from sb3_per._networks.network import DuelingQNetwork, HeadedQNetwork, RainbowQNetwork, noisy_layers_of, starts_of
from sb3_per._networks.noisy import fresh_noise

RAINBOW_ADAM_EPSILON = 1.5e-4
RAINBOW_OPTIONS = ("n_atoms", "v_min", "v_max", "noisy", "noise_std", "distribution")


def rainbow_options(model: object) -> dict[str, Any]:
    """Those that a model gives its policy. A policy's subclass need not know ``distribution`` unless it is used."""
    options = {name: vars(model)[name] for name in RAINBOW_OPTIONS if name in vars(model)}
    return {name: value for name, value in options.items() if value != "categorical"}


def check_same_distribution(saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    """The weights of a categorical head fit a quantile head, but mean nothing to it."""
    had, has = (options.get("distribution", "categorical") for options in (saved, wanted))
    if had != has:
        raise ValueError(
            f"this model was trained with distribution={had!r}, so its weights cannot serve {has!r}: "
            "leave distribution out of load(), or build a new model and give it the old one's replay buffer"
        )


class BranchingPolicy(DQNPolicy):
    """It serves any discrete action space. Its networks see one choice for each of their outputs."""

    def _build(self, lr_schedule: Any) -> None:
        if not (branches := branches_of(self.action_space)).is_plain:
            self.net_args["action_space"] = spaces.Discrete(branches.n_outputs)
        super()._build(lr_schedule)

    def _more_parts(self) -> dict[str, Any]:
        """The network's keywords that are no options of the model."""
        return {"branch_sizes": branches.sizes} if (branches := branches_of(self.action_space)).count > 1 else {}

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        branches = branches_of(self.action_space)
        if branches.is_plain:
            return super()._predict(obs, deterministic)
        with fresh_noise(() if deterministic else noisy_layers_of(self.q_net)):
            values = self.q_net(obs)
        return branches.best_actions(values, self.action_space.dtype)


class _DuelingOption(BranchingPolicy):
    def __init__(self, *args: Any, dueling: bool = True, **kwargs: Any) -> None:
        self.dueling = dueling  # first, since the base constructor builds the networks
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> QNetwork:
        network, parts = super().make_q_net(), self._more_parts()
        if not (self.dueling or "lstm_hidden_size" in parts or starts_of(self.observation_space)):
            return network
        if type(network) is not QNetwork:
            raise TypeError(f"dueling=True cannot add its heads to a custom network, {type(network).__name__}")
        return DuelingQNetwork(**network._get_constructor_parameters(), **parts, dueling=self.dueling).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "dueling": self.dueling}


class DuelingMlpPolicy(_DuelingOption, DQNPolicy):
    """DQN's ``MlpPolicy`` with dueling heads. It takes the same arguments, and ``dueling=False`` to go without."""


class DuelingCnnPolicy(_DuelingOption, CnnPolicy):
    """The same for DQN's ``CnnPolicy``."""


class DuelingMultiInputPolicy(_DuelingOption, MultiInputPolicy):
    """The same for DQN's ``MultiInputPolicy``."""


class RainbowPolicy(BranchingPolicy):
    network_class: type[HeadedQNetwork] = RainbowQNetwork

    def __init__(
        self,
        *args: Any,
        n_atoms: int = 51,
        v_min: float = -10.0,
        v_max: float = 10.0,
        noisy: bool = True,
        noise_std: float = 0.5,
        dueling: bool = True,
        distribution: str = "categorical",
        **kwargs: Any,
    ) -> None:
        self.parts: dict[str, Any] = {"n_atoms": n_atoms, "v_min": v_min, "v_max": v_max}
        self.parts |= {"noisy": noisy, "noise_std": noise_std, "dueling": dueling, "distribution": distribution}
        if not {"optimizer_class", "optimizer_kwargs"} & kwargs.keys():
            kwargs["optimizer_kwargs"] = {"eps": RAINBOW_ADAM_EPSILON}
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> QNetwork:
        arguments = self._update_features_extractor(self.net_args, features_extractor=None)
        return self.network_class(**arguments, **self.parts, **self._more_parts()).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), **self.parts}


class RainbowMlpPolicy(RainbowPolicy, DQNPolicy):
    """``Rainbow``'s ``MlpPolicy``. It takes the arguments of DQN's, and ``dueling``."""


class RainbowCnnPolicy(RainbowPolicy, CnnPolicy):
    """The same for ``CnnPolicy``."""


class RainbowMultiInputPolicy(RainbowPolicy, MultiInputPolicy):
    """The same for ``MultiInputPolicy``."""


_DUELING = {DQNPolicy: DuelingMlpPolicy, CnnPolicy: DuelingCnnPolicy, MultiInputPolicy: DuelingMultiInputPolicy}


@functools.cache
def with_dueling_option(policy_class: type[DQNPolicy]) -> type[DQNPolicy]:
    """A class that takes ``dueling``: one of those above, or a subclass made on the spot of a user's own policy."""
    if policy_class in _DUELING or issubclass(policy_class, _DuelingOption):
        return _DUELING.get(policy_class, policy_class)

    def reduce(self: DQNPolicy, protocol: int) -> Any:
        return _blank_policy, (policy_class,), object.__reduce_ex__(self, 2)[2]

    return type(policy_class.__name__, (_DuelingOption, policy_class), {"__reduce_ex__": reduce})


def _blank_policy(policy_class: type[DQNPolicy]) -> DQNPolicy:
    return object.__new__(with_dueling_option(policy_class))
