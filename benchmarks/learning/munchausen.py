"""The implicit head on MinAtar Breakout, with Double Q-learning's targets and with Munchausen's."""

from benchmarks.learning.minatar import train
from benchmarks.learning.runs import Curve, Job, all_jobs, complete
from sb3_per import Rainbow

WEIGHTS = {"implicit": 0.0, "implicit with Munchausen": 0.9}


def run(job: Job) -> Curve:
    return train(
        job,
        Rainbow,
        {"net_arch": [128, 64], "dueling": False},
        learning_rate=1e-3,
        batch_size=64,
        n_steps=1,
        distribution="implicit",
        n_atoms=8,
        noisy=False,
        munchausen_weight=WEIGHTS[job.arm],
    )


if __name__ == "__main__":
    complete("munchausen", all_jobs(["Breakout"], WEIGHTS, n_seeds=3), run)
