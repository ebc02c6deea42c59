"""Fitted Q evaluation (Le, Voloshin and Yue 2019), sped up by least squares (Lagoudakis and Parr 2003).

Plain fitting looks one step further with each round, so it needs hundreds at a discount of 0.99. Here each round solves
the Bellman equation on the networks' hidden layers, and the networks then learn from the targets of that solution.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import torch as th

from sb3_per._offline.estimate.encoding import Encoded, as_floats
from sb3_per._offline.estimate.ensemble import BATCH_SIZE, N_FEATURES, Ensemble

_FEWEST_DRAWS = 1_024  # of each member in a round
_MOST_DRAWS = 8_192
_ROWS_AT_ONCE = 1_024  # their features stay in the processor's cache
_SIDE_WEIGHT = 3.0  # of all side targets together, beside the value's 1
_RIDGE = 1e-4
_DAMPING = 0.3


@dataclasses.dataclass(kw_only=True)
class Problem:
    """The equation ``Q(inputs) = rewards + discounts * Q(next_inputs)``, over ``N`` steps."""

    inputs: Encoded
    next_inputs: Encoded
    first_inputs: Encoded  # those whose values are wanted, for steps that start an episode
    rewards: th.Tensor  # (N,), of about unit size
    discounts: th.Tensor  # (N,), 0 where an episode terminates
    horizon: float  # no episode has a greater discounted length
    is_first: np.ndarray  # (N,)
    relevance: np.ndarray  # (N,) positive weights, which say where the fit should be best
    side_targets: th.Tensor  # (N, any), standardised. Predicting these too gives the networks better features.

    def bounded(self, values: th.Tensor) -> th.Tensor:
        """Clamp values to what the rewards allow."""
        low, high = self.rewards.aminmax()
        return values.clamp(min(low.item(), 0) * self.horizon, max(high.item(), 0) * self.horizon)


def fitted_values(
    problem: Problem, samples: list[np.ndarray], n_rounds: int, rng: np.random.Generator, on_round: Callable[[], object]
) -> np.ndarray:
    """Fit a network to each sample of steps, and return the mean value that each gives its own first states."""
    fit = _Fit(problem, samples, rng)
    for number in range(n_rounds):
        fit.run_round(number / n_rounds)
        on_round()
    return np.array([fit.final_value(member) for member in range(len(samples))])


class _Fit:
    def __init__(self, problem: Problem, samples: list[np.ndarray], rng: np.random.Generator) -> None:
        self._problem = problem
        self._samples = samples
        self._rng = rng
        n_steps = len(problem.rewards)
        self._n_draws = min(max(2 * n_steps, _FEWEST_DRAWS), _MOST_DRAWS)
        n_sides = problem.side_targets.shape[1]
        self._loss_weights = as_floats(np.array([1, *[_SIDE_WEIGHT / n_sides] * n_sides]))
        typical_inputs = problem.inputs.take(th.from_numpy(rng.integers(n_steps, size=_FEWEST_DRAWS)))
        self._ensemble = Ensemble(len(samples), typical_inputs, 1 + n_sides, rng)
        # A network gives standardised values. These turn them into the rewards' units.
        self._means = as_floats(np.zeros(len(samples)))
        self._spreads = as_floats(np.zeros(len(samples)))

    def run_round(self, progress: float) -> None:
        problem = self._problem
        rows = th.stack([self._draw(sample) for sample in self._samples])
        targets = th.stack([self._targets(member, drawn) for member, drawn in enumerate(rows)])
        self._means = targets.mean(dim=1)
        self._spreads = targets.std(dim=1) + 1e-6
        targets = (targets - self._means[:, None]) / self._spreads[:, None]
        for batch, values in zip(rows.split(BATCH_SIZE, dim=1), targets.split(BATCH_SIZE, dim=1), strict=True):
            wanted = th.cat([values[..., None], problem.side_targets[batch]], dim=2)
            errors = self._ensemble.outputs(problem.inputs.take(batch)) - wanted
            self._ensemble.learn((errors.square().mean(dim=1) * self._loss_weights).sum(), progress)

    def final_value(self, member: int) -> float:
        """Solve the equation over the member's whole sample, and return the mean value of its first states."""
        problem = self._problem
        sample = self._samples[member]
        equations = _Equations(problem.horizon)
        for rows in th.from_numpy(sample).split(_ROWS_AT_ONCE):
            self._add(equations, member, rows, as_floats(problem.relevance[rows.numpy()]))
        head = equations.solve(self._own_head(member))
        firsts = th.from_numpy(sample[problem.is_first[sample]]).split(_ROWS_AT_ONCE)
        values = th.cat([self._ensemble.features(member, problem.first_inputs.take(rows)) @ head for rows in firsts])
        return problem.bounded(values.mean()).item()

    def _draw(self, sample: np.ndarray) -> th.Tensor:
        relevance = self._problem.relevance[sample]
        return th.from_numpy(self._rng.choice(sample, self._n_draws, p=relevance / relevance.sum()))

    def _targets(self, member: int, rows: th.Tensor) -> th.Tensor:
        problem = self._problem
        equations = _Equations(problem.horizon)
        next_features = [
            self._add(equations, member, some, problem.rewards.new_ones(len(some)))
            for some in rows.split(_ROWS_AT_ONCE)
        ]
        head = equations.solve(self._own_head(member))
        next_values = th.cat([features @ head for features in next_features])
        return problem.rewards[rows] + problem.discounts[rows] * problem.bounded(next_values)

    def _add(self, equations: _Equations, member: int, rows: th.Tensor, weights: th.Tensor) -> th.Tensor:
        """Add these steps to the equations, and return the features of their next inputs."""
        problem = self._problem
        features = self._ensemble.features(member, problem.inputs.take(rows))
        next_features = self._ensemble.features(member, problem.next_inputs.take(rows))
        differences = th.addcmul(features, problem.discounts[rows, None], next_features, value=-1)
        equations.add(features, differences, problem.rewards[rows], weights)
        return next_features

    def _own_head(self, member: int) -> th.Tensor:
        head = self._ensemble.first_head(member) * self._spreads[member]
        head[0] += self._means[member]
        return head


class _Equations:
    """The least-squares form of the Bellman equation, for features whose first is constant."""

    def __init__(self, horizon: float) -> None:
        self._horizon = horizon
        self._gram = th.from_numpy(np.zeros((N_FEATURES, N_FEATURES)))
        self._dynamics = th.zeros_like(self._gram)
        self._rewards = th.zeros_like(self._gram[0])

    def add(self, features: th.Tensor, differences: th.Tensor, rewards: th.Tensor, weights: th.Tensor) -> None:
        """Add ``B`` steps. ``differences`` are the ``(B, N_FEATURES)`` features less the discounted next ones."""
        weighted = (features * weights[:, None]).T
        self._gram += weighted @ features
        self._dynamics += weighted @ differences
        self._rewards += weighted @ rewards

    def solve(self, start: th.Tensor) -> th.Tensor:
        """Return the coefficients with the least projected Bellman error, moved from ``start`` as far as data warrants.

        The exact solution can be wild when the policy differs from the log's, so the step is damped.
        """
        total_weight = self._gram[0, 0]
        gram = self._gram / total_weight
        dynamics = self._dynamics / total_weight
        variances = gram.diagonal() - gram[0].square()
        ridge = th.diag(th.full_like(variances, _RIDGE * max(variances.mean().item(), 0.01)))
        ridge[0, 0] = 0  # the values' level is left free
        projected = th.linalg.solve(gram + ridge, dynamics)
        damping = (_DAMPING**2 * gram + ridge) / self._horizon**2
        residuals = self._rewards / total_weight - dynamics @ start.double()
        step = th.linalg.solve(dynamics.T @ projected + damping, projected.T @ residuals)
        return start + step.float()
