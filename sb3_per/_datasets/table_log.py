"""What ``read_log`` returns."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_per._datasets.blocks import for_each_key
from sb3_per._datasets.cells import RowNames
from sb3_per._store.labels import labels_of
from sb3_per._util import checks


class Origin(NamedTuple):
    """What a log remembers of its table, for ``split`` and for the messages of ``add_from``."""

    rows: RowNames
    rewards: Hashable  # the column's name
    ends_group: np.ndarray  # whether a row is the last of those that split keeps together

    def take(self, rows: np.ndarray) -> Origin:
        return Origin(self.rows.take(rows), self.rewards, self.ends_group[rows])


def origin_of(source: Mapping[Any, Any], count: int) -> Origin | None:
    """Return a mapping's origin if ``read_log`` has made it, and it still has its ``count`` rows."""
    if not isinstance(source, TableLog):
        return None
    origin = source._origin  # noqa: SLF001
    return origin if len(origin.rows) == count else None


class TableLog(dict[str, Any]):
    """A dict of arrays in D4RL's layout, sorted by episode and then by time. ``read_log`` builds it.

    Its keys are ``observations``, ``actions``, ``rewards``, ``terminals`` and ``timeouts``, and also
    ``next_observations`` and ``action_mask`` if the table has those. ``add_from`` and ``estimate_return`` take it.

    ```python
    from sb3_per import read_log

    table = {"stock": [3, 1, 4, 2], "order": ["no", "yes", "no", "yes"], "profit": [2.0, 1.0, 3.0, 1.5]}
    log = read_log(table, observations="stock", actions="order", rewards="profit", terminated=True)
    training, held_out = log.split(0.25, seed=0)
    print([held_out.action_labels[action] for action in held_out["actions"]])
    ```

    :ivar observation_space: a ``Box``, or a ``Dict`` of them
    :ivar action_space: the one that was given, or else the one that the actions show. It carries the labels, so a model
        or a buffer that is built from it refuses actions that were numbered in another way.
    """

    def __init__(
        self,
        arrays: Mapping[str, Any],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        origin: Origin,
    ) -> None:
        super().__init__(arrays)
        self.observation_space = observation_space
        self.action_space = action_space
        self._origin = origin

    @property
    def action_labels(self) -> list[Any] | None:
        """The table's value for each action's number, or such a list for each of several decisions.

        It is None where the actions are the table's own values.
        """
        return copy.deepcopy(labels_of(self.action_space))

    # A plain dict would forget what the actions' numbers stand for.

    def copy(self) -> TableLog:
        """Return a log with the same arrays, spaces and labels."""
        return copy.copy(self)

    def __or__(self, changes: Any) -> TableLog:  # type: ignore[override]
        log = self.copy()
        log.update(changes)
        return log

    def split(self, share: float, seed: int | None = None) -> tuple[TableLog, TableLog]:
        """Draw a share of the episodes at random, and return the rest and that share.

        Each part has at least one episode, and this log's spaces and labels. Rows that ``episode=`` gave one label stay
        together, even across a termination.

        :param share: of the episodes, between 0 and 1
        :param seed: makes the draw repeatable
        """
        if not 0 < checks.number("share", share, 0, 1) < 1:
            raise ValueError(f"share must be above 0 and below 1, got {share}")
        lengths = np.diff(np.flatnonzero(self._origin.ends_group), prepend=-1)
        n_episodes = len(lengths)
        if n_episodes < 2:
            raise ValueError(
                "the log is one episode, and split keeps episodes whole. Give read_log an episode= that cuts it into "
                "several, such as a column with the week"
            )
        n_drawn = min(max(round(share * n_episodes), 1), n_episodes - 1)
        is_drawn = np.random.default_rng(seed).permutation(n_episodes) < n_drawn
        is_in_share = np.repeat(is_drawn, lengths)
        return self._part(~is_in_share), self._part(is_in_share)

    def _part(self, is_kept: np.ndarray) -> TableLog:
        arrays = {key: for_each_key(lambda array: np.asarray(array)[is_kept], value) for key, value in self.items()}
        origin = self._origin.take(np.flatnonzero(is_kept))
        return TableLog(arrays, self.observation_space, self.action_space, origin)

    def __repr__(self) -> str:
        n_episodes = np.count_nonzero(self["terminals"] | self["timeouts"])
        labels = "" if self.action_labels is None else f" for {self.action_labels!r:.200}"
        return (
            f"<TableLog of {len(self._origin.rows):,} rows in {n_episodes:,} episodes, with observations in "
            f"{self.observation_space} and actions in {self.action_space}{labels}>"
        )
