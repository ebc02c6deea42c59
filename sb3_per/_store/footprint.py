"""Whether a buffer, or a batch, will fit."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_per._core import Layout
from sb3_per._store.options import Options
from sb3_per._util import checks
from sb3_per._util.memory import available_memory, readable
from sb3_per._util.warn import warn

# Atari frames shrink 15 to 50 times; this leaves room for busier pictures.
_EXPECTED_PICTURE_COMPRESSION = 10
_TREE_BYTES = 10
_UNCHECKED_BATCH_BYTES = 2**28


def warn_unless_it_fits(layout: Layout, depths: Sequence[int], options: Options, capacity: int) -> None:
    frame_bytes = 0.0
    for field, depth in zip(layout.observations, depths, strict=True):
        shrinks = options.compress and field.dtype in (np.uint8, np.bool_) and len(field.shape) > 1
        frame_bytes += field.nbytes / depth / (_EXPECTED_PICTURE_COMPRESSION if shrinks else 1)
    groups = 1 if options.rewarded_share is None else 2
    trees = 1 + groups * (1 + (options.normalize_weights == "buffer")) + (options.prioritization == "rank")
    frames, rest = capacity * frame_bytes, capacity * (layout.row_bytes + trees * _TREE_BYTES)

    needed, available = rest + (frames if options.directory is None else 0), available_memory()
    remedies = [
        *(["frame_stack= if observations are stacks"] if max(depths) == 1 else []),
        *([] if options.compress else ["compress=True"]),
        "a smaller buffer_size",
    ]
    if needed > available:
        advice = ", ".join([*remedies, *(["directory= to keep observations on disk"] * (options.directory is None))])
        place = "memory"
    elif options.directory is not None and frames > (available := shutil.disk_usage(options.directory).free):
        needed, advice, place = frames, ", ".join(remedies), f"space in {options.directory}"
    else:
        return
    warn(
        f"When full, this replay buffer of {capacity:,} transitions will need about {readable(needed)} of {place}, "
        f"but only {readable(available)} is available. Remedies: {advice}."
    )


class BatchLimit:
    """Refuses a batch that would not fit, for which the system would kill the process."""

    def __init__(self, layout: Layout) -> None:
        self._row_bytes = 2 * sum(field.nbytes for field in layout.observations) + layout.row_bytes + 64
        self.surely_fits = min(_UNCHECKED_BATCH_BYTES // self._row_bytes, checks.MAX_BATCH_SIZE)

    def checked_size(self, batch_size: Any, length: int = 1) -> int:
        batch_size = checks.integer("batch_size", batch_size, 1, checks.MAX_BATCH_SIZE)
        self.check(batch_size * length)
        return batch_size

    def check(self, rows: int) -> None:
        if rows > self.surely_fits and rows * self._row_bytes > available_memory():
            needed = readable(rows * self._row_bytes)
            raise ValueError(f"{rows:,} rows would take {needed}, more than is available: lower batch_size or length")
