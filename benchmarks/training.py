"""Whole training, env included: PrioritizedDQN at its defaults beside stock DQN, with the same settings."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable
from typing import Any, NamedTuple

import ale_py
import gymnasium as gym
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from benchmarks.learning.settings import ZOO_DQN
from benchmarks.report import at_least, at_most, publish, show_targets, table
from benchmarks.timing import microseconds
from sb3_per import PrioritizedDQN, Resumable
from sb3_per._dqn.stepper.precision import has_fast_bfloat16

# The exploration rate has reached its end, as in most of a run, so the network chooses the actions.
STEADY = {"learning_starts": 500, "exploration_fraction": 1e-9, "seed": 0, "device": "cpu"}
ATARI = {"buffer_size": 100_000, "learning_rate": 1e-4, "target_update_interval": 1_000, "exploration_final_eps": 0.01}


class Workload(NamedTuple):
    policy: str
    make_env: Callable[[], VecEnv]
    settings: dict[str, Any]
    block: int  # steps timed at a time
    target: float
    mixed_target: float | None = None  # with mixed_precision=True


def cartpole() -> VecEnv:
    return make_vec_env("CartPole-v1")


def pong() -> VecEnv:
    gym.register_envs(ale_py)
    return VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4)


WORKLOADS = {
    "CartPole, SB3's defaults": Workload("MlpPolicy", cartpole, {}, 1_024, 2.1),
    "CartPole, RL Zoo's settings": Workload("MlpPolicy", cartpole, ZOO_DQN["CartPole-v1"][1], 1_024, 1.5, 1.5),
    "Pong, `CnnPolicy`": Workload("CnnPolicy", pong, ATARI, 100, 1.25, 1.8),
}


MIXED = "with `mixed_precision`"
ALGORITHMS = {
    "stock DQN": DQN,
    "`PrioritizedDQN`": PrioritizedDQN,
    MIXED: functools.partial(PrioritizedDQN, mixed_precision=True),
}


@functools.cache
def warm_model(algorithm: str, workload: str) -> DQN:
    th.set_num_threads(1)
    work = WORKLOADS[workload]
    return ALGORITHMS[algorithm](work.policy, work.make_env(), **work.settings | STEADY).learn(1_024)


def learn_block(algorithm: str, workload: str) -> None:
    warm_model(algorithm, workload).learn(WORKLOADS[workload].block, reset_num_timesteps=False)


def steps_per_second(workload: str) -> list[float]:
    """Of each algorithm. Each has a process, as it would with a user: in one they would share malloc's state."""
    work, spawn = WORKLOADS[workload], multiprocessing.get_context("spawn")
    is_mixed = work.mixed_target and has_fast_bfloat16(th.device("cpu"))
    with contextlib.ExitStack() as pools:
        calls = {
            name: functools.partial(pools.enter_context(spawn.Pool(1)).apply, learn_block, (name, workload))
            for name in ALGORITHMS
            if is_mixed or name != MIXED
        }
        for call in calls.values():
            call()  # so that starting up is not timed
        return [1e6 * work.block / time for time in microseconds(calls, rounds=15).values()]


def cost_of_resumable(workload: str) -> float:
    """The time with the wrapper over that without. Both models take the same blocks in turn."""
    th.set_num_threads(1)
    work, blocks = WORKLOADS[workload], {}
    for name, wrapper in (("plain", None), ("wrapped", Resumable)):
        model = PrioritizedDQN(
            work.policy, make_vec_env("CartPole-v1", wrapper_class=wrapper), **work.settings | STEADY
        )
        blocks[name] = functools.partial(model.learn(1_024).learn, work.block, reset_num_timesteps=False)
    plain, wrapped = microseconds(blocks, rounds=31).values()
    return wrapped / plain


def main() -> None:
    rows, targets = [], []
    for name, work in WORKLOADS.items():
        stock, *ours = steps_per_second(name)
        cells = [f"{speed:,.0f} ({speed / stock:.2f} times)" for speed in ours]
        rows.append((name, f"{stock:,.0f}", *cells, *[""] * (2 - len(ours))))
        for what, speed, target in zip(
            (name, f"{name}, {MIXED}"), ours, (work.target, work.mixed_target), strict=False
        ):
            targets.append(at_least(what, speed / stock, target))
    costs = {name: cost_of_resumable(name) for name in WORKLOADS if name.startswith("CartPole")}
    show_targets(*targets, *(at_most(f"`Resumable` / without, {name}", cost, 1.02) for name, cost in costs.items()))
    tables = (
        table(("env steps per second", *ALGORITHMS), rows),
        table(("time with `Resumable` / without", "measured"), [(name, f"{cost:.2f}") for name, cost in costs.items()]),
    )
    publish("performance.md", "training", "\n\n".join(tables))


if __name__ == "__main__":
    main()
