"""Runs a study's jobs. Each result goes into the study's CSV as it arrives, and is not run again."""

import argparse
import csv
import itertools
import multiprocessing
import os
import runpy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

ROOT = Path(__file__).parents[2]
RESULTS = Path(__file__).parent / "results"
EVALUATION_EPISODES = 10

Curve = list[tuple[float, ...]]  # the step, the score, and whatever more a study measures


class Job(NamedTuple):
    task: str
    arm: str
    seed: int


def read(study: str) -> dict[Job, Curve]:
    path = RESULTS / f"{study}.csv"
    if not path.exists():
        return {}
    curves: dict[Job, Curve] = defaultdict(list)
    with open(path, newline="") as file:
        rows = csv.reader(file)
        next(rows)  # the header
        for task, arm, seed, step, *measures in rows:
            curves[Job(task, arm, int(seed))].append((int(step), *map(float, measures)))
    return dict(curves)


def _write(study: str, curves: dict[Job, Curve], more: Sequence[str]) -> None:
    RESULTS.mkdir(exist_ok=True)
    first_point = curves[min(curves)][0]
    measures = ["step", "score", *more][: len(first_point)]
    partial = RESULTS / f"{study}.partial"
    with open(partial, "w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Job._fields, *measures])
        for job in sorted(curves):
            for step, *values in curves[job]:
                writer.writerow([*job, step, *(f"{value:.6g}" for value in values)])
    partial.replace(RESULTS / f"{study}.csv")


def _set_up_worker() -> None:
    th.set_num_threads(1)
    warnings.filterwarnings("ignore", "This buffer has priorities")


def complete(
    study: str, jobs: Iterable[Job], run: Callable[[Job], Curve], more: Sequence[str] = ("seconds",)
) -> dict[Job, Curve]:
    """Run what is missing, as far as the command line asks, and return all results.

    :param more: the names of whatever a curve's points hold besides the step and the score
    """
    parser = argparse.ArgumentParser(description=f"Run the missing jobs of the study {study!r}.")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="how many jobs run at once; 0 runs none")
    parser.add_argument("--task", help="run only the jobs of this task")
    arguments = parser.parse_args()
    curves = read(study)
    missing = [job for job in jobs if job not in curves and arguments.task in (None, job.task)]
    if missing and arguments.workers:
        with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn"), _set_up_worker) as pool:
            futures = {pool.submit(run, job): job for job in missing}
            for future in as_completed(futures):
                curves = read(study) | {futures[future]: future.result()}  # another --task may have added some
                _write(study, curves, more)
                print(*futures[future], curves[futures[future]][-1], flush=True)
    return curves


def all_jobs(tasks: Iterable[str], arms: Iterable[str], n_seeds: int) -> list[Job]:
    return [Job(task, arm, seed) for seed, task, arm in itertools.product(range(n_seeds), tasks, arms)]


def example(name: str) -> dict[str, Any]:
    """Load the names of a script in examples/. It goes by path, because some installed packages claim that name."""
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


class Evaluations(BaseCallback):
    """Records the greedy policy's mean return at regular steps."""

    def __init__(
        self,
        job: Job,
        interval: int,
        make_env: Callable[[], gym.Env] | None = None,
        episodes: int = EVALUATION_EPISODES,
    ) -> None:
        super().__init__()
        self.env = make_vec_env(make_env or job.task, episodes, seed=10_000 + 100 * job.seed)
        self.interval = interval
        self.curve: Curve = []

    def evaluate(self, model: BaseAlgorithm) -> list[float]:
        normalizer = model.get_vec_normalize_env()
        if normalizer is not None:
            self.env = VecNormalize(getattr(self.env, "venv", self.env), training=False)
            self.env.obs_rms = normalizer.obs_rms
        returns, _ = evaluate_policy(model, self.env, self.env.num_envs, return_episode_rewards=True)
        self.curve.append((model.num_timesteps, sum(returns) / len(returns)))
        return returns

    def _on_step(self) -> bool:
        if self.num_timesteps % self.interval == 0:
            self.evaluate(self.model)
        return True
