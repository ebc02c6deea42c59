"""MinAtar Breakout with the updates and priorities of Sujit et al. (2023), as a check on `minatar`'s recipe."""

import math

import numpy as np
import torch as th

from benchmarks.learning.minatar import N_ENVS, SEEDS, train
from benchmarks.learning.runs import Curve, Job, complete
from benchmarks.learning.summary import with_interval
from benchmarks.report import publish, table
from sb3_per import PrioritizedDQN, ReplaySamples

JOBS = [Job("Breakout", "proportional", seed) for seed in SEEDS]


class LossAsPriority(PrioritizedDQN):
    def compute_priority(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return self.compute_loss(batch, q_values, targets)


def run(job: Job) -> Curve:
    return train(
        job,
        LossAsPriority,
        {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.95, "eps": 0.01, "centered": True}},
        learning_rate=2.5e-4,
        batch_size=32,
        gradient_steps=N_ENVS,
        double_q=False,
        max_grad_norm=math.inf,
        replay_buffer_kwargs={"beta": (0.4, 0.46), "epsilon": 1e-5},  # their beta reaches 1 at 5M steps
    )


def main() -> None:
    curves = complete("minatar_paper", JOBS, run)
    if not curves.keys() >= set(JOBS):
        return
    scores = np.array([curves[job] for job in JOBS])[..., 1]
    summaries = (with_interval(values, 1) for values in (scores[:, -1], scores.mean(axis=1)))
    row = (JOBS[0].task, JOBS[0].arm, *summaries, ", ".join(f"{score:.1f}" for score in scores[:, -1]))
    header = ("task", "arm", "final return", "mean over training", "final return by seed")
    publish("results.md", "minatar_paper", table(header, [row]))


if __name__ == "__main__":
    main()
