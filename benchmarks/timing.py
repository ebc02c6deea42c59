"""Timing that is fair on a noisy machine: contenders take turns, and the median block counts."""

import statistics
import time
from collections.abc import Callable, Mapping

Call = Callable[[], object]


def calls_within(seconds: float, call: Call) -> int:
    count = 0
    start = time.perf_counter()
    while time.perf_counter() - start < seconds:
        call()
        count += 1
    return count


def microseconds(
    contenders: Mapping[str, Call],
    rounds: int = 9,
    seconds: float = 0.25,
    least_calls: Mapping[str, int] | None = None,
) -> dict[str, float]:
    """Measure each contender's time per call.

    :param seconds: the length of a block. A first block warms up and counts the calls that fit.
    :param least_calls: lengthens the blocks of contenders with rare, periodic work
    """
    least_calls = least_calls or {}
    counts = {name: max(calls_within(seconds, call), least_calls.get(name, 1)) for name, call in contenders.items()}
    blocks: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            start = time.perf_counter()
            for _ in range(counts[name]):
                call()
            blocks[name].append((time.perf_counter() - start) / counts[name] * 1e6)
    return {name: statistics.median(times) for name, times in blocks.items()}


def time_ratio(first: Call, second: Call, rounds: int = 9, seconds: float = 0.25) -> float:
    """Measure the time of the first call over that of the second."""
    times = microseconds({"first": first, "second": second}, rounds, seconds)
    return times["first"] / times["second"]
