"""Whether a buffer, or a batch, will fit."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence

import numpy as np

from sb3_per._core import Core, Layout
from sb3_per._store.options import Options
from sb3_per._util import checks
from sb3_per._util.memory import available_memory, free_swap, readable
from sb3_per._util.warn import warn

# Atari frames shrink 15 to 50 times; this leaves room for busier pictures.
_EXPECTED_PICTURE_COMPRESSION = 10
_TREE_BYTES = 10  # for each transition
_STEPS_TO_JUDGE_BY = 128
_SURELY_AVAILABLE = 2**24  # bytes, which spares small buffers asking the system
_UNCHECKED_BATCH_BYTES = 2**28
_BATCH_BYTES_PER_ROW = 64  # besides the stored fields: weights, indices and the like
# A store grows by this much between two looks at the system's memory: by less, the less is left.
_SMALLEST_STRIDE = 2**22
_LARGEST_STRIDE = 2**28
# A store leaves this much, so that the run can still save it: more, the larger it is.
_SMALLEST_RESERVE = 2**24
_LARGEST_RESERVE = 2**30


def _spare_memory(held: float, needed: float) -> float:
    """Return what a store of ``held`` bytes may still take. Swap counts only if the rest is less than ``needed``."""
    reserve = min(_SMALLEST_RESERVE + held / 16, _LARGEST_RESERVE)
    spare = available_memory() - reserve
    if spare < needed:
        spare += free_swap()
    return max(spare, 0)


def check_room_for_file(nbytes: int) -> None:
    """Raise ``MemoryError`` if a store's file cannot be written to memory, as it is for a pickle."""
    if nbytes <= _SURELY_AVAILABLE:
        return
    spare = _spare_memory(held=0, needed=nbytes)
    if nbytes > spare:
        raise MemoryError(
            f"a pickle or a copy of this replay buffer needs {readable(nbytes)} of memory, and {readable(spare)} is "
            "left. Its save(path) and AtomicCheckpointCallback write straight to the disk"
        )


def _count_trees(options: Options) -> int:
    """Count the trees that have a leaf for each transition. A ranking is about as large as one."""
    n_groups = 1 if options.rewarded_share is None else 2
    per_group = 2 if options.normalize_weights == "buffer" else 1
    n_trees = 1 + n_groups * per_group  # the first holds the priorities themselves
    if options.prioritization == "rank":
        n_trees += 1
    return n_trees


class Footprint:
    """Refuses steps for which no memory is left, since the system would kill the process.

    Long before that, it warns once if the store will not fit when it is full.
    """

    def __init__(self, layout: Layout, depths: Sequence[int], options: Options, capacity: int) -> None:
        self._options = options
        self._capacity = capacity
        self.is_stacked = max(depths) > 1
        self._row_bytes = layout.row_bytes + _count_trees(options) * _TREE_BYTES  # of a step, without its frames
        self._most_step_bytes = self._row_bytes + 2 * sum(field.nbytes for field in layout.observations)
        self._granted: float = _SURELY_AVAILABLE  # up to this size, the system need not be asked again
        self._stride: float = _SMALLEST_STRIDE
        self._has_warned = False
        self._raw_frame_bytes = 0.0
        packed_frame_bytes = 0.0
        for field, depth in zip(layout.observations, depths, strict=True):
            frame_bytes = field.nbytes / depth
            self._raw_frame_bytes += frame_bytes
            is_picture = field.dtype in (np.uint8, np.bool_) and len(field.shape) > 1
            if options.compress and is_picture:
                frame_bytes /= _EXPECTED_PICTURE_COMPRESSION
            packed_frame_bytes += frame_bytes
        self._warn_if_too_large(capacity * packed_frame_bytes, capacity, basis="")
        self._next_forecast = _STEPS_TO_JUDGE_BY  # a count of transitions

    def review(self, core: Core, incoming: int) -> None:
        """Admit an add of ``incoming`` steps or raise ``MemoryError``, and set the core's ``steps_until_review``."""
        # An add takes room for its frames before it packs them, moves them to the disk or evicts any.
        growth = incoming * self._raw_frame_bytes + min(incoming, self._capacity) * self._row_bytes
        self._admit(core.nbytes, growth, "this call adds nothing, and the buffer can still be sampled and saved")
        count = core.count
        if count >= self._next_forecast:
            self._next_forecast = count + count // 4 + _STEPS_TO_JUDGE_BY
            self._forecast(core)
        safe_steps = int(self._stride / self._most_step_bytes)
        core.steps_until_review = incoming + min(safe_steps, count // 4 + _STEPS_TO_JUDGE_BY)

    def check_room_for_load(self, core: Core, counts: Mapping[int, int]) -> None:
        """Refuse a load of many adds before the first, if even the least that it can take is too much."""
        step_bytes: float = self._row_bytes
        if not self._options.compress and self._options.directory is None:
            step_bytes += self._raw_frame_bytes
        new_steps = 0
        for stream, count in counts.items():
            ring = core.streams[stream].ring
            new_steps += min(count, ring.capacity - ring.count)
        self._admit(core.nbytes, new_steps * step_bytes, "this call adds nothing")

    def check_room_to_open(self, count: int, file_bytes: int) -> None:
        """Refuse a file of ``count`` transitions that cannot fit. Frames take as much memory as they take of it."""
        needed = count * self._row_bytes
        remedy = "Free some"
        if self._options.directory is None:
            needed = max(needed, file_bytes)
            remedy += ", or pass directory= to load() to keep the observations on disk"
        if needed <= _SURELY_AVAILABLE:
            return
        spare = _spare_memory(held=0, needed=needed)
        if needed > spare:
            raise MemoryError(
                f"the saved replay buffer needs {readable(needed)} of memory, and {readable(spare)} is left. {remedy}"
            )

    def _admit(self, held: int, growth: float, consequence: str) -> None:
        """Let a store of ``held`` bytes grow, or raise. The system is asked only once a stride has been used up."""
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
        """Warn if the streams that are in use will not fit, judging by what their steps have taken so far."""
        steps = 0
        frame_bytes = 0.0
        for stream in core.streams:
            room = stream.ring.capacity - stream.ring.count
            if stream.ring.count and room:
                steps += room
                frame_bytes += room * stream.frame_bytes_per_step()
        self._warn_if_too_large(frame_bytes, steps, basis=" more, judging by what it has stored so far")

    def _warn_if_too_large(self, frame_bytes: float, steps: int, basis: str) -> None:
        """Warn if there is no room for so many more steps, whose frames take ``frame_bytes`` in all."""
        directory = self._options.directory
        row_bytes = steps * self._row_bytes
        if self._has_warned or frame_bytes + row_bytes < _SURELY_AVAILABLE:
            return
        place = "memory"
        needed = row_bytes + frame_bytes if directory is None else row_bytes
        available = available_memory()
        if needed <= available and directory is not None:
            place = f"space in {directory}"
            needed = frame_bytes
            available = shutil.disk_usage(directory).free
        if needed <= available:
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
        obs_bytes = sum(field.nbytes for field in layout.observations)
        self._row_bytes = 2 * obs_bytes + layout.row_bytes + _BATCH_BYTES_PER_ROW
        self.surely_fits = min(_UNCHECKED_BATCH_BYTES // self._row_bytes, checks.MAX_BATCH_SIZE)  # rows

    def checked_size(self, batch_size: object, length: int = 1) -> int:
        """Check a caller's ``batch_size``, for sequences of ``length`` steps."""
        batch_size = checks.integer("batch_size", batch_size, 1, checks.MAX_BATCH_SIZE)
        self.check(batch_size * length)
        return batch_size

    def check(self, rows: int) -> None:
        """Raise ``ValueError`` if so many rows would not fit."""
        if rows > self.surely_fits and rows * self._row_bytes > available_memory():
            needed = readable(rows * self._row_bytes)
            raise ValueError(f"{rows:,} rows would take {needed}, more than is available: lower batch_size or length")
