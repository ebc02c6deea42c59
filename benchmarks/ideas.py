"""What the tools for replay ideas cost: queries, the example's ideas, and random shifts."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import torch as th
from gymnasium import spaces

from benchmarks import atari_frames
from benchmarks.atari_frames import Step
from benchmarks.learning.runs import example
from benchmarks.report import Row, at_most, show_targets
from benchmarks.timing import Call, microseconds
from benchmarks.workloads import vector_workload
from sb3_per import PrioritizedReplayBuffer, SumTreeReplayBuffer

EXAMPLE = example("replay_ideas")
IDEAS = ("CombinedReplay", "RecentExperience", "SequencePriorities")
SIZE = 1_000_000
N_IMAGES = 5_000
BATCH_SIZES = (32, 256)
VECTORS = vector_workload(SIZE)

timed = functools.partial(microseconds, rounds=7, seconds=0.04)
rng = np.random.default_rng(0)


def filled(buffer_class: type[SumTreeReplayBuffer]) -> SumTreeReplayBuffer:
    buffer = buffer_class(*VECTORS.arguments, beta=0.4)
    columns = VECTORS.columns()
    truncated = np.zeros(len(VECTORS.steps), bool)
    for _ in range(VECTORS.n_fills * 4 // 3):  # so that the ring has wrapped
        buffer.add_rollout(*columns, truncated, errors=rng.exponential(size=len(truncated)))
    return buffer


def finding_neighbours(buffer: SumTreeReplayBuffer, batches: Iterator[np.ndarray], distance: int) -> Call:
    return lambda: buffer.neighbours(next(batches), distance)


def queries() -> Iterator[Row]:
    buffer = filled(PrioritizedReplayBuffer)
    buffer.update_priorities([], [])  # so that it does not warn of priorities that are never updated
    for size in BATCH_SIZES:
        batches = itertools.cycle([buffer.sample(size).indices for _ in range(SIZE // size)])  # too many for the cache
        windows = (1, 1_000, 100_000, SIZE - 1)
        narrowed = {f"newest {k}": functools.partial(buffer.sample, size, newest=k) for k in windows}
        neighbours = {f"by {k}": finding_neighbours(buffer, batches, k) for k in (-1, 5)}
        times = timed({"plain": functools.partial(buffer.sample, size)} | narrowed | neighbours)
        for what, calls, target in (("`sample(newest=k)`", narrowed, 1.5), ("`neighbours`", neighbours, 0.5)):
            slowest = max(times[name] for name in calls)
            yield at_most(f"{what} at its slowest / `sample`, batch {size}", slowest / times["plain"], target)


def cycle_of(buffer: SumTreeReplayBuffer, batch_size: int) -> Call:
    steps = itertools.cycle(VECTORS.steps)
    errors = itertools.cycle(rng.exponential(size=(1_000, batch_size)))

    def cycle() -> None:
        buffer.add(*next(steps))
        batch = buffer.sample(batch_size)
        if isinstance(buffer, PrioritizedReplayBuffer):
            buffer.update_priorities(batch.indices, next(errors))

    return cycle


def ideas() -> Iterator[Row]:
    buffers = {name: filled(EXAMPLE[name]) for name in IDEAS}
    buffers["plain"] = filled(PrioritizedReplayBuffer)
    for size in BATCH_SIZES:
        times = timed({name: cycle_of(buffer, size) for name, buffer in buffers.items()})
        for name in IDEAS:
            yield at_most(f"`{name}` / plain cycle, batch {size}", times[name] / times["plain"], 3)


def noise(frame_stack: int) -> Iterator[Step]:
    """Yield stacks of random RGB frames, which stand for a camera."""
    planes = rng.integers(256, size=(1, 3 * (N_IMAGES + frame_stack), 84, 84), dtype=np.uint8)
    stacks = [planes[:, 3 * t : 3 * (t + frame_stack)] for t in range(N_IMAGES + 1)]
    for obs, next_obs in itertools.pairwise(stacks):
        yield Step(obs, next_obs, np.zeros(1, int), np.zeros(1), np.zeros(1, bool), [{}])


def shifts_of(name: str, steps: Iterable[Step], channels: int, frame_stack: int) -> Iterator[Row]:
    space = spaces.Box(0, 255, (channels, 84, 84), np.uint8)
    new = functools.partial(SumTreeReplayBuffer, N_IMAGES, space, atari_frames.ACTION_SPACE, "cpu")
    buffers = {"plain": new(frame_stack=frame_stack), "shifted": new(frame_stack=frame_stack, random_shift=4)}
    for step in steps:
        for buffer in buffers.values():
            buffer.add(*step)
    for size in BATCH_SIZES:
        times = timed({kind: functools.partial(buffer.sample, size) for kind, buffer in buffers.items()})
        yield at_most(f"`random_shift=4` / plain: {name}, batch {size}", times["shifted"] / times["plain"], 1.5)


def shifts() -> Iterator[Row]:
    pong = atari_frames.steps(atari_frames.recording("Pong"), N_IMAGES)
    yield from shifts_of("Pong", pong, channels=4, frame_stack=4)
    yield from shifts_of("noise 3x84x84", noise(frame_stack=1), channels=3, frame_stack=1)
    yield from shifts_of("noise 9x84x84", noise(frame_stack=3), channels=9, frame_stack=3)


def main() -> None:
    th.set_num_threads(1)
    show_targets(*queries(), *ideas(), *shifts())


if __name__ == "__main__":
    main()
