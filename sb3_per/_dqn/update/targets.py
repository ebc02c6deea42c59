"""Target rules. A rule is called with a batch, without gradients, and gives the head's ``(B, size)`` targets."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch as th
from stable_baselines3.dqn.policies import QNetwork

from sb3_per._buffers.batches import ReplaySamples
from sb3_per._envs import masks
from sb3_per._networks.backup import Backup, unscaled
from sb3_per._networks.branches import Branches
from sb3_per._networks.heads import NEXT_FRACTIONS, SCALAR, Head
from sb3_per._networks.modes import evaluating


def outputs_of(network: Any, obs: Any, head: Head) -> th.Tensor:
    """What ``head`` reads. Plain Q-values come from calling the network, which may be the user's own."""
    if head is SCALAR:
        return network(obs)
    if head.drawn_fractions is not None:
        return network.last_layer(obs, head.drawn_fractions)
    return head.shaped(network.last_layer(obs))


def discounts_of(batch: ReplaySamples, gamma: float) -> th.Tensor:
    """``(B, 1)``: the factor on the next state's value, which is 0 at a termination."""
    if batch.discounts is None:  # gamma * (1 - dones), in one call
        return th.rsub(batch.dones, gamma, alpha=gamma)
    return th.addcmul(batch.discounts, batch.discounts, batch.dones, value=-1)


@dataclasses.dataclass
class TargetRule:
    head: Head
    branches: Branches
    network: QNetwork
    gamma: float
    is_masked: bool
    is_rescaled: bool

    def __call__(self, batch: ReplaySamples) -> th.Tensor:
        raise NotImplementedError

    def _next_outputs(self, batch: ReplaySamples) -> th.Tensor:
        return outputs_of(self.network, batch.next_observations, self.head.at(batch, NEXT_FRACTIONS))

    def _allowed(self, values: th.Tensor, batch: ReplaySamples, mask: str) -> th.Tensor:
        return self.branches.without_forbidden(values, batch.extras[mask]) if self.is_masked else values


@dataclasses.dataclass
class GreedyTarget(TargetRule):
    """Bootstraps from the best allowed action.

    With a ``chooser`` other than the target network, this is Double Q-learning (van Hasselt et al. 2016).
    """

    chooser: QNetwork
    has_batch_statistics: bool

    def __call__(self, batch: ReplaySamples) -> th.Tensor:
        outputs = self._next_outputs(batch)
        values = self.head.values(outputs) if self.chooser is self.network else self._values_of_chooser(batch)
        best = self.branches.reduce(th.argmax, self._allowed(values, batch, masks.NEXT))
        backup = Backup(batch.rewards, discounts_of(batch, self.gamma), self.is_rescaled)
        return self.head.target(self.branches.taken(outputs, best), backup)

    def _values_of_chooser(self, batch: ReplaySamples) -> th.Tensor:
        if not self.has_batch_statistics:
            return self.chooser(batch.next_observations)
        with evaluating(self.chooser):  # choosing must not move batch normalisation's running averages
            return self.chooser(batch.next_observations)


@dataclasses.dataclass
class MunchausenTarget(TargetRule):
    """Bootstraps from the target network's softmax policy, and adds its log to the reward (Vieillard et al. 2020)."""

    weight: float
    temperature: float

    def __call__(self, batch: ReplaySamples) -> th.Tensor:
        branches = self.branches
        outputs = self._next_outputs(batch)
        now = self._log_policy(self.network(batch.observations), batch, masks.CURRENT)
        bonus = branches.mean((self.temperature * branches.taken(now, batch.actions)).clamp_(-1, 0))
        following = self._log_policy(self.head.values(outputs), batch, masks.NEXT)
        weights = following.exp() / branches.count
        entropy_terms = (-self.temperature * following).masked_fill_(weights == 0, 0)
        rewards = batch.rewards + self.weight * bonus
        discounts = discounts_of(batch, self.gamma)
        return self.head.target(outputs, Backup(rewards, discounts, self.is_rescaled, weights, entropy_terms))

    def _log_policy(self, values: th.Tensor, batch: ReplaySamples, mask: str) -> th.Tensor:
        """``(B, n_actions)``. The best value is taken off first, since large logits would lose their last digits."""
        branches = self.branches
        if self.is_rescaled:
            values = unscaled(values)
        values = self._allowed(values, batch, mask)
        logits = (values - branches.spread(branches.reduce(th.amax, values))) / self.temperature
        return logits - branches.spread(branches.reduce(th.logsumexp, logits))
