"""Success against steps and seconds with SB3's hindsight buffer, with ours, and with ours and priorities."""

import time
from typing import Any

import gymnasium as gym
import gymnasium_robotics
import numpy as np
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

from benchmarks.learning.runs import Curve, Job, complete
from benchmarks.learning.summary import report_curves
from sb3_per import HindsightReplayBuffer

STEPS, SEEDS = 10_000, range(5)
SHARED = {"learning_rate": 1e-3, "gamma": 0.95, "buffer_size": STEPS, "device": "cpu"}
TASKS = {
    "FetchReach-v4": (SAC, {"learning_starts": 1_000, "policy_kwargs": {"net_arch": [64, 64]}}),
    "ten bits": (DQN, {"batch_size": 128, "target_update_interval": 500, "exploration_final_eps": 0.1}),
}
ARMS = {
    "SB3's buffer": (HerReplayBuffer, {}),
    "ours": (HindsightReplayBuffer, {}),
    "ours, priorities": (HindsightReplayBuffer, {"prioritization": "proportional"}),
}


def make_env(task: str, n_envs: int, seed: int, training: bool) -> VecEnv:
    if task == "ten bits":
        return make_vec_env(lambda: BitFlippingEnv(10), n_envs, seed)
    gym.register_envs(gymnasium_robotics)
    return VecNormalize(make_vec_env(task, n_envs, seed), training, gamma=SHARED["gamma"])


class Successes(BaseCallback):
    """The share of greedy episodes that end at their goal, and the processor time of training alone."""

    def __init__(self, env: VecEnv, episodes: int) -> None:
        super().__init__()
        self.env, self.episodes, self.seconds = env, episodes, 0.0
        self.curve: Curve = []

    def _on_training_start(self) -> None:
        self.since = time.process_time()

    def _on_step(self) -> bool:
        if self.num_timesteps % (STEPS // 20) == 0:
            self.seconds += time.process_time() - self.since
            self.curve.append((self.num_timesteps, self.success_rate(), self.seconds))
            self.since = time.process_time()
        return True

    def success_rate(self) -> float:
        successes = []

        def note_success(step: dict[str, Any], _: Any) -> None:
            if step["done"]:
                successes.append(step["info"]["is_success"])

        sync_envs_normalization(self.training_env, self.env)
        evaluate_policy(self.model, self.env, self.episodes, callback=note_success)
        return float(np.mean(successes))


def run(job: Job) -> Curve:
    (algorithm, settings), (buffer, options) = TASKS[job.task], ARMS[job.arm]
    replay = {"replay_buffer_class": buffer, "replay_buffer_kwargs": dict(options)}
    env = make_env(job.task, 1, job.seed, training=True)
    model = algorithm("MultiInputPolicy", env, seed=job.seed, **replay, **SHARED, **settings)
    episodes = 100 if algorithm is DQN else 20
    successes = Successes(make_env(job.task, 10, 10_000 + 100 * job.seed, training=False), episodes)
    model.learn(STEPS, successes)
    return successes.curve


if __name__ == "__main__":
    jobs = [Job(task, arm, seed) for task in TASKS for seed in SEEDS for arm in ARMS]
    curves = complete("hindsight", jobs, run, more=["seconds"])
    report_curves("hindsight", curves, list(TASKS), list(ARMS), SEEDS, "success", decimals=2)
