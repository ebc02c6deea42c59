"""Several decisions per step: the example's shop beside base-stock rules, and BipedalWalker with binned torques."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.learning.runs import Curve, Evaluations, Job, all_jobs, complete, example
from sb3_per import PrioritizedDQN

SHOP = example("inventory")
SHOP_ARMS = ("agent", "base stock", "base stock, with promotions")
SHOP_STEPS = 960_000
SHOP_INTERVAL = 96_000
EVALUATION_SEEDS = range(10_000, 10_100)
TORQUES = np.linspace(-1, 1, 9, dtype=np.float32)


class OnTheSameDays(Evaluations):
    """Evaluates on fixed seeds, so that the agent and the rules meet the same demand."""

    def evaluate(self, model: PrioritizedDQN) -> list[float]:
        self.env.seed(EVALUATION_SEEDS.start)
        return super().evaluate(model)


def inventory(job: Job) -> Curve:
    if job.arm != "agent":
        score = SHOP["best_base_stock"]("promotions" in job.arm, EVALUATION_SEEDS)
        return [(step, score) for step in range(SHOP_INTERVAL, SHOP_STEPS + 1, SHOP_INTERVAL)]
    evaluations = OnTheSameDays(job, SHOP_INTERVAL, SHOP["make_env"], episodes=len(EVALUATION_SEEDS))
    model = SHOP["make_model"](job.seed)
    model.learn(SHOP_STEPS, evaluations)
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
    evaluations = Evaluations(job, 100_000, binned_walker)
    model.learn(2_000_000, evaluations)
    return evaluations.curve


if __name__ == "__main__":
    complete("inventory", all_jobs(["Six products"], SHOP_ARMS, n_seeds=3), inventory)
    complete("walker", all_jobs(["BipedalWalker-v3"], ["four branches of nine"], n_seeds=1), walker)
