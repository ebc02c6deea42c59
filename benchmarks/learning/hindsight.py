"""SAC on FetchReach at RL Zoo's settings: with SB3's hindsight buffer, with ours, and with ours and priorities."""

from typing import Any

import gymnasium as gym
import gymnasium_robotics
import numpy as np
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

from benchmarks.learning.runs import Curve, Job, all_jobs, complete
from sb3_per import HindsightReplayBuffer

TASK = "FetchReach-v4"
STEPS = 10_000
GAMMA = 0.95
EPISODES = 20
ARMS = {
    "SB3's buffer": (HerReplayBuffer, {}),
    "ours": (HindsightReplayBuffer, {}),
    "ours, priorities": (HindsightReplayBuffer, {"prioritization": "proportional"}),
}


def make_env(n_envs: int, seed: int, training: bool) -> VecEnv:
    gym.register_envs(gymnasium_robotics)
    return VecNormalize(make_vec_env(TASK, n_envs, seed), training, gamma=GAMMA)


class Successes(BaseCallback):
    """Records the share of greedy episodes that end at their goal."""

    def __init__(self, env: VecEnv) -> None:
        super().__init__()
        self.env = env
        self.curve: Curve = []

    def _on_step(self) -> bool:
        if self.num_timesteps % (STEPS // 20) == 0:
            self.curve.append((self.num_timesteps, self.success_rate()))
        return True

    def success_rate(self) -> float:
        successes = []

        def note_success(step: dict[str, Any], _: object) -> None:
            if step["done"]:
                successes.append(step["info"]["is_success"])

        sync_envs_normalization(self.training_env, self.env)
        evaluate_policy(self.model, self.env, EPISODES, callback=note_success)
        return float(np.mean(successes))


def run(job: Job) -> Curve:
    buffer_class, options = ARMS[job.arm]
    model = SAC(
        "MultiInputPolicy",
        make_env(n_envs=1, seed=job.seed, training=True),
        learning_rate=1e-3,
        buffer_size=STEPS,
        learning_starts=1_000,
        gamma=GAMMA,
        replay_buffer_class=buffer_class,
        replay_buffer_kwargs=dict(options),
        policy_kwargs={"net_arch": [64, 64]},
        seed=job.seed,
        device="cpu",
    )
    successes = Successes(make_env(n_envs=10, seed=10_000 + 100 * job.seed, training=False))
    model.learn(STEPS, successes)
    return successes.curve


if __name__ == "__main__":
    complete("hindsight", all_jobs([TASK], ARMS, n_seeds=5), run)
