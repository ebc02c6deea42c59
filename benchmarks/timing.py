"""Timing that is fair on a noisy machine: contenders take turns, and the median block counts."""

import statistics
import time
from collections.abc import Callable, Mapping


def microseconds(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 9,
    seconds: float = 0.25,
    least_calls: Mapping[str, int] | None = None,
) -> dict[str, float]:
    """Each contender's time per call. `least_calls` lengthens the blocks of those with rare, periodic work."""
    calls = {}
    for name, function in contenders.items():
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:  # also warms up
            function()
            count += 1
        calls[name] = max(count, (least_calls or {}).get(name, 1))
    blocks: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            start = time.perf_counter()
            for _ in range(calls[name]):
                function()
            blocks[name].append((time.perf_counter() - start) / calls[name] * 1e6)
    return {name: statistics.median(times) for name, times in blocks.items()}
