"""Reading mappings of arrays in D4RL's layout: a dict, an opened ``.npz`` or an HDF5 file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_per._core import Ending
from sb3_per._datasets.blocks import Load
from sb3_per._datasets.doubts import Doubts
from sb3_per._datasets.frames import frames_by_key, unboxed
from sb3_per._datasets.last_rows import Remedies, check_dropped_rows
from sb3_per._datasets.logs import Log, count_of, endings_of
from sb3_per._datasets.masks import flat_rows, is_mask, names_for_own_masks
from sb3_per._datasets.unread_keys import check_unread_keys
from sb3_per._store.inputs import can_be_scaled
from sb3_per._store.store import Store
from sb3_per._util import checks

_NEEDED = ("observations", "actions", "rewards", "terminals")
_REMEDIES = Remedies(
    for_rows=(
        "Sort the rows by episode and then by time, and mark only each episode's last, or give 'next_observations'"
    ),
    for_rewards="give 'next_observations', or set 'terminals' in those rows if nothing follows them",
)


def mapping_loads(source: Mapping[Any, Any], target: Store, stream: str | None) -> list[Load]:
    number, columns = target.router.for_bulk(stream), _columns(source, target)
    columns["rewards"] = checks.numeric_array("rewards", unboxed(columns["rewards"]))
    count = count_of(columns["rewards"])
    timeouts = columns.get("timeouts", np.zeros(count, bool))
    endings = endings_of(target, count, terminals=columns["terminals"], timeouts=timeouts)
    endings[-1:][endings[-1:] == Ending.GOES_ON] = Ending.CUT
    obs = frames_by_key(target, "observations", columns["observations"], count)
    check_unread_keys(source, columns.keys(), obs, target)
    if "next_observations" in columns:
        next_obs, picks = frames_by_key(target, "next_observations", columns["next_observations"], count), None
    else:
        next_obs, (picks, endings) = obs, _without_next_observations(endings)

    def column(name: str) -> np.ndarray:
        if is_mask(name, target):
            array = flat_rows(name, columns[name], target.blueprint.action_space)
        else:
            array = checks.numeric_array(name, unboxed(columns[name]))
        if array.shape[:1] != (count,):
            raise ValueError(f"{name} must have a row for each of the {count:,} rewards, got shape {array.shape}")
        return array if picks is None else array.take(picks[0], axis=0)

    extras = {name: column(name) for name in target.extras if name in columns}
    scale = can_be_scaled(target.blueprint.action_space)
    masks = next((columns[name] for name in names_for_own_masks(target) if name in columns), None)
    log = Log(target, obs, next_obs, column("actions"), column("rewards"), endings, extras, scale, picks, masks)
    if picks is not None:
        is_dropped = np.ones(count, bool)
        is_dropped[picks[0]] = False
        check_dropped_rows(is_dropped, columns["rewards"], range(count), _REMEDIES)
    doubts = Doubts()
    log.check(doubts)
    doubts.settle()
    return [Load(number, len(endings), log.blocks())]


def _columns(source: Mapping[Any, Any], target: Store) -> dict[str, Any]:
    """Reads each wanted key once, since an ``.npz`` unpacks an array whenever it is asked for it."""
    keys = list(map(str, source))
    columns = {}
    for name in (*_NEEDED, "timeouts", "next_observations", *target.extras, *names_for_own_masks(target)):
        if name in source:
            columns[name] = source[name]
        elif parts := [key for key in keys if key.startswith(f"{name}/")]:
            columns[name] = {key.removeprefix(f"{name}/"): source[key] for key in parts}
        elif name in _NEEDED or (name in target.extras and target.extras[name].default is None):
            raise ValueError(f"the source needs the key {name!r}, but has only {keys!r:.400}: rename one, or add it")
    return columns


def _without_next_observations(endings: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """The rows of each step's obs and next_obs, and its ending.

    A truncated episode's last row only serves as a next_obs, and hands its ending to the row before.
    """
    goes_on, is_terminal = endings == Ending.GOES_ON, endings == Ending.TERMINATED
    hands_over = np.flatnonzero(goes_on[:-1] & ~(goes_on | is_terminal)[1:])
    endings[hands_over] = endings[hands_over + 1]
    rows = np.flatnonzero(is_step := goes_on | is_terminal)
    return (rows, rows + goes_on[is_step]), endings[is_step]
