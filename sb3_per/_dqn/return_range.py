"""Rainbow's ``v_min`` and ``v_max``: a range that follows the returns, or a given one that is watched."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch as th

from sb3_per._buffers.batches import ReplaySamples
from sb3_per._dqn import defaults
from sb3_per._dqn.dqn import PrioritizedDQN
from sb3_per._dqn.migration import OVERRIDDEN
from sb3_per._dqn.update.targets import discounts_of
from sb3_per._dqn.watching import LOOK_INTERVAL
from sb3_per._networks import atoms
from sb3_per._networks.atoms import PAPERS_RANGE, Range
from sb3_per._networks.backup import rescaled, unscaled
from sb3_per._networks.heads import CategoricalHead
from sb3_per._networks.network import RainbowQNetwork
from sb3_per._util import checks

_CLIPPED_TO_WIDEN = 0.02  # of a batch's probability
_CLIPPED_TO_WARN = 0.1  # of the targets
_PILED_UP = 0.75  # of a target's probability, on an atom at an end
_TARGETS_TO_JUDGE_BY = 256
_LARGEST_END = 1e30  # so that the atoms stay finite
_LARGEST_CLIPPED_REWARD = 1.001  # with room for the rounding of n-step sums
_STORED_REWARDS_PER_UPDATE = 256  # how many are read, on average


class ReturnRange(PrioritizedDQN):
    """The networks' atoms are what learning and acting go by. ``v_min`` and ``v_max`` say where those end."""

    q_net: RainbowQNetwork
    q_net_target: RainbowQNetwork
    _follows_returns = False  # as in every release's files
    _is_range_left_out = False
    _took_learned_weights = False
    _n_judged = 0
    _n_clipped = 0

    @property
    def v_min(self) -> float:
        """The least of a categorical distribution's returns. Assigning it moves the atoms, which then stay."""
        return vars(self)["v_min"]

    @v_min.setter
    def v_min(self, value: float) -> None:
        self._move_range(_checked_range(value, self.v_max))
        self._follows_returns = False

    @property
    def v_max(self) -> float:
        """The greatest of a categorical distribution's returns. Assigning it moves the atoms, which then stay."""
        return vars(self)["v_max"]

    @v_max.setter
    def v_max(self, value: float) -> None:
        self._move_range(_checked_range(self.v_min, value))
        self._follows_returns = False

    def _start_range(self, v_min: float | None, v_max: float | None) -> None:
        self._is_range_left_out = v_min is None and v_max is None
        low, high = PAPERS_RANGE
        self._note_range((low if v_min is None else v_min, high if v_max is None else v_max))

    def _suit_defaults_to_task(self) -> None:
        super()._suit_defaults_to_task()
        self._follows_returns = self._is_range_left_out and (self.v_min, self.v_max) == PAPERS_RANGE

    def _check_options(self) -> None:
        super()._check_options()
        self._note_range(_checked_range(self.v_min, self.v_max))

    def _setup_model(self) -> None:
        if {"v_min", "v_max"} & vars(self).get(OVERRIDDEN, set()):
            self._follows_returns = False
        super()._setup_model()

    def _note_range(self, ends: Range) -> None:
        vars(self)["v_min"], vars(self)["v_max"] = ends

    def _has_atoms(self) -> bool:
        return hasattr(self, "q_net") and isinstance(self._make_head(), CategoricalHead)

    def _range_of_atoms(self) -> Range:
        support = self.q_net.support
        return support[0].item(), support[-1].item()

    def _move_range(self, ends: Range, keeps_values: bool = True) -> None:
        self._note_range(ends)
        if self._has_atoms():
            self.q_net.move_atoms(*ends, keeps_values)
            self.q_net_target.move_atoms(*ends, keeps_values)

    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Take weights as ``PrioritizedDQN`` does. If they bring a range, the model takes that, unless it has yours."""
        super().set_parameters(load_path_or_dict, *args, **kwargs)
        if not self._has_atoms():
            return
        own = self.v_min, self.v_max
        if self._follows_returns:
            self._note_range(self._range_of_atoms())
            if not self._n_updates and self.policy.optimizer.state:  # another model has learned them
                self._took_learned_weights = True
        elif self._range_of_atoms() != tuple(self.q_net.support.new_tensor(own).tolist()):
            self._move_range(own)

    def _look(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> None:
        super()._look(batch, q_values, targets)
        if not self._has_atoms() or targets.shape[1:] != self.q_net.support.shape:  # a user's hooks may have any shape
            return
        ends = self._range_of_atoms()
        if self._follows_returns and not self._learns_from_rewards():
            self._follow_targets(ends, targets)
            return
        raw_ends = self._converted(unscaled, ends)
        discounts = discounts_of(batch, self.gamma)
        bonus = self._largest_bonus() if self.munchausen_weight else 0.0
        below, above = atoms.clipped_probabilities(targets, batch.rewards, discounts, raw_ends, bonus)
        if self._follows_returns:
            self._follow_returns(ends, below.mean().item(), above.mean().item())
        else:
            self._check_range(below + above)

    def _converted(self, function: Callable[[th.Tensor], th.Tensor], ends: Range) -> Range:
        """Take two values from the rewards' units to the network's, or back."""
        if not self.value_rescaling:
            return ends
        low, high = function(th.tensor(ends)).tolist()
        return low, high

    def _follow_returns(self, ends: Range, clipped_below: float, clipped_above: float) -> None:
        """Fit the range to the first rewards. From then on, double it wherever it clips returns."""
        if self._is_time_for_stored_rewards():
            self._note_stored_rewards()
        reward_size = max(map(abs, self._reward_range))
        is_for_images = defaults.has_images(self.observation_space, self.policy_kwargs)
        if reward_size <= (_LARGEST_CLIPPED_REWARD if is_for_images else 0):
            return
        least, greatest = self._converted(rescaled, self._reward_range)
        # So far, the values are only noise.
        is_first = ends == PAPERS_RANGE and not is_for_images and not self._took_learned_weights
        if is_first:
            wanted = atoms.around(max(-least, greatest))
        else:
            if clipped_below > _CLIPPED_TO_WIDEN:
                least = min(least, ends[0])
            if clipped_above > _CLIPPED_TO_WIDEN:
                greatest = max(greatest, ends[1])
            wanted = atoms.doubled_until(ends, least, greatest)
        if wanted != ends and max(map(abs, wanted)) < _LARGEST_END:
            self._move_range(wanted, keeps_values=not is_first)

    def _follow_targets(self, ends: Range, targets: th.Tensor) -> None:
        """Double the range wherever a user's own targets pile up at its end."""
        shares = (targets[:, [0, -1]] > _PILED_UP).float().mean(dim=0).tolist()
        reached = [end for end, share in zip(ends, shares, strict=True) if share > _CLIPPED_TO_WIDEN]
        if reached and max(map(abs, ends)) < _LARGEST_END:
            self._move_range(atoms.doubled_until(ends, min(reached), max(reached)))

    def _is_time_for_stored_rewards(self) -> bool:
        """Space the readings of all stored rewards, so that they cost a gradient step alike in a buffer of any size."""
        n_stored = self.replay_buffer.size() * self.n_envs
        looks_apart = n_stored // (_STORED_REWARDS_PER_UPDATE * LOOK_INTERVAL) + 1
        return self._n_updates // LOOK_INTERVAL % looks_apart == 0

    def _check_range(self, clipped: th.Tensor) -> None:
        """Warn if a given range clips many of the targets that have been looked at."""
        self._n_judged += len(clipped)
        self._n_clipped += int((clipped > 0.5).sum())
        if self._n_judged < _TARGETS_TO_JUDGE_BY:
            return
        share = self._n_clipped / self._n_judged
        self._n_judged = 0
        self._n_clipped = 0
        if share > _CLIPPED_TO_WARN:
            self._warn_once(
                "range",
                f"{share:.0%} of Rainbow's targets lie outside [v_min, v_max] = [{self.v_min:g}, {self.v_max:g}], "
                "where it cannot tell good from better. Widen the two to cover every discounted return, or leave "
                "both out of a new model, whose range then follows the returns.",
            )


def _checked_range(v_min: float, v_max: float) -> Range:
    low = checks.number("v_min", v_min, low=-math.inf)
    high = checks.number("v_max", v_max, low=-math.inf)
    if low >= high:
        raise ValueError(f"v_min must be less than v_max, got {low} and {high}")
    return low, high
