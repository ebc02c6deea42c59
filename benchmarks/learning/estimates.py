"""``estimate_return`` against the truth: four tasks, five policies each, two discounts, and a new log for each seed.

The estimator's constants were chosen on the seeds 100 and 101, which are not among those reported.
"""

import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.learning.estimate_tasks import GAMMAS, ROWS, TASKS, Policy, check_against_envs
from benchmarks.learning.runs import Curve, Job, complete
from benchmarks.report import hardware, table
from sb3_per import estimate_return

SEEDS = (2, 3)  # the estimator's constants were chosen on others
MEASURES = ("true_value", "logged_value", "true_logged_value", "gain_low", "gain_high", "agreement", "seconds")
TIE = 0.01  # true values that differ by less than this share of the log's are not ranked
LARGE = "0.9, ten times the rows"


@functools.lru_cache(maxsize=1)
def prepared(name: str, seed: int, rows: int) -> tuple[dict[str, np.ndarray], list[Policy], list[dict[float, float]]]:
    """Return a log, the policies, and the true values of the logger and of each policy."""
    task = TASKS[name](seed)
    log, starts = task.log(rows)
    truths = [task.true_values(rule, starts) for rule in (task.logger, *task.rules())]
    return log, [Policy(task, rule) for rule in task.rules()], truths


def run(job: Job) -> Curve:
    """Return a row for each policy: its number, its estimated value, and the measures. A refusal gives NaN."""
    gamma = float(job.arm.partition(",")[0])
    log, policies, (of_logger, *truths) = prepared(job.task, job.seed, 10 * ROWS if job.arm == LARGE else ROWS)
    rows = []
    for number, (policy, truth) in enumerate(zip(policies, truths, strict=True)):
        start = time.process_time()
        try:
            estimate = estimate_return(policy, log, gamma=gamma, seed=5 * job.seed + number)
        except ValueError as refusal:
            print(*job, number, refusal)
            rows.append((number, *[math.nan] * (1 + len(MEASURES))))
            continue
        values = estimate.value, truth[gamma], estimate.logged_value, of_logger[gamma]
        seconds = time.process_time() - start
        rows.append((number, *values, estimate.gain_low, estimate.gain_high, estimate.agreement, seconds))
    return rows


def rankings(curve: Curve) -> Iterator[bool]:
    """Yield for each pair of one log's policies whether the estimates put them in the true order."""
    for one, other in itertools.combinations(curve, 2):
        _, value, truth, _, logged_truth, *_ = one
        _, other_value, other_truth, *_ = other
        if abs(truth - other_truth) >= TIE * abs(logged_truth):  # which is false for a refusal
            yield (value > other_value) == (truth > other_truth)


def share(flags: list[bool] | np.ndarray) -> str:
    return f"{np.mean(flags):.0%} of {len(flags)}"


class Judged(NamedTuple):
    """How the estimates compare with the truth. The arrays have an entry for each policy that was not refused."""

    errors: np.ndarray  # as shares of the log's true value
    holds_gain: np.ndarray  # whether the interval holds the true gain
    seconds: np.ndarray
    is_ranked_rightly: list[bool]  # for each pair of policies
    n_right_verdicts: int
    n_wrong_verdicts: int
    n_refused: int


def judged(curves: list[Curve]) -> Judged:
    rows = np.concatenate(curves)
    is_refused = np.isnan(rows[:, 1])
    _, values, truths, _, logged_truths, lows, highs, _, seconds = rows[~is_refused].T
    gains = truths - logged_truths
    is_verdict = (lows > 0) | (highs < 0)
    has_right_sign = np.sign(lows) == np.sign(gains)
    return Judged(
        errors=abs((values - truths) / logged_truths),
        holds_gain=(lows <= gains) & (gains <= highs),
        seconds=seconds,
        is_ranked_rightly=[is_right for curve in curves for is_right in rankings(curve)],
        n_right_verdicts=np.count_nonzero(is_verdict & has_right_sign),
        n_wrong_verdicts=np.count_nonzero(is_verdict & ~has_right_sign),
        n_refused=np.count_nonzero(is_refused),
    )


def summary(curves: list[Curve]) -> list[str]:
    found = judged(curves)
    return [
        f"{np.median(found.errors):.1%}, {found.errors.max():.0%}",
        share(found.is_ranked_rightly),
        share(found.holds_gain),
        f"{found.n_right_verdicts}, {found.n_wrong_verdicts}",
        str(found.n_refused),
        f"{np.median(found.seconds):.0f}",
    ]


if __name__ == "__main__":
    check_against_envs()
    jobs = [Job(task, str(gamma), seed) for seed in SEEDS for task in TASKS for gamma in GAMMAS]
    jobs.insert(len(TASKS) * len(GAMMAS), Job("inventory", LARGE, SEEDS[0]))
    results = complete("estimates", jobs, run, MEASURES)
    groups = {
        (task, arm): [curve for job, curve in results.items() if job[:2] == (task, arm)]
        for task, arm in itertools.product(TASKS, (*map(str, GAMMAS), LARGE))
    }
    groups["**all**", ""] = list(results.values())
    header = ("task", "gamma", "error: median, worst", "pairs ranked rightly", "intervals that hold the gain")
    header += ("verdicts: right, wrong", "refused", "seconds")
    rows = [(*names, *summary(curves)) for names, curves in groups.items() if curves]
    print(f"{table(header, rows)}\n\n{hardware()}.")
