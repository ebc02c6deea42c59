"""A store's contents, one episode at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from sb3_per._core import Transitions
from sb3_per._store.reading import Episode, as_episode
from sb3_per._store.store import Fill, Store

_Result = TypeVar("_Result")
_Reader = Callable[[Store, Transitions, int], _Result]  # takes an episode's steps and its Ending


def read_episode(store: Store, steps: Transitions, ending: int) -> Episode:
    """Read an episode's steps into arrays. This is the usual ``read`` of ``each_episode``."""
    return as_episode(store.blueprint, steps, ending)


def each_episode(store: Store, stream: object, read: _Reader[_Result]) -> Iterator[_Result]:
    """Iterate over what ``read`` makes of each episode that is held now. The lock is free between episodes.

    :param stream: the name of one stream, or None for all
    """
    if stream is None:
        fills = dict(enumerate(store.fills()))
    else:
        number = store.router.number(stream)
        fills = {number: store.fill(number)}
    return _read_each(store, fills, read)


def _read_each(store: Store, fills: Mapping[int, Fill], read: _Reader[_Result]) -> Iterator[_Result]:
    for number, fill in fills.items():
        start = fill.first_index
        past = fill.first_index + fill.held
        given: dict[int, int] = {}
        while True:
            with store.lock:
                episode = store.next_episode(number, start, past, given)
                if episode is None:
                    break
                steps, ending = episode
                _, indices, _ = steps.identities()
                start = int(indices[0]) + 1
                results = [read(store, steps, ending)]
            yield results.pop()  # so that no variable keeps the result while the next is read
