"""Interquartile means with bootstrap intervals, as tables and curves."""

import itertools
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import trim_mean

from benchmarks.learning.runs import Curve, Job
from benchmarks.report import DOCS, publish, table


def interquartile_mean(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over the first axis, the seeds: the estimate, and the ends of its 95% percentile bootstrap interval."""
    resamples = scores[np.random.default_rng(0).integers(len(scores), size=(10_000, len(scores)))]
    low, high = np.percentile(trim_mean(resamples, 0.25, axis=1), (2.5, 97.5), axis=0)
    return trim_mean(scores, 0.25), low, high


def with_interval(scores: np.ndarray, decimals: int = 0) -> str:
    return "{} ({} to {})".format(*(f"{value:,.{decimals}f}" for value in interquartile_mean(scores)))


def scores_table(
    curves: dict[Job, Curve], tasks: Sequence[str], arms: Sequence[str], seeds: range, decimals: int
) -> str:
    rows = []
    for task, arm in itertools.product(tasks, arms):
        _, scores, *seconds = np.array([curves[Job(task, arm, seed)] for seed in seeds]).transpose(2, 0, 1)
        finals = ", ".join(f"{score:.{decimals}f}" for score in scores[:, -1])
        summaries = (with_interval(values, decimals) for values in (scores[:, -1], scores.mean(axis=1)))
        rows.append((task, arm, *summaries, finals, *(with_interval(times[:, -1]) for times in seconds)))
    return table(("task", "arm", "at the end", "mean over training", "end by seed", "seconds")[: len(rows[0])], rows)


def style_steps(ax: plt.Axes) -> None:
    ax.xaxis.set_major_formatter(lambda step, _: f"{step / 1000:g}k")
    ax.spines[["top", "right"]].set_visible(False)


def report_curves(
    study: str,
    curves: dict[Job, Curve],
    tasks: Sequence[str],
    arms: Sequence[str],
    seeds: range,
    measure: str = "return of the greedy policy",
    decimals: int = 0,
) -> None:
    """Only tasks whose every run is done are shown, so that no seed is left out."""
    tasks = [task for task in tasks if all(Job(task, arm, seed) in curves for arm in arms for seed in seeds)]
    if not tasks:
        return
    clocks = ["env steps", "seconds"][: len(curves[Job(tasks[0], arms[0], seeds[0])][0]) - 1]
    size = (1.5 + 4.5 * len(tasks), 1 + 3 * len(clocks))
    figure, axes = plt.subplots(len(clocks), len(tasks), figsize=size, layout="constrained", squeeze=False)
    for column, task in zip(axes.T, tasks, strict=True):
        for arm in arms:
            steps, scores, *seconds = np.array([curves[Job(task, arm, seed)] for seed in seeds]).transpose(2, 0, 1)
            mean, low, high = interquartile_mean(scores)
            for ax, clock, times in zip(column, clocks, (steps, *seconds), strict=True):
                ax.plot(times.mean(axis=0), mean, label=arm)
                ax.fill_between(times.mean(axis=0), low, high, alpha=0.12)
                ax.set(xlabel=clock, ylabel=measure if task == tasks[0] else None)
                ax.spines[["top", "right"]].set_visible(False)
        column[0].set_title(task)
        style_steps(column[0])
    figure.legend(axes[0, 0].lines, arms, loc="outside lower center", ncols=len(arms), frameon=False)
    figure.savefig(DOCS / "images" / f"{study}.png", dpi=100)
    scores = scores_table(curves, tasks, arms, seeds, decimals)
    publish("results.md", study, f"![Learning curves](images/{study}.png)\n\n{scores}")
