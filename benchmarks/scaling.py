"""Whether time grows no faster than the job: each job at two sizes, the second ten times the first.

Run it with `python -m benchmarks.scaling`. A job that is linear gives about 10, and one that is quadratic about 100.
"""

import time
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from benchmarks.report import Row, at_most, show_targets
from sb3_per import SumTreeReplayBuffer

# Takes a size, prepares what is not to be timed, and returns the work.
Job = Callable[[int], Callable[[], object]]

POINT = spaces.Box(-np.inf, np.inf, (1,), np.float32)
FLAT = 2
LINEAR = 20
REPEATS = 5


def new_buffer(size: int, streams: dict[str, dict[str, object]] | None = None) -> SumTreeReplayBuffer:
    return SumTreeReplayBuffer(size, POINT, spaces.Discrete(2), "cpu", streams=streams, seed=0)


def steps(count: int, start: int = 0, reward: float = 0.0, ends: bool = True) -> tuple[np.ndarray, ...]:
    """Make the arguments of `add_rollout` for `count` steps of one episode."""
    obs = np.arange(start, start + count, dtype=np.float32)[:, None]
    terminated = np.zeros(count, bool)
    terminated[-1] = ends
    return obs, obs + 1, np.zeros(count, int), np.full(count, reward), terminated, np.zeros(count, bool)


def far_neighbours(length: int) -> Callable[[], object]:
    buffer = new_buffer(length)
    buffer.add_rollout(*steps(length))
    indices = buffer.stored_indices()
    return lambda: buffer.neighbours(indices, length // 2)


def ties_beside_a_long_episode(size: int) -> Callable[[], object]:
    buffer = new_buffer(size, {"recent": {}, "best": {"size": size, "keep": "best"}})
    buffer.add_rollout(*steps(size - 5, reward=1.0))
    short = steps(4)

    def work() -> None:
        for _ in range(400):
            buffer.add_rollout(*short)

    return work


def pieces_of_a_long_episode(length: int) -> Callable[[], object]:
    buffer = new_buffer(2 * length, {"recent": {}, "best": {"size": 2 * length, "keep": "best"}})
    buffer.add_rollout(*steps(length, ends=False))
    pieces = [steps(4, start, ends=False) for start in range(length, length + 1_604, 4)]
    buffer.add_rollout(*pieces.pop(0))  # the first piece looks for the episode's start

    def work() -> None:
        for piece in pieces:
            buffer.add_rollout(*piece)

    return work


def each_stream_by_name(n_streams: int) -> Callable[[], object]:
    names = [f"stream {number}" for number in range(n_streams)]
    buffer = new_buffer(4 * n_streams, {name: {} for name in names})
    for name in names:
        buffer.add_rollout(*steps(4), stream=name)
    return lambda: [(buffer.stored_indices(name), list(buffer.episodes(name))) for name in names]


def seconds(job: Job, size: int) -> float:
    """Return the least processor time of a few runs, each on a fresh buffer."""
    times = []
    for _ in range(REPEATS):
        work = job(size)
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def growth(what: str, job: Job, size: int, target: float) -> Row:
    small = seconds(job, size)
    large = seconds(job, 10 * size)
    return at_most(
        f"{what}, {10 * size:,} / {size:,} ({large * 1e3:.2f} / {small * 1e3:.2f} ms)", large / small, target
    )


def main() -> None:
    show_targets(
        growth("`neighbours(all, length // 2)`, by the episode's length", far_neighbours, 2_000, LINEAR),
        growth("400 tied episodes beside a long one, by the stream's size", ties_beside_a_long_episode, 10_000, FLAT),
        growth("400 more pieces of an open episode, by its length", pieces_of_a_long_episode, 10_000, FLAT),
        growth("reading each stream by its name, by their number", each_stream_by_name, 100, LINEAR),
    )


if __name__ == "__main__":
    main()
