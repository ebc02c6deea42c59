"""A store's contents, one episode at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from sb3_per._core import Ending, Transitions
from sb3_per._store.layout import subspaces
from sb3_per._store.store import Store
from sb3_per._util.public import public

_T = TypeVar("_T")


@public
@dataclasses.dataclass(eq=False, kw_only=True)
class Episode:
    """``T`` steps as NumPy arrays of raw 1-step data. An episode that is still open ends with neither flag.

    :ivar observations: ``(T + 1, *shape)``, or a dict of such arrays
    :ivar actions: ``(T, *shape)``, as stored: Box actions in [-1, 1]
    :ivar rewards: ``(T,)``
    :ivar terminations: ``(T,)`` bool
    :ivar truncations: ``(T,)`` bool: at a timeout, at ``end_episodes()``, or where the observations jumped
    :ivar indices: ``(T,)``, for ``edit`` and ``get_priorities``
    :ivar extras: ``(T, *shape)`` arrays by name
    :ivar stream: its stream's name
    """

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    indices: np.ndarray
    extras: dict[str, np.ndarray]
    stream: str


def read_episode(store: Store, steps: Transitions, ending: int) -> Episode:
    count, (_, indices, streams) = len(steps), steps.identities()
    parts = subspaces(store.blueprint.observation_space)
    obs = {key: steps.trail(number).reshape(count + 1, *parts[key].shape) for number, key in enumerate(parts)}
    terminations, truncations = np.zeros(count, bool), np.zeros(count, bool)
    terminations[-1], truncations[-1] = ending == Ending.TERMINATED, ending in (Ending.TIMED_OUT, Ending.CUT)
    return Episode(
        observations=obs[None] if store.layout.keys is None else obs,
        actions=steps.column(0).reshape(count, *(store.blueprint.action_space.shape or ())),
        rewards=steps.rewards()[:, 0],
        terminations=terminations,
        truncations=truncations,
        indices=indices,
        extras={name: steps.column(number) for number, name in enumerate(store.extras, start=1)},
        stream=store.router.names[streams[0]],
    )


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
