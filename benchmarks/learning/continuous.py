"""TD3 on Pendulum at RL Zoo's settings, with uniform, proportional and LAP replay."""

import numpy as np
from stable_baselines3 import TD3
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.learning.runs import Curve, Evaluations, Job, all_jobs, complete
from sb3_per import SumTreeReplayBuffer

TASK = "Pendulum-v1"
ARMS = ("uniform", "proportional", "lap")


def run(job: Job) -> Curve:
    model = TD3(
        "MlpPolicy",
        job.task,
        gamma=0.98,
        buffer_size=200_000,
        learning_starts=10_000,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        replay_buffer_class=SumTreeReplayBuffer,
        replay_buffer_kwargs={"prioritization": job.arm},
        policy_kwargs={"net_arch": [400, 300]},
        seed=job.seed,
        device="cpu",
    )
    evaluations = Evaluations(job, 1_000)
    model.learn(20_000, evaluations)
    return [(step, score) for step, score in evaluations.curve if step >= model.learning_starts]


if __name__ == "__main__":
    complete("continuous", all_jobs([TASK], ARMS, n_seeds=5), run)
