"""The parts of ``add`` and ``add_rollout`` that need more than a cast: infos, extras and action scaling."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._core import Field, Layout, info_values
from sb3_per._store.layout import RowError, flags, range_of
from sb3_per._util import checks

INFO_KEYS = ("TimeLimit.truncated", "replay_stream", "final_obs", "replay_action")


def infos_per_env(infos: Mapping[str, Any], n_envs: int, extras: Mapping[str, Field] | None) -> list[dict[str, Any]]:
    """Gymnasium's dict of arrays as SB3's list of dicts: the keys that ``add`` reads, or all if ``extras`` is None."""
    split: list[dict[str, Any]] = [{} for _ in range(n_envs)]
    if extras is None:
        wanted = {key for key in infos if not str(key).startswith("_")}
    else:
        wanted = {*INFO_KEYS, "final_info", *(key for name in extras for key in keys_of_extra(name))}
    for key in wanted & infos.keys():
        values = infos[key]
        if isinstance(values, Mapping) and (key in ("final_obs", "final_info") or extras is None):
            values = infos_per_env(values, n_envs, extras if key == "final_info" else None)
        try:
            for info, value, present in zip(split, values, infos.get(f"_{key}", [True] * n_envs), strict=True):
                if present:
                    info[key] = value
        except (TypeError, ValueError):
            raise ValueError(f"infos must be a list of dicts, or infos[{key!r}] must have {n_envs} entries") from None
    return split


def before_resets(
    layout: Layout, next_obs: Any, infos: Sequence[Any], endings: Sequence[int], knows_truncations: bool
) -> tuple[Any, list[Any]]:
    """``next_obs`` and ``infos`` as the episodes left them, where a vector env has reset an env in the same step.

    ale-py sends a ``final_obs`` for the envs that go on too, and no ``final_info``. Gymnasium sends both only where an
    episode ended, which shows a truncation even if the caller has passed no flag for it.
    """
    finals, own_infos = {}, []
    for env, info in enumerate(infos):
        own = {key: value for key, value in info.items() if key not in ("final_obs", "final_info")}
        if info.get("final_obs") is not None and (endings[env] or (not knows_truncations and "final_info" in info)):
            finals[env], own = info["final_obs"], info.get("final_info", own)
        own_infos.append(own)

    def restored(field: Field, array: Any, part: Callable[[Any], Any]) -> np.ndarray:
        array = field.conform(array, len(infos), "next_obs").copy()
        for env, final in finals.items():
            array[env] = field.conform(part(final), 1, f"infos[{env}]['final_obs']")[0]
        return array

    if layout.keys is None:
        next_obs = restored(layout.observations[0], next_obs, lambda final: final)
    elif all(isinstance(obs, Mapping) and obs.keys() == set(layout.keys) for obs in (next_obs, *finals.values())):
        parts = zip(layout.keys, layout.observations, strict=True)
        next_obs = {key: restored(field, next_obs[key], operator.itemgetter(key)) for key, field in parts}
    else:
        raise ValueError(f"next_obs and infos' final_obs must have the keys {list(layout.keys)}")
    return next_obs, own_infos


def zeroed(value: Any, kept: np.ndarray) -> Any:
    """An array, or a dict of them, with zeros for the envs that are skipped."""
    if isinstance(value, Mapping):
        return {key: zeroed(part, kept) for key, part in value.items()}
    return None if value is None else np.where(kept, checks.numeric_array("each argument", value).T, 0).T


def keys_of_extra(name: str) -> tuple[str, ...]:
    """An info arrives with next_obs, so ``next_x`` may also be called ``x`` there."""
    return (name, name.removeprefix("next_")) if name.startswith("next_") else (name,)


def declared_extras(fields: Mapping[str, Field], given: Any) -> Mapping[str, Any]:
    if not (given is None or isinstance(given, Mapping)):
        raise TypeError(f"extras must be a dict of arrays by name, got {type(given).__name__}")
    for name in given or ():
        if name not in fields:
            known = checks.suggestion(name, fields) if fields else ""
            raise ValueError(f"extras has {name!r}, which the buffer's extras option does not declare.{known}")
    return given or {}


def read_extras(
    fields: Mapping[str, Field], rows: int, next_obs: Any, given: Any, infos: Any = None, mask: np.ndarray | None = None
) -> list[np.ndarray]:
    """Each declared extra, from the ``extras`` argument, else from the infos, else its default."""
    given = declared_extras(fields, given)
    return [
        field.conform(given[name], rows, f"extras[{name!r}]")
        if name in given
        else _extra_from_infos(name, field, rows, next_obs, infos, mask)
        for name, field in fields.items()
    ]


def _extra_from_infos(
    name: str, field: Field, rows: int, next_obs: Any, infos: Sequence[Any] | None, mask: np.ndarray | None
) -> np.ndarray:
    if infos is None:
        if field.default is None:
            raise ValueError(f"the extra {name!r} is missing: pass it in extras=")
        return field.default(next_obs, rows)
    keys = keys_of_extra(name)
    candidates = [values for values in info_values(infos, rows, keys) if values is not None]
    array = np.zeros((rows, *field.shape), field.dtype)
    for env in range(rows):
        if mask is None or mask[env]:
            value = next((values[env] for values in candidates if values[env] is not None), None)
            if value is None and field.default is not None:
                value = field.default(next_obs, rows)[env]
            if value is None:
                wanted = " or ".join(f"infos[{env}][{key!r}]" for key in keys)
                raise ValueError(f"the extra {name!r} is missing: set {wanted}, or pass it in extras=")
            array[env] = field.conform(value, 1, f"infos[{env}][{name!r}]")[0]
    return array


def needs_scaling(action_space: spaces.Space) -> bool:
    """Whether SB3's stored actions, in [-1, 1], differ from the env's."""
    return isinstance(action_space, spaces.Box) and not ((action_space.low == -1) & (action_space.high == 1)).all()


def can_be_scaled(action_space: spaces.Space) -> bool:
    """Integers and unbounded numbers have no image in [-1, 1], so they are stored in the env's units."""
    return (
        isinstance(action_space, spaces.Box) and np.dtype(action_space.dtype).kind == "f" and action_space.is_bounded()
    )


def checked_actions(action_space: spaces.Space, field: Field, actions: Any, rows: int) -> np.ndarray:
    """Stricter than ``add``, which has no time for it. A Box's bounds do not count, since SB3 stores other units."""
    given = checks.numeric_array("actions", actions)
    stored = field.conform(given, rows, "actions")
    given = given.reshape(stored.shape)
    is_valid = np.isfinite(stored) if field.dtype.kind == "f" else stored == given
    if not isinstance(action_space, spaces.Box):
        low, high = map(np.ravel, range_of(action_space))
        is_valid &= (low <= stored) & (stored <= high)
    if not is_valid.all():
        found = given[~is_valid][0]
        raise RowError.at(~is_valid, f"actions must be finite values of the space {action_space}, got {found}")
    return stored


def stored_actions(action_space: spaces.Space, field: Field, actions: Any, rows: int, scale: Any) -> np.ndarray:
    """``actions`` as SB3 would store them. ``scale`` says whether they are in the env's units."""
    stored = checked_actions(action_space, field, actions, rows)
    if scale is None and needs_scaling(action_space):
        raise ValueError(
            "SB3 stores Box actions in [-1, 1], and this action space has other bounds: pass scale_actions=True "
            "if the actions are in the env's units, or scale_actions=False if they are already scaled"
        )
    if scale is None or not checks.flag("scale_actions", scale) or not needs_scaling(action_space):
        return stored
    assert isinstance(action_space, spaces.Box)
    low, high = (bound.reshape(-1).astype(np.float64) for bound in (action_space.low, action_space.high))
    if not np.isfinite([low, high]).all() or field.dtype.kind != "f":
        raise ValueError(
            f"only float actions with finite bounds can be scaled to [-1, 1], got {action_space}: "
            "store them as they are, with add_rollout(..., scale_actions=False)"
        )
    unscaled = checks.numeric_array("actions", actions).reshape(stored.shape)
    return field.conform((unscaled - low) / np.where(low < high, high - low, 1) * 2 - 1, rows, "actions")


def with_played_actions(
    action_space: spaces.Space, field: Field, actions: Any, played: Sequence[Any], kept: np.ndarray | None
) -> np.ndarray:
    """``actions``, with each env's ``replay_action`` in place of its own. Those are in the env's units."""
    if kept is not None:
        actions = zeroed(actions, kept)
    stored = field.conform(actions, len(played), "action").copy()
    for env, action in enumerate(played):
        if action is None or (kept is not None and not kept[env]):
            continue
        try:
            stored[env] = stored_actions(action_space, field, action, 1, can_be_scaled(action_space))[0]
        except (TypeError, ValueError) as error:
            raise ValueError(f"infos[{env}]['replay_action'] is no action of {action_space}: {error}") from None
    return stored


def sequence_errors(indices: Any, errors: Any, mask: Any, eta: Any) -> tuple[np.ndarray, np.ndarray]:
    """R2D2's mix of each row's largest and mean error, and the indices of the rows that have any."""
    indices, eta = checks.column("indices", indices, np.int64), checks.number("eta", eta, 0, 1)
    errors, mask = checks.numeric_array("errors", errors), checks.numeric_array("mask", mask)
    errors = errors[..., 0] if errors.shape[2:] == (1,) else errors
    if mask.ndim != 2 or errors.shape != mask.shape or len(mask) != len(indices):
        raise ValueError(
            f"for {len(indices)} indices, errors and mask must both have shape ({len(indices)}, T), "
            f"got {errors.shape} and {mask.shape}"
        )
    mask = flags(mask.reshape(-1), mask.size, "mask").reshape(mask.shape)
    sizes, counts = np.abs(np.where(mask, errors, 0).astype(np.float64)), mask.sum(axis=1)
    with np.errstate(invalid="ignore", over="ignore"):  # the core refuses what is not finite
        mixed = eta * sizes.max(axis=1, initial=0) + (1 - eta) * sizes.sum(axis=1) / np.maximum(counts, 1)
    return indices[counts > 0], mixed[counts > 0]
