"""A short cut for a rollout of one step, on which the checks of a whole log would take 30 times as long as ``add``.

It has no rules and no messages of its own. It recognises a step that those checks would pass unchanged and without a
warning, and leaves any other to them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium import spaces

from sb3_per._core import Field, Steps
from sb3_per._datasets import masks
from sb3_per._store import inputs
from sb3_per._store.layout import range_of, subspaces
from sb3_per._store.store import Store


class _NotOrdinaryError(Exception):
    """A value needs the full checks."""


class _Screen:
    """Passes one row of a field, if it has the field's kind of number and lies within the bounds.

    :param bounds: the lowest and the highest values. Without them, floats must only be finite.
    """

    def __init__(self, field: Field, bounds: tuple[object, object] | None) -> None:
        self._field = field
        self._dtype = field.dtype
        self._is_float = field.dtype.kind == "f"
        # For a few values, Python's own numbers are faster than NumPy's.
        self._lows = None if bounds is None else _listed(bounds[0], field)
        self._highs = [] if bounds is None else _listed(bounds[1], field)

    def passed(self, value: object) -> np.ndarray:
        """Return the value with the field's dtype. ``Steps`` checks its shape."""
        array = np.asarray(value)
        if array.dtype != self._dtype:
            if array.dtype.kind != self._dtype.kind:
                raise _NotOrdinaryError
            array = self._field.conform(array, 1, "")
        if self._lows is not None:
            values = array.ravel().tolist()
            if not (all(map(operator.le, self._lows, values)) and all(map(operator.le, values, self._highs))):
                raise _NotOrdinaryError
        elif self._is_float and 0 in np.isfinite(array).tobytes():  # This is three times as fast as all().
            raise _NotOrdinaryError
        return array


class _Screens:
    """The screens for one store's steps."""

    def __init__(self, target: Store) -> None:
        parts = subspaces(target.blueprint.observation_space).values()
        self.observations = [
            _Screen(field, None if isinstance(space, spaces.Box) else range_of(space))
            for field, space in zip(target.layout.observations, parts, strict=True)
        ]
        space = target.blueprint.action_space
        field = target.layout.columns[0]
        self.needs_scaling = inputs.needs_scaling(space)
        self._ranges: list[tuple[float, float]] | None = None  # each action's low and width, if it can be scaled
        if inputs.can_be_scaled(space):
            self.actions = _Screen(field, (-1.0, 1.0))
            lows, highs = (_listed(bound, field) for bound in range_of(space))
            self._ranges = [(low, (high - low) or 1.0) for low, high in zip(lows, highs, strict=True)]
        else:
            self.actions = _Screen(field, None if isinstance(space, spaces.Box) else range_of(space))
        self._action_dtype = field.dtype

    def scaled(self, actions: object) -> np.ndarray:
        """Map an action to [-1, 1], with the arithmetic of ``inputs.stored_actions``."""
        array = np.asarray(actions)
        if self._ranges is None or array.dtype.kind != "f":
            raise _NotOrdinaryError
        values = array.ravel().tolist()
        scaled = [(value - low) / width * 2 - 1 for value, (low, width) in zip(values, self._ranges, strict=True)]
        if not all(-1 <= value <= 1 for value in scaled):  # A huge value would overflow in the cast.
            raise _NotOrdinaryError
        return np.array([scaled], self._action_dtype)


def _listed(bound: Any, field: Field) -> list[float]:
    """List a bound for each of the field's values."""
    return np.broadcast_to(np.ravel(bound), math.prod(field.shape)).tolist()


_SCREENS: WeakKeyDictionary[Store, _Screens] = WeakKeyDictionary()


def ordinary_step(
    target: Store, arrays: Sequence[Any], errors: object, extras: Mapping[str, Any] | None, scale_actions: object
) -> Steps | None:
    """Return a rollout as the core takes it if it is one ordinary step, and otherwise None."""
    obs, next_obs, actions, rewards, terminated, truncated = arrays
    try:
        if len(rewards) != 1 or truncated is None or (extras is not None and masks.are_claimed(target)):
            return None
        screens = _SCREENS.get(target) or _SCREENS.setdefault(target, _Screens(target))
        layout = target.layout
        if layout.keys is None:
            screen = screens.observations[0]
            obs = screen.passed(obs)
            next_obs = screen.passed(next_obs)
        else:
            obs = _passed_by_key(obs, layout.keys, screens.observations)
            next_obs = _passed_by_key(next_obs, layout.keys, screens.observations)

        if scale_actions is True and screens.needs_scaling:
            actions = screens.scaled(actions)
        elif type(scale_actions) is bool or (scale_actions is None and not screens.needs_scaling):
            actions = screens.actions.passed(actions)
        else:
            return None

        if type(rewards) is not np.ndarray or rewards.dtype != layout.reward.dtype:
            rewards = layout.reward.conform(rewards, 1, "")
        if not math.isfinite(rewards.item()):
            return None
        endings = layout.endings(1, terminated, truncated, None, target.blueprint.handle_timeout_termination)
        has_extras = target.extras or extras is not None
        columns = inputs.read_extras(target.extras, 1, next_obs, extras) if has_extras else ()
        return Steps(layout, 1, obs, next_obs, actions, rewards, endings, errors, columns)
    except (_NotOrdinaryError, TypeError, ValueError, RuntimeError):  # torch raises the last for NumPy's conversion.
        return None


def _passed_by_key(obs: object, keys: Sequence[Any], screens: Sequence[_Screen]) -> dict[Any, np.ndarray]:
    if not isinstance(obs, dict) or obs.keys() != set(keys):
        raise _NotOrdinaryError
    return {key: screen.passed(obs[key]) for key, screen in zip(keys, screens, strict=True)}
