"""Figures that show whether replay is doing what it should."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sb3_per._core import Core, Transitions

# Figures about all priorities come from this many, so that their cost does not grow with the buffer.
_SURVEY_SIZE = 512


def stored_stats(core: Core, names: Sequence[str]) -> dict[str, float]:
    """Describe what a buffer holds. ``names`` are those of its streams."""
    count = core.count
    if count == 0:
        return {}
    priorities, probabilities = core.survey(_SURVEY_SIZE)
    priorities.sort()
    stats = {
        "priority_max": core.largest_priority,
        "priority_mean": _mean(priorities),
        "priority_p10": _percentile(priorities, 10),
        "priority_p50": _percentile(priorities, 50),
        "priority_p90": _percentile(priorities, 90),
        "effective_sample_size": _evenness(probabilities) * count,
        "stored_rewarded_share": sum(stream.n_rewarded for stream in core.streams) / count,
    }
    if len(names) > 1:
        stats |= {f"stored/{name}": stream.ring.count for name, stream in zip(names, core.streams, strict=True)}
    return stats


def batch_stats(transitions: Transitions, names: Sequence[str]) -> dict[str, float]:
    """Describe the last batch that was drawn."""
    weights, _, streams = transitions.identities()
    stats = {
        "weight_mean": _mean(weights),
        "weight_min": float(weights.min()),
        # New transitions inherit the largest priority, which so hardly ever falls. These follow the latest errors.
        "sampled_priority_mean": _mean(transitions.priorities()),
        "sampled_age": transitions.mean_age,
        "sampled_rewarded_share": transitions.rewarded_share,
    }
    if len(names) > 1:
        shares = (np.bincount(streams, minlength=len(names)) / len(streams)).tolist()
        stats |= {f"sampled_share/{name}": share for name, share in zip(names, shares, strict=True)}
    return stats


def _mean(values: np.ndarray) -> float:
    return float(values.sum() / len(values))  # quicker than NumPy's mean


def _percentile(ascending: np.ndarray, percent: int) -> float:
    return float(ascending[len(ascending) * percent // 100])


def _evenness(probabilities: np.ndarray) -> float:
    """Give Kish's effective sample size, as a share: that of a uniform buffer whose draws would repeat as often."""
    sum_of_squares = probabilities @ probabilities
    if not sum_of_squares:
        return 1.0
    return float(probabilities.sum() ** 2 / (len(probabilities) * sum_of_squares))
