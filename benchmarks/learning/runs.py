"""Runs a study's jobs. Each result goes into the study's CSV as it arrives, and is not run again."""

import argparse
import csv
import multiprocessing
import os
import subprocess
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

RESULTS = Path(__file__).parent / "results"
EVALUATION_EPISODES = 10

Curve = list[tuple[float, ...]]  # the step, the score, and whatever more a study measures


class Job(NamedTuple):
    task: str
    arm: str
    seed: int


def read(study: str) -> dict[Job, Curve]:
    curves: dict[Job, Curve] = defaultdict(list)
    if (RESULTS / f"{study}.csv").exists():
        with open(RESULTS / f"{study}.csv", newline="") as file:
            for task, arm, seed, step, *measures in list(csv.reader(file))[1:]:
                curves[Job(task, arm, int(seed))].append((int(step), *map(float, measures)))
    return dict(curves)


def _write(study: str, curves: dict[Job, Curve], more: Sequence[str]) -> None:
    RESULTS.mkdir(exist_ok=True)
    with open(partial := RESULTS / f"{study}.partial", "w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Job._fields, *["step", "score", *more][: len(curves[min(curves)][0])]])
        for job in sorted(curves):
            writer.writerows([*job, step, *(f"{value:.6g}" for value in values)] for step, *values in curves[job])
    partial.replace(RESULTS / f"{study}.csv")


def _set_up_worker() -> None:
    th.set_num_threads(1)
    warnings.filterwarnings("ignore", "This buffer has priorities")


def complete(
    study: str, jobs: Iterable[Job], run: Callable[[Job], Curve], more: Sequence[str] = ("seconds",)
) -> dict[Job, Curve]:
    """Run what is missing, as far as the command line asks, and return all results."""
    parser = argparse.ArgumentParser(description=f"Run the missing jobs of the study {study!r}, then report it.")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="0 only reports the results so far")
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


def run_measured(command: Sequence[str | Path]) -> tuple[str, float, int]:
    """A command's output, its processor time in seconds, and its peak resident memory in bytes. Linux only."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} did not finish:\n{output}")
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


class Evaluations(BaseCallback):
    """The greedy policy's mean return, at regular steps."""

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
        if (normalizer := model.get_vec_normalize_env()) is not None:
            self.env = VecNormalize(getattr(self.env, "venv", self.env), training=False)
            self.env.obs_rms = normalizer.obs_rms
        returns, _ = evaluate_policy(model, self.env, self.env.num_envs, return_episode_rewards=True)
        self.curve.append((model.num_timesteps, sum(returns) / len(returns)))
        return returns

    def _on_step(self) -> bool:
        if self.num_timesteps % self.interval == 0:
            self.evaluate(self.model)
        return True


class TimedEvaluations(Evaluations):
    """With the processor time that training has taken, that of the evaluations aside."""

    def _on_training_start(self) -> None:
        self._start = time.process_time()

    def evaluate(self, model: BaseAlgorithm) -> list[float]:
        seconds = time.process_time() - self._start
        returns = super().evaluate(model)
        self.curve[-1] += (seconds,)
        self._start = time.process_time() - seconds
        return returns
