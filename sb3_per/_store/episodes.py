"""A store's contents, one episode at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from sb3_per._core import Transitions
from sb3_per._store.reading import Episode, as_episode
from sb3_per._store.store import Store

_T = TypeVar("_T")


def read_episode(store: Store, steps: Transitions, ending: int) -> Episode:
    return as_episode(store.blueprint, steps, ending)


def each_episode(store: Store, stream: Any, read: Callable[[Store, Transitions, int], _T]) -> Iterator[_T]:
    """What ``read`` makes of each episode held now. The lock is free between them."""
    fills = store.fills()
    numbers = range(len(fills)) if stream is None else [store.router.number(stream)]

    def found() -> Iterator[_T]:
        for number in numbers:
            start, past = fills[number].first_index, fills[number].first_index + fills[number].held
            given: dict[int, int] = {}
            while True:
                with store.lock:
                    if (episode := store.next_episode(number, start, past, given)) is None:
                        break
                    start, result = int(episode[0].identities()[1][0]) + 1, [read(store, *episode)]
                yield result.pop()  # so that this frame does not keep it while the next is read

    return found()
