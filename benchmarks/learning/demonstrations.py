"""Env steps until MountainCar is solved: DQfD, as in its example, beside PrioritizedDQN."""

import copy
import runpy
from pathlib import Path

import numpy as np

from benchmarks.learning.runs import Curve, Evaluations, Job, complete
from benchmarks.learning.settings import ZOO_DQN
from benchmarks.report import publish, table
from sb3_per import PrioritizedDQN

# By path, because some installed packages claim the name "examples".
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dqfd_mountain_car.py"))
TASK = EXAMPLE["TASK"]
ARMS = ("DQfD", "PrioritizedDQN", "PrioritizedDQN, 10-step")
SEEDS = range(5)
STEPS, SETTINGS = ZOO_DQN[TASK]
TIME_LIMIT = 200


class UntilSolved(Evaluations):
    """Solved means that every evaluation episode reaches the flag, twice in a row."""

    in_a_row = 0

    def _on_step(self) -> bool:
        if self.num_timesteps % self.interval == 0:
            self.in_a_row = self.in_a_row + 1 if min(self.evaluate(self.model)) > -TIME_LIMIT else 0
        return self.in_a_row < 2


def run(job: Job) -> Curve:
    if job.arm == "DQfD":
        model = EXAMPLE["make_model"](job.seed)
        EXAMPLE["record_expert"](model, job.seed)
        model.pretrain(EXAMPLE["PRETRAINING_STEPS"])
    else:
        n_steps = 10 if "10-step" in job.arm else 1
        model = PrioritizedDQN(
            "MlpPolicy", TASK, n_steps=n_steps, seed=job.seed, device="cpu", **copy.deepcopy(SETTINGS)
        )
    evaluations = UntilSolved(job, 1_000)
    model.learn(STEPS, evaluations)
    return evaluations.curve[-1:] if evaluations.in_a_row == 2 else [(STEPS + 1, evaluations.curve[-1][1])]


def main() -> None:
    curves = complete("demonstrations", [Job(TASK, arm, seed) for arm in ARMS for seed in SEEDS], run)

    def shown(steps: float) -> str:
        return f"{steps:,.0f}" if steps <= STEPS else f"over {STEPS:,}"

    rows = []
    for arm in ARMS:
        steps, scores = np.array([curves[Job(TASK, arm, seed)][-1] for seed in SEEDS]).T
        rows.append((arm, shown(np.median(steps)), "; ".join(map(shown, steps)), f"{np.median(scores):.0f}"))
    header = ("arm", "median env steps", "by seed", "median return then")
    publish("results.md", "demonstrations", table(header, rows))


if __name__ == "__main__":
    main()
