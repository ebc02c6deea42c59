"""Watching training: the mean Q-value, and warnings that say why a run fails."""

from __future__ import annotations

import math

import numpy as np
import torch as th

from sb3_per._buffers.access import reads_in_its_own_way
from sb3_per._buffers.batches import ReplaySamples
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._dqn.learning import Learning
from sb3_per._dqn.stepper import purity
from sb3_per._networks.backup import unscaled
from sb3_per._util.warn import warn

LOOK_INTERVAL = 64  # in gradient steps
_LEAST_SLACK = 10.0  # an untrained network's values may be this far from any return
_FEWEST_TARGET_UPDATES = 10
_SHORT_RUN = 1_000  # steps, which only try a program out
_REWARDS_AT_ONCE = 2**16


class Watching(Learning):
    """Looks at one gradient step in many. ``_n_updates`` decides which, so a resumed run looks at the same ones."""

    _reward_range = (0.0, 0.0)  # the least and the greatest reward of one step that the model has met, or 0
    _q_mean: float | None = None
    _given_warnings: frozenset[str] = frozenset()

    def _watch(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> None:
        count = self._n_updates
        if count % LOOK_INTERVAL == 0 or (count < LOOK_INTERVAL and count.bit_count() == 1):
            with th.no_grad():
                self._look(batch, q_values, targets)

    def _look(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> None:
        """Examine the gradient step that has just been taken. This runs without gradients."""
        rewards = batch.rewards
        if batch.discounts is not None and self.gamma < 1:  # the constant reward that gives the same n-step sum
            rewards = rewards * ((1 - self.gamma) / (1 - batch.discounts)).nan_to_num(posinf=1.0)
        self._note_rewards(rewards.numpy(force=True))
        values = self._branches.taken(self._make_head().values(q_values), batch.actions)
        if self.value_rescaling:
            values = unscaled(values)
        self._q_mean = values[values.isfinite()].mean().item()  # an infinite value marks a forbidden action
        self._record_q_mean()
        self._check_values(self._q_mean)

    def _record_q_mean(self) -> None:
        if self._q_mean is not None:
            self.logger.record("train/q_mean", self._q_mean)

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._given_warnings:
            self._given_warnings |= {kind}
            warn(message)

    # Rewards

    def _learns_from_rewards(self) -> bool:
        """Tell whether the rewards say how large the targets are. A user's target may clip, scale or add to them."""
        return purity.is_not_overridden(self, ["compute_target"])

    def _note_rewards(self, rewards: np.ndarray) -> None:
        least, greatest = self._reward_range
        finite = rewards[np.isfinite(rewards)]
        self._reward_range = float(finite.min(initial=least)), float(finite.max(initial=greatest))

    def _note_stored_rewards(self) -> None:
        """Read every stored reward, since the batches that were looked at may have missed a rare one."""
        buffer: object = self.replay_buffer
        if not isinstance(buffer, SumTreeReplayBuffer):
            extremes = _extremes(getattr(buffer, "rewards", np.zeros(1)))
        elif reads_in_its_own_way(buffer):  # its batches may have other rewards than it stores
            return
        else:
            extremes = _extreme_rewards_in(buffer)
        if self._vec_normalize_env is not None:
            extremes = self._vec_normalize_env.normalize_reward(extremes)
        self._note_rewards(extremes)

    # Values that diverge

    def _largest_bonus(self) -> float:
        """Give the most by which the target or the loss may move a value at each step, beyond its reward."""
        bonus = self.conservative_weight
        if self.munchausen_weight:
            bonus += self.munchausen_weight + self.munchausen_temperature * math.log(self._branches.n_outputs)
        return bonus

    def _possible_returns(self) -> tuple[float, float]:
        least, greatest = self._reward_range
        bonus = self._largest_bonus()
        return (least - bonus) / (1 - self.gamma), (greatest + bonus) / (1 - self.gamma)

    def _is_impossible(self, value: float) -> bool:
        low, high = self._possible_returns()
        overshoot = 2 * max(map(abs, self._reward_range))  # of the first steps, which are as large as the unit
        slack = max((high - low) / 2, overshoot, _LEAST_SLACK)
        return value < low - slack or value > high + slack

    def _check_values(self, mean: float) -> None:
        if self.gamma >= 1 or "values" in self._given_warnings or not self._is_impossible(mean):
            return
        if not self._learns_from_rewards():
            return
        self._note_stored_rewards()
        if self._is_impossible(mean):
            low, high = self._possible_returns()
            self._warn_once(
                "values",
                f"The Q-values diverge: their mean is {mean:.3g}, but the stored rewards and gamma={self.gamma:g} "
                f"allow only returns from {low:.3g} to {high:.3g}. Lower learning_rate, or raise "
                "target_update_interval or n_steps. If you learn from a log, also raise conservative_weight.",
            )

    # A target network that stands still

    def _check_target_updates(self, total_timesteps: int) -> None:
        """Warn if a new run is too short for its target network. Each update carries a reward ``n_steps`` back."""
        steps = total_timesteps - self.learning_starts
        if steps <= _SHORT_RUN or self.gamma == 0 or self.gradient_steps == 0 or self.tau == 0:
            return
        steps_per_update = self.target_update_interval / self.tau
        if steps_per_update > _SHORT_RUN and steps < _FEWEST_TARGET_UPDATES * steps_per_update:
            self._warn_once(
                "target",
                f"With target_update_interval={self.target_update_interval:,} and tau={self.tau:g}, the target network "
                f"will hardly be updated in this run of {total_timesteps:,} steps, so values cannot learn of rewards "
                "more than a few steps ahead. Pass target_update_interval=250 with tau=1, or train for longer.",
            )


def _extremes(rewards: np.ndarray) -> np.ndarray:
    return np.array([np.min(rewards), np.max(rewards)])


def _extreme_rewards_in(buffer: SumTreeReplayBuffer) -> np.ndarray:
    store = store_of(buffer)
    extremes = np.zeros(2)
    with store.lock:
        indices = buffer.stored_indices()
        for start in range(0, len(indices), _REWARDS_AT_ONCE):
            with store.locating(indices[start : start + _REWARDS_AT_ONCE]) as steps:
                extremes = _extremes(np.append(steps.rewards(), extremes))
    return extremes
