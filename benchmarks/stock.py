"""Whole training of SB3's own algorithms, env included: with our buffers beside SB3's."""

import functools

import torch as th
from stable_baselines3 import DQN, SAC

from benchmarks.report import at_least, publish, show_targets, table
from benchmarks.timing import microseconds
from sb3_per import PrioritizedReplayBuffer, SumTreeReplayBuffer

SETTINGS = {"learning_starts": 500, "seed": 0, "device": "cpu"}
BUFFERS = {
    "SB3's buffer": None,
    "`SumTreeReplayBuffer`": SumTreeReplayBuffer,
    "`PrioritizedReplayBuffer`": PrioritizedReplayBuffer,
}
# Without a learning rate, all three play episodes of the same length, so they reset and log equally often.
WORKLOADS = {
    "DQN on CartPole": (
        functools.partial(DQN, env="CartPole-v1", exploration_fraction=1e-9, learning_rate=0),
        512,
        0.95,
    ),
    "SAC on Pendulum": (functools.partial(SAC, env="Pendulum-v1"), 20, 0.97),
}


def steps_per_second(workload: str) -> list[float]:
    """With each buffer."""
    algorithm, block, _ = WORKLOADS[workload]
    blocks = {}
    for name, buffer_class in BUFFERS.items():
        model = algorithm("MlpPolicy", replay_buffer_class=buffer_class, **SETTINGS).learn(600)
        blocks[name] = functools.partial(model.learn, block, reset_num_timesteps=False)
    return [1e6 * block / time for time in microseconds(blocks, rounds=61, seconds=0.1).values()]


def main() -> None:
    th.set_num_threads(1)
    rows = []
    targets = []
    for name, (_, _, target) in WORKLOADS.items():
        stock, uniform, prioritized = steps_per_second(name)
        cells = [f"{speed:,.0f} ({speed / stock:.2f} times)" for speed in (uniform, prioritized)]
        rows.append((name, f"{stock:,.0f}", *cells))
        targets.append(at_least(f"{name}, uniform", uniform / stock, 1))
        targets.append(at_least(f"{name}, prioritized", prioritized / stock, target))
    show_targets(*targets)
    publish("performance.md", "stock", table(("env steps per second", *BUFFERS), rows))


if __name__ == "__main__":
    main()
