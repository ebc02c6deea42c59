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
from benchmarks.learning.runs import Curve, Evaluations, Job, complete
from benchmarks.learning.settings import SB3_DEFAULTS
from benchmarks.learning.summary import report_curves
from sb3_per import CloningCallback, PlaceholderEnv, PrioritizedDQN, SumTreeReplayBuffer, learn_offline

SEEDS = range(3)
LOG = "the log"  # an arm whose score is the log's mean return
SIDE, N_FRAMES = 24, 3


def placeholder_of(env: gym.Env) -> PlaceholderEnv:
    return PlaceholderEnv(env.observation_space, env.action_space)


def level(score: float, steps: int, interval: int) -> Curve:
    return [(step, score) for step in range(interval, steps + 1, interval)]


def conservative(job: Job) -> Curve:
    env = gym.make(job.task)
    log, score = record(env, [balancer(share) for share in np.linspace(0.4, 1, 100)], job.seed)
    if job.arm == LOG:
        return level(score, 20_000, 2_000)
    settings = SB3_DEFAULTS | {"learning_rate": 1e-3, "batch_size": 64, "target_update_interval": 200, "seed": job.seed}
    weight = float(job.arm == "conservative")
    model = PrioritizedDQN("MlpPolicy", placeholder_of(env), conservative_weight=weight, device="cpu", **settings)
    model.replay_buffer.add_from(log)
    learn_offline(model, 20_000, evaluations := Evaluations(job, 2_000))
    return evaluations.curve


def cloning(job: Job) -> Curve:
    """10,000 gradient steps offline, and 5,000 steps online, where half of each batch is from the log and cloned."""
    env, weight = gym.make(job.task), 0.4 * (job.arm == "TD3 with cloning")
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
    callbacks = [CloningCallback(weight, stream="log"), evaluations := Evaluations(job, 1_000)]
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
        convolutions = th.nn.Conv2d(N_FRAMES, 16, 4, 2), th.nn.ReLU(), th.nn.Conv2d(16, 16, 3, 2), th.nn.ReLU()
        self.layers = th.nn.Sequential(*convolutions, th.nn.Flatten(), th.nn.Linear(400, 32), th.nn.LayerNorm(32))

    def forward(self, images: th.Tensor) -> th.Tensor:
        return self.layers(images).tanh()


def pixels(job: Job) -> Curve:
    """Half of each batch comes from five demonstrations."""
    log, score = record(pictured_pendulum(), [swinger(strength=2, noise=0.1)] * 5, job.seed)
    if job.arm == LOG:
        return level(score, 6_000, 500)
    replay = {"streams": {"agent": {}, "log": {"size": 1_000, "share": 0.5}}, "frame_stack": N_FRAMES}
    model = SAC(
        "CnnPolicy",
        pictured_pendulum(),
        learning_rate=1e-3,
        batch_size=64,
        gamma=0.98,
        replay_buffer_class=SumTreeReplayBuffer,
        replay_buffer_kwargs=replay | {"n_steps": 3, "gamma": 0.98, "random_shift": int("shift" in job.arm)},
        policy_kwargs={"features_extractor_class": SmallCNN, "net_arch": [64, 64]},
        seed=job.seed,
        device="cpu",
    )
    model.replay_buffer.add_from(log, stream="log")
    evaluations = Evaluations(job, 500, pictured_pendulum)
    model.learn(6_000, [evaluations, *[CloningCallback(stream="log")] * ("cloning" in job.arm)])
    return evaluations.curve


STUDIES = {
    "conservative": (conservative, "CartPole-v1", ("plain", "conservative", LOG)),
    "cloning": (cloning, "Pendulum-v1", ("TD3", "TD3 with cloning", LOG)),
    "pixels": (pixels, "Pendulum from pixels", ("SAC", "shift", "cloning", "shift and cloning", LOG)),
}

if __name__ == "__main__":
    for study, (run, task, arms) in STUDIES.items():
        curves = complete(study, [Job(task, arm, seed) for seed in SEEDS for arm in arms], run)
        report_curves(study, curves, [task], arms, SEEDS)
