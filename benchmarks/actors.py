"""What actors gain on slow envs, and how much one learner can take in."""

import statistics
import time
from concurrent.futures import Future
from typing import Any
from unittest import mock

import gymnasium as gym
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.atari_frames import pong
from benchmarks.learning.settings import SB3_DEFAULTS
from benchmarks.report import at_least, at_most, publish, show_targets, table
from sb3_per import PrioritizedDQN, learn_with_actors
from sb3_per._actors.actor import Actor
from sb3_per._actors.processes import ProcessActor

N_ENVS = 8
MEAN_WAIT = 0.005  # seconds per step of a slow env
STEPS_PER_UPDATE = 4
N_RECORDED = 40  # chunks
CHUNK_STEPS = 50
ROUNDS = 3
SECONDS = 5
ENDLESS = 10**8  # steps; the stopwatch ends each run
# Exploration ends at once, so that the network chooses the actions.
SETTINGS = SB3_DEFAULTS | {"exploration_fraction": 1e-9, "device": "cpu", "seed": 0}


class Slow(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(self.np_random.exponential(MEAN_WAIT))
        return self.env.step(action)


def slow_env(actor: int = 0) -> gym.Env:
    return Slow(gym.make("CartPole-v1"))


class Stopwatch(BaseCallback):
    """Measures steps per second from the step at which start-up is over, and then ends the run."""

    def __init__(self, first_step: int) -> None:
        super().__init__()
        self.first_step = first_step
        self.start = 0.0
        self.rate = 0.0

    def _on_step(self) -> bool:
        if self.num_timesteps <= self.first_step:
            self.start = time.perf_counter()
            return True
        elapsed = time.perf_counter() - self.start
        self.rate = (self.num_timesteps - self.first_step) / elapsed
        return elapsed < SECONDS


def rate_in_lockstep() -> float:
    env = SubprocVecEnv([slow_env] * N_ENVS)
    model = DQN("MlpPolicy", env, train_freq=1, gradient_steps=N_ENVS // STEPS_PER_UPDATE, **SETTINGS)
    stopwatch = Stopwatch(first_step=800)
    model.learn(ENDLESS, stopwatch)
    env.close()
    return stopwatch.rate


def rate_with_actors() -> float:
    model = PrioritizedDQN("MlpPolicy", slow_env(), train_freq=STEPS_PER_UPDATE, **SETTINGS)
    stopwatch = Stopwatch(first_step=4_000)
    learn_with_actors(model, slow_env, ENDLESS, n_actors=N_ENVS, callback=stopwatch)
    return stopwatch.rate


class Recorded(ProcessActor):
    """Plays some real chunks in this process, and then sends those again and again, at no cost."""

    def __init__(self) -> None:
        self.actor = Actor()
        self.chunks: list[bytes] = []
        self.count = 0

    def play(self, *messages: Any) -> Future[bytes]:
        if len(self.chunks) < N_RECORDED:
            self.chunks.append(self.actor.play(*messages))
        future: Future[bytes] = Future()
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
    """Measure the Pong steps that a learner stores per second when it does not train, and the bytes sent for each."""
    model = PrioritizedDQN("CnnPolicy", pong(), learning_starts=ENDLESS, replay_buffer_kwargs={"compress": True})
    stopwatch = Stopwatch(first_step=CHUNK_STEPS * N_RECORDED)
    with mock.patch("sb3_per._actors.learner.ProcessActor", Recorded):
        learn_with_actors(model, lambda _: pong(), ENDLESS, n_actors=1, chunk_steps=CHUNK_STEPS, callback=stopwatch)
    return stopwatch.rate, model.logger.name_to_value["actors/bytes_per_step"]


def main() -> None:
    th.set_num_threads(1)
    lockstep_rates = []
    actor_rates = []
    for _ in range(ROUNDS):
        lockstep_rates.append(rate_in_lockstep())
        actor_rates.append(rate_with_actors())
    in_lockstep = statistics.median(lockstep_rates)
    with_actors = statistics.median(actor_rates)
    taken_in, bytes_per_step = intake()
    rows = [
        ("eight slow envs in `SubprocVecEnv`, stock DQN", f"{in_lockstep:,.0f}"),
        ("eight slow envs as actors, `PrioritizedDQN`", f"{with_actors:,.0f}"),
        (f"the most that one learner takes in from Pong, at {bytes_per_step:.0f} bytes a step", f"{taken_in:,.0f}"),
    ]
    publish("performance.md", "actors", table(("set-up", "env steps per second"), rows))
    show_targets(
        at_least("actors / `SubprocVecEnv`", with_actors / in_lockstep, 2.5),
        at_least("thousands of Pong steps taken in per second", taken_in / 1e3, 25),
        at_most("kB sent per Pong step", bytes_per_step / 1e3, 1),
    )


if __name__ == "__main__":
    main()
