"""``add_rollout``: consecutive steps of one actor into a store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sb3_per._core import Steps
from sb3_per._store import inputs, routing
from sb3_per._store.layout import flags
from sb3_per._store.store import Store
from sb3_per._util import checks


def load_rollout(
    target: Store, arrays: Sequence[Any], errors: Any, stream: Any, extras: Any, scale_actions: Any, actor: Any
) -> None:
    """``arrays`` are those that the buffer's method takes by position."""
    obs, next_obs, actions, rewards, terminated, truncated = arrays
    layout, blueprint = target.layout, target.blueprint
    number, source = target.router.for_bulk(stream), routing.source_of(actor)
    rewards = checks.numeric_array("rewards", rewards)
    if rewards.ndim == 0:
        raise ValueError("rewards must have one entry per step, got a single number")
    count = len(rewards)
    rewards = layout.reward.conform(rewards, count, "rewards")
    terminated, truncated = flags(terminated, count, "terminated"), flags(truncated, count, "truncated")
    endings = layout.endings(count, terminated, truncated, None, blueprint.handle_timeout_termination)
    actions = inputs.stored_actions(blueprint.action_space, layout.columns[0], actions, count, scale_actions)
    columns = inputs.read_extras(target.extras, count, next_obs, extras)
    steps = Steps(layout, count, obs, next_obs, actions, rewards, endings, errors, columns)
    target.expect_load(number, count)
    target.add_consecutive(steps, number, source)
