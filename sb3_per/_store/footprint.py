"""Whether a buffer, or a batch, will fit."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_per._core import Core, Layout
from sb3_per._store.options import Options
from sb3_per._util import checks
from sb3_per._util.memory import available_memory, free_swap, readable
from sb3_per._util.warn import warn

# Atari frames shrink 15 to 50 times; this leaves room for busier pictures.
_EXPECTED_PICTURE_COMPRESSION = 10
_TREE_BYTES = 10
_STEPS_TO_JUDGE_BY = 128
_SURELY_AVAILABLE = 2**24  # bytes, which spares small buffers asking the system
_UNCHECKED_BATCH_BYTES = 2**28
# A store grows by this much between two looks at the system's memory: by less, the less is left.
_SMALLEST_STRIDE = 2**22
_LARGEST_STRIDE = 2**28
# A store leaves this much, so that the run can still save it: more, the larger it is.
_SMALLEST_RESERVE = 2**24
_LARGEST_RESERVE = 2**30


def _spare_memory(held: float, needed: float) -> float:
    """What a store of ``held`` bytes may still take. Swap counts only if the rest is less than ``needed``."""
    spare = available_memory() - min(_SMALLEST_RESERVE + held / 16, _LARGEST_RESERVE)
    if spare < needed:
        spare += free_swap()
    return max(spare, 0)


def check_room_for_file(nbytes: int) -> None:
    """For a store's file that is written to memory, as a pickle's is."""
    if nbytes > _SURELY_AVAILABLE and nbytes > (spare := _spare_memory(0, nbytes)):
        raise MemoryError(
            f"a pickle or a copy of this replay buffer needs {readable(nbytes)} of memory, and {readable(spare)} is "
            "left. Its save(path) and AtomicCheckpointCallback write straight to the disk"
        )


class Footprint:
    """Refuses steps for which no memory is left, since the system would kill the process.

    Long before that it warns, once, that the store will not fit when it is full.
    """

    def __init__(self, layout: Layout, depths: Sequence[int], options: Options, capacity: int) -> None:
        self._options = options
        self._capacity = capacity
        self.is_stacked = max(depths) > 1
        groups = 1 if options.rewarded_share is None else 2
        trees = 1 + groups * (1 + (options.normalize_weights == "buffer")) + (options.prioritization == "rank")
        self._row_bytes = layout.row_bytes + trees * _TREE_BYTES
        self._most_step_bytes = self._row_bytes + 2 * sum(field.nbytes for field in layout.observations)
        self._granted: float = _SURELY_AVAILABLE  # up to this size, the system need not be asked again
        self._stride: float = _SMALLEST_STRIDE
        self._has_warned = False
        self._raw_frame_bytes = 0.0
        packed_frame_bytes = 0.0
        for field, depth in zip(layout.observations, depths, strict=True):
            shrinks = options.compress and field.dtype in (np.uint8, np.bool_) and len(field.shape) > 1
            self._raw_frame_bytes += field.nbytes / depth
            packed_frame_bytes += field.nbytes / depth / (_EXPECTED_PICTURE_COMPRESSION if shrinks else 1)
        self._warn_if_too_large(capacity * packed_frame_bytes, capacity, "")
        self._next_forecast = _STEPS_TO_JUDGE_BY  # a count of transitions

    def review(self, core: Core, incoming: int) -> None:
        """Call before an add of more steps than the core's ``steps_until_review``, which this sets."""
        # An add takes room for its frames before it packs them, moves them to the disk or evicts any.
        growth = incoming * self._raw_frame_bytes + min(incoming, self._capacity) * self._row_bytes
        self._admit(core.nbytes, growth, "this call adds nothing, and the buffer can still be sampled and saved")
        count = core.count
        if count >= self._next_forecast:
            self._next_forecast = count + count // 4 + _STEPS_TO_JUDGE_BY
            self._forecast(core)
        safe_steps = int(self._stride / self._most_step_bytes)
        core.steps_until_review = incoming + min(safe_steps, count // 4 + _STEPS_TO_JUDGE_BY)

    def check_room_for_load(self, core: Core, stream: int, count: int) -> None:
        """Refuse a load of many adds before the first, if even the least that it can take is too much."""
        ring = core.streams[stream].ring
        is_raw = not self._options.compress and self._options.directory is None
        step_bytes = self._row_bytes + (self._raw_frame_bytes if is_raw else 0)
        self._admit(core.nbytes, min(count, ring.capacity - ring.count) * step_bytes, "this call adds nothing")

    def check_room_to_open(self, count: int, file_bytes: int) -> None:
        """For a file of ``count`` transitions, whose frames take as much memory as they take of the file."""
        needed = max(count * self._row_bytes, file_bytes if self._options.directory is None else 0)
        if needed > _SURELY_AVAILABLE and needed > (spare := _spare_memory(0, needed)):
            remedy = ", or pass directory= to load() to keep the observations on disk"
            raise MemoryError(
                f"the saved replay buffer needs {readable(needed)} of memory, and {readable(spare)} is left. "
                f"Free some{remedy if self._options.directory is None else ''}"
            )

    def _admit(self, held: int, growth: float, consequence: str) -> None:
        needed = held + growth
        if needed <= max(self._granted, _SURELY_AVAILABLE):
            self._granted = min(self._granted, needed + self._stride)  # what a reset has freed must be asked for again
            return
        spare = _spare_memory(held, growth)
        if growth > spare:
            raise MemoryError(
                f"the replay buffer holds {readable(held)} and needs {readable(growth)} more, but the system has no "
                f"room for that: {consequence}. Free some memory, or go on with a buffer that takes less. "
                f"Remedies: {self._remedies(is_about_memory=True)}"
            )
        self._stride = min(max((spare - growth) / 4, _SMALLEST_STRIDE), _LARGEST_STRIDE)
        self._granted = needed + self._stride

    def _forecast(self, core: Core) -> None:
        rooms = {stream: stream.ring.capacity - stream.ring.count for stream in core.streams if stream.ring.count}
        frames = sum(room * stream.frame_bytes_per_step() for stream, room in rooms.items() if room)
        self._warn_if_too_large(frames, sum(rooms.values()), " more, judging by what it has stored so far")

    def _warn_if_too_large(self, frames: float, steps: int, basis: str) -> None:
        directory = self._options.directory
        rest = steps * self._row_bytes
        if self._has_warned or frames + rest < _SURELY_AVAILABLE:
            return
        needed = rest + (frames if directory is None else 0)
        available = available_memory()
        if needed > available:
            place = "memory"
        elif directory is not None and frames > (available := shutil.disk_usage(directory).free):
            needed = frames
            place = f"space in {directory}"
        else:
            return
        self._has_warned = True
        warn(
            f"When full, this replay buffer of {self._capacity:,} transitions will need about {readable(needed)} of "
            f"{place}{basis}, but only {readable(available)} is available. "
            f"Remedies: {self._remedies(is_about_memory=place == 'memory')}."
        )

    def _remedies(self, is_about_memory: bool) -> str:
        remedies = []
        if not self.is_stacked:
            remedies.append("frame_stack= if observations are stacks")
        if not self._options.compress:
            remedies.append("compress=True")
        remedies.append("a smaller buffer_size")
        if is_about_memory and self._options.directory is None:
            remedies.append("directory= to keep observations on disk")
        return ", ".join(remedies)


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
