"""What every source of ``add_from`` delivers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_per._core import Ending, Layout, Steps
from sb3_per._store.store import Store

_BLOCK_BYTES = 2**21  # stays in the processor's cache between being gathered and being stored


class Block(NamedTuple):
    """Consecutive steps. An episode may go on in the next block."""

    obs: Any
    next_obs: Any
    actions: np.ndarray
    rewards: np.ndarray
    endings: np.ndarray
    extras: list[np.ndarray]
    infos: Sequence[Any] = ()  # one for each step, or none
    follows_a_gap: bool = False
    priorities: np.ndarray | None = None  # in the source, if that is one of our buffers

    def steps(self, target: Store, errors: Any = None) -> Steps:
        """Raises if the data does not fit."""
        if not target.blueprint.handle_timeout_termination:
            self.endings[self.endings == Ending.TIMED_OUT] = Ending.TERMINATED
        return Steps(target.layout, len(self.endings), *self[:5], errors, self.extras)

    def open_end(self) -> list[np.ndarray] | None:
        """Each key's last next_obs, unless that ends an episode."""
        arrays = self.next_obs.values() if isinstance(self.next_obs, dict) else [self.next_obs]
        return [np.array(array[-1]) for array in arrays] if self.endings[-1] == Ending.GOES_ON else None


class Load(NamedTuple):
    """Data for one stream that has passed its checks."""

    stream: int | None  # None for one episode that is only offered to the keeping streams
    n_steps: int
    blocks: Iterator[Block]
    is_offered: bool = True  # whether the keeping streams may copy its episodes
    is_played: bool = False  # whether its source is a buffer into which none of these steps was loaded


def steps_per_block(layout: Layout) -> int:
    return max(_BLOCK_BYTES // (layout.row_bytes + 2 * sum(field.nbytes for field in layout.observations)), 1)


def by_episode(writers: np.ndarray, follows: np.ndarray, endings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reorder interleaved steps into whole episodes, by their first step. Returns the order and its endings.

    :param follows: whether a step goes on from the previous one of its writer
    """
    order = np.arange(len(writers))
    if (writers != writers[:1]).any():
        by_writer = np.argsort(writers, kind="stable")
        starts = np.maximum.accumulate(np.where(follows[by_writer], 0, order))
        order = by_writer[np.argsort(by_writer[starts], kind="stable")]
    endings = endings[order]
    is_last = np.append(follows[order][1:] == 0, True)[: len(order)]
    endings[is_last & (endings == Ending.GOES_ON)] = Ending.CUT
    return order, endings


def for_each_key(function: Callable[[Any], Any], obs: Any) -> Any:
    return {key: function(array) for key, array in obs.items()} if isinstance(obs, dict) else function(obs)
