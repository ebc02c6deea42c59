"""The time and memory that episodes() takes."""

import time
import tracemalloc

from benchmarks import contenders
from benchmarks.report import publish, table


def measure(name: str, work: contenders.Workload, **options: bool) -> tuple[str, ...]:
    buffer = contenders.filled_buffer(work, **options)
    start = time.perf_counter()
    lengths = [len(episode.rewards) for episode in buffer.episodes()]
    seconds = time.perf_counter() - start
    tracemalloc.start()
    longest = max(map(lambda episode: episode.observations.nbytes, buffer.episodes()))  # noqa: C417  (keeps none)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    figures = f"{seconds:.2f}", f"{seconds / sum(lengths) * 1e9:,.0f}", f"{peak / 1e6:.2f}", f"{longest / 1e6:.2f}"
    return name, f"{sum(lengths):,}", *figures


def main() -> None:
    rows = [measure("float32[17]", contenders.vector_workload(size, 32)) for size in (10**6, 10**7)]
    rows += [measure("Pong, compressed", contenders.pong_workload(size), compress=True) for size in (10**5, 10**6)]
    header = ("buffer", "steps", "seconds", "ns per step", "peak MB", "MB of the longest episode's observations")
    publish("performance.md", "episodes", table(header, rows))


if __name__ == "__main__":
    main()
