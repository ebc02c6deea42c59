"""The time and memory that `episodes()` takes. Neither should grow per step with the size of the buffer."""

import time
import tracemalloc

from benchmarks.report import table
from benchmarks.workloads import filled_buffer, pong_workload, vector_workload
from sb3_per import PrioritizedReplayBuffer

VECTOR_SIZES = (1_000_000, 10_000_000)
PONG_SIZES = (100_000, 1_000_000)


def measure(name: str, buffer: PrioritizedReplayBuffer) -> tuple[str, ...]:
    start = time.perf_counter()
    n_steps = sum(len(episode.rewards) for episode in buffer.episodes())
    seconds = time.perf_counter() - start

    longest = 0
    tracemalloc.start()
    for episode in buffer.episodes():
        longest = max(longest, episode.observations.nbytes)
        del episode  # so that two are never held at once
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return name, f"{n_steps:,}", f"{seconds / n_steps * 1e9:,.0f}", f"{peak / 1e6:.2f}", f"{longest / 1e6:.2f}"


def main() -> None:
    rows = [measure("vectors", filled_buffer(vector_workload(size))) for size in VECTOR_SIZES]
    rows += [measure("Pong, compressed", filled_buffer(pong_workload(size), compress=True)) for size in PONG_SIZES]
    print(table(("buffer", "steps", "ns per step", "peak MB", "MB of the longest episode's observations"), rows))


if __name__ == "__main__":
    main()
