"""Rainbow's quantile head, with nothing else of Rainbow, beside sb3-contrib's QRDQN at RL Zoo's settings for that."""

from sb3_contrib import QRDQN

from benchmarks.learning.runs import Curve, Evaluations, Job, all_jobs, complete
from benchmarks.learning.settings import ZOO_DQN, ZOO_QUANTILES, qrdqn_settings, quantile_head_settings
from sb3_per import Rainbow

ARMS = ("QRDQN", "quantile head")


def run(job: Job) -> Curve:
    if job.arm == "QRDQN":
        model = QRDQN("MlpPolicy", job.task, seed=job.seed, device="cpu", **qrdqn_settings(job.task))
    else:
        model = Rainbow("MlpPolicy", job.task, seed=job.seed, device="cpu", **quantile_head_settings(job.task))
    steps = ZOO_DQN[job.task].steps
    evaluations = Evaluations(job, steps // 20)
    model.learn(steps, evaluations)
    return evaluations.curve


if __name__ == "__main__":
    complete("quantiles", all_jobs(ZOO_QUANTILES, ARMS, n_seeds=3), run)
