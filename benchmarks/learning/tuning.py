"""Chooses the classic-control settings of `sb3-per train`, on seeds that no other study reports.

For Acrobot, the seeds of `classic` influenced the candidates, so they are not wholly held out.
"""

from typing import Any

import numpy as np

from benchmarks.learning.runs import Curve, Job, complete
from benchmarks.learning.settings import ZOO_DQN, shipped_settings
from benchmarks.learning.tuned import train
from benchmarks.report import table

SEEDS = range(100, 103)


def _varied(n_steps: tuple[int, ...], label: str = "", **changes: int) -> dict[str, dict[str, int]]:
    return {f"{n}-step{label}": {**changes, "n_steps": n} for n in n_steps}


# What each candidate changes in RL Zoo's settings, besides letting the learning rate fall to 0.
CANDIDATES = {
    "CartPole-v1": _varied((3, 5, 10)),
    "Acrobot-v1": _varied((3, 5, 10), n_timesteps=50_000, batch_size=64, train_freq=16, gradient_steps=8)
    | _varied((1, 3), ", full length"),
    "MountainCar-v0": _varied((3, 5, 10), n_timesteps=60_000, batch_size=64),
}


def candidate(task: str, arm: str) -> dict[str, Any]:
    """Give a candidate's settings, in the notation of RL Zoo's YAML files."""
    steps, zoo = ZOO_DQN[task]
    base = {"n_timesteps": steps, "policy": "MlpPolicy", **zoo, "learning_rate": f"lin_{zoo['learning_rate']}"}
    return base | CANDIDATES[task][arm]


def run(job: Job) -> Curve:
    return train(job, candidate(job.task, job.arm))


def late_score(curves: dict[Job, Curve], task: str, arm: str) -> float:
    """Average over the seeds and over the last half of training, so that a late collapse counts too."""
    scores = np.array([curves[Job(task, arm, seed)] for seed in SEEDS])[..., 1]
    return float(scores[:, 10:].mean())


def main() -> None:
    jobs = [Job(task, arm, seed) for seed in SEEDS for task, arms in CANDIDATES.items() for arm in arms]
    curves = complete("tuning", jobs, run)
    if not curves.keys() >= set(jobs):
        return
    for task, arms in CANDIDATES.items():
        scores = {arm: late_score(curves, task, arm) for arm in arms}
        print(table((task, "score"), [(arm, f"{score:.1f}") for arm, score in scores.items()]), end="\n\n")
        best = candidate(task, max(scores, key=scores.__getitem__))
        if shipped_settings("per-dqn", task) != best:
            print(f"per-dqn.yml does not have the best settings for {task}: {best}")


if __name__ == "__main__":
    main()
