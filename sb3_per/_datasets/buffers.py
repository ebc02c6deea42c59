"""Reading stock SB3 buffers, and our own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3_per._core import Ending, Source
from sb3_per._datasets import masks
from sb3_per._datasets.actions import are_stored_alike, check_bounds, in_env_units, overshoots
from sb3_per._datasets.blocks import Block, Load, by_episode, for_each_key, steps_per_block
from sb3_per._datasets.doubts import Doubts
from sb3_per._datasets.kept_episodes import Overlap, Selection
from sb3_per._store.inputs import can_be_scaled, stored_actions
from sb3_per._store.layout import range_of, subspaces
from sb3_per._store.store import Fill, Store


def _means_the_same(offered: Any, needed: Any) -> bool:
    """Whether ``needed`` holds ``offered``'s values as they are. Boxes of one kind of number may differ in bounds."""
    if offered.shape != needed.shape or offered.shape is None:
        return False
    if isinstance(offered, spaces.Box) and np.dtype(offered.dtype).kind == "f":
        return np.dtype(needed.dtype).kind == "f"
    (low, high), (lowest, highest) = range_of(offered), range_of(needed)
    if not (isinstance(offered, spaces.Box) and isinstance(needed, spaces.Box)):
        return bool(np.all(low == lowest) and np.all(high == highest))
    return offered.dtype == needed.dtype or bool(np.all(lowest <= low) and np.all(high <= highest))


def check_same_spaces(source: Any, target: Any) -> None:
    for name in ("observation_space", "action_space"):
        offered, needed = subspaces(getattr(source, name)), subspaces(getattr(target, name))
        if offered.keys() != needed.keys() or not all(_means_the_same(offered[key], needed[key]) for key in needed):
            raise ValueError(
                f"the source's {name} is {getattr(source, name)}, but {getattr(target, name)} is needed: "
                "convert the data yourself, and load it with add_rollout()"
            )


def _columns_of_extras(offered: dict[str, spaces.Space], target: Store) -> dict[str, int]:
    """The source's column for each of the target's extras. One that is left out gets its default."""
    columns = {}
    for name, space in target.options.extras.items():
        is_mask = masks.is_mask(name, target)
        if name in offered and (
            offered[name].shape == space.shape if is_mask else _means_the_same(offered[name], space)
        ):
            columns[name] = 1 + list(offered).index(name)
        elif target.extras[name].default is None or (is_mask and name in offered):
            # The state of an LSTM of another size is no loss, but masks would be.
            raise ValueError(f"the source has no extra {name!r} that fits {space}: use add_rollout with extras=")
    return columns


def _converted_actions(stored: np.ndarray, space: spaces.Space, target: Store) -> np.ndarray:
    """Flat actions of a buffer with this action space, as the target must store them to mean the same."""
    needed = target.blueprint.action_space
    is_converted = not are_stored_alike(space, needed)
    if is_converted:
        unscaled = in_env_units(stored, space)
        stored = stored_actions(needed, target.layout.columns[0], unscaled, len(stored), can_be_scaled(needed))
    doubts = Doubts()
    doubts.n_steps = len(stored)
    check_bounds(stored, needed, range(len(stored)), doubts, is_converted)
    doubts.settle()
    return stored


def stock_loads(source: ReplayBuffer, target: Store, stream: str | None) -> list[Load]:
    number = target.router.for_bulk(stream)
    check_same_spaces(source, target.blueprint)
    _columns_of_extras({}, target)
    n_envs, n_rows = source.n_envs, source.buffer_size
    rows = np.arange(source.pos)
    if source.full:
        # When observations are shared, the newest next_obs has overwritten the oldest obs.
        rows = np.concatenate([np.arange(source.pos + source.optimize_memory_usage, n_rows), rows])
    slots = (rows[:, None] * n_envs + np.arange(n_envs)).reshape(-1)

    def flat(array: Any) -> np.ndarray:
        if not isinstance(array, np.ndarray) or array.shape[:2] != (n_rows, n_envs):
            raise TypeError(f"the source, a {type(source).__name__}, does not keep its data in SB3's arrays")
        return array.reshape(n_rows * n_envs, *array.shape[2:])

    obs, actions, rewards = for_each_key(flat, source.observations), flat(source.actions), flat(source.rewards)
    next_obs = obs if source.optimize_memory_usage else for_each_key(flat, source.next_observations)
    infos = flat(source.infos) if target.infos is not None and isinstance(source, HerReplayBuffer) else None
    if not np.isfinite(rewards[slots]).all():
        raise ValueError("the source holds rewards that are not finite")
    done = flat(source.dones)[slots] != 0
    endings = done * np.uint8(Ending.TERMINATED)
    if hasattr(source, "timeouts"):
        timed_out = flat(source.timeouts)[slots] != 0
        endings[timed_out] = np.where(done[timed_out], Ending.TIMED_OUT, Ending.CUT)
    follows = np.concatenate([np.zeros(n_envs, bool), endings == Ending.GOES_ON])[: len(slots)]
    order, endings = by_episode(np.tile(np.arange(n_envs, dtype=np.uint16), len(rows)), follows, endings)
    slots = slots[order]
    converted = None
    is_alike = are_stored_alike(source.action_space, target.blueprint.action_space)
    if not is_alike or (can_be_scaled(source.action_space) and overshoots(actions)):
        converted = _converted_actions(actions[slots], source.action_space, target)

    def take(arrays: Any, chosen: np.ndarray) -> Any:
        return for_each_key(lambda array: array.take(chosen, axis=0), arrays)

    def blocks() -> Iterator[Block]:
        size = steps_per_block(target.layout)
        for start in range(0, len(slots), size):
            here = slots[start : start + size]
            after = (here + n_envs) % len(rewards) if source.optimize_memory_usage else here
            yield Block(
                take(obs, here),
                following := take(next_obs, after),
                take(actions, here) if converted is None else converted[start:][:size],
                rewards[here],
                endings[start:][:size],
                [field.default(following, len(here)) for field in target.extras.values()],
                () if infos is None else infos[here].tolist(),
            )

    return [Load(number, len(slots), blocks(), is_played=True)]


def own_loads(source: Store, target: Store, stream: str | None) -> list[Load]:
    if source is target:
        raise ValueError("source must be another buffer: one cannot load from itself")
    check_same_spaces(source.blueprint, target.blueprint)
    columns = _columns_of_extras(source.options.extras, target)
    by_name = stream is None and len(target.router.takers) > 1
    only = None if by_name else target.router.for_bulk(stream)

    def load_of(selection: Selection, is_offered: bool = True) -> Load:
        name = source.router.names[selection.stream]
        number = target.router.target(name, "without stream=, the source's stream") if only is None else only
        is_played = bool((selection.writers != Source.BULK_LOADS).all())
        blocks = _own_blocks(source, selection, target, columns)
        return Load(number, len(selection.indices), blocks, is_offered, is_played)

    keeping = source.router.keeping - set(target.router.takers if by_name else ())
    with source.lock:
        fills = source.fills()
        held = [_selection(source, number, fill, target) for number, fill in enumerate(fills) if fill.held]
        ordinary = [one for one in held if source.router.names[one.stream] not in keeping]
        if len(ordinary) == len(held):
            return [load_of(selection) for selection in ordinary]
        overlap = Overlap(source, [one for one in held if source.router.names[one.stream] in keeping])
        matches = [overlap.match(selection, fills[selection.stream].evicted > 0) for selection in ordinary]

    if stream is not None or not target.router.keeping:
        # The copies have no place of their own, so they become ordinary episodes.
        rest = [selection.part(~is_remnant) for selection, (_, is_remnant) in zip(ordinary, matches, strict=True)]
        return [load_of(selection) for selection in (*overlap.only_kept(), *rest)]

    loads = [Load(None, len(copy.indices), _own_blocks(source, copy, target, columns)) for copy in overlap.copies]
    keeps_alike = _keeping_rules(source) == _keeping_rules(target)
    for selection, (is_judged, _) in zip(ordinary, matches, strict=True):
        if keeps_alike:
            # The source has turned down its other ended episodes. Offered again, they could displace what it chose.
            for rows in selection.episodes():
                is_judged[rows] |= selection.endings[rows.stop - 1] != Ending.CUT
        changes = np.flatnonzero(is_judged[1:] != is_judged[:-1]) + 1
        for start, stop in itertools.pairwise([0, *changes, len(is_judged)]):
            loads.append(load_of(selection.part(slice(start, stop)), is_offered=not is_judged[start]))
    return loads


def _keeping_rules(store: Store) -> dict[str, tuple[Any, int]]:
    return {name: (one["keep"], one["size"]) for name, one in store.options.streams.items() if "keep" in one}


def _selection(source: Store, stream: int, fill: Fill, target: Store) -> Selection:
    """All that a stream holds."""
    indices = fill.first_index + np.arange(fill.held, dtype=np.int64)
    action_space = source.blueprint.action_space
    actions = None
    with source.locating(indices) as steps:
        writers, follows, endings = steps.episodes()
        order, endings = by_episode(writers, follows, endings)
        if not are_stored_alike(action_space, target.blueprint.action_space):
            actions = _converted_actions(steps.column(0)[order], action_space, target)
    return Selection(stream, indices[order], endings, writers[order], actions)


def _own_blocks(source: Store, selection: Selection, target: Store, columns: dict[str, int]) -> Iterator[Block]:
    size = steps_per_block(target.layout)
    for start in range(0, len(selection.indices), size):
        wanted = selection.part(slice(start, start + size))
        with source.lock:
            # Another thread may have evicted some. They are the oldest, so no episode loses its middle in one block.
            held = wanted.indices >= source.fills()[selection.stream].first_index
            with source.locating(wanted.indices[held]) as steps:
                actions = steps.column(0) if wanted.actions is None else wanted.actions[held]
                arrays = *steps.observations(steps), actions, steps.rewards()
                extras = [
                    steps.column(columns[name]) if name in columns else field.default(arrays[1], len(steps))
                    for name, field in target.extras.items()
                ]
                infos = [] if target.infos is None else source.infos_of(steps)
                priorities = steps.priorities()
        yield Block(*arrays, wanted.endings[held], extras, infos, follows_a_gap=not held[0], priorities=priorities)
