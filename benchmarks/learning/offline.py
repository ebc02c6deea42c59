"""Learning from logs: CartPole with the conservative loss, and Pendulum with cloning, from states and from pixels."""

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

from benchmarks.learning.logs import balancer, record, swinger
from benchmarks.learning.runs import Curve, Evaluations, Job, all_jobs, complete
from sb3_per import CloningCallback, PlaceholderEnv, PrioritizedDQN, SumTreeReplayBuffer, learn_offline

LOG = "the log"  # an arm whose score is the log's mean return
PIXEL_ARMS = ("SAC", "shift", "cloning", "shift and cloning", LOG)
SIDE = 24
N_FRAMES = 3


def placeholder_of(env: gym.Env) -> PlaceholderEnv:
    return PlaceholderEnv(env.observation_space, env.action_space)


def level(score: float, steps: int, interval: int) -> Curve:
    return [(step, score) for step in range(interval, steps + 1, interval)]


def conservative(job: Job) -> Curve:
    env = gym.make(job.task)
    log, score = record(env, [balancer(share) for share in np.linspace(0.4, 1, 100)], job.seed)
    if job.arm == LOG:
        return level(score, 20_000, 2_000)
    model = PrioritizedDQN(
        "MlpPolicy",
        placeholder_of(env),
        learning_rate=1e-3,
        batch_size=64,
        target_update_interval=200,
        conservative_weight=1.0 if job.arm == "conservative" else 0.0,
        policy_kwargs={"net_arch": [64, 64]},
        seed=job.seed,
        device="cpu",
    )
    model.replay_buffer.add_from(log)
    evaluations = Evaluations(job, 2_000)
    learn_offline(model, 20_000, evaluations)
    return evaluations.curve


def cloning(job: Job) -> Curve:
    """Take 10,000 gradient steps offline, and 5,000 online, where half of each batch is from the log."""
    env = gym.make(job.task)
    log, score = record(env, [swinger(strength=0.6, noise=0.4)] * 50, job.seed)
    if job.arm == LOG:
        return level(score, 15_000, 1_000)
    model = TD3(
        "MlpPolicy",
        VecNormalize(make_vec_env(lambda: placeholder_of(env)), gamma=0.98),
        gamma=0.98,
        tau=0.02,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        replay_buffer_class=SumTreeReplayBuffer,
        replay_buffer_kwargs={"streams": {"agent": {}, "log": {"size": 10_000, "share": 0.5}}},
        policy_kwargs={"net_arch": [64, 64]},
        seed=job.seed,
        device="cpu",
    )
    model.replay_buffer.add_from(log, stream="log")
    weight = 0.4 if job.arm == "TD3 with cloning" else 0.0
    evaluations = Evaluations(job, 1_000)
    callbacks = [CloningCallback(weight, stream="log"), evaluations]
    learn_offline(model, 10_000, callbacks)
    online = VecNormalize(make_vec_env(job.task, seed=job.seed), gamma=0.98)
    sync_envs_normalization(model.env, online)
    model.set_env(online)
    model.learn(5_000, callbacks, reset_num_timesteps=False)
    return evaluations.curve


class Pictured(gym.ObservationWrapper):
    """Pendulum's rod, as a small grey picture with smooth edges. Its own renderer would take most of the time."""

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
    down, right = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2

    def observation(self, obs: np.ndarray) -> np.ndarray:
        along = np.clip(-self.down * obs[0] - self.right * obs[1], 0, 0.35 * SIDE)
        distance = np.hypot(self.down + along * obs[0], self.right + along * obs[1])
        return (255 * np.clip(1.7 - distance, 0, 1)).astype(np.uint8)


def pictured_pendulum() -> gym.Env:
    return gym.wrappers.FrameStackObservation(Pictured(gym.make("Pendulum-v1")), N_FRAMES)


class SmallCNN(BaseFeaturesExtractor):
    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, features_dim=32)
        self.layers = th.nn.Sequential(
            th.nn.Conv2d(N_FRAMES, 16, kernel_size=4, stride=2),
            th.nn.ReLU(),
            th.nn.Conv2d(16, 16, kernel_size=3, stride=2),
            th.nn.ReLU(),
            th.nn.Flatten(),
            th.nn.Linear(400, 32),
            th.nn.LayerNorm(32),
        )

    def forward(self, images: th.Tensor) -> th.Tensor:
        return self.layers(images).tanh()


def pixels(job: Job) -> Curve:
    """Learn online, with half of each batch from five demonstrations."""
    log, score = record(pictured_pendulum(), [swinger(strength=2, noise=0.1)] * 5, job.seed)
    if job.arm == LOG:
        return level(score, 6_000, 500)
    replay = {
        "streams": {"agent": {}, "log": {"size": 1_000, "share": 0.5}},
        "frame_stack": N_FRAMES,
        "random_shift": 1 if "shift" in job.arm else 0,
    }
    model = SAC(
        "CnnPolicy",
        pictured_pendulum(),
        learning_rate=1e-3,
        batch_size=64,
        gamma=0.98,
        n_steps=3,
        replay_buffer_class=SumTreeReplayBuffer,
        replay_buffer_kwargs=replay,
        policy_kwargs={"features_extractor_class": SmallCNN, "net_arch": [64, 64]},
        seed=job.seed,
        device="cpu",
    )
    model.replay_buffer.add_from(log, stream="log")
    evaluations = Evaluations(job, 500, pictured_pendulum)
    callbacks = [evaluations]
    if "cloning" in job.arm:
        callbacks.append(CloningCallback(stream="log"))
    model.learn(6_000, callbacks)
    return evaluations.curve


if __name__ == "__main__":
    complete("conservative", all_jobs(["CartPole-v1"], ["plain", "conservative", LOG], n_seeds=3), conservative)
    complete("cloning", all_jobs(["Pendulum-v1"], ["TD3", "TD3 with cloning", LOG], n_seeds=3), cloning)
    complete("pixels", all_jobs(["Pendulum from pixels"], PIXEL_ARMS, n_seeds=3), pixels)
