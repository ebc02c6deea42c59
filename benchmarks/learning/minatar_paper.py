"""MinAtar Breakout with the updates and priorities of Sujit et al. (2023), as a check on `minatar`'s recipe."""

import math

import torch as th

from benchmarks.learning.minatar import ARMS, N_ENVS, train
from benchmarks.learning.runs import Curve, Job, all_jobs, complete
from sb3_per import PrioritizedDQN, ReplaySamples

GAME = "Breakout"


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
        # Their beta reaches 1 at 5M steps.
        replay_buffer_kwargs={"prioritization": job.arm, "beta": (0.4, 0.46), "epsilon": 1e-5},
    )


if __name__ == "__main__":
    complete("minatar_paper", all_jobs([GAME], ARMS, n_seeds=3), run)
