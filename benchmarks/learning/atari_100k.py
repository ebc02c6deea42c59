"""The presets `der` and `drq`, through the command line, beside their published scores. Linux only."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.learning.runs import Curve, Job, complete, run_measured
from benchmarks.report import publish, table

MIXED = "der --hyperparams mixed_precision:True"

# The number of seeds, and the scores of random play and of the published agent.
STUDY = {
    ("MsPacman", "der"): (3, "307", "1,204"),
    ("Qbert", "der"): (3, "164", "1,153"),
    ("RoadRunner", "der"): (3, "12", "9,600"),
    ("Boxing", "drq"): (2, "0.1", "9.0"),
    ("MsPacman", MIXED): (1, "307", "1,204"),
    ("Qbert", MIXED): (1, "164", "1,153"),
    ("RoadRunner", MIXED): (1, "12", "9,600"),
}


def run(job: Job) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("sb3-per"), "train", "--run-dir", folder]
        command += ["--preset", *job.arm.split()]
        command += ["--env", f"{job.task}NoFrameskip-v4", "--seed", str(job.seed), "--device", "cpu"]
        _, seconds, peak_bytes = run_measured([*command, "--num-threads", "1"])
        with np.load(next(Path(folder).rglob("evaluations.npz"))) as evaluations:
            return [(evaluations["timesteps"][-1], evaluations["results"][-1].mean(), seconds, peak_bytes)]


def report(curves: dict[Job, Curve]) -> None:
    rows = []
    for (game, preset), (n_seeds, random, published) in STUDY.items():
        runs = [curves[job][-1] for seed in range(n_seeds) if (job := Job(game, preset, seed)) in curves]
        if runs:
            _, scores, seconds, peaks = np.transpose(runs)
            digits = int(scores.max() < 100)
            by_seed = "; ".join([f"{score:,.{digits}f}" for score in scores] + ["not run"] * (n_seeds - len(runs)))
            cost = f"{seconds.mean() / 60:.0f}", f"{peaks.max() / 1e6:,.0f} MB"
            rows.append((game, f"`{preset}`", random, published, f"{scores.mean():,.{digits}f}", by_seed, *cost))
    header = ("game", "preset", "random play", "published", "here", "by seed", "minutes", "peak memory")
    publish("results.md", "atari_100k", table(header, rows))


if __name__ == "__main__":
    jobs = [Job(*task, seed) for task, (n_seeds, *_) in STUDY.items() for seed in range(n_seeds)]
    report(complete("atari_100k", sorted(jobs, key=lambda job: job.seed), run, more=["seconds", "peak_bytes"]))
