"""The arguments of ``add`` and its kin that need more than a cast: infos, extras, actions and errors of sequences."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._core import Field, Layout, info_values
from sb3_per._store.hints import Info, Observations
from sb3_per._store.layout import RowError, flags, range_of
from sb3_per._util import checks

INFO_KEYS = ("TimeLimit.truncated", "replay_stream", "final_obs", "replay_action")
_BOOL = np.dtype(np.bool_)
_FINAL_KEYS = ("final_obs", "final_info")

# Infos


def infos_per_env(infos: Info, n_envs: int, extras: Mapping[str, Field] | None) -> list[dict[str, Any]]:
    """Turn Gymnasium's dict of arrays into SB3's list of dicts.

    :param extras: the declared extras, to take only the keys that ``add`` reads; or None, to take all keys
    """
    if extras is None:
        wanted = {key for key in infos if not str(key).startswith("_")}
    else:
        wanted = {*INFO_KEYS, "final_info"}
        for name in extras:
            wanted.update(keys_of_extra(name))
    per_env: list[dict[str, Any]] = [{} for _ in range(n_envs)]
    for key in wanted & infos.keys():
        values = infos[key]
        if isinstance(values, Mapping):
            if key == "final_info":
                values = infos_per_env(values, n_envs, extras)
            elif key == "final_obs" or extras is None:
                values = infos_per_env(values, n_envs, None)
        are_present = infos.get(f"_{key}", [True] * n_envs)  # Gymnasium's mask of the envs that have this key
        try:
            for info, value, is_present in zip(per_env, values, are_present, strict=True):
                if is_present:
                    info[key] = value
        except (TypeError, ValueError):
            raise ValueError(f"infos must be a list of dicts, or infos[{key!r}] must have {n_envs} entries") from None
    return per_env


def before_resets(
    layout: Layout, next_obs: Observations, infos: Sequence[Info], endings: Sequence[int], knows_truncations: bool
) -> tuple[Observations, list[Info]]:
    """Return ``next_obs`` and ``infos`` as the episodes left them, where a vector env has reset in the same step.

    ale-py sends a ``final_obs`` for the envs that go on too, and no ``final_info``. Gymnasium sends both only where an
    episode ended, which shows a truncation even if the caller has passed no flag for it.
    """
    final_obs = {}  # by env
    step_infos: list[Info] = []
    for env, info in enumerate(infos):
        step_info = {key: value for key, value in info.items() if key not in _FINAL_KEYS}
        has_ended = endings[env] or (not knows_truncations and "final_info" in info)
        if has_ended and info.get("final_obs") is not None:
            final_obs[env] = info["final_obs"]
            step_info = info.get("final_info", step_info)
        step_infos.append(step_info)
    return _with_final_obs(layout, next_obs, final_obs, len(infos)), step_infos


def _with_final_obs(
    layout: Layout, next_obs: Observations, final_obs: Mapping[int, Observations], n_envs: int
) -> Observations:
    if layout.keys is None:
        return _with_final_rows(layout.observations[0], next_obs, final_obs, n_envs)
    for obs in (next_obs, *final_obs.values()):
        if not isinstance(obs, Mapping) or obs.keys() != set(layout.keys):
            raise ValueError(f"next_obs and infos' final_obs must have the keys {list(layout.keys)}")
    replaced = {}
    for key, field in zip(layout.keys, layout.observations, strict=True):
        final_rows = {env: obs[key] for env, obs in final_obs.items()}
        replaced[key] = _with_final_rows(field, next_obs[key], final_rows, n_envs)
    return replaced


def _with_final_rows(field: Field, rows: object, final_rows: Mapping[int, object], n_envs: int) -> np.ndarray:
    array = field.conform(rows, n_envs, "next_obs").copy()
    for env, row in final_rows.items():
        array[env] = field.conform(row, 1, f"infos[{env}]['final_obs']")[0]
    return array


def zeroed(value: object, kept: np.ndarray) -> object:
    """Copy an array, or a dict of arrays, with zeros in the rows of the envs that are not ``kept``."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {key: zeroed(part, kept) for key, part in value.items()}
    envs_last = checks.numeric_array("each argument", value).T
    return np.where(kept, envs_last, 0).T


# Extras


def keys_of_extra(name: str) -> tuple[str, ...]:
    """Return the keys under which an info may hold an extra. It arrives with next_obs, so ``x`` serves ``next_x``."""
    if name.startswith("next_"):
        return name, name.removeprefix("next_")
    return (name,)


def declared_extras(fields: Mapping[str, Field], given: object) -> Mapping[str, object]:
    """Check that an ``extras`` argument names only declared extras."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"extras must be a dict of arrays by name, got {type(given).__name__}")
    for name in given:
        if name not in fields:
            known = checks.suggestion(name, fields) if fields else ""
            raise ValueError(f"extras has {name!r}, which the buffer's extras option does not declare.{known}")
    return given


def read_extras(
    fields: Mapping[str, Field],
    rows: int,
    next_obs: Observations,
    given: object,
    infos: Sequence[Info] | None = None,
    kept: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Return each declared extra: from the ``extras`` argument, else from the infos, else from its default."""
    given = declared_extras(fields, given)
    columns = []
    for name, field in fields.items():
        if name in given:
            columns.append(field.conform(given[name], rows, f"extras[{name!r}]"))
        elif infos is not None:
            columns.append(_extra_from_infos(name, field, rows, next_obs, infos, kept))
        elif field.default is not None:
            columns.append(field.default(next_obs, rows))
        else:
            raise ValueError(f"the extra {name!r} is missing: pass it in extras=")
    return columns


def _extra_from_infos(
    name: str, field: Field, rows: int, next_obs: Observations, infos: Sequence[Info], kept: np.ndarray | None
) -> np.ndarray:
    keys = keys_of_extra(name)
    values_by_key = [values for values in info_values(infos, rows, keys) if values is not None]
    defaults = None  # for all envs at once, and only if one needs them
    array = np.zeros((rows, *field.shape), field.dtype)
    for env in range(rows):
        if kept is not None and not kept[env]:
            continue
        for values in values_by_key:
            value = values[env]
            if value is not None:
                break
        else:
            if field.default is None:
                wanted = " or ".join(f"infos[{env}][{key!r}]" for key in keys)
                raise ValueError(f"the extra {name!r} is missing: set {wanted}, or pass it in extras=")
            if defaults is None:
                defaults = field.default(next_obs, rows)
            value = defaults[env]
        # A model's masks and states come like this at every step. Any dtype holds booleans, so they need no check.
        fits = type(value) is np.ndarray and value.shape == field.shape and value.dtype in (_BOOL, field.dtype)
        array[env] = value if fits else field.conform(value, 1, f"infos[{env}][{name!r}]")[0]
    return array


# Actions


def needs_scaling(action_space: spaces.Space) -> bool:
    """Return whether SB3's stored actions, in [-1, 1], differ from the env's."""
    if not isinstance(action_space, spaces.Box):
        return False
    return not (np.all(action_space.low == -1) and np.all(action_space.high == 1))


def can_be_scaled(action_space: spaces.Space) -> bool:
    """Return whether the actions have an image in [-1, 1]. Integers and unbounded numbers stay in the env's units."""
    if not isinstance(action_space, spaces.Box):
        return False
    return np.dtype(action_space.dtype).kind == "f" and action_space.is_bounded()


def checked_actions(action_space: spaces.Space, field: Field, actions: object, rows: int) -> np.ndarray:
    """Cast actions, and check that they lie in their space, which ``add`` has no time for.

    A Box's bounds do not count, since SB3 stores other units.
    """
    given = checks.numeric_array("actions", actions)
    stored = field.conform(given, rows, "actions")
    given = given.reshape(stored.shape)
    is_valid = np.isfinite(stored) if field.dtype.kind == "f" else stored == given
    if not isinstance(action_space, spaces.Box):
        low, high = range_of(action_space)
        is_valid &= (np.ravel(low) <= stored) & (stored <= np.ravel(high))
    if not is_valid.all():
        found = given[~is_valid][0]
        raise RowError.at(~is_valid, f"actions must be finite values of the space {action_space}, got {found}")
    return stored


def stored_actions(action_space: spaces.Space, field: Field, actions: object, rows: int, scale: object) -> np.ndarray:
    """Return ``actions`` as SB3 would store them.

    :param scale: whether they are in the env's units. None is refused where that matters.
    """
    stored = checked_actions(action_space, field, actions, rows)
    if scale is None:
        if needs_scaling(action_space):
            raise ValueError(
                "SB3 stores Box actions in [-1, 1], and this action space has other bounds: pass scale_actions=True "
                "if the actions are in the env's units, or scale_actions=False if they are already scaled"
            )
        return stored
    if not checks.flag("scale_actions", scale) or not needs_scaling(action_space):
        return stored
    assert isinstance(action_space, spaces.Box)
    low = action_space.low.reshape(-1).astype(np.float64)
    high = action_space.high.reshape(-1).astype(np.float64)
    if not np.isfinite(np.stack([low, high])).all() or field.dtype.kind != "f":
        raise ValueError(
            f"only float actions with finite bounds can be scaled to [-1, 1], got {action_space}: "
            "store them as they are, with add_rollout(..., scale_actions=False)"
        )
    unscaled = checks.numeric_array("actions", actions).reshape(stored.shape)
    width = np.where(low < high, high - low, 1)
    return field.conform((unscaled - low) / width * 2 - 1, rows, "actions")


def with_played_actions(
    action_space: spaces.Space, field: Field, actions: object, played: Sequence[object], kept: np.ndarray | None
) -> np.ndarray:
    """Return ``actions`` with each env's ``replay_action``, which is in the env's units, in place of its own."""
    if kept is not None:
        actions = zeroed(actions, kept)
    stored = field.conform(actions, len(played), "action").copy()
    for env, action in enumerate(played):
        if action is None or (kept is not None and not kept[env]):
            continue
        try:
            stored[env] = stored_actions(action_space, field, action, rows=1, scale=can_be_scaled(action_space))[0]
        except (TypeError, ValueError) as error:
            raise ValueError(f"infos[{env}]['replay_action'] is no action of {action_space}: {error}") from None
    return stored


# Errors


def sequence_errors(indices: object, errors: object, mask: object, eta: object) -> tuple[np.ndarray, np.ndarray]:
    """Mix each sequence's largest and mean error, as R2D2 does (Kapturowski et al. 2019).

    :param indices: ``(B,)``
    :param errors: ``(B, T)`` or ``(B, T, 1)``
    :param mask: ``(B, T)``: which errors count
    :param eta: the weight of the largest error
    :return: the indices of the sequences in which any error counts, and one error for each of those
    """
    indices = checks.column("indices", indices, np.int64)
    eta = checks.number("eta", eta, 0, 1)
    errors = checks.numeric_array("errors", errors)
    mask = checks.numeric_array("mask", mask)
    if errors.shape[2:] == (1,):
        errors = errors[..., 0]
    if mask.ndim != 2 or errors.shape != mask.shape or len(mask) != len(indices):
        raise ValueError(
            f"for {len(indices)} indices, errors and mask must both have shape ({len(indices)}, T), "
            f"got {errors.shape} and {mask.shape}"
        )
    mask = flags(mask.reshape(-1), mask.size, "mask").reshape(mask.shape)
    sizes = np.abs(np.where(mask, errors, 0).astype(np.float64))
    counts = mask.sum(axis=1)
    with np.errstate(invalid="ignore", over="ignore"):  # the core refuses what is not finite
        mixed = eta * sizes.max(axis=1, initial=0) + (1 - eta) * sizes.sum(axis=1) / np.maximum(counts, 1)
    has_errors = counts > 0
    return indices[has_errors], mixed[has_errors]
