"""Each step's info dict, for a reward that depends on more than the goals."""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from sb3_per._core import Core

_IMMUTABLE = frozenset((bool, int, float, str, type(None), np.bool_, np.float32, np.float64, np.int64))


class LostValue:
    """Stands for an object in an info, or for its key, that a file could hold only as a pickle, if at all."""

    def __init__(self, key: str, pickled: bytes | None = None) -> None:
        self.key = key
        self.pickled = pickled  # of the key and the value. It is never written again, since it may not be ours.

    def __repr__(self) -> str:
        return f"<the lost value of {self.key}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> LostValue:
        return self

    def refuse(self) -> NoReturn:
        raise ValueError(
            f"this buffer's file could not keep the infos' {self.key}, since load() runs no code. Use a checkpoint or "
            "save_replay_buffer(), which keep whatever can be pickled, or let the env put numbers, strings, arrays, "
            "and lists, tuples, sets or dicts of those in its infos"
        )


class PartialInfo(dict[Any, Any]):
    """An info that lacks some values. Reading one is an error, since a default would give another reward."""

    def _check(self, key: Any) -> None:
        if not super().__contains__(key):
            for other in self:
                if isinstance(other, LostValue):  # which may have been this key
                    other.refuse()
        elif isinstance(value := super().__getitem__(key), LostValue):
            value.refuse()

    def _check_all(self) -> None:
        for key in self:
            self._check(key)

    def __getitem__(self, key: Any) -> Any:
        self._check(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        if super().__contains__(key):
            return True
        self._check(key)
        return False

    def __iter__(self) -> Iterator[Any]:
        """With this, ``dict(info)`` and ``**info`` go through ``__getitem__``."""
        return super().__iter__()

    def get(self, key: Any, default: Any = None) -> Any:
        self._check(key)
        return super().get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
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


def _copied(info: Mapping[Any, Any]) -> dict[Any, Any]:
    if type(info) is PartialInfo:
        return copy.deepcopy(info)
    return {key: value if type(value) in _IMMUTABLE else copy.deepcopy(value) for key, value in info.items()}


def _unpickled(info: PartialInfo) -> dict[Any, Any]:
    items = []
    for item in dict.items(info):
        if isinstance(item[1], LostValue) and item[1].pickled is not None:
            with contextlib.suppress(Exception):  # its class may be gone, and reading it then says so
                item = pickle.loads(item[1].pickled)
        items.append(item)
    return as_info(items)


def as_info(items: list[tuple[Any, Any]]) -> dict[Any, Any]:
    is_partial = any(isinstance(value, LostValue) for _, value in items)
    return PartialInfo(items) if is_partial else dict(items)


class Infos:
    """Holds each stream's non-empty info dicts, by the index of their transition."""

    def __init__(self, n_streams: int) -> None:
        self.streams: list[OrderedDict[int, dict[Any, Any]]] = [OrderedDict() for _ in range(n_streams)]

    @contextlib.contextmanager
    def keeping(self, core: Core, infos: Sequence[Mapping[Any, Any]], targets: Sequence[int]) -> Iterator[None]:
        """Wraps the add of these steps. Infos are stored first, so that Ctrl-C never leaves a step without one."""
        following = {number: self._past(core, number) for number in set(targets) if number >= 0}
        try:
            for info, number in zip(infos, targets, strict=True):
                if number >= 0:
                    if info:
                        self.streams[number][following[number]] = _copied(info)
                    following[number] += 1
            yield
        finally:
            for number in following:
                self._drop_unheld(core, number)

    @staticmethod
    def _past(core: Core, number: int) -> int:
        return core.streams[number].first_index + core.streams[number].ring.count

    def _drop_unheld(self, core: Core, number: int) -> None:
        kept, first, past = self.streams[number], core.streams[number].first_index, self._past(core, number)
        while kept and next(iter(kept)) < first:
            kept.popitem(last=False)
        while kept and next(reversed(kept)) >= past:
            kept.popitem()

    def unpickle(self) -> None:
        for kept in self.streams:
            kept.update({index: _unpickled(info) for index, info in kept.items() if type(info) is PartialInfo})

    def copies(self, indices: np.ndarray, streams: np.ndarray) -> np.ndarray:
        """An array of dicts, as SB3 gives."""
        found = np.empty(len(indices), object)
        found[:] = [
            _copied(self.streams[number].get(index, {}))
            for index, number in zip(indices.tolist(), streams.tolist(), strict=True)
        ]
        return found
