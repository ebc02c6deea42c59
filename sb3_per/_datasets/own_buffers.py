"""Reading another of our buffers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from sb3_per._core import Ending, Source
from sb3_per._datasets.actions import are_stored_alike
from sb3_per._datasets.blocks import Block, Load, by_episode, column_of_extra
from sb3_per._datasets.buffers import block_rows, check_same_spaces, converted_actions, fitting_extras
from sb3_per._datasets.kept_episodes import Overlap, Selection
from sb3_per._store.store import Store


def own_loads(source: Store, target: Store, stream: str | None) -> list[Load]:
    """Check one of our buffers, and plan to copy each of its episodes once, even if a keeping stream has it too."""
    if source is target:
        raise ValueError("source must be another buffer: one cannot load from itself")
    check_same_spaces(source.blueprint, target.blueprint)
    reader = _Reader(source, target, stream)
    keeping_names = source.router.keeping
    if reader.only_stream is None:
        keeping_names = keeping_names - set(target.router.takers)  # Those are matched by name, like any other.

    with source.lock:
        fills = source.fills()
        held = [reader.select(number) for number, fill in enumerate(fills) if fill.held]
        kept = [one for one in held if source.router.names[one.stream] in keeping_names]
        ordinary = [one for one in held if source.router.names[one.stream] not in keeping_names]
        if not kept:
            return [reader.load(selection) for selection in ordinary]
        overlap = Overlap(source, kept)
        matches = [overlap.match(selection, has_evicted=fills[selection.stream].evicted > 0) for selection in ordinary]

    if stream is not None or not target.router.keeping:
        # The copies have no place of their own, so they become ordinary episodes.
        selections = overlap.only_kept()
        selections += [selection.part(~match.is_remnant) for selection, match in zip(ordinary, matches, strict=True)]
        return [reader.load(selection) for selection in selections]

    loads = [Load(None, len(copy.indices), reader.blocks(copy)) for copy in overlap.copies]
    keeps_alike = _keeping_rules(source) == _keeping_rules(target)
    for selection, match in zip(ordinary, matches, strict=True):
        is_offered = ~match.has_copy
        if keeps_alike:
            # The source has turned down its other ended episodes. Offered again, they could displace what it chose.
            for rows in selection.episodes():
                is_offered[rows] &= selection.endings[rows.stop - 1] == Ending.CUT
        for rows in _runs(is_offered):
            loads.append(reader.load(selection.part(rows), is_offered=bool(is_offered[rows.start])))
    return loads


def _keeping_rules(store: Store) -> dict[str, tuple[object, int]]:
    return {name: (one["keep"], one["size"]) for name, one in store.options.streams.items() if "keep" in one}


def _runs(flags: np.ndarray) -> Iterator[slice]:
    """Cut flags into runs of equal ones."""
    changes = np.flatnonzero(flags[1:] != flags[:-1]) + 1
    for start, stop in itertools.pairwise([0, *changes, len(flags)]):
        yield slice(start, stop)


class _Reader:
    """Reads a source's steps as the target stores them.

    :ivar only_stream: the target's stream for all of them, or None if streams are matched by name
    """

    def __init__(self, source: Store, target: Store, stream: str | None) -> None:
        self._source = source
        self._target = target
        self._columns = {name: column_of_extra(name, source) for name in fitting_extras(source.options.extras, target)}
        is_by_name = stream is None and len(target.router.takers) > 1
        self.only_stream = None if is_by_name else target.router.for_bulk(stream)

    def select(self, stream: int) -> Selection:
        """Select all that one of the source's streams holds."""
        fill = self._source.fill(stream)
        indices = fill.first_index + np.arange(fill.held, dtype=np.int64)
        action_space = self._source.blueprint.action_space
        actions = None
        with self._source.locating(indices) as steps:
            writers, follows, endings = steps.episodes()
            order, endings = by_episode(writers, follows, endings)
            if not are_stored_alike(action_space, self._target.blueprint.action_space):
                actions = converted_actions(steps.column(0)[order], action_space, self._target)
        return Selection(stream, indices[order], endings, writers[order], actions)

    def load(self, selection: Selection, is_offered: bool = True) -> Load:
        stream = self.only_stream
        if stream is None:
            name = self._source.router.names[selection.stream]
            stream = self._target.router.target(name, "without stream=, the source's stream")
        return Load(
            stream=stream,
            n_steps=len(selection.indices),
            blocks=self.blocks(selection),
            is_offered=is_offered,
            is_played=bool((selection.writers != Source.BULK_LOADS).all()),
        )

    def blocks(self, selection: Selection) -> Iterator[Block]:
        for rows in block_rows(len(selection.indices), self._target):
            with self._source.lock:
                block = self._block(selection.part(rows))
            yield block

    def _block(self, wanted: Selection) -> Block:
        # Another thread may have evicted some. They are the oldest, so no episode loses its middle in one block.
        is_held = wanted.indices >= self._source.fill(wanted.stream).first_index
        with self._source.locating(wanted.indices[is_held]) as steps:
            obs, next_obs = steps.observations(steps)
            extras = [
                steps.column(self._columns[name]) if name in self._columns else field.default(next_obs, len(steps))
                for name, field in self._target.extras.items()
            ]
            return Block(
                obs=obs,
                next_obs=next_obs,
                actions=steps.column(0) if wanted.actions is None else wanted.actions[is_held],
                rewards=steps.rewards(),
                endings=wanted.endings[is_held],
                extras=extras,
                infos=() if self._target.infos is None else self._source.infos_of(steps),
                follows_a_gap=not is_held[0],
                priorities=steps.priorities(),
            )
