"""Reading mappings of arrays in D4RL's layout: a dict, an opened ``.npz`` or an HDF5 file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_per._core import Ending
from sb3_per._datasets import masks
from sb3_per._datasets.blocks import Load
from sb3_per._datasets.doubts import Doubts
from sb3_per._datasets.frames import frames_by_key, unboxed
from sb3_per._datasets.last_rows import check_dropped_rows
from sb3_per._datasets.logs import Log, Picks, count_of, endings_of
from sb3_per._datasets.numbering import check_numbering
from sb3_per._datasets.table_log import origin_of
from sb3_per._datasets.unread_keys import check_unread_keys
from sb3_per._store.inputs import can_be_scaled
from sb3_per._store.store import Store
from sb3_per._util import checks

_NEEDED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations")


def mapping_loads(source: Mapping[Any, Any], target: Store, stream: str | None) -> list[Load]:
    """Check a mapping of arrays, and plan to store its rows."""
    number = target.router.for_bulk(stream)
    check_numbering(source, target.blueprint.action_space)
    columns = _columns(source, target)
    rewards = checks.numeric_array("rewards", unboxed(columns["rewards"]))
    count = count_of(rewards)
    timeouts = columns.get("timeouts", np.zeros(count, bool))
    endings = endings_of(target, count, terminals=columns["terminals"], timeouts=timeouts)
    if count and endings[-1] == Ending.GOES_ON:
        endings[-1] = Ending.CUT
    obs = frames_by_key(target, "observations", columns["observations"], count)
    check_unread_keys(source, columns.keys(), obs, target)
    if "next_observations" in columns:
        next_obs = frames_by_key(target, "next_observations", columns["next_observations"], count)
        picks = None
    else:
        next_obs = obs
        picks, endings = _without_next_observations(endings)

    def of_steps(name: str, value: object) -> np.ndarray:
        """Return a column's rows that are steps."""
        if masks.is_mask(name, target):
            array = masks.flat_rows(name, value, target.blueprint.action_space)
        else:
            array = checks.numeric_array(name, unboxed(value))
        if array.shape[:1] != (count,):
            raise ValueError(f"{name} must have a row for each of the {count:,} rewards, got shape {array.shape}")
        return array if picks is None else array.take(picks.rows, axis=0)

    own_masks = [columns[name] for name in masks.names_for_own_masks(target) if name in columns]
    origin = origin_of(source, count)
    log = Log(
        target,
        obs=obs,
        next_obs=next_obs,
        extras={name: of_steps(name, columns[name]) for name in target.extras if name in columns},
        actions=of_steps("actions", columns["actions"]),
        rewards=of_steps("rewards", rewards),
        endings=endings,
        scale_actions=can_be_scaled(target.blueprint.action_space),
        picks=picks,
        row_names=None if origin is None else origin.rows,
        own_masks=own_masks[0] if own_masks else None,
    )
    if picks is not None:
        is_dropped = np.ones(count, bool)
        is_dropped[picks.rows] = False
        check_dropped_rows(is_dropped, rewards, origin)
    doubts = Doubts()
    log.check(doubts)
    doubts.settle()
    return [Load(number, len(endings), log.blocks())]


def _columns(source: Mapping[Any, Any], target: Store) -> dict[str, Any]:
    """Fetch each wanted key once, since an ``.npz`` unpacks an array whenever it is asked for it."""
    keys = list(map(str, source))
    columns = {}
    for name in (*_NEEDED, *_OPTIONAL, *target.extras, *masks.names_for_own_masks(target)):
        paths = [key for key in keys if key.startswith(f"{name}/")]
        is_needed = name in _NEEDED or (name in target.extras and target.extras[name].default is None)
        if name in source:
            columns[name] = source[name]
        elif paths:
            columns[name] = {path.removeprefix(f"{name}/"): source[path] for path in paths}
        elif is_needed:
            raise ValueError(f"the source needs the key {name!r}, but has only {keys!r:.400}: rename one, or add it")
    return columns


def _without_next_observations(endings: np.ndarray) -> tuple[Picks, np.ndarray]:
    """Find the steps of a log in which each row leads to the following one. Return their rows and their endings.

    A terminal row leads to itself. A truncated episode's last row serves only as a next_obs, and hands its ending to
    the row before.
    """
    goes_on = endings == Ending.GOES_ON
    is_step = goes_on | (endings == Ending.TERMINATED)
    before_dropped = np.flatnonzero(goes_on[:-1] & ~is_step[1:])
    endings[before_dropped] = endings[before_dropped + 1]
    rows = np.flatnonzero(is_step)
    next_rows = rows + 1
    next_rows[~goes_on[is_step]] -= 1
    return Picks(rows, next_rows), endings[is_step]
