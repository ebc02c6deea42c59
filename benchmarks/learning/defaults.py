"""Our algorithms with no settings, on small tasks. The defaults were chosen on seeds from 100 on."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks.learning.runs import Curve, Evaluations, Job, complete
from benchmarks.learning.small_tasks import Grid, in_other_units
from benchmarks.report import publish, table
from sb3_per import PrioritizedDQN, Rainbow

ARMS = {"PrioritizedDQN": PrioritizedDQN, "Rainbow": Rainbow}
SEEDS = range(5)


class Task(NamedTuple):
    make_env: Callable[[], gym.Env]
    steps: int
    episodes: int  # of the evaluation
    decimals: int = 0


def cart_pole_in_other_units() -> gym.Env:
    return in_other_units(gym.make("CartPole-v1"), scale=300, offset=2_000, reward_scale=1_000)


TASKS = {
    "6x6 grid": Task(Grid, steps=10_000, episodes=1, decimals=2),
    "CartPole": Task(functools.partial(gym.make, "CartPole-v1"), steps=50_000, episodes=20),
    "Acrobot": Task(functools.partial(gym.make, "Acrobot-v1"), steps=40_000, episodes=20),
    "FrozenLake": Task(functools.partial(gym.make, "FrozenLake-v1"), steps=40_000, episodes=100, decimals=2),
    "LunarLander": Task(functools.partial(gym.make, "LunarLander-v3"), steps=80_000, episodes=20),
    "CartPole in other units": Task(cart_pole_in_other_units, steps=50_000, episodes=20),
}


def run(job: Job) -> Curve:
    """Train, and then evaluate once. Any warning of ours fails the run."""
    task = TASKS[job.task]
    start = time.process_time()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module=__name__)
        model = ARMS[job.arm]("MlpPolicy", task.make_env(), seed=job.seed, device="cpu").learn(task.steps)
    seconds = time.process_time() - start
    returns = Evaluations(job, task.steps, task.make_env, task.episodes).evaluate(model)
    return [(task.steps, float(np.mean(returns)), seconds)]


def main() -> None:
    jobs = [Job(task, arm, seed) for arm in ARMS for task in TASKS for seed in SEEDS]
    curves = complete("defaults", jobs, run)
    rows = []
    for name, task in TASKS.items():
        for arm in ARMS:
            ends = [curves[Job(name, arm, seed)][-1] for seed in SEEDS if Job(name, arm, seed) in curves]
            if len(ends) < len(SEEDS):  # so that no seed is left out
                continue
            _, scores, _ = np.transpose(ends)
            figures = [f"{score:,.{task.decimals}f}" for score in (scores.mean(), scores.min())]
            rows.append((name, f"{task.steps:,}", f"`{arm}`", *figures))
    publish("results.md", "defaults", table(("task", "steps", "algorithm", "mean return", "worst seed"), rows))


if __name__ == "__main__":
    main()
