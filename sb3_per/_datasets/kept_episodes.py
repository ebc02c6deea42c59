"""Which episodes of a buffer's keeping streams its ordinary streams hold too."""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sb3_per._core import Ending
from sb3_per._store.store import Store


class Selection(NamedTuple):
    """Whole episodes of one of the source's streams, one after the other."""

    stream: int
    indices: np.ndarray
    endings: np.ndarray
    writers: np.ndarray
    actions: np.ndarray | None  # as the target stores them, if that differs

    def part(self, rows: slice | np.ndarray) -> Selection:
        actions = None if self.actions is None else self.actions[rows]
        return Selection(self.stream, self.indices[rows], self.endings[rows], self.writers[rows], actions)

    def episodes(self) -> Iterator[slice]:
        """Yield the rows of each episode."""
        stops = (np.flatnonzero(self.endings != Ending.GOES_ON) + 1).tolist()
        return itertools.starmap(slice, itertools.pairwise([0, *stops]))


class Match(NamedTuple):
    """Two flags for each step of an ordinary stream."""

    has_copy: np.ndarray  # whether a keeping stream has a copy of its episode
    is_remnant: np.ndarray  # whether eviction has taken the start of that episode, so that only the copy is whole


class Overlap:
    """Matches copies to their originals by their contents, since a copy does not know its original.

    Hold the source's lock while you use it.

    :ivar copies: the keeping streams' episodes. One that several of those streams hold appears once.
    """

    def __init__(self, source: Store, kept: list[Selection]) -> None:
        self._source = source
        self.copies: list[Selection] = []
        self._with_whole_original: set[int] = set()  # by their places in copies
        self._unmatched: dict[bytes, list[int]] = defaultdict(list)  # places in copies, by fingerprint
        for selection in kept:
            # A deterministic policy repeats episodes, and each repetition counts.
            seen: dict[bytes, int] = defaultdict(int)
            for rows in selection.episodes():
                fingerprint = self._fingerprint(selection.indices[rows])
                seen[fingerprint] += 1
                if seen[fingerprint] > len(self._unmatched[fingerprint]):
                    self._unmatched[fingerprint].append(len(self.copies))
                    self.copies.append(selection.part(rows))
        self._lengths = {len(copy.indices) for copy in self.copies}
        self._by_last_step: dict[bytes, list[Selection]] = defaultdict(list)
        for copy in self.copies:
            self._by_last_step[self._fingerprint(copy.indices[-1:])].append(copy)

    def match(self, ordinary: Selection, has_evicted: bool) -> Match:
        """Find the episodes of an ordinary stream that have a copy."""
        has_copy = np.zeros(len(ordinary.indices), bool)
        is_remnant = np.zeros(len(ordinary.indices), bool)
        # Only the oldest episode of each writer can have lost its start.
        oldest_rows: set[int] = set()
        if has_evicted:
            _, first_rows = np.unique(ordinary.writers, return_index=True)
            oldest_rows = set(first_rows.tolist())
        for rows in ordinary.episodes():
            indices = ordinary.indices[rows]
            places = self._unmatched.get(self._fingerprint(indices)) if len(indices) in self._lengths else None
            if places:
                self._with_whole_original.add(places.pop())
                has_copy[rows] = True
            elif rows.start in oldest_rows and self._ends_a_copy(indices):
                has_copy[rows] = True
                is_remnant[rows] = True
        return Match(has_copy, is_remnant)

    def only_kept(self) -> list[Selection]:
        """List the copies that no matched stream holds whole."""
        return [copy for place, copy in enumerate(self.copies) if place not in self._with_whole_original]

    def _ends_a_copy(self, indices: np.ndarray) -> bool:
        """Tell whether these steps are the last ones of a longer copy."""
        fingerprint = self._fingerprint(indices)
        candidates = self._by_last_step.get(self._fingerprint(indices[-1:]), [])
        longer = [copy for copy in candidates if len(copy.indices) > len(indices)]
        return any(self._fingerprint(copy.indices[-len(indices) :]) == fingerprint for copy in longer)

    def _fingerprint(self, indices: np.ndarray) -> bytes:
        """Hash the steps' rewards and actions, and two observations. All of those would mean unpacking every image."""
        with self._source.locating(indices) as steps:
            arrays = [steps.rewards(), steps.column(0)]
        with self._source.locating(indices[[0, -1]]) as ends:
            is_next = np.array([False, True], np.uint8)  # the first step's obs, and the last step's next_obs
            arrays += [ends.states(key, is_next) for key in range(len(self._source.depths))]
        return hashlib.blake2b(b"".join(array.tobytes() for array in arrays)).digest()
