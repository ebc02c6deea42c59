"""``add_from``: checking a whole source, and then storing it block by block."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per._core import Source
from sb3_per._datasets.blocks import Load
from sb3_per._datasets.from_minari import is_minari_dataset, minari_loads
from sb3_per._datasets.mappings import mapping_loads
from sb3_per._datasets.own_buffers import own_loads
from sb3_per._datasets.room import check_room
from sb3_per._datasets.stock_buffers import stock_loads
from sb3_per._store.store import Store
from sb3_per._util.progress import progress_bar


def load_from(source: object, target: Store, stream: str | None, is_restoring: bool = False) -> None:
    """Copy a source's transitions into a store, once they have passed their checks and are known to fit.

    :param is_restoring: whether the source is the target's saved buffer. Its priorities then come along, and its played
        steps still count as played.
    """
    loads = _loads(source, target, stream)
    counts: Counter[int] = Counter()
    for load in loads:
        if load.stream is not None:
            counts[load.stream] += load.n_steps
    check_room(target, counts)
    target.check_room_for_load(counts)
    n_before = _ever_stored(target, counts)
    try:
        _store(loads, target, counts.total(), is_restoring)
    except (OSError, MemoryError) as error:
        raise _interruption(error, _ever_stored(target, counts) - n_before, counts.total()) from error


def _loads(source: object, target: Store, stream: str | None) -> list[Load]:
    if isinstance(source, Store):
        return own_loads(source, target, stream)
    if isinstance(source, ReplayBuffer):
        return stock_loads(source, target, stream)
    if is_minari_dataset(source):
        return minari_loads(source, target, stream)
    if isinstance(source, Mapping):
        return mapping_loads(source, target, stream)
    advice = ". read_log() makes such a mapping from a table" if hasattr(source, "columns") else ""
    raise TypeError(
        "source must be an SB3 ReplayBuffer, a MinariDataset, or a mapping of arrays such as a dict or an opened .npz, "
        f"got {type(source).__name__}{advice}"
    )


def _store(loads: list[Load], target: Store, n_steps: int, is_restoring: bool) -> None:
    try:
        with progress_bar("Adding transitions", n_steps, " steps") as bar:
            for load in loads:
                if load.stream is None:
                    pieces = ((block.steps(target), block.infos) for block in load.blocks)
                    target.offer(pieces, load.n_steps)
                    continue
                writer = Source.ROLLOUTS if is_restoring and load.is_played else Source.BULK_LOADS
                for block in load.blocks:
                    if block.follows_a_gap:
                        target.end_episodes(writer)
                    errors = _errors_for(block.priorities, target) if is_restoring else None
                    target.add_consecutive(
                        block.steps(target, errors), load.stream, writer, block.infos, load.is_offered
                    )
                    bar.update(len(block.endings))
    finally:
        target.end_episodes(Source.BULK_LOADS)


def _errors_for(priorities: np.ndarray | None, target: Store) -> np.ndarray | None:
    """Return the errors from which the target computes these priorities."""
    if priorities is None or target.options.prioritization == "lap":
        return priorities
    return np.maximum(priorities - target.options.epsilon, 0)


def _ever_stored(target: Store, streams: Iterable[int]) -> int:
    """Return a number that grows by one with each step that these streams take."""
    fills = target.fills()
    return sum(fills[stream].first_index + fills[stream].held for stream in streams)


def _interruption(error: OSError | MemoryError, n_stored: int, n_steps: int) -> OSError | MemoryError:
    """Reword the store's error, which says that nothing was added. That is true only of the last block."""
    stored = f"add_from stored the first {n_stored:,} of {n_steps:,} steps"
    remedy = "They stay, and the buffer can still be sampled. Load only the rest, or reset() it and load them all"
    if isinstance(error, MemoryError):
        return MemoryError(
            f"{stored}, and then ran out of memory. {remedy}. To need less, use compress=True or directory="
        )
    cause = os.strerror(error.errno) if error.errno else error
    message = f"{stored}, and then failed: {cause}. If the disk is full, free some space. {remedy}"
    return OSError(error.errno, message) if error.errno else OSError(message)
