"""Behaviours. A behaviour turns a batch of observations, with their masks and states if there are any, into actions."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_per._dqn.stepper.plain import Stepper
from sb3_per._networks.branches import Branches
from sb3_per._networks.network import noisy_layers_of
from sb3_per._networks.noisy import fresh_noise


@dataclasses.dataclass
class EpsilonGreedy:
    """Explores by random choices, and by the noise of a network that has any. It draws as SB3's DQN does."""

    stepper: Stepper
    policy: Any
    action_space: spaces.Space
    branches: Branches
    epsilon: float

    def act(
        self, obs: Any, allowed: np.ndarray | None, state: Any, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, Any]:
        """The actions and the next state, from tensors on the network's device and ``(B, n_actions)`` masks."""
        if self._all_explore(deterministic):
            return self.random_actions(len(next(iter(obs.values())) if type(obs) is dict else obs), allowed), state
        is_free_choice = allowed is None and self.branches.is_plain
        if is_free_choice and (best := self.stepper.best_actions(self.policy, obs)) is not None:
            return best, state
        return self._chosen(self._values(obs, deterministic), allowed, deterministic), state

    def random_actions(self, count: int, allowed: np.ndarray | None) -> np.ndarray:
        return self.branches.actions_of(self._random_choices(count, allowed), self.action_space.dtype)

    def _values(self, obs: Any, deterministic: bool) -> th.Tensor:
        self.stepper.set_training_mode(self.policy, False)
        network = self.policy.q_net
        with th.no_grad(), fresh_noise(() if deterministic else noisy_layers_of(network)):
            return self.stepper.values(network, obs)

    def _all_explore(self, deterministic: bool) -> bool:
        return not deterministic and self.branches.count == 1 and np.random.rand() < self.epsilon

    def _chosen(self, values: th.Tensor, allowed: np.ndarray | None, deterministic: bool) -> np.ndarray:
        branches, count = self.branches, len(values)
        if allowed is not None:
            values = branches.without_forbidden(values, th.as_tensor(allowed, device=values.device))
        choices = branches.reduce(th.argmax, values).cpu().numpy()
        if not deterministic and branches.count > 1:  # each decision explores by itself
            explores = np.random.rand(count, branches.count) < self.epsilon
            choices = np.where(explores, self._random_choices(count, allowed), choices) if explores.any() else choices
        return branches.actions_of(choices, self.action_space.dtype)

    def _random_choices(self, count: int, allowed: np.ndarray | None) -> np.ndarray:
        if not self.branches.is_plain:
            return self.branches.random_choices(self.action_space.np_random, count, allowed)
        masks = [()] * count if allowed is None else allowed.astype(np.int8)[:, None]
        return np.array([[self.action_space.sample(*mask)] for mask in masks])


class Recurrent(EpsilonGreedy):
    """Its state moves on whether or not the action is random."""

    def act(
        self, obs: Any, allowed: np.ndarray | None, state: Any, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, Any]:
        self.stepper.set_training_mode(self.policy, False)
        values, state = self.policy.step(obs, state, episode_start, deterministic)
        if self._all_explore(deterministic):
            return self.random_actions(len(values), allowed), state
        return self._chosen(values, allowed, deterministic), state
