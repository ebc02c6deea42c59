"""Several decisions per step: the example's shop beside base-stock rules, and BipedalWalker with binned torques."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.learning.runs import Curve, Evaluations, Job, TimedEvaluations, complete
from benchmarks.learning.summary import report_curves
from sb3_per import PrioritizedDQN

SHOP = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "inventory.py"))
SHOP_STEPS, TORQUES = 960_000, np.linspace(-1, 1, 9, dtype=np.float32)


class OnTheSameDays(Evaluations):
    """So that the agent and the rules meet the same demand."""

    def evaluate(self, model: PrioritizedDQN) -> list[float]:
        self.env.seed(10_000)
        return super().evaluate(model)


def inventory(job: Job) -> Curve:
    if job.arm != "agent":
        score = SHOP["best_base_stock"]("promotions" in job.arm, range(10_000, 10_100))
        return [(step, score) for step in range(96_000, SHOP_STEPS + 1, 96_000)]
    evaluations = OnTheSameDays(job, 96_000, SHOP["make_env"], episodes=100)
    SHOP["make_model"](job.seed).learn(SHOP_STEPS, evaluations)
    return evaluations.curve


def binned_walker() -> gym.Env:
    bins = gym.spaces.MultiDiscrete([len(TORQUES)] * 4)
    return gym.wrappers.TransformAction(gym.make("BipedalWalker-v3"), TORQUES.__getitem__, bins)


def walker(job: Job) -> Curve:
    model = PrioritizedDQN(
        "MlpPolicy",
        make_vec_env(binned_walker, 16),
        learning_rate=LinearSchedule(5e-4, 2e-5, 1),
        buffer_size=300_000,
        learning_starts=10_000,
        batch_size=256,
        train_freq=1,
        n_steps=3,
        value_rescaling=True,
        target_update_interval=4_000,
        exploration_fraction=0.2,
        exploration_final_eps=0.03,
        policy_kwargs={"net_arch": [192, 128], "dueling": True},
        seed=16 * job.seed,
        device="cpu",
    )
    model.learn(2_000_000, evaluations := TimedEvaluations(job, 100_000, binned_walker))
    return evaluations.curve


STUDIES = {
    "inventory": (inventory, "Six products", ("agent", "base stock", "base stock, with promotions"), range(3)),
    "walker": (walker, "BipedalWalker-v3", ("four branches of nine",), range(1)),
}

if __name__ == "__main__":
    for study, (run, task, arms, seeds) in STUDIES.items():
        curves = complete(study, [Job(task, arm, seed) for seed in seeds for arm in arms], run)
        report_curves(study, curves, [task], arms, seeds, decimals=1)
