"""How near a policy's actions are to the logged ones, and where the log has none like them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_per._networks.branches import branches_with
from sb3_per._offline.estimate.encoding import Encoded, as_floats, choices_in, sizes_of
from sb3_per._offline.estimate.ensemble import BATCH_SIZE, Ensemble

_N_BINS = 10  # a continuous decision is judged in tenths of its logged range
_N_MEMBERS = 4
_MOST_EPOCHS = 3  # with more, the networks would learn a small log by heart
_MOST_GRADIENT_STEPS = 400
_ROWS_AT_ONCE = 2_048
_ENOUGH_ROWS = 100
_ENOUGH_COMBINED_ROWS = 10
_EFFECTIVE_SHARE = 0.3


class Gaps(NamedTuple):
    """Shares of the steps in which a policy's action is unlike the log's."""

    untried: float  # the log hardly has one of its decisions in such a state
    uncombined: float  # the log hardly has all of its decisions together


class LoggedActions:
    """The log's ``(N, decisions)`` actions, with a model of how likely each choice was in each state."""

    def __init__(self, actions: np.ndarray, space: spaces.Space, states: Encoded, rng: np.random.Generator) -> None:
        self._actions = actions
        self._space = space
        self._is_continuous = isinstance(space, spaces.Box)
        self._low = actions.min(axis=0)
        self._high = actions.max(axis=0)
        # The floor allows for rounding, where a decision is constant.
        self._bin_widths = np.maximum((self._high - self._low) / _N_BINS, 1e-6 * abs(self._high) + 1e-30)
        sizes = np.full(actions.shape[1], _N_BINS) if self._is_continuous else sizes_of(space)
        self._branches = branches_with(tuple(sizes.tolist()))
        # A choice counts as tried unless it is both far rarer than by chance, and too rare for a log of this size.
        too_rare_for_log = max(_ENOUGH_ROWS / len(actions), 0.002)
        self._least_probabilities = np.repeat(np.minimum(0.1 / sizes, too_rare_for_log), sizes)
        positions = self._positions(actions)
        self._log_counts = as_floats(np.log(np.bincount(positions.ravel(), minlength=sizes.sum()) + 0.1))
        self._ensemble = self._fit(states, th.from_numpy(positions), rng)

    def check_has(self, chosen: np.ndarray) -> None:
        """Refuse discrete choices that the log never has."""
        if self._is_continuous:
            return
        for decision, (choices, logged) in enumerate(zip(chosen.T, self._actions.T, strict=True)):
            unseen = np.setdiff1d(choices, logged)
            if len(unseen):
                which = f" for decision {decision}" if self._branches.count > 1 else ""
                raise ValueError(
                    f"the policy chooses the action {unseen[0]:g}{which}, which the log never has, so the log cannot "
                    "say what that earns. Log some steps with it, or keep the policy to the logged actions, "
                    "as conservative_weight does"
                )

    def agreement(self, chosen: np.ndarray) -> float:
        """Return the share of steps in which each decision is the logged one, or within a bin's width of it."""
        tolerances = self._bin_widths if self._is_continuous else 0
        return float((abs(chosen - self._actions) <= tolerances).all(axis=1).mean())

    def nearness(self, chosen: np.ndarray) -> np.ndarray:
        """Weight each step by how near its action is to the chosen one, as sharply as leaves enough of the log."""
        if self._is_continuous:
            spreads = np.maximum(self._actions.std(axis=0), self._bin_widths / _N_BINS)
            distances = np.linalg.norm((chosen - self._actions) / spreads, axis=1)
        else:
            distances = (chosen != self._actions).sum(axis=1)
        for sharpness in np.geomspace(4, 0.05, 30):
            weights = np.exp(-sharpness * (distances - distances.min())) + 1e-6
            if weights.sum() ** 2 >= _EFFECTIVE_SHARE * len(weights) * np.square(weights).sum():
                break
        return weights

    def tried(self, states: Encoded) -> np.ndarray:
        """Return ``(N, choices)`` flags: whether the log has a choice in states like each of these."""
        return self._probabilities(states) >= self._least_probabilities

    def gaps(self, states: Encoded, chosen: np.ndarray, weights: np.ndarray) -> Gaps:
        """Measure how much of what is chosen in the log's states the log lacks. ``weights`` are the steps'."""
        positions = self._positions(chosen)
        probabilities = np.take_along_axis(self._probabilities(states), positions, axis=1)
        is_tried = probabilities >= self._least_probabilities[positions]
        if self._is_continuous:
            is_tried &= (self._low - self._bin_widths <= chosen) & (chosen <= self._high + self._bin_widths)
        is_tried |= chosen == self._actions
        expected_rows = len(chosen) * probabilities.prod(axis=1)
        return Gaps(
            untried=float(np.average(~is_tried.all(axis=1), weights=weights)),
            uncombined=float(np.average(np.exp(-expected_rows / _ENOUGH_COMBINED_ROWS), weights=weights)),
        )

    @th.no_grad()
    def _probabilities(self, states: Encoded) -> np.ndarray:
        """Return the ``(N, choices)`` probabilities that the log has each choice in these states."""
        probabilities = []
        for rows in th.from_numpy(np.arange(len(states.numbers))).split(_ROWS_AT_ONCE):
            inputs = states.take(rows).expand(_N_MEMBERS, -1, -1)
            probabilities.append(self._log_probabilities(self._ensemble, inputs).exp().mean(dim=0))
        return th.cat(probabilities).numpy()

    def _positions(self, actions: np.ndarray) -> np.ndarray:
        """Return where each decision's choice or bin is among the networks' outputs."""
        if self._is_continuous:
            choices = ((actions - self._low) / self._bin_widths).clip(0, _N_BINS - 1).astype(np.int64)
        else:
            choices = choices_in(actions, self._space)
        return choices + self._branches.offsets

    def _fit(self, states: Encoded, positions: th.Tensor, rng: np.random.Generator) -> Ensemble:
        n_steps = min(_MOST_EPOCHS * len(positions) // BATCH_SIZE + 1, _MOST_GRADIENT_STEPS)
        batches = th.from_numpy(rng.integers(len(positions), size=(n_steps, _N_MEMBERS, BATCH_SIZE)))
        ensemble = Ensemble(_N_MEMBERS, states.take(batches[0].ravel()), self._branches.n_outputs, rng)
        for step, rows in enumerate(batches):
            log_probabilities = self._log_probabilities(ensemble, states.take(rows))
            ensemble.learn(-log_probabilities.gather(2, positions[rows]).mean(), step / n_steps)
        return ensemble

    def _log_probabilities(self, ensemble: Ensemble, inputs: th.Tensor) -> th.Tensor:
        """Map ``(K, B, inputs)`` to ``(K, B, choices)``. Before any learning, they are the choices' frequencies."""
        logits = ensemble.outputs(inputs) + self._log_counts
        return th.cat([one.log_softmax(dim=2) for one in logits.split(list(self._branches.sizes), dim=2)], dim=2)
