"""``add_rollout``: consecutive steps of one actor into a store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from sb3_per._datasets import masks
from sb3_per._datasets.blocks import Block
from sb3_per._datasets.doubts import Doubts
from sb3_per._datasets.frames import frames_by_key
from sb3_per._datasets.logs import Log, count_of, endings_of
from sb3_per._store import inputs, routing
from sb3_per._store.store import Store

# For each stream and source, the index and the next_obs of the last step that was stacked here. The store's own copy
# comes first, since it is saved. This one serves when other steps have evicted that in the middle of an episode.
_OPEN_ENDS: WeakKeyDictionary[Store, dict[tuple[int, int], tuple[int | None, Any]]] = WeakKeyDictionary()


def load_rollout(
    target: Store, arrays: Sequence[Any], errors: Any, stream: Any, extras: Any, scale_actions: Any, actor: Any
) -> None:
    """``arrays`` are those that the buffer's method takes by position."""
    obs, next_obs, actions, rewards, terminated, truncated = arrays
    number, source, count = target.router.for_bulk(stream), routing.source_of(actor), count_of(rewards)
    endings = endings_of(target, count, terminated=terminated, truncated=truncated)
    obs, next_obs = frames_by_key(target, "obs", obs, count), frames_by_key(target, "next_obs", next_obs, count)
    names = [name for name in masks.names_for_own_masks(target) if isinstance(extras, Mapping) and name in extras]
    own_masks = extras[names[0]] if names else None
    if names:
        extras = {name: rows for name, rows in extras.items() if name in target.extras or name not in names}
    extras = inputs.declared_extras(target.extras, extras)
    log = Log(target, obs, next_obs, actions, rewards, endings, extras, scale_actions, own_masks=own_masks)
    doubts = Doubts()
    log.check(doubts)
    doubts.settle()
    with target.lock:
        # One block, since the core stores all of a call's steps or none.
        block = log.block(slice(None), _open_end(target, number, source) if log.needs_stacking else None)
        steps = block.steps(target, errors)
        if own_masks is not None and count:
            _complete_open_step(target, number, source, block, log.own_masks, masks.NEXT in extras)
        target.expect_load(number, count)
        target.add_consecutive(steps, number, source)
        if log.needs_stacking and count:
            _OPEN_ENDS.setdefault(target, {})[number, source] = target.open_step(number, source), block.open_end()


def _complete_open_step(
    target: Store, stream: int, source: int, block: Block, own_masks: np.ndarray, gives_next_masks: bool
) -> None:
    """Give the last step of the source's previous piece its next mask, which is this piece's first."""
    index = target.open_step(stream, source)
    if index is None or index < target.fills()[stream].first_index:
        return
    first_obs = block.obs.values() if isinstance(block.obs, dict) else [block.obs]
    with target.locating([index]) as step:
        reached = [step.observation(key, True) for key in range(len(target.depths))]
        allows_all = step.column(1 + list(target.extras).index(masks.NEXT)).all()
    if all(one.tobytes() == other[0].tobytes() for one, other in zip(reached, first_obs, strict=True)):
        target.edit([index], extras={masks.NEXT: own_masks[:1]})
    elif allows_all and masks.are_needed(target) and not gives_next_masks and not own_masks.all():
        raise ValueError(
            "this piece does not go on from the actor's last step, so the mask that this step led to is "
            f"unknown. Pass {masks.NEXT!r} in extras too, with the mask that each action led to, or give each series "
            "of pieces its own actor="
        )


def _open_end(target: Store, stream: int, source: int) -> list[np.ndarray] | None:
    """Each key's next_obs of the source's last step, unless that ended an episode."""
    if (index := target.open_step(stream, source)) is None:
        return None
    if index < target.fills()[stream].first_index:
        kept_index, kept = _OPEN_ENDS.get(target, {}).get((stream, source), (None, None))
        return kept if kept_index == index else None
    with target.locating([index]) as step:
        return [step.observation(key, True)[0] for key in range(len(target.depths))]
