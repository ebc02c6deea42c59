"""Whole training, env included: PrioritizedDQN beside stock DQN and SBX's, with the same settings.

With the argument ``cuda`` it times Pong on a GPU instead.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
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
from sb3_per import PrioritizedDQN, ReplaySamples, Resumable

# The exploration rate has reached its end, as in most of a run, so the network chooses the actions.
STEADY = {"learning_starts": 500, "exploration_fraction": 1e-9, "seed": 0, "device": "cpu"}
SB3_DQN = {
    "learning_rate": 1e-4,
    "batch_size": 32,
    "train_freq": 4,
    "gradient_steps": 1,
    "target_update_interval": 10_000,
    "exploration_final_eps": 0.05,
    "policy_kwargs": {"net_arch": [64, 64]},
}
ATARI = {"buffer_size": 100_000, "learning_rate": 1e-4, "target_update_interval": 1_000, "exploration_final_eps": 0.01}


class WithOwnLoss(PrioritizedDQN):
    def compute_loss(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return super().compute_loss(batch, q_values, targets)


def sbx_dqn(*args: Any, **kwargs: Any) -> Any:
    import sbx  # only in its own process

    return sbx.DQN(*args, **kwargs)


def without_recordings(*args: Any, **kwargs: Any) -> PrioritizedDQN:
    from sb3_per._dqn.stepper import recorder

    recorder.PATIENCE = sys.maxsize  # each algorithm has its own process
    return PrioritizedDQN(*args, **kwargs)


STOCK = "stock DQN"
SBX = "SBX's DQN"
OURS = "`PrioritizedDQN`"
SINGLE_Q = "with `double_q=False`"
OWN_LOSS = "with `compute_loss` overridden"
MIXED = "with `mixed_precision`"
NO_GRAPHS = "without CUDA graphs"
ALGORITHMS: dict[str, Callable[..., Any]] = {
    STOCK: DQN,
    SBX: sbx_dqn,
    OURS: PrioritizedDQN,
    SINGLE_Q: functools.partial(PrioritizedDQN, double_q=False),
    OWN_LOSS: WithOwnLoss,
    MIXED: functools.partial(PrioritizedDQN, mixed_precision=True),
    NO_GRAPHS: without_recordings,
}


class Workload(NamedTuple):
    policy: str
    make_env: Callable[[], VecEnv]
    settings: dict[str, Any]
    block: int  # steps timed at a time
    targets: dict[str, float | None]  # each algorithm that is timed, with its least speed beside stock DQN's


def cartpole() -> VecEnv:
    return make_vec_env("CartPole-v1")


def pong() -> VecEnv:
    gym.register_envs(ale_py)
    return VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4)


AT_SB3S = "CartPole, SB3's settings"
AT_THE_ZOOS = "CartPole, RL Zoo's settings"
ON_A_GPU = "Pong on a GPU"
ZOO = ZOO_DQN["CartPole-v1"][1]
WORKLOADS = {
    AT_SB3S: Workload("MlpPolicy", cartpole, SB3_DQN, 1_024, {SBX: None, OURS: 2.4, OWN_LOSS: 1.7}),
    AT_THE_ZOOS: Workload("MlpPolicy", cartpole, ZOO, 1_024, {SBX: None, OURS: 2.0, SINGLE_Q: None}),
    "Pong": Workload("CnnPolicy", pong, ATARI, 100, {OURS: 1.1, MIXED: 1.5}),
    ON_A_GPU: Workload("CnnPolicy", pong, ATARI | {"device": "cuda"}, 400, {OURS: 1.5, NO_GRAPHS: None, MIXED: None}),
}


@functools.cache
def warm_model(algorithm: str, workload: str) -> Any:
    th.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting that keeps it to one thread
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    work = WORKLOADS[workload]
    return ALGORITHMS[algorithm](work.policy, work.make_env(), **STEADY | work.settings).learn(1_024)


def learn_block(algorithm: str, workload: str) -> None:
    warm_model(algorithm, workload).learn(WORKLOADS[workload].block, reset_num_timesteps=False)


def in_turn(function: Callable[..., None], cases: dict[str, Sequence[Any]], rounds: int = 15) -> dict[str, float]:
    """Microseconds for each case. Each has a process, as with a user: in one they would share malloc's state."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as pools:
        calls = {
            name: functools.partial(pools.enter_context(spawn.Pool(1)).apply, function, arguments)
            for name, arguments in cases.items()
        }
        for call in calls.values():
            call()  # so that starting up is not timed
        return microseconds(calls, rounds)


def steps_per_second(workload: str) -> dict[str, float]:
    work = WORKLOADS[workload]
    times = in_turn(learn_block, {name: (name, workload) for name in (STOCK, *work.targets)})
    return {name: 1e6 * work.block / time for name, time in times.items()}


def cost_of_resumable(workload: str) -> float:
    """The time with the wrapper over that without. Both models take the same blocks in turn."""
    th.set_num_threads(1)
    work = WORKLOADS[workload]
    blocks = {}
    for name, wrapper in (("plain", None), ("wrapped", Resumable)):
        env = make_vec_env("CartPole-v1", wrapper_class=wrapper)
        model = PrioritizedDQN(work.policy, env, **STEADY | work.settings).learn(1_024)
        blocks[name] = functools.partial(model.learn, work.block, reset_num_timesteps=False)
    times = microseconds(blocks, rounds=31)
    return times["wrapped"] / times["plain"]


def compare(workloads: Sequence[str]) -> str:
    """Shows the targets, and returns the manual's table."""
    rows = []
    targets = []
    for workload in workloads:
        speeds = steps_per_second(workload)
        for name, speed in speeds.items():
            ratio = speed / speeds[STOCK]
            rows.append((workload if name == STOCK else "", name, f"{speed:,.0f}", f"{ratio:.2f}"))
            least = WORKLOADS[workload].targets.get(name)
            if least is not None:
                targets.append(at_least(f"{workload}, {name}", ratio, least))
        if SINGLE_Q in speeds:
            targets.append(at_least(f"{workload}, {SINGLE_Q} / {SBX}", speeds[SINGLE_Q] / speeds[SBX], 1))
    show_targets(*targets)
    return table(("task", "algorithm", "env steps per second", "beside stock DQN"), rows)


def main() -> None:
    if sys.argv[1:] == ["cuda"]:
        print(f"{compare([ON_A_GPU])}\n\n{th.cuda.get_device_name()}")
        return
    speeds = compare([name for name in WORKLOADS if name != ON_A_GPU])
    costs = {name: cost_of_resumable(name) for name in (AT_SB3S, AT_THE_ZOOS)}
    show_targets(*(at_most(f"`Resumable` / without, {name}", cost, 1.02) for name, cost in costs.items()))
    rows = [(name, f"{cost:.2f}") for name, cost in costs.items()]
    publish("performance.md", "training", f"{speeds}\n\n{table(('time with `Resumable` / without', 'measured'), rows)}")


if __name__ == "__main__":
    main()
