"""A study's results as interquartile means over its seeds, with bootstrap intervals."""

from typing import NamedTuple

import numpy as np
from scipy.stats import trim_mean

from benchmarks.learning.runs import Job, read

TIE = "a tie"


class Estimate(NamedTuple):
    """An interquartile mean, and the ends of its 95% percentile bootstrap interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def text(self, decimals: int) -> str:
        return f"{self.value:,.{decimals}f} ({self.low:,.{decimals}f} to {self.high:,.{decimals}f})"


def over_seeds(scores: np.ndarray) -> Estimate:
    """Summarise scores along their first axis, which has the seeds."""
    n_seeds = len(scores)
    if n_seeds < 3:
        raise ValueError(f"An interval needs at least three seeds, got {n_seeds}")
    resamples = scores[np.random.default_rng(0).integers(n_seeds, size=(10_000, n_seeds))]
    low, high = np.percentile(trim_mean(resamples, 0.25, axis=1), (2.5, 97.5), axis=0)
    return Estimate(trim_mean(scores, 0.25), low, high)


class Arm(NamedTuple):
    """All runs of one arm on one task. Both arrays have the shape (seeds, evaluations)."""

    steps: np.ndarray
    scores: np.ndarray

    def at_the_end(self) -> Estimate:
        return over_seeds(self.scores[:, -1])

    def over_training(self) -> Estimate:
        return over_seeds(self.scores.mean(axis=1))


class Study(NamedTuple):
    name: str
    n_seeds: int

    def arm(self, task: str, arm: str) -> Arm:
        """Read an arm from the study's CSV. A missing run is a KeyError, so that no seed is left out."""
        curves = read(self.name)
        points = np.array([curves[Job(task, arm, seed)] for seed in range(self.n_seeds)])
        return Arm(steps=points[..., 0], scores=points[..., 1])


def verdict(before: Arm, after: Arm) -> str:
    """Say what a change did. Where the intervals overlap, both at the end and over training, it is a tie."""
    findings = []
    if after.over_training().low > before.over_training().high:
        findings.append("learns sooner")
    if after.over_training().high < before.over_training().low:
        findings.append("learns later")
    if after.at_the_end().low > before.at_the_end().high:
        findings.append("ends higher")
    if after.at_the_end().high < before.at_the_end().low:
        findings.append("ends lower")
    return ", ".join(findings) or TIE
