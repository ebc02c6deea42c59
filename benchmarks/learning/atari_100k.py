"""The presets `der` and `drq`, through the command line. A score is the mean of 100 whole games."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.learning.runs import ROOT, Curve, Job, all_jobs, complete

UNFINISHED = ROOT / "runs" / "atari_100k"
JOBS = all_jobs(["MsPacman"], ["der"], n_seeds=3) + all_jobs(["Boxing"], ["drq"], n_seeds=2)


def run(job: Job) -> Curve:
    """Train with a preset. A run that was killed goes on from its checkpoint."""
    folder = UNFINISHED / f"{job.task}-{job.arm}-{job.seed}"
    command = [Path(sys.executable).with_name("sb3-per"), "train", "--run-dir", folder, "--preset", job.arm]
    command += ["--env", f"{job.task}NoFrameskip-v4", "--seed", str(job.seed), "--device", "cpu", "--num-threads", "1"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    with np.load(next(folder.rglob("evaluations.npz"))) as evaluations:
        curve = [(evaluations["timesteps"][-1], evaluations["results"][-1].mean())]
    shutil.rmtree(folder)
    return curve


if __name__ == "__main__":
    complete("atari_100k", JOBS, run)
