"""Behaviours. A behaviour turns a batch of observations, with their masks and states if there are any, into actions."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_per._dqn.stepper.plain import Stepper, Task
from sb3_per._dqn.stepper.purity import is_library_code
from sb3_per._networks.branches import Branches
from sb3_per._networks.network import n_rows_of, noisy_layers_of
from sb3_per._networks.noisy import fresh_noise


def _as_array(choices: th.Tensor) -> np.ndarray:
    return choices.cpu().numpy().copy()


_CHOOSING = Task(
    uses=("branches",), keep=_as_array, suits=lambda owner: is_library_code(owner.policy.set_training_mode)
)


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
        """The actions and the next state, from a batch of observations and ``(B, n_actions)`` masks."""
        if self._all_explore(deterministic):
            return self.random_actions(n_rows_of(obs), allowed), state
        if self.policy.training:
            self.stepper.set_training_mode(self.policy, False)
        arguments = obs, allowed, not deterministic
        choices = self.stepper.run(_CHOOSING, self._networks_choices, arguments, (self.policy.q_net,))
        return self._actions_of(choices, allowed, deterministic), state

    def random_actions(self, count: int, allowed: np.ndarray | None) -> np.ndarray:
        return self.branches.actions_of(self._random_choices(count, allowed), self.action_space.dtype)

    def _all_explore(self, deterministic: bool) -> bool:
        return not deterministic and self.branches.count == 1 and np.random.rand() < self.epsilon

    def _networks_choices(self, obs: Any, allowed: Any, has_noise: bool) -> th.Tensor:
        self.stepper.set_training_mode(self.policy, False)
        network = self.policy.q_net
        with th.no_grad(), fresh_noise(noisy_layers_of(network) if has_noise else ()):
            return self._best_choices(network(self._on_device(obs)), allowed)

    def _on_device(self, obs: Any) -> Any:
        if isinstance(obs, dict):
            return {key: self._on_device(part) for key, part in obs.items()}
        if isinstance(obs, np.ndarray):
            return th.as_tensor(np.array(obs), device=self.policy.device)  # a copy, since a network may write to it
        return obs

    def _best_choices(self, values: th.Tensor, allowed: Any) -> th.Tensor:
        """``(B, K)``: each decision's best allowed choice."""
        if allowed is not None:
            values = self.branches.without_forbidden(values, th.as_tensor(allowed, device=values.device))
        return self.branches.reduce(th.argmax, values)

    def _actions_of(self, choices: np.ndarray, allowed: np.ndarray | None, deterministic: bool) -> np.ndarray:
        if not deterministic and self.branches.count > 1:  # each decision explores by itself
            explores = np.random.rand(*choices.shape) < self.epsilon
            if explores.any():
                choices = np.where(explores, self._random_choices(len(choices), allowed), choices)
        return self.branches.actions_of(choices, self.action_space.dtype)

    def _random_choices(self, count: int, allowed: np.ndarray | None) -> np.ndarray:
        if not self.branches.is_plain:
            return self.branches.random_choices(self.action_space.np_random, count, allowed)
        if allowed is None:
            choices = [self.action_space.sample() for _ in range(count)]
        else:
            choices = [self.action_space.sample(mask) for mask in allowed.astype(np.int8)]
        return np.array(choices, self.action_space.dtype).reshape(count, 1)


class Recurrent(EpsilonGreedy):
    """Its state moves on whether or not the action is random."""

    def act(
        self, obs: Any, allowed: np.ndarray | None, state: Any, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, Any]:
        self.stepper.set_training_mode(self.policy, False)
        values, state = self.policy.step(self._on_device(obs), state, episode_start, deterministic)
        if self._all_explore(deterministic):
            return self.random_actions(len(values), allowed), state
        return self._actions_of(_as_array(self._best_choices(values, allowed)), allowed, deterministic), state
