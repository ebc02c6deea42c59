"""Each step's info dict, for a reward that depends on more than the goals."""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from sb3_per._core import Core, Stream, Transitions
from sb3_per._store.hints import Info

_IMMUTABLE = frozenset((bool, int, float, str, type(None), np.bool_, np.float32, np.float64, np.int64))


class LostValue:
    """Stands for an object in an info, or for its key, that a file could hold only as a pickle, if at all."""

    def __init__(self, key: str, pickled: bytes | None = None) -> None:
        self.key = key
        # The pickle holds the key and the value. It is never written again, since the file may be anybody's.
        self.pickled = pickled

    def __repr__(self) -> str:
        return f"<the lost value of {self.key}>"

    def __deepcopy__(self, memo: dict[int, object]) -> LostValue:
        return self

    def refuse(self) -> NoReturn:
        """Raise the error for a function that reads this value."""
        raise ValueError(
            f"this buffer's file could not keep the infos' {self.key}, since load() runs no code. Use a checkpoint or "
            "save_replay_buffer(), which keep whatever can be pickled, or let the env put numbers, strings, arrays, "
            "and lists, tuples, sets or dicts of those in its infos"
        )


class PartialInfo(dict[Any, Any]):
    """An info that lacks some values. Reading one is an error, since a default would give another reward."""

    def _check(self, key: object) -> None:
        """Refuse a key whose value is lost. A key that seems absent is refused too if it may be a lost one."""
        if super().__contains__(key):
            value = super().__getitem__(key)
            if isinstance(value, LostValue):
                value.refuse()
        else:
            for other_key in self:
                if isinstance(other_key, LostValue):
                    other_key.refuse()

    def _check_all(self) -> None:
        for key in self:
            self._check(key)

    def __getitem__(self, key: object) -> Any:
        self._check(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        if super().__contains__(key):
            return True
        self._check(key)
        return False

    def __iter__(self) -> Iterator[Any]:
        """Iterate as any dict does. The override makes ``dict(info)`` and ``**info`` go through ``__getitem__``."""
        return super().__iter__()

    def get(self, key: object, default: object = None) -> Any:
        self._check(key)
        return super().get(key, default)

    def pop(self, key: object, *default: object) -> Any:
        self._check(key)
        return super().pop(key, *default)

    def items(self) -> Any:
        self._check_all()
        return super().items()

    def values(self) -> Any:
        self._check_all()
        return super().values()

    def copy(self) -> PartialInfo:
        return PartialInfo(dict.items(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> PartialInfo:
        return PartialInfo(copy.deepcopy(list(dict.items(self)), memo))


def _copied(info: Info) -> dict[Any, Any]:
    """Make a deep copy, quickly for the usual info of a few numbers."""
    if type(info) is PartialInfo:
        return copy.deepcopy(info)
    return {key: value if type(value) in _IMMUTABLE else copy.deepcopy(value) for key, value in info.items()}


def _unpickled(info: PartialInfo) -> dict[Any, Any]:
    items = []
    for key, value in dict.items(info):
        if isinstance(value, LostValue) and value.pickled is not None:
            with contextlib.suppress(Exception):  # its class may be gone, and reading it then says so
                key, value = pickle.loads(value.pickled)
        items.append((key, value))
    return as_info(items)


def as_info(items: Sequence[tuple[object, object]]) -> dict[Any, Any]:
    """Make an info of these items: a ``PartialInfo`` if any value is lost, and else a plain dict."""
    is_partial = any(isinstance(value, LostValue) for _, value in items)
    return PartialInfo(items) if is_partial else dict(items)


def _next_index(stream: Stream) -> int:
    return stream.first_index + stream.ring.count


class Infos:
    """Holds each stream's non-empty info dicts, by the index of their transition."""

    def __init__(self, n_streams: int) -> None:
        self.streams: list[OrderedDict[int, dict[Any, Any]]] = [OrderedDict() for _ in range(n_streams)]

    @contextlib.contextmanager
    def keeping(self, core: Core, infos: Sequence[Info], targets: Sequence[int]) -> Iterator[None]:
        """Store the infos of the steps that the ``with`` block adds, and drop those of steps that are not held.

        The infos are stored first, so that Ctrl-C never leaves a step without one.

        :param targets: the number of each step's stream, or -1 for a step that is skipped
        """
        next_indices = {number: _next_index(core.streams[number]) for number in set(targets) if number >= 0}
        try:
            for info, number in zip(infos, targets, strict=True):
                if number >= 0:
                    if info:
                        self.streams[number][next_indices[number]] = _copied(info)
                    next_indices[number] += 1
            yield
        finally:
            for number in next_indices:
                self._drop_unheld(core, number)

    def _drop_unheld(self, core: Core, number: int) -> None:
        """Drop the infos of steps that have been evicted, and of those that a failed add never stored."""
        kept = self.streams[number]
        first = core.streams[number].first_index
        past = _next_index(core.streams[number])
        while kept and next(iter(kept)) < first:
            kept.popitem(last=False)
        while kept and next(reversed(kept)) >= past:
            kept.popitem()

    def unpickle(self) -> None:
        """Replace each lost value that has a pickle with its object. This runs code."""
        for kept in self.streams:
            kept.update({index: _unpickled(info) for index, info in kept.items() if type(info) is PartialInfo})

    def copies(self, transitions: Transitions) -> np.ndarray:
        """Return a copy of each transition's info, in an array of dicts as SB3 gives it."""
        _, indices, streams = transitions.identities()
        found = np.empty(len(indices), object)
        found[:] = [
            _copied(self.streams[number].get(index, {}))
            for index, number in zip(indices.tolist(), streams.tolist(), strict=True)
        ]
        return found
