"""``add_from``: another store's transitions into ours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per._core import Source
from sb3_per._datasets.blocks import Load
from sb3_per._datasets.buffers import own_loads, stock_loads
from sb3_per._datasets.from_minari import is_minari_dataset, minari_loads
from sb3_per._datasets.mappings import mapping_loads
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


def load_from(source: Any, target: Store, stream: str | None) -> None:
    loads = _loads(source, target, stream)
    counts: Counter[int] = Counter()
    for load in loads:
        counts[load.stream] += load.n_steps
    for number, count in counts.items():
        target.expect_load(number, count)
    try:
        with progress_bar("Adding transitions", counts.total(), " steps") as bar:
            for load in loads:
                for block in load.blocks:
                    if block.follows_a_gap:
                        target.end_episodes(Source.BULK_LOADS)
                    target.add_consecutive(block.steps(target), load.stream, Source.BULK_LOADS, block.infos)
                    bar.update(len(block.endings))
    finally:
        target.end_episodes(Source.BULK_LOADS)
