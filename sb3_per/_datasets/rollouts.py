"""``add_rollout``: consecutive steps of one actor into a store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from sb3_per._datasets import masks
from sb3_per._datasets.blocks import Block, arrays_of, column_of_extra
from sb3_per._datasets.doubts import Doubts
from sb3_per._datasets.frames import frames_by_key
from sb3_per._datasets.logs import Log, count_of, endings_of
from sb3_per._datasets.single_steps import ordinary_step
from sb3_per._store import inputs, routing
from sb3_per._store.store import Store


class _OpenEnd(NamedTuple):
    """The last step that was stacked here, and each key's next_obs of it."""

    step_index: int | None
    next_obs: list[np.ndarray] | None


# By stream and source. The store's own copy of a step comes first, since that is saved. This one serves when other
# steps have evicted it in the middle of an episode.
_OPEN_ENDS: WeakKeyDictionary[Store, dict[tuple[int, int], _OpenEnd]] = WeakKeyDictionary()


def load_rollout(
    target: Store,
    arrays: Sequence[Any],
    errors: object,
    stream: str | None,
    extras: Mapping[str, Any] | None,
    scale_actions: bool | None,
    actor: int,
) -> None:
    """Store all steps of a rollout, or none.

    :param arrays: the six that ``add_rollout`` takes by position. That method documents the other arguments.
    """
    number = target.router.for_bulk(stream)
    source = routing.source_of(actor)
    step = ordinary_step(target, arrays, errors, extras, scale_actions)
    if step is not None:
        target.expect_load(number, 1)
        target.add_consecutive(step, number, source)
        return

    log, gives_next_masks = _checked_log(target, arrays, extras, scale_actions)
    count = len(log.endings)
    with target.lock:
        before = _open_end(target, number, source) if log.needs_stacking else None
        block = log.block(slice(None), before)  # One block, since the core stores all of a call's steps or none.
        steps = block.steps(target, errors)
        if log.own_masks is not None and count:
            _complete_open_step(target, number, source, block, log.own_masks, gives_next_masks)
        target.expect_load(number, count)
        target.add_consecutive(steps, number, source)
        if log.needs_stacking and count:
            open_ends = _OPEN_ENDS.setdefault(target, {})
            open_ends[number, source] = _OpenEnd(target.open_step(number, source), block.open_end())


def _checked_log(
    target: Store, arrays: Sequence[Any], extras: Mapping[str, Any] | None, scale_actions: bool | None
) -> tuple[Log, bool]:
    """Check a rollout. Return its log, and whether it came with next masks."""
    obs, next_obs, actions, rewards, terminated, truncated = arrays
    count = count_of(rewards)
    endings = endings_of(target, count, terminated=terminated, truncated=truncated)
    frames = frames_by_key(target, "obs", obs, count)
    next_frames = frames_by_key(target, "next_obs", next_obs, count)
    own_masks = None
    if isinstance(extras, Mapping):
        mask_names = [name for name in masks.names_for_own_masks(target) if name in extras]
        own_masks = extras[mask_names[0]] if mask_names else None
        extras = {name: rows for name, rows in extras.items() if name in target.extras or name not in mask_names}
    declared = inputs.declared_extras(target.extras, extras)
    log = Log(
        target,
        obs=frames,
        next_obs=next_frames,
        actions=actions,
        rewards=rewards,
        endings=endings,
        extras=declared,
        scale_actions=scale_actions,
        own_masks=own_masks,
    )
    doubts = Doubts()
    log.check(doubts)
    doubts.settle()
    return log, masks.NEXT in declared


def _complete_open_step(
    target: Store, stream: int, source: int, block: Block, own_masks: np.ndarray, gives_next_masks: bool
) -> None:
    """Give the last step of the source's previous piece its next mask, which is this piece's first."""
    index = target.open_step(stream, source)
    if index is None or index < target.fill(stream).first_index:
        return
    reached = _next_obs_of(target, index)
    with target.locating([index]) as step:
        allows_all = step.column(column_of_extra(masks.NEXT, target)).all()
    first_obs = [array[0] for array in arrays_of(block.obs)]
    goes_on = all(one.tobytes() == other.tobytes() for one, other in zip(reached, first_obs, strict=True))
    if goes_on:
        target.edit([index], extras={masks.NEXT: own_masks[:1]})
    elif allows_all and masks.are_needed(target) and not gives_next_masks and not own_masks.all():
        raise ValueError(
            "this piece does not go on from the actor's last step, so the mask that this step led to is "
            f"unknown. Pass {masks.NEXT!r} in extras too, with the mask that each action led to, or give each series "
            "of pieces its own actor="
        )


def _open_end(target: Store, stream: int, source: int) -> list[np.ndarray] | None:
    """Return each key's next_obs of the source's last step, or None if that ended its episode or is lost."""
    index = target.open_step(stream, source)
    if index is None:
        return None
    if index >= target.fill(stream).first_index:
        return _next_obs_of(target, index)
    remembered = _OPEN_ENDS.get(target, {}).get((stream, source))
    if remembered is None or remembered.step_index != index:
        return None
    return remembered.next_obs


def _next_obs_of(target: Store, index: int) -> list[np.ndarray]:
    with target.locating([index]) as step:
        return [step.observation(key, True)[0] for key in range(len(target.depths))]
