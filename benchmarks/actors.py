"""What actors gain on slow envs, and how much one learner can take in."""

import statistics
import time
from concurrent.futures import Future
from typing import Any
from unittest import mock

import ale_py
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack

from benchmarks.learning.settings import SB3_DEFAULTS
from benchmarks.report import at_least, at_most, publish, ratios
from sb3_per import PrioritizedDQN, learn_with_actors
from sb3_per._actors.actor import Actor
from sb3_per._actors.processes import ProcessActor

N_ENVS, MEAN_WAIT, SECONDS = 8, 0.005, 10
N_RECORDED = 40  # chunks


class Slow(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(self.np_random.exponential(MEAN_WAIT))
        return self.env.step(action)


def slow_env(actor: int = 0) -> gym.Env:
    return Slow(gym.make("CartPole-v1"))


def pong(actor: int = 0) -> VecEnv:
    gym.register_envs(ale_py)
    return VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4)


class Stopwatch(BaseCallback):
    """Steps per second, from the moment at which start-up is over."""

    def __init__(self, first_step: int, seconds: float = SECONDS) -> None:
        super().__init__()
        self.first_step, self.seconds, self.start, self.rate = first_step, seconds, 0.0, 0.0

    def _on_step(self) -> bool:
        if self.num_timesteps <= self.first_step:
            self.start = time.perf_counter()
            return True
        elapsed = time.perf_counter() - self.start
        self.rate = (self.num_timesteps - self.first_step) / elapsed
        return elapsed < self.seconds


def slow_envs() -> tuple[float, float]:
    """One gradient step per four env steps in both, with the network choosing the actions."""
    settings = SB3_DEFAULTS | {"exploration_fraction": 1e-9, "device": "cpu", "seed": 0}
    stock = DQN("MlpPolicy", SubprocVecEnv([slow_env] * N_ENVS), train_freq=1, gradient_steps=N_ENVS // 4, **settings)
    stock.learn(10**7, waiting := Stopwatch(800)).env.close()
    model = PrioritizedDQN("MlpPolicy", slow_env(), train_freq=4, **settings)
    learn_with_actors(model, slow_env, 10**7, n_actors=N_ENVS, callback=(playing := Stopwatch(4_000)))
    return waiting.rate, playing.rate


class Recorded(ProcessActor):
    """Plays some real chunks in this process, and then sends those again and again, at no cost."""

    def __init__(self) -> None:
        self.actor, self.chunks, self.count = Actor(), [], 0

    def play(self, *messages: Any) -> Future:
        if len(self.chunks) < N_RECORDED:
            self.chunks.append(self.actor.play(*messages))
        future: Future = Future()
        future.set_result(self.chunks[self.count % N_RECORDED])
        self.count += 1
        return future

    def has_died(self) -> bool:
        return False

    def ask_to_stop(self) -> None:
        self.actor.close()

    def stop(self, patience: float) -> None:
        pass


def intake() -> tuple[float, float]:
    model = PrioritizedDQN("CnnPolicy", pong(), learning_starts=10**9, replay_buffer_kwargs={"compress": True})
    with mock.patch("sb3_per._actors.learner.ProcessActor", Recorded):
        learn_with_actors(model, pong, 10**8, n_actors=1, callback=(watch := Stopwatch(50 * N_RECORDED, 5)))
    return watch.rate, model.logger.name_to_value["actors/bytes_per_step"]


def main() -> None:
    th.set_num_threads(1)
    stock, ours = np.median([slow_envs() for _ in range(3)], axis=0)
    rate, size = map(statistics.median, zip(*(intake() for _ in range(3)), strict=True))
    rows = [
        at_least(f"eight slow envs: actors ({ours:,.0f} steps/s) / `SubprocVecEnv` ({stock:,.0f})", ours / stock, 2.5),
        at_least("thousands of Pong steps that one learner takes in per second", rate / 1e3, 25),
        at_most("kB sent per Pong step", size / 1e3, 1),
    ]
    publish("performance.md", "actors", ratios(rows, "figure"))


if __name__ == "__main__":
    main()
