"""Reading mappings of arrays in D4RL's layout: a dict, an opened ``.npz`` or an HDF5 file."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_per._core import Ending
from sb3_per._datasets.blocks import Load
from sb3_per._datasets.frames import frames_by_key, unboxed
from sb3_per._datasets.logs import Log, count_of, endings_of
from sb3_per._datasets.masks import names_for_own_masks
from sb3_per._store.inputs import can_be_scaled
from sb3_per._store.store import Store
from sb3_per._util import checks
from sb3_per._util.warn import warn

_NEEDED = ("observations", "actions", "rewards", "terminals")
_OTHER_NAMES = {
    "observations": ("obs", "states"),
    "next_observations": ("next_obs", "next_states"),
    "terminals": ("terminations", "terminated", "dones"),
    "timeouts": ("truncations", "truncated", "dones"),
    "action_mask": ("mask", "legal_actions", "valid_actions"),
}
_NAMES_OF_ENDS = ("episode", "is_last", "is_first")  # or a part of such a name


def mapping_loads(source: Mapping[Any, Any], target: Store, stream: str | None) -> list[Load]:
    number, columns = target.router.for_bulk(stream), _columns(source, target)
    columns["rewards"] = checks.numeric_array("rewards", unboxed(columns["rewards"]))
    count = count_of(columns["rewards"])
    timeouts = columns.get("timeouts", np.zeros(count, bool))
    endings = endings_of(target, count, terminals=columns["terminals"], timeouts=timeouts)
    endings[-1:][endings[-1:] == Ending.GOES_ON] = Ending.CUT
    obs = frames_by_key(target, "observations", columns["observations"], count)
    if "next_observations" in columns:
        next_obs, picks = frames_by_key(target, "next_observations", columns["next_observations"], count), None
    else:
        next_obs, (picks, endings) = obs, _without_next_observations(endings)

    def column(name: str) -> np.ndarray:
        array = checks.numeric_array(name, unboxed(columns[name]))
        if array.shape[:1] != (count,):
            raise ValueError(f"{name} must have a row for each of the {count:,} rewards, got shape {array.shape}")
        return array if picks is None else array.take(picks[0], axis=0)

    extras = {name: column(name) for name in target.extras if name in columns}
    scale = can_be_scaled(target.blueprint.action_space)
    masks = next((columns[name] for name in names_for_own_masks(target) if name in columns), None)
    log = Log(target, obs, next_obs, column("actions"), column("rewards"), endings, extras, scale, None, picks, masks)
    doubts = [*log.check().values()]
    if "timeouts" not in columns and (endings[:-1] == Ending.GOES_ON).all():
        doubts += _doubts_about_one_episode(source)
    if picks is not None:
        doubts += _doubts_about_dropping(picks[0], columns["rewards"])
    for doubt in doubts:
        warn(doubt)
    return [Load(number, len(endings), log.blocks())]


def _doubts_about_one_episode(source: Mapping[Any, Any]) -> list[str]:
    for key in source:
        if any(name in str(key).lower() for name in _NAMES_OF_ENDS):
            return [
                f"The log is stored as one episode, since its key {key!r} is not read. If it has several, set "
                "'timeouts' or 'terminals' to true in the last row of each."
            ]
    return []


def _doubts_about_dropping(kept: np.ndarray, rewards: np.ndarray) -> list[str]:
    rule = "Without next_observations, an episode that does not terminate loses its last row."
    if 2 * len(kept) < len(rewards):
        return [
            f"{rule} That leaves {len(kept):,} of {len(rewards):,} rows. Sort the rows by episode and then by time, "
            "and mark only each episode's last, or give next_observations."
        ]
    if rewards.any() and not rewards[kept].any():
        return [f"{rule} All of this log's rewards are in such rows. Set their 'terminals', or give next_observations."]
    return []


def _columns(source: Mapping[Any, Any], target: Store) -> dict[str, Any]:
    """Reads each wanted key once and no other, since an ``.npz`` unpacks an array whenever it is asked for it."""
    keys, columns = list(map(str, source)), {}
    wanted = (*_NEEDED, "timeouts", "next_observations", *target.extras, *names_for_own_masks(target))
    unknown = [key for key in keys if key not in wanted and key.partition("/")[0] not in wanted]
    for name in wanted:
        spellings = (name, *_OTHER_NAMES.get(name, ()))
        if name in source:
            columns[name] = source[name]
        elif parts := [key for key in keys if key.startswith(f"{name}/")]:
            columns[name] = {key.removeprefix(f"{name}/"): source[key] for key in parts}
        elif similar := [key for key in unknown if difflib.get_close_matches(key.lower(), spellings, cutoff=0.8)]:
            raise ValueError(
                f"the source has the unknown key {similar[0]!r}. Did you mean {name!r}? Rename it, or leave it out"
            )
        elif name in _NEEDED or (name in target.extras and target.extras[name].default is None):
            raise ValueError(f"the source needs the key {name!r}, but has only {keys!r:.400}")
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
