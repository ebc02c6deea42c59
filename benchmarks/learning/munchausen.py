"""The implicit head on MinAtar Breakout, with Double Q-learning's targets and with Munchausen's."""

from benchmarks.learning.minatar import train
from benchmarks.learning.runs import Curve, Job, complete
from benchmarks.learning.summary import report_curves
from sb3_per import Rainbow

GAME, ARMS, SEEDS = "Breakout", {"implicit": 0.0, "implicit with Munchausen": 0.9}, range(3)


def run(job: Job) -> Curve:
    head = {"distribution": "implicit", "n_atoms": 8, "munchausen_weight": ARMS[job.arm], "noisy": False, "n_steps": 1}
    return train(job, Rainbow, {"net_arch": [128, 64], "dueling": False}, learning_rate=1e-3, batch_size=64, **head)


if __name__ == "__main__":
    curves = complete("munchausen", [Job(GAME, arm, seed) for seed in SEEDS for arm in ARMS], run)
    report_curves("munchausen", curves, [GAME], list(ARMS), SEEDS, "running average of training returns", decimals=1)
