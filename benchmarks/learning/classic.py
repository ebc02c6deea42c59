"""Stock DQN and PrioritizedDQN, each with 1-step and 3-step returns, at RL Zoo's settings for stock DQN."""

import copy

from stable_baselines3 import DQN

from benchmarks.learning.runs import Curve, Evaluations, Job, all_jobs, complete
from benchmarks.learning.settings import ZOO_DQN
from sb3_per import PrioritizedDQN

ARMS = {
    "DQN": (DQN, 1),
    "DQN, 3-step": (DQN, 3),
    "PrioritizedDQN": (PrioritizedDQN, 1),
    "PrioritizedDQN, 3-step": (PrioritizedDQN, 3),
}


def run(job: Job) -> Curve:
    algorithm, n_steps = ARMS[job.arm]
    steps, settings = copy.deepcopy(ZOO_DQN[job.task])
    evaluations = Evaluations(job, steps // 20)
    model = algorithm("MlpPolicy", job.task, n_steps=n_steps, seed=job.seed, device="cpu", **settings)
    model.learn(steps, evaluations)
    return evaluations.curve


if __name__ == "__main__":
    complete("classic", all_jobs(ZOO_DQN, ARMS, n_seeds=5), run)
