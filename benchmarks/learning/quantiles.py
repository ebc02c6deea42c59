"""Rainbow's quantile head, with nothing else of Rainbow, beside sb3-contrib's QRDQN at RL Zoo's settings for that."""

from sb3_contrib import QRDQN

from benchmarks.learning.runs import Curve, Job, TimedEvaluations, complete
from benchmarks.learning.settings import ZOO_DQN, ZOO_QUANTILES, qrdqn_settings, quantile_head_settings
from benchmarks.learning.summary import report_curves
from sb3_per import Rainbow

ARMS = ("QRDQN", "quantile head")
SEEDS = range(3)


def run(job: Job) -> Curve:
    if job.arm == "QRDQN":
        model = QRDQN("MlpPolicy", job.task, seed=job.seed, device="cpu", **qrdqn_settings(job.task))
    else:
        model = Rainbow("MlpPolicy", job.task, seed=job.seed, device="cpu", **quantile_head_settings(job.task))
    steps = ZOO_DQN[job.task].steps
    evaluations = TimedEvaluations(job, steps // 20)
    model.learn(steps, evaluations)
    return evaluations.curve


if __name__ == "__main__":
    jobs = [Job(task, arm, seed) for task in ZOO_QUANTILES for seed in SEEDS for arm in ARMS]
    report_curves("quantiles", complete("quantiles", jobs, run), list(ZOO_QUANTILES), list(ARMS), SEEDS)
