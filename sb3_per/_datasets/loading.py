"""``add_from``: another store's transitions into ours."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per._core import Source
from sb3_per._datasets.blocks import Load
from sb3_per._datasets.buffers import own_loads, stock_loads
from sb3_per._datasets.from_minari import is_minari_dataset, minari_loads
from sb3_per._datasets.mappings import mapping_loads
from sb3_per._datasets.room import check_room
from sb3_per._store.store import Store
from sb3_per._util.progress import progress_bar


def _loads(source: Any, target: Store, stream: str | None) -> list[Load]:
    if isinstance(source, Store):
        return own_loads(source, target, stream)
    if isinstance(source, ReplayBuffer):
        return stock_loads(source, target, stream)
    if is_minari_dataset(source):
        return minari_loads(source, target, stream)
    if isinstance(source, Mapping):
        return mapping_loads(source, target, stream)
    raise TypeError(
        "source must be an SB3 ReplayBuffer, a MinariDataset, or a mapping of arrays such as a dict or an opened .npz, "
        f"got {type(source).__name__}"
    )


def load_from(source: Any, target: Store, stream: str | None, is_restoring: bool = False) -> None:
    """When a saved buffer ``is_restoring``, its priorities come along, and its played steps still count as played."""
    loads = _loads(source, target, stream)
    counts: Counter[int] = Counter()
    for load in loads:
        if load.stream is not None:
            counts[load.stream] += load.n_steps
    check_room(target, counts)
    for number, count in counts.items():
        target.check_room_for_load(number, count)
    n_before = _ever_stored(target, counts)
    try:
        _store(loads, target, counts.total(), is_restoring)
    except (OSError, MemoryError) as error:
        # The store's own message says that nothing was added, which is true only of the last block.
        stored = f"add_from stored the first {_ever_stored(target, counts) - n_before:,} of {counts.total():,} steps"
        remedy = "They stay, and the buffer can still be sampled. Load only the rest, or reset() it and load them all"
        if isinstance(error, MemoryError):
            raise MemoryError(
                f"{stored}, and then ran out of memory. {remedy}. To need less, use compress=True or directory="
            ) from error
        cause = os.strerror(error.errno) if error.errno else error
        message = f"{stored}, and then failed: {cause}. If the disk is full, free some space. {remedy}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


def _ever_stored(target: Store, streams: Iterable[int]) -> int:
    """A number that grows by one with each step that these streams take."""
    fills = target.fills()
    return sum(fills[stream].first_index + fills[stream].held for stream in streams)


def _errors_for(priorities: np.ndarray | None, target: Store) -> np.ndarray | None:
    """Those that give these priorities."""
    if priorities is None or target.options.prioritization == "lap":
        return priorities
    return np.maximum(priorities - target.options.epsilon, 0)


def _store(loads: list[Load], target: Store, n_steps: int, is_restoring: bool) -> None:
    try:
        with progress_bar("Adding transitions", n_steps, " steps") as bar:
            for load in loads:
                if load.stream is None:
                    target.offer(((block.steps(target), block.infos) for block in load.blocks), load.n_steps)
                    continue
                source = Source.ROLLOUTS if is_restoring and load.is_played else Source.BULK_LOADS
                for block in load.blocks:
                    if block.follows_a_gap:
                        target.end_episodes(source)
                    steps = block.steps(target, _errors_for(block.priorities, target) if is_restoring else None)
                    target.add_consecutive(steps, load.stream, source, block.infos, load.is_offered)
                    bar.update(len(block.endings))
    finally:
        target.end_episodes(Source.BULK_LOADS)
