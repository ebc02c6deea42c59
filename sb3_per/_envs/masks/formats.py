"""Turns masks, in any form that an env or a buffer has them, into ``(count, n_actions)`` booleans.

``count`` is the number of envs or rows. With several decisions, ``n_actions`` counts the choices of all of them, which
lie side by side.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import NamedTuple, Protocol, TypeGuard

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._core import Transitions
from sb3_per._datasets.masks import CURRENT, KEY, NEXT
from sb3_per._networks.branches import Branches
from sb3_per._store.store import Store
from sb3_per._util import checks

_IN_OBSERVATION = f"the observation's {KEY!r}"

DictObservation = Mapping[str, ArrayLike]


class BranchedModel(Protocol):
    """What a model must tell about the shape of its masks."""

    _branches: Branches
    _stack_depth: int


def is_in(obs: object) -> TypeGuard[DictObservation]:
    """Return whether an observation holds a mask."""
    return isinstance(obs, Mapping) and KEY in obs


def scales_masks(normalizer: VecNormalize | None) -> TypeGuard[VecNormalize]:
    """Return whether a ``VecNormalize`` changes the masks in the observations."""
    return normalizer is not None and normalizer.norm_obs and KEY in (normalizer.norm_obs_keys or ())


def unreadable_error(reason: str) -> ValueError:
    """Return the error for a normalised mask whose zeros and ones cannot be told apart."""
    return ValueError(
        f"{_IN_OBSERVATION} cannot be read, since {reason}: pass the env's own as action_masks=, "
        f"or leave {KEY!r} out of VecNormalize's norm_obs_keys"
    )


class MaskFormat(NamedTuple):
    """Reads the masks of one action space."""

    branches: Branches
    depth: int  # how many masks are stacked in an observation

    @classmethod
    def of(cls, model: BranchedModel) -> MaskFormat:
        return cls(model._branches, model._stack_depth)

    @property
    def n_actions(self) -> int:
        return self.branches.n_outputs

    # Masks that allow nothing

    def allow_all_if_empty(self, masks: np.ndarray) -> np.ndarray:
        """Return masks in which a decision that allowed no choice allows all of them."""
        is_empty = self.branches.count_allowed(masks) == 0
        return masks | np.repeat(is_empty, self.branches.sizes, axis=1)

    def check_allows_some(self, masks: np.ndarray) -> None:
        """Raise ``ValueError`` unless each env has an allowed choice for each decision."""
        n_allowed = self.branches.count_allowed(masks)
        if np.count_nonzero(n_allowed) == n_allowed.size:  # several times quicker than all()
            return
        env, decision = np.argwhere(n_allowed == 0)[0]
        which = f" for decision {decision}" if self.branches.count > 1 else ""
        raise ValueError(
            f"the action mask of env {env} allows nothing{which}, though its episode goes on: "
            "end the episode there, or allow an action that passes"
        )

    # Masks that an env or the user gives

    def checked(self, masks: ArrayLike, count: int, name: str) -> np.ndarray:
        """Return a new array of the given masks, or raise an error that calls them ``name``."""
        if self.branches.count > 1:
            masks = self._joined(masks, count)
        array = checks.numeric_array(name, masks)
        if array.shape != (count, self.branches.n_outputs):
            array = self._reshaped(array, count, name)
        return array.astype(bool)

    def _reshaped(self, array: np.ndarray, count: int, name: str) -> np.ndarray:
        """Accept axes of length 1 anywhere, and an axis for the decisions if those are all of one size."""
        sizes = self.branches.sizes
        accepted: list[tuple[int, ...]] = [(count, self.n_actions)]
        if len(set(sizes)) == 1:
            accepted.append((count, len(sizes), sizes[0]))
        if _squeezed(array.shape) not in map(_squeezed, accepted):
            raise ValueError(
                f"{name} must have an entry for each of {self.n_actions} actions: for {count} env(s), "
                f"got shape {array.shape}"
            )
        return array.reshape(count, self.n_actions)

    def _joined(self, masks: ArrayLike, count: int) -> ArrayLike:
        """Lay the masks of several decisions side by side, if each decision has come with one of its own.

        Gymnasium gives those in a tuple. A ``VecEnv`` gives a list with an item for each env, which may be such a
        tuple. Anything else is returned as it is.
        """
        if not isinstance(masks, (list, tuple)):
            return masks
        sizes = self.branches.sizes
        with contextlib.suppress(ValueError):  # a ragged part has no shape
            shapes = [np.shape(part) for part in masks]
            if count == 1 and shapes == [(size,) for size in sizes]:
                return np.concatenate(masks)
            if isinstance(masks, tuple) and shapes == [(count, size) for size in sizes]:
                return np.concatenate(masks, axis=1)
        if len(masks) == count:
            return [np.ravel(self._joined(of_one_env, 1)) for of_one_env in masks]
        return masks

    # Masks in Dict observations

    def in_raw(self, obs: DictObservation, count: int) -> np.ndarray:
        """Return the masks in observations that have not been normalised."""
        return self._newest(checks.numeric_array(KEY, obs[KEY]) > 0.5, count)

    def in_normalized(self, obs: DictObservation, count: int, normalizer: VecNormalize) -> np.ndarray:
        """Return the masks in observations that ``normalizer`` has scaled.

        To undo the scaling would not do, since clipping moves a rare 0 most of the way to 1.
        """
        values = checks.numeric_array(KEY, obs[KEY])
        assert isinstance(normalizer.obs_rms, dict)
        moments = normalizer.obs_rms[KEY]
        # A mean of zeros and ones lies between them, so the sign tells which it was, even if the statistics lag.
        if np.all((moments.mean >= 0) & (moments.mean < 1)):
            return self._newest(values > 0, count)
        scaled_zero = normalizer._normalize_obs(np.zeros_like(moments.mean), moments)
        scaled_one = normalizer._normalize_obs(np.ones_like(moments.mean), moments)
        if np.any(scaled_zero == scaled_one):
            raise unreadable_error("VecNormalize's statistics map 0 and 1 to the same number")
        return self._newest(values > (scaled_zero + scaled_one) / 2, count)

    def _newest(self, masks: np.ndarray, count: int) -> np.ndarray:
        """Return the newest mask of each stack, or the masks themselves if they are not stacked."""
        is_stacked = self.depth > 1 and masks.size == count * self.depth * self.n_actions
        if is_stacked:
            is_stacked_by_columns = self.depth != self.n_actions and masks.shape[-2:] == (self.n_actions, self.depth)
            if is_stacked_by_columns:
                masks = masks[..., -1]
            else:
                by_rows = masks.reshape(count, self.depth, self.n_actions)
                masks = by_rows[:, -1]
        return self.checked(masks, count, _IN_OBSERVATION)

    # Masks in the buffer

    def of_stored_steps(self, next_obs: object, count: int) -> np.ndarray:
        """Return the next masks for steps that come without any: those in ``next_obs``, or else all actions.

        This is the default of the buffer's extra ``next_action_mask``.
        """
        if is_in(next_obs):
            return self.allow_all_if_empty(self.in_raw(next_obs, count))
        return np.ones((count, self.n_actions), bool)

    def unknown(self, next_obs: object, count: int) -> np.ndarray:
        """Return masks that allow nothing, which stands for "not known".

        This is the default of the buffer's extra ``current_action_mask``.
        """
        return np.zeros((count, self.n_actions), bool)

    def of_own_states(self, store: Store, indices: np.ndarray) -> np.ndarray:
        """Return the masks under which stored steps' actions were chosen. Those that are not stored are derived."""
        with store.locating(indices) as steps:
            if CURRENT in store.extras:
                masks = steps.column(_column_of(store, CURRENT)) != 0
            else:
                masks = self.unknown(None, len(indices))
            is_known = masks.any(axis=1, keepdims=True)
            if not is_known.all():
                masks = np.where(is_known, masks, self._derived(store, steps))
        return self.allow_all_if_empty(masks)

    def _derived(self, store: Store, steps: Transitions) -> np.ndarray:
        """Return the mask in each step's observation, or else the one that the step before it led to."""
        keys = store.layout.keys or ()
        if KEY in keys:
            return self.in_raw({KEY: steps.observation(keys.index(KEY), False)}, len(steps))
        pairs, _ = steps.histories(2, False)  # each step, with the step before it in front
        return pairs.column(_column_of(store, NEXT))[:, 0] != 0


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _column_of(store: Store, extra: str) -> int:
    return 1 + list(store.extras).index(extra)  # column 0 is the action
