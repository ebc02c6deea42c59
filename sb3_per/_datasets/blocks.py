"""What every source of ``add_from`` delivers: a load for each stream, made of blocks of steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_per._core import Ending, Layout, Steps
from sb3_per._store.hints import Info, Observations
from sb3_per._store.store import Store

_BLOCK_BYTES = 2**21  # So much stays in the processor's cache between being gathered and being stored.


class Block(NamedTuple):
    """Consecutive steps. An episode may go on in the next block."""

    obs: Observations
    next_obs: Observations
    actions: np.ndarray
    rewards: np.ndarray
    endings: np.ndarray
    extras: list[np.ndarray]
    infos: Sequence[Info] = ()  # one for each step, or none
    follows_a_gap: bool = False
    priorities: np.ndarray | None = None  # in the source, if that is one of our buffers

    def steps(self, target: Store, errors: object = None) -> Steps:
        """Convert the block to what the core stores, or raise if it does not fit."""
        if not target.blueprint.handle_timeout_termination:
            self.endings[self.endings == Ending.TIMED_OUT] = Ending.TERMINATED
        return Steps(
            layout=target.layout,
            count=len(self.endings),
            obs=self.obs,
            next_obs=self.next_obs,
            action=self.actions,
            reward=self.rewards,
            endings=self.endings,
            errors=errors,
            extras=self.extras,
        )

    def open_end(self) -> list[np.ndarray] | None:
        """Return a copy of each key's last next_obs, or None if the last step ends its episode."""
        if self.endings[-1] != Ending.GOES_ON:
            return None
        return [np.array(array[-1]) for array in arrays_of(self.next_obs)]


class Load(NamedTuple):
    """Data for one stream that has passed its checks."""

    stream: int | None  # None for one episode that is only offered to the keeping streams
    n_steps: int
    blocks: Iterator[Block]
    is_offered: bool = True  # whether the keeping streams may copy its episodes
    is_played: bool = False  # whether its source is a buffer into which none of these steps was loaded


def steps_per_block(layout: Layout) -> int:
    obs_bytes = sum(field.nbytes for field in layout.observations)
    return max(_BLOCK_BYTES // (layout.row_bytes + 2 * obs_bytes), 1)


def by_episode(writers: np.ndarray, follows: np.ndarray, endings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Order interleaved steps as whole episodes, by their first steps.

    :param writers: the env or the actor of each step
    :param follows: whether a step goes on from the previous one of its writer
    :return: the order, and the endings in that order. An episode that had not ended is cut.
    """
    places = np.arange(len(writers))
    order = places
    if (writers != writers[:1]).any():
        by_writer = np.argsort(writers, kind="stable")
        episode_starts = np.maximum.accumulate(np.where(follows[by_writer], 0, places))
        first_steps = by_writer[episode_starts]
        order = by_writer[np.argsort(first_steps, kind="stable")]
    endings = endings[order]
    is_last = np.ones(len(order), bool)
    is_last[:-1] = follows[order][1:] == 0
    endings[is_last & (endings == Ending.GOES_ON)] = Ending.CUT
    return order, endings


def for_each_key(function: Callable[[Any], Any], obs: Observations) -> Observations:
    """Apply a function to an array, or to each array of a dict."""
    if isinstance(obs, dict):
        return {key: function(array) for key, array in obs.items()}
    return function(obs)


def arrays_of(obs: Observations) -> list[np.ndarray]:
    """List the array of each key. Observations that are no dict have one."""
    return list(obs.values()) if isinstance(obs, dict) else [obs]


def column_of_extra(name: str, store: Store) -> int:
    """Return the number of an extra's column. Column 0 has the actions."""
    return 1 + list(store.extras).index(name)
