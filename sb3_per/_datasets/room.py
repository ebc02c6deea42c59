"""Checking that a load fits. It may take the place of played steps, as any new step does, but never of loaded ones."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from sb3_per._core import Source
from sb3_per._store.store import Fill, Store

_ROWS_AT_ONCE = 2**16


def check_room(target: Store, counts: Mapping[int, int]) -> None:
    """Raise unless each stream can take its count of steps, and still hold all that was loaded."""
    with target.lock:
        fills = target.fills()
        for stream, count in counts.items():
            fill = fills[stream]
            n_evicted = min(fill.held + count - fill.capacity, fill.held)
            staying = _rows_since_oldest_loaded(target, stream, fill, n_evicted)
            if staying + count > fill.capacity:
                raise ValueError(_lack_of_room(target, stream, count, staying))


def _rows_since_oldest_loaded(target: Store, stream: int, fill: Fill, among_oldest: int) -> int:
    """Count the rows from the oldest loaded one on. A ring evicts its oldest first, so all of those must stay.

    :param among_oldest: how many of the oldest rows to look at. If none of them was loaded, the count is 0.
    """
    settings = target.options.streams[target.router.names[stream]]
    # A stream that no env feeds, such as DQfD's demonstrations, is also loaded with add_rollout.
    is_set_aside = stream != target.router.fallback and "size" in settings and not settings.get("envs")
    for start in range(0, among_oldest, _ROWS_AT_ONCE):
        places = np.arange(start, min(start + _ROWS_AT_ONCE, among_oldest), dtype=np.int64)
        with target.locating(fill.first_index + places) as steps:
            sources, _, _ = steps.episodes()
        is_loaded = (sources <= Source.ROLLOUTS) if is_set_aside else (sources == Source.BULK_LOADS)
        if is_loaded.any():
            return fill.held - int(places[is_loaded.argmax()])
    return 0


def _lack_of_room(target: Store, stream: int, count: int, staying: int) -> str:
    """Word the refusal, with the size that would do."""
    streams = target.options.streams
    name = target.router.names[stream]
    needed = staying + count
    if "size" in streams[name]:
        remedy = f"Give the stream a 'size' of at least {needed:,}"
        if name == "demonstrations":
            remedy += " (in DQfD, demo_size)"
    else:
        # Streams without a size split buffer_size, which is rounded down to a multiple of n_envs.
        n_splitting = sum("size" not in settings for settings in streams.values())
        buffer_size = math.ceil(needed * n_splitting / target.n_envs) * target.n_envs
        remedy = f"Use a buffer_size of at least {buffer_size:,}"
    place = f"the stream {name!r}" if len(streams) > 1 else "the buffer"
    problem = f"{place} has room for {target.capacities[stream]:,} transitions, so it cannot take these {count:,}"
    if staying:
        return (
            f"{problem} without evicting some that were loaded earlier. Nothing was stored. {remedy}, "
            "or empty the whole buffer with reset() first"
        )
    return f"{problem}. Nothing was stored. {remedy}, or load fewer"
