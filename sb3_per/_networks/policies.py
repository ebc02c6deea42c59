"""DQN's policies with our network in place of SB3's."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Literal, SupportsIndex, TypedDict

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy, QNetwork
from torch import nn
from typing_extensions import Unpack

from sb3_per._networks.branches import branches_of
from sb3_per._networks.network import DuelingQNetwork, HeadedQNetwork, RainbowQNetwork, noisy_layers_of, starts_of
from sb3_per._networks.noisy import fresh_noise

Distribution = Literal["categorical", "quantile", "implicit"]

RAINBOW_ADAM_EPSILON = 1.5e-4
RAINBOW_OPTIONS = ("n_atoms", "v_min", "v_max", "noisy", "noise_std", "distribution")


class DQNOptions(TypedDict, total=False):
    """The keywords of SB3's ``DQNPolicy``. Those that are left out keep the defaults of the class that is extended."""

    net_arch: list[int] | None
    activation_fn: type[nn.Module]
    features_extractor_class: type[BaseFeaturesExtractor]
    features_extractor_kwargs: dict[str, Any] | None
    normalize_images: bool
    optimizer_class: type[th.optim.Optimizer]
    optimizer_kwargs: dict[str, Any] | None


class RainbowOptions(DQNOptions, total=False):
    """The keywords of ``RainbowPolicy``."""

    n_atoms: int
    v_min: float
    v_max: float
    noisy: bool
    noise_std: float
    dueling: bool
    distribution: Distribution


class BranchingPolicy(DQNPolicy):
    """A DQN policy for any discrete action space. Its networks have one output for each choice of each decision."""

    def _build(self, lr_schedule: Schedule) -> None:
        branches = branches_of(self.action_space)
        if not branches.is_plain:
            self.net_args["action_space"] = spaces.Discrete(branches.n_outputs)
        super()._build(lr_schedule)

    def _more_parts(self) -> dict[str, Any]:
        """Return the keywords of ``HeadedQNetwork`` that follow from the kind of policy and from its action space."""
        branches = branches_of(self.action_space)
        if branches.count == 1:
            return {}
        return {"branch_sizes": branches.sizes}

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        """Return the best actions. This stays in torch, since a tracer would freeze what passes through NumPy."""
        branches = branches_of(self.action_space)
        if branches.is_plain:
            return super()._predict(obs, deterministic)
        noisy_layers = () if deterministic else noisy_layers_of(self.q_net)
        with fresh_noise(noisy_layers):
            values = self.q_net(obs)
        return branches.best_actions(values, self.action_space.dtype)


class DuelingPolicy(BranchingPolicy):
    """Adds the option ``dueling`` to one of SB3's DQN policies, or to a user's subclass of one."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        dueling: bool = True,
        **options: Unpack[DQNOptions],
    ) -> None:
        """Build the two networks and the optimiser.

        :param dueling: whether the state's value and the actions' advantages get separate streams of layers
        :param options: those of SB3's ``DQNPolicy``: ``net_arch``, ``activation_fn``, ``features_extractor_class``,
            ``features_extractor_kwargs``, ``normalize_images``, ``optimizer_class`` and ``optimizer_kwargs``
        """
        self.dueling = dueling  # first, since the base constructor builds the networks
        super().__init__(observation_space, action_space, lr_schedule, **options)  # type: ignore[arg-type]

    def make_q_net(self) -> QNetwork:
        network = super().make_q_net()
        parts = self._more_parts()
        needs_our_network = self.dueling or "lstm_hidden_size" in parts or starts_of(self.observation_space)
        if not needs_our_network:
            return network
        if type(network) is not QNetwork:
            raise TypeError(f"dueling=True cannot add its heads to a custom network, {type(network).__name__}")
        return DuelingQNetwork(**network._get_constructor_parameters(), **parts, dueling=self.dueling).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "dueling": self.dueling}


class DuelingMlpPolicy(DuelingPolicy, DQNPolicy):
    """DQN's ``MlpPolicy`` with dueling heads (Wang et al. 2016).

    Its options are ``dueling=True`` and those of DQN's policies, such as ``net_arch`` and ``activation_fn``.

    ```python
    from sb3_per import DuelingMlpPolicy, PrioritizedDQN

    model = PrioritizedDQN(DuelingMlpPolicy, "CartPole-v1", policy_kwargs={"net_arch": [128, 128]})
    ```
    """


class DuelingCnnPolicy(DuelingPolicy, CnnPolicy):
    """DQN's ``CnnPolicy``, for images, with dueling heads.

    Its options are ``dueling=True`` and those of DQN's policies, such as ``net_arch`` and ``normalize_images``.

    ```python
    from stable_baselines3.common.envs import FakeImageEnv

    from sb3_per import DuelingCnnPolicy, PrioritizedDQN

    model = PrioritizedDQN(DuelingCnnPolicy, FakeImageEnv(), buffer_size=10_000, policy_kwargs={"net_arch": [256]})
    ```
    """


class DuelingMultiInputPolicy(DuelingPolicy, MultiInputPolicy):
    """DQN's ``MultiInputPolicy``, for Dict observations, with dueling heads.

    Its options are ``dueling=True`` and those of DQN's policies, such as ``net_arch`` and ``activation_fn``.

    ```python
    from stable_baselines3.common.envs import BitFlippingEnv

    from sb3_per import DuelingMultiInputPolicy, PrioritizedDQN

    model = PrioritizedDQN(DuelingMultiInputPolicy, BitFlippingEnv(), policy_kwargs={"net_arch": [128]})
    ```
    """


WITH_DUELING: dict[type[DQNPolicy], type[DQNPolicy]] = {
    DQNPolicy: DuelingMlpPolicy,
    CnnPolicy: DuelingCnnPolicy,
    MultiInputPolicy: DuelingMultiInputPolicy,
}


@functools.cache
def with_dueling_option(policy_class: type[DQNPolicy]) -> type[DQNPolicy]:
    """Return a class like ``policy_class`` that takes ``dueling``. A user's own class gets a subclass made here."""
    if issubclass(policy_class, DuelingPolicy):
        return policy_class
    if policy_class in WITH_DUELING:
        return WITH_DUELING[policy_class]

    def reduce(policy: DQNPolicy, protocol: SupportsIndex) -> tuple[object, ...]:
        """A pickle cannot name the new subclass, so it names the user's class, from which that is made again."""
        state = object.__reduce_ex__(policy, 2)[2]
        return _blank_policy, (policy_class,), state

    return type(policy_class.__name__, (DuelingPolicy, policy_class), {"__reduce_ex__": reduce})


def _blank_policy(policy_class: type[DQNPolicy]) -> DQNPolicy:
    """Return an empty policy for a pickle to fill. Saved files name this function."""
    return object.__new__(with_dueling_option(policy_class))


class RainbowPolicy(BranchingPolicy):
    """The base of Rainbow's policies. A subclass may choose another network, as ``network_class``."""

    network_class: type[HeadedQNetwork] = RainbowQNetwork

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        n_atoms: int = 51,
        v_min: float = -10.0,
        v_max: float = 10.0,
        noisy: bool = True,
        noise_std: float = 0.5,
        dueling: bool = True,
        distribution: Distribution = "categorical",
        **options: Unpack[DQNOptions],
    ) -> None:
        """Build the two networks and the optimiser. ``Rainbow`` passes its own values for the atoms and the noise.

        :param n_atoms: how many atoms or quantiles describe a return. With 1, the network gives plain Q-values.
        :param v_min: the lowest atom
        :param v_max: the highest atom
        :param noisy: whether the linear layers explore by noise on their weights
        :param noise_std: the size of that noise at the start
        :param distribution: the kind of head
        :param dueling: whether the state's value and the actions' advantages get separate streams of layers
        :param options: those of SB3's ``DQNPolicy``: ``net_arch``, ``activation_fn``, ``features_extractor_class``,
            ``features_extractor_kwargs``, ``normalize_images``, ``optimizer_class`` and ``optimizer_kwargs``
        """
        self.parts: dict[str, Any] = {
            "n_atoms": n_atoms,
            "v_min": v_min,
            "v_max": v_max,
            "noisy": noisy,
            "noise_std": noise_std,
            "dueling": dueling,
            "distribution": distribution,
        }
        if "optimizer_class" not in options and "optimizer_kwargs" not in options:
            options["optimizer_kwargs"] = {"eps": RAINBOW_ADAM_EPSILON}
        super().__init__(observation_space, action_space, lr_schedule, **options)  # type: ignore[arg-type]

    def make_q_net(self) -> QNetwork:
        arguments = self._update_features_extractor(self.net_args, features_extractor=None)
        return self.network_class(**arguments, **self.parts, **self._more_parts()).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), **self.parts}


class RainbowMlpPolicy(RainbowPolicy, DQNPolicy):
    """The policy that ``Rainbow`` builds for ``"MlpPolicy"``.

    Its options are ``dueling=True`` and those of DQN's policies, such as ``net_arch`` and ``activation_fn``. The atoms
    and the noise are arguments of ``Rainbow`` itself.

    ```python
    from sb3_per import Rainbow, RainbowMlpPolicy

    model = Rainbow(RainbowMlpPolicy, "CartPole-v1", n_atoms=101, policy_kwargs={"dueling": False})
    ```
    """


class RainbowCnnPolicy(RainbowPolicy, CnnPolicy):
    """The policy that ``Rainbow`` builds for ``"CnnPolicy"``, for images.

    Its options are ``dueling=True`` and those of DQN's policies, such as ``net_arch`` and ``normalize_images``. The
    atoms and the noise are arguments of ``Rainbow`` itself.

    ```python
    from stable_baselines3.common.envs import FakeImageEnv

    from sb3_per import Rainbow, RainbowCnnPolicy

    model = Rainbow(RainbowCnnPolicy, FakeImageEnv(), buffer_size=10_000, policy_kwargs={"net_arch": [256]})
    ```
    """


class RainbowMultiInputPolicy(RainbowPolicy, MultiInputPolicy):
    """The policy that ``Rainbow`` builds for ``"MultiInputPolicy"``, for Dict observations.

    Its options are ``dueling=True`` and those of DQN's policies, such as ``net_arch`` and ``activation_fn``. The atoms
    and the noise are arguments of ``Rainbow`` itself.

    ```python
    from stable_baselines3.common.envs import BitFlippingEnv

    from sb3_per import Rainbow, RainbowMultiInputPolicy

    model = Rainbow(RainbowMultiInputPolicy, BitFlippingEnv(), policy_kwargs={"net_arch": [128]})
    ```
    """


def rainbow_options(model: object) -> dict[str, Any]:
    """Return the settings that a ``Rainbow`` passes on to its policy."""
    options = {name: vars(model)[name] for name in RAINBOW_OPTIONS if name in vars(model)}
    if options.get("distribution") == "categorical":
        del options["distribution"]  # a saved model may hold a policy class that does not take this keyword
    return options


def check_same_distribution(saved: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    """Raise if two sets of options name different heads. One head's weights fit another, but mean nothing to it."""
    trained_with = saved.get("distribution", "categorical")
    asked_for = wanted.get("distribution", "categorical")
    if trained_with != asked_for:
        raise ValueError(
            f"this model was trained with distribution={trained_with!r}, so its weights cannot serve {asked_for!r}: "
            "leave distribution out of load(), or build a new model and give it the old one's replay buffer"
        )
