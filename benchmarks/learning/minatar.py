"""PrioritizedDQN on MinAtar (Young and Tian 2019) with uniform and with proportional replay. Nothing else differs.

To fit a CPU, it takes one update for 16 steps. `minatar_paper` takes one for each step, as Sujit et al. (2023) do.
"""

from typing import Any

import gymnasium as gym
import torch as th
from minatar.gym import BaseEnv
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from benchmarks.learning.runs import Curve, Job, all_jobs, complete
from sb3_per import PrioritizedDQN

GAMES = ("Breakout", "Freeway")
ARMS = ("uniform", "proportional")
STEPS = 500_000
N_ENVS = 16


class OneConvolution(BaseFeaturesExtractor):
    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, features_dim=8 * 8 * 16)
        self.convolution = th.nn.Conv2d(observation_space.shape[-1], 16, 3)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.convolution(observations.movedim(-1, 1)).relu().movedim(1, -1).flatten(1)


class RunningReturn(BaseCallback):
    """The measure of Sujit et al. (2023): from 0, it moves 1% of the way to each training episode's return."""

    def __init__(self) -> None:
        super().__init__()
        self.average = 0.0
        self.curve: Curve = []

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                self.average += 0.01 * (info["episode"]["r"] - self.average)
        if self.num_timesteps % 20_000 == 0:
            self.curve.append((self.num_timesteps, self.average))
        return True


def train(job: Job, algorithm: type[PrioritizedDQN], policy: dict[str, Any], **settings: Any) -> Curve:
    """Train with the settings that we share with Sujit et al., and those given."""
    model = algorithm(
        "MlpPolicy",
        make_vec_env(lambda: BaseEnv(job.task.lower()), N_ENVS),
        buffer_size=100_000,
        learning_starts=5_000,
        train_freq=1,
        target_update_interval=1_000,
        exploration_fraction=0.2,
        exploration_final_eps=0.1,
        policy_kwargs={"features_extractor_class": OneConvolution, "net_arch": [128], **policy},
        seed=N_ENVS * job.seed,  # each env adds its index
        device="cpu",
        **settings,
    )
    returns = RunningReturn()
    model.learn(STEPS, returns)
    return returns.curve


def run(job: Job) -> Curve:
    replay = {"prioritization": job.arm}
    return train(job, PrioritizedDQN, {}, learning_rate=1e-3, batch_size=128, replay_buffer_kwargs=replay)


if __name__ == "__main__":
    complete("minatar", all_jobs(GAMES, ARMS, n_seeds=3), run)
