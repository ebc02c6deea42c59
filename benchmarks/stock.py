"""Whole training of SB3's own algorithms, env included: with our buffers beside SB3's."""

import functools
from typing import Any, NamedTuple

import torch as th
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from benchmarks.report import at_least, publish, show_targets, table
from benchmarks.timing import microseconds
from sb3_per import PrioritizedReplayBuffer, SumTreeReplayBuffer

STOCK = "SB3's buffer"
UNIFORM = "`SumTreeReplayBuffer`"
PRIORITIZED = "`PrioritizedReplayBuffer`"
BUFFERS = {STOCK: None, UNIFORM: SumTreeReplayBuffer, PRIORITIZED: PrioritizedReplayBuffer}


class Workload(NamedTuple):
    algorithm: type[OffPolicyAlgorithm]
    settings: dict[str, Any]  # all others are SB3's defaults
    block: int  # steps timed at a time
    target: float  # the least speed with priorities, beside that with SB3's buffer


# Without a learning rate, all three play episodes of the same length, so they reset and log equally often.
CART_POLE = {"env": "CartPole-v1", "exploration_fraction": 1e-9, "learning_rate": 0}
WORKLOADS = {
    "DQN on CartPole": Workload(DQN, CART_POLE, block=512, target=0.95),
    "SAC on Pendulum": Workload(SAC, {"env": "Pendulum-v1"}, block=20, target=0.97),
}


def steps_per_second(work: Workload) -> dict[str, float]:
    blocks = {}
    for name, buffer_class in BUFFERS.items():
        model = work.algorithm(
            "MlpPolicy", replay_buffer_class=buffer_class, learning_starts=500, seed=0, device="cpu", **work.settings
        )
        model.learn(600)
        blocks[name] = functools.partial(model.learn, work.block, reset_num_timesteps=False)
    times = microseconds(blocks, rounds=61, seconds=0.1)
    return {name: 1e6 * work.block / time for name, time in times.items()}


def main() -> None:
    th.set_num_threads(1)
    rows = []
    targets = []
    for name, work in WORKLOADS.items():
        speeds = steps_per_second(work)
        ratios = {buffer: speed / speeds[STOCK] for buffer, speed in speeds.items()}
        cells = [f"{speeds[buffer]:,.0f} ({ratios[buffer]:.2f} times)" for buffer in (UNIFORM, PRIORITIZED)]
        rows.append((name, f"{speeds[STOCK]:,.0f}", *cells))
        targets.append(at_least(f"{name}, uniform", ratios[UNIFORM], 1))
        targets.append(at_least(f"{name}, prioritized", ratios[PRIORITIZED], work.target))
    publish("performance.md", "stock", table(("env steps per second", *BUFFERS), rows))
    show_targets(*targets)


if __name__ == "__main__":
    main()
