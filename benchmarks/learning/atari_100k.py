"""The presets `der` and `drq`, through the command line, beside their published scores. Linux only."""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch as th

from benchmarks.learning import simulated_bfloat16
from benchmarks.learning.runs import Curve, Job, complete, run_measured
from benchmarks.report import publish, table
from sb3_per._dqn.stepper.precision import has_fast_bfloat16

UNFINISHED = Path(__file__).parents[2] / "runs" / "atari_100k"
MIXED, SIMULATED = "der-bfloat16", "der-simulated-bfloat16"
LABELS = {MIXED: "`der`, `mixed_precision`", SIMULATED: "`der`, `mixed_precision` simulated"}

# The scores of random play and of the published agent.
GAMES = {
    "MsPacman": ("307", "1,204"),
    "Qbert": ("164", "1,153"),
    "RoadRunner": ("12", "9,600"),
    "Boxing": ("0.1", "9.0"),
}
N_SEEDS = {
    (game, arm): n_seeds
    for game in ("MsPacman", "Qbert", "RoadRunner")
    for arm, n_seeds in {"der": 3, MIXED: 1, SIMULATED: 1}.items()
} | {("Boxing", "drq"): 2}


def run(job: Job) -> Curve:
    """A run that was killed goes on from its checkpoint. Its earlier time is lost, so it reports none."""
    folder = UNFINISHED / "-".join(map(str, job))
    is_resumed = folder.exists()
    script = Path(sys.executable).with_name("sb3-per")
    program = [sys.executable, "-m", simulated_bfloat16.__name__] if job.arm == SIMULATED else [script]
    settings = ["der", "--hyperparams", "mixed_precision:True"] if job.arm in LABELS else [job.arm]
    command = [*program, "train", "--run-dir", folder, "--preset", *settings]
    command += ["--env", f"{job.task}NoFrameskip-v4", "--seed", str(job.seed), "--device", "cpu"]
    _, seconds, peak_bytes = run_measured([*command, "--num-threads", "1"])
    with np.load(next(folder.rglob("evaluations.npz"))) as evaluations:
        step, score = evaluations["timesteps"][-1], evaluations["results"][-1].mean()
    shutil.rmtree(folder)
    return [(step, score, np.nan if is_resumed else seconds, peak_bytes)]


def report(curves: dict[Job, Curve]) -> None:
    rows = []
    for (game, arm), n_seeds in N_SEEDS.items():
        runs = [curves[job][-1] for seed in range(n_seeds) if (job := Job(game, arm, seed)) in curves]
        if runs:
            _, scores, seconds, peaks = np.transpose(runs)
            digits = int(scores.max() < 100)
            by_seed = "; ".join([f"{score:,.{digits}f}" for score in scores] + ["not run"] * (n_seeds - len(runs)))
            is_timed = arm != SIMULATED and not np.isnan(seconds).all()
            cost = f"{np.nanmean(seconds) / 60:.0f}" if is_timed else "", f"{peaks.max() / 1e6:,.0f} MB"
            rows.append(
                (game, LABELS.get(arm, f"`{arm}`"), *GAMES[game], f"{scores.mean():,.{digits}f}", by_seed, *cost)
            )
    header = ("game", "preset", "random play", "published", "here", "by seed", "minutes", "peak memory")
    publish("results.md", "atari_100k", table(header, rows))


if __name__ == "__main__":
    left_out = SIMULATED if has_fast_bfloat16(th.device("cpu")) else MIXED
    jobs = [Job(game, arm, seed) for (game, arm), n in N_SEEDS.items() if arm != left_out for seed in range(n)]
    report(complete("atari_100k", sorted(jobs, key=lambda job: job.seed), run, more=["seconds", "peak_bytes"]))
