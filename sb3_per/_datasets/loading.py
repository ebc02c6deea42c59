"""Storing many steps at once."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from typing import TYPE_CHECKING

from sb3_per._core.engine import Ending, Source, Steps
from sb3_per._datasets.blocks import Load
from sb3_per._util.progress import progress_bar

if TYPE_CHECKING:
    from sb3_per._buffers.buffer import SumTreeReplayBuffer


def store_rollout(buffer: SumTreeReplayBuffer, steps: Steps, stream: int) -> None:
    _warn_if_too_many(buffer, stream, steps.count)
    _store(buffer, steps, stream, Source.ROLLOUTS)


def store_loads(buffer: SumTreeReplayBuffer, loads: list[Load]) -> None:
    counts: Counter[int] = Counter()
    for load in loads:
        counts[load.stream] += load.n_steps
    for stream, count in counts.items():
        _warn_if_too_many(buffer, stream, count)
    try:
        with progress_bar("Adding transitions", counts.total(), " steps") as bar:
            for load in loads:
                for block in load.blocks:
                    if not buffer.handle_timeout_termination:
                        block.endings[block.endings == Ending.TIMED_OUT] = Ending.TERMINATED
                    _store(buffer, block.steps(buffer._layout), load.stream, Source.BULK_LOADS)
                    bar.update(len(block.endings))
    finally:
        with buffer._lock:
            buffer._memory.end_episodes(Source.BULK_LOADS)


def _store(buffer: SumTreeReplayBuffer, steps: Steps, stream: int, source: Source) -> None:
    with buffer._lock:
        memory = buffer._memory
        memory.add(steps, stream, source)
        # The steps are stored. If packing them fails, this source's next add tries again and says so.
        with contextlib.suppress(OSError, MemoryError):
            memory.seal(stream, source)
    if memory.lacks_overlap:
        buffer._advice.lacks_overlap()


def _warn_if_too_many(buffer: SumTreeReplayBuffer, stream: int, count: int) -> None:
    capacity = buffer._memory.streams[stream].ring.capacity
    if count > capacity:
        warnings.warn(
            f"The stream {buffer.stream_names[stream]!r} holds {capacity:,} transitions, so only the newest of "
            f"the {count:,} being loaded are kept.",
            stacklevel=4,
        )
