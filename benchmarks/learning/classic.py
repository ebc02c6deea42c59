"""Stock DQN and PrioritizedDQN, each with 1-step and 3-step returns, at RL Zoo's settings for stock DQN."""

import copy

from stable_baselines3 import DQN

from benchmarks.learning.runs import Curve, Evaluations, Job, complete
from benchmarks.learning.settings import ZOO_DQN
from benchmarks.learning.summary import report_curves
from sb3_per import PrioritizedDQN

ARMS = {
    "DQN": (DQN, 1),
    "DQN, 3-step": (DQN, 3),
    "PrioritizedDQN": (PrioritizedDQN, 1),
    "PrioritizedDQN, 3-step": (PrioritizedDQN, 3),
}
SEEDS = range(5)


def run(job: Job) -> Curve:
    (algorithm, n_steps), (steps, settings) = ARMS[job.arm], copy.deepcopy(ZOO_DQN[job.task])
    evaluations = Evaluations(job, steps // 20)
    algorithm("MlpPolicy", job.task, n_steps=n_steps, seed=job.seed, device="cpu", **settings).learn(steps, evaluations)
    return evaluations.curve


if __name__ == "__main__":
    jobs = [Job(task, arm, seed) for task in ZOO_DQN for seed in SEEDS for arm in ARMS]
    report_curves("classic", complete("classic", jobs, run), list(ZOO_DQN), list(ARMS), SEEDS)
