"""The classic-control settings of `sb3-per train`, on the seeds of `classic`."""

import copy
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from benchmarks.learning.classic import SEEDS
from benchmarks.learning.runs import Curve, Evaluations, Job, complete
from benchmarks.learning.settings import ZOO_DQN, shipped_settings
from benchmarks.learning.summary import report_curves
from sb3_per import PrioritizedDQN

ARM = "sb3-per train"


def train(job: Job, zoo_settings: dict[str, Any]) -> Curve:
    settings = copy.deepcopy(zoo_settings)
    steps = settings.pop("n_timesteps")
    if isinstance(rate := settings["learning_rate"], str):
        settings["learning_rate"] = LinearSchedule(float(rate.removeprefix("lin_")), 0, 1)
    evaluations = Evaluations(job, steps // 20)
    PrioritizedDQN(env=job.task, seed=job.seed, device="cpu", **settings).learn(steps, evaluations)
    return evaluations.curve


def run(job: Job) -> Curve:
    return train(job, shipped_settings("per-dqn", job.task))


if __name__ == "__main__":
    jobs = [Job(task, ARM, seed) for task in ZOO_DQN for seed in SEEDS]
    report_curves("tuned", complete("tuned", jobs, run), list(ZOO_DQN), [ARM], SEEDS)
