"""The classic-control settings of `sb3-per train`, on the seeds of `classic`."""

import copy

from benchmarks.learning.runs import Curve, Evaluations, Job, all_jobs, complete
from benchmarks.learning.settings import ZOO_DQN, Settings, as_schedule, shipped_settings
from sb3_per import PrioritizedDQN

ARM = "sb3-per train"


def train(job: Job, zoo_settings: Settings) -> Curve:
    settings = copy.deepcopy(zoo_settings)
    steps = settings.pop("n_timesteps")
    settings["learning_rate"] = as_schedule(settings["learning_rate"])
    evaluations = Evaluations(job, steps // 20)
    model = PrioritizedDQN(env=job.task, seed=job.seed, device="cpu", **settings)
    model.learn(steps, evaluations)
    return evaluations.curve


def run(job: Job) -> Curve:
    return train(job, shipped_settings("per-dqn", job.task))


if __name__ == "__main__":
    complete("tuned", all_jobs(ZOO_DQN, [ARM], n_seeds=5), run)
