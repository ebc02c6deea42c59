"""LunarLander by plain learn(), with four actors in processes, and with four on Ray. Linux only.

The settings were chosen with plain learn(), on the seeds 0 and 1.
"""

import subprocess
import sys

import gymnasium as gym
import torch as th
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.learning.runs import ROOT, Curve, Job, all_jobs, complete
from sb3_per import PrioritizedDQN, learn_with_actors

TASK = "LunarLander-v3"
STEPS = 120_000
BACKENDS = {"plain `learn()`": None, "four processes": "process", "four actors on Ray": "ray"}


def make_env(actor: int = 0) -> gym.Env:
    return gym.make(TASK)


def print_score(backend: str | None, seed: int) -> None:
    th.set_num_threads(1)
    model = PrioritizedDQN(
        "MlpPolicy",
        make_env(),
        learning_rate=LinearSchedule(1e-3, 0, 1),
        buffer_size=50_000,
        batch_size=128,
        n_steps=5,
        gamma=0.995,
        target_update_interval=250,
        exploration_fraction=0.12,
        policy_kwargs={"net_arch": [128, 128], "dueling": True},
        seed=seed,
        device="cpu",
    )
    if backend == "ray":
        import ray

        ray.init(address="local")
    if backend is None:
        model.learn(STEPS)
    else:
        learn_with_actors(model, make_env, STEPS, n_actors=4, backend=backend)
    score, _ = evaluate_policy(model, Monitor(make_env()), 50)
    print(f"score: {score}")


def run(job: Job) -> Curve:
    backend = BACKENDS[job.arm]
    code = f"from benchmarks.learning.actors import print_score; print_score({backend!r}, {job.seed})"
    command = [sys.executable, "-c", code]
    if backend == "ray":  # the script keeps the cluster that Ray starts from addressing any other host
        command = ["bash", ROOT / ".ci" / "loopback", *command]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    _, _, last_words = output.rpartition("score: ")
    return [(STEPS, float(last_words.split()[0]))]


if __name__ == "__main__":
    complete("actors", all_jobs([TASK], BACKENDS, n_seeds=5), run)
