"""The keys of a mapping that ``add_from`` does not read. Their shapes show whether it should have."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from sb3_per._datasets import masks
from sb3_per._datasets.frames import Frames, is_on_disk, unboxed
from sb3_per._store.store import Store

_NEVER_READ = ("infos", "metadata", masks.KEY, masks.NEXT, masks.CURRENT)
_FLAGS_AS_TEXT = {"true", "false", "yes", "no", "1", "0", "1.0", "0.0", "", "none", "nan", "<na>"}
_OTHERWISE = "If it is something else, leave it out, or build the log with read_log(), which takes columns by name"


def check_unread_keys(source: Mapping[Any, Any], read: Collection[str], obs: list[Frames], target: Store) -> None:
    """Refuse a key that could be one of the optional keys that the log lacks."""
    count = len(obs[0].array)
    lacks_timeouts = "timeouts" not in read
    lacks_next_observations = "next_observations" not in read
    lacks_masks = masks.are_needed(target) and {masks.KEY, masks.NEXT, masks.CURRENT}.isdisjoint(read)
    if count == 0 or not (lacks_timeouts or lacks_next_observations or lacks_masks):
        return
    unmatched_shapes = Counter(frames.array.shape for frames in obs)
    like_observations = []
    for key, array in _unread_arrays(source, read, count):
        is_column = array.shape[1:] in ((), (1,))
        if lacks_timeouts and is_column and _could_mark_episodes(np.ravel(array[:])):
            raise ValueError(
                f"the log has no 'timeouts', and {key!r} could mark its episodes. If it does, add 'timeouts', true in "
                f"the last row of each episode that did not terminate. {_OTHERWISE}"
            )
        if lacks_next_observations and unmatched_shapes[array.shape] > 0:
            unmatched_shapes[array.shape] -= 1
            like_observations.append(key)
            if unmatched_shapes.total() == 0:
                raise ValueError(
                    f"the log has no 'next_observations', and {', '.join(map(repr, like_observations))} has the "
                    f"observations' shape. If it holds what each action led to, rename it so. {_OTHERWISE}"
                )
        if lacks_masks and _could_be_masks(array, target):
            raise ValueError(
                f"the log has no {masks.KEY!r}, and {key!r} has the shape of masks. If it says which actions were "
                f"allowed, rename it so. {_OTHERWISE}"
            )


def _unread_arrays(source: Mapping[Any, Any], read: Collection[str], count: int) -> Iterator[tuple[str, Any]]:
    """Yield the unread arrays that have a row for each step. An ``.npz`` unpacks each, so they come one at a time."""
    known = (*_NEVER_READ, *read)
    for key in source:
        if any(f"{key}/".startswith(f"{name}/") for name in known):
            continue
        try:
            for path, array in _arrays_in(str(key), source[key]):
                if path not in known and array.shape[:1] == (count,):
                    yield path, array
        except ValueError:
            continue  # It is ragged, or an .npz has pickled it, so it could not be read under any name.


def _arrays_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each array in a value with its path. A DataFrame counts both as a whole and by its columns."""
    if hasattr(value, "columns"):
        yield path, np.asarray(value)
        value = {name: value[name] for name in value.columns}
    value = unboxed(value)
    if isinstance(value, (list, tuple)) and value and all(isinstance(row, Mapping) for row in value):
        value = {name: [row.get(name) for row in value] for name in value[0]}
    if isinstance(value, Mapping):
        for name in value:
            yield from _arrays_in(f"{path}/{name}", value[name])
    elif is_on_disk(value):
        yield path, value
    elif hasattr(value, "detach"):
        yield path, value.detach().cpu().double().numpy()
    else:
        yield path, np.asarray(value)


def _could_mark_episodes(column: np.ndarray) -> bool:
    """Tell whether a column has flags or whole numbers that vary, or names that each fill one run of rows."""
    if column.dtype.kind == "f":
        present = column[np.isfinite(column)]
        if (present % 1 != 0).any():
            return False
        has_gaps = len(present) < len(column)
        return _varies(present) or (has_gaps and bool(present.any()))  # A gap may stand for false.
    if column.dtype.kind in "biu":
        return _varies(column)
    names = column.astype(str)
    if set(np.char.lower(np.unique(names))) <= _FLAGS_AS_TEXT:
        return _varies(names)
    n_runs = 1 + np.count_nonzero(names[1:] != names[:-1])
    has_long_runs = 1 < n_runs <= len(names) / 2
    return bool(has_long_runs and n_runs == len(np.unique(names)))


def _varies(column: np.ndarray) -> bool:
    return bool((column != column[:1]).any())


def _could_be_masks(array: Any, target: Store) -> bool:
    if array.dtype.kind not in "biuf" or np.prod(array.shape[1:]) != target.extras[masks.NEXT].shape[0]:
        return False
    values = array[:]
    return bool(np.isin(values, (0, 1)).all() and not values.all())
