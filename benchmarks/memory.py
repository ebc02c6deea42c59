"""The resident memory of an Atari buffer, beside the size of SB3's."""

import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import numpy as np
import psutil
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks import atari_frames
from benchmarks.atari_frames import ACTION_SPACE, OBSERVATION_SPACE, Recording
from benchmarks.report import publish, table
from sb3_per import PrioritizedReplayBuffer

GAMES = ("Pong", "Breakout", "MsPacman", "Seaquest", "Qbert", "BeamRider", "Enduro", "SpaceInvaders", "Riverraid")
SIZE = 200_000

Result = TypeVar("Result")


def resident() -> int:
    return psutil.Process().memory_info().rss


def in_new_process(function: Callable[..., Result], *args: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def filled(recorded: Recording, size: int, **options: Any) -> PrioritizedReplayBuffer:
    buffer = PrioritizedReplayBuffer(size, OBSERVATION_SPACE, ACTION_SPACE, "cpu", frame_stack=4, seed=0, **options)
    for step in atari_frames.steps(recorded, size + size // 10):  # past full, so that eviction is at work
        buffer.add(*step)
    return buffer


def our_bytes_per_transition(game: str, size: int, compress: bool) -> float:
    recorded = atari_frames.recording(game)
    filled(recorded, 100, compress=compress).sample(32)  # loads the code, which is no cost of the data
    before = resident()
    buffer = filled(recorded, size, compress=compress)
    measured = (resident() - before) / size
    print(f"{game}, {compress=}: {measured:,.0f} B resident, {buffer.nbytes / size:,.0f} B by nbytes", flush=True)
    return measured


def sb3s_bytes_per_transition(optimize_memory_usage: bool) -> float:
    """Add up SB3's arrays, whose size does not depend on what they hold."""
    buffer = ReplayBuffer(
        100,
        OBSERVATION_SPACE,
        ACTION_SPACE,
        "cpu",
        optimize_memory_usage=optimize_memory_usage,
        handle_timeout_termination=not optimize_memory_usage,  # SB3 refuses the two together
    )
    arrays = [value for value in vars(buffer).values() if isinstance(value, np.ndarray)]
    return sum(array.nbytes for array in arrays) / buffer.buffer_size


def for_a_million(bytes_per_transition: float) -> str:
    if bytes_per_transition < 1_000:
        return f"{bytes_per_transition:.0f} MB"
    return f"{bytes_per_transition / 1_000:.1f} GB"


def main() -> None:
    for game in GAMES:
        atari_frames.recording(game)  # here, since playing would leave free memory in the process that measures
    compressed = {game: in_new_process(our_bytes_per_transition, game, SIZE, True) for game in GAMES}
    smallest = min(compressed, key=compressed.__getitem__)
    largest = max(compressed, key=compressed.__getitem__)
    figures = {
        "**sb3-per with `compress=True`, the median game**": statistics.median(compressed.values()),
        f"the game that takes least, {smallest}": compressed[smallest],
        f"the game that takes most, {largest}": compressed[largest],
        "sb3-per without compression": in_new_process(our_bytes_per_transition, "Pong", SIZE, False),
        "SB3 with `optimize_memory_usage=True`": sb3s_bytes_per_transition(optimize_memory_usage=True),
        "SB3": sb3s_bytes_per_transition(optimize_memory_usage=False),
    }
    rows = [(name, for_a_million(figure)) for name, figure in figures.items()]
    publish("performance.md", "memory", table(("buffer", "a million Atari transitions"), rows))


if __name__ == "__main__":
    main()
