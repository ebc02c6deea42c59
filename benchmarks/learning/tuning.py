"""Chooses the classic-control settings of `sb3-per train`, on seeds that no other study reports."""

from typing import Any

import numpy as np

from benchmarks.learning.runs import Curve, Job, complete
from benchmarks.learning.settings import ZOO_DQN
from benchmarks.learning.tuned import shipped_settings, train
from benchmarks.report import publish, table

SEEDS = range(100, 103)
CANDIDATES = {f"{n_steps}-step": {"n_steps": n_steps} for n_steps in (3, 5, 10)}
# What all candidates change: RL Zoo's learning rate falls to 0, and the two long tasks get less work.
COMMON: dict[str, dict[str, Any]] = {
    "CartPole-v1": {},
    "Acrobot-v1": {"n_timesteps": 50_000, "batch_size": 64, "train_freq": 16, "gradient_steps": 8},
    "MountainCar-v0": {"n_timesteps": 60_000, "batch_size": 64},
}


def candidate(task: str, arm: str) -> dict[str, Any]:
    """In the notation of RL Zoo's YAML files."""
    steps, zoo = ZOO_DQN[task]
    base = {"n_timesteps": steps, "policy": "MlpPolicy", **zoo, "learning_rate": f"lin_{zoo['learning_rate']}"}
    return base | COMMON[task] | CANDIDATES[arm]


def run(job: Job) -> Curve:
    return train(job, candidate(job.task, job.arm))


def main() -> None:
    jobs = [Job(task, arm, seed) for seed in SEEDS for task in COMMON for arm in CANDIDATES]
    curves = complete("tuning", jobs, run)
    if not curves.keys() >= set(jobs):
        return
    rows = []
    for task in COMMON:
        # The mean over seeds and over the last half of training, which a late collapse lowers too.
        scores = {
            arm: np.mean([[score for _, score in curves[Job(task, arm, seed)][10:]] for seed in SEEDS])
            for arm in CANDIDATES
        }
        best = max(scores, key=scores.__getitem__)
        rows.append((task, *(f"**{score:.0f}**" if arm == best else f"{score:.0f}" for arm, score in scores.items())))
        if shipped_settings(task) != candidate(task, best):
            print(f"per-dqn.yml does not have the best settings for {task}: {candidate(task, best)}")
    publish("results.md", "tuning", table(("task", *CANDIDATES), rows))


if __name__ == "__main__":
    main()
