"""examples/actors_lunar_lander.py by plain learn(), with processes and on Ray, five seeds each. Linux only."""

import re
import statistics
import sys
from pathlib import Path

from benchmarks.learning.runs import Curve, Job, complete, run_measured
from benchmarks.report import publish, table

ROOT = Path(__file__).parents[2]
EXAMPLE = [sys.executable, ROOT / "examples" / "actors_lunar_lander.py"]
ARMS = {
    "plain `learn()`": [*EXAMPLE, "--actors", "0"],
    "four processes": EXAMPLE,
    # That script keeps the cluster which Ray starts from addressing any other host.
    "four actors on Ray": ["bash", ROOT / ".ci" / "loopback", *EXAMPLE, "--ray", "local"],
}
JOBS = [Job("LunarLander-v3", arm, seed) for seed in range(5) for arm in ARMS]


def run(job: Job) -> Curve:
    output = run_measured([*ARMS[job.arm], "--seed", str(job.seed)])[0].replace(",", "")
    steps, score = re.search(r"after (\d+) steps: (-?\d+)", output).groups()
    return [(int(steps), float(score))]


def main() -> None:
    curves = complete("actors", JOBS, run)
    scores = {arm: [curves[job][-1][1] for job in JOBS if job.arm == arm and job in curves] for arm in ARMS}
    rows = [
        (arm, ", ".join(f"{one:.0f}" for one in some), f"{statistics.mean(some):.0f}")
        for arm, some in scores.items()
        if some
    ]
    publish("results.md", "actors", table(("mean return of 50 episodes", "by seed, from 0", "mean"), rows))


if __name__ == "__main__":
    main()
