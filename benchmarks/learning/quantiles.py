"""Rainbow's quantile head, with nothing else of Rainbow, beside sb3-contrib's QRDQN at RL Zoo's settings for that."""

from sb3_contrib import QRDQN

from benchmarks.learning.runs import Curve, Job, TimedEvaluations, complete
from benchmarks.learning.settings import ZOO_DQN, ZOO_QUANTILES, quantile_settings
from benchmarks.learning.summary import report_curves
from sb3_per import Rainbow

ARMS = {"QRDQN": QRDQN, "quantile head": Rainbow}
SEEDS = range(3)


def run(job: Job) -> Curve:
    algorithm, steps = ARMS[job.arm], ZOO_DQN[job.task][0]
    model = algorithm("MlpPolicy", job.task, seed=job.seed, device="cpu", **quantile_settings(algorithm, job.task))
    model.learn(steps, evaluations := TimedEvaluations(job, steps // 20))
    return evaluations.curve


if __name__ == "__main__":
    jobs = [Job(task, arm, seed) for task in ZOO_QUANTILES for seed in SEEDS for arm in ARMS]
    report_curves("quantiles", complete("quantiles", jobs, run), list(ZOO_QUANTILES), list(ARMS), SEEDS)
