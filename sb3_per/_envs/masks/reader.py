"""Follows a ``VecEnv`` from step to step, and reads its masks from wherever it gives them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_per._buffers.stacking import layers_of, stack_depth
from sb3_per._datasets.masks import KEY
from sb3_per._envs.last_masks import LAST_MASK, report_last_masks
from sb3_per._envs.masks.formats import MaskFormat, is_in, scales_masks
from sb3_per._networks.branches import branches_of

_METHOD = "action_masks"
# What error messages call the masks of each source.
_FROM_METHOD = f"{_METHOD}()"
_FROM_INFO = f"info[{KEY!r}]"

_Info = Mapping[str, Any]


def _method_of(env: VecEnv) -> Callable[[], ArrayLike] | None:
    """Return the outermost ``action_masks``: a ``VecEnvWrapper``'s, the ``VecEnv``'s own, or that of the envs in it."""
    for layer in layers_of(env):
        if _METHOD in vars(layer) or hasattr(type(layer), _METHOD):
            return getattr(layer, _METHOD)
    with contextlib.suppress(AttributeError, NotImplementedError):  # a third-party VecEnv need not answer
        if env.has_attr(_METHOD):
            return functools.partial(env.env_method, _METHOD)
    return None


class MaskReader:
    """Reads an env's masks as ``(n_envs, n_actions)`` booleans, once after each reset and each step.

    If the env has several sources of masks, its method comes first, then its observations, and then its infos.
    """

    current: np.ndarray  # the masks of the observations that the env gave last
    _step: int | None = None  # the model's num_timesteps when they were read

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self._base = layers_of(env)[-1]
        self._format = MaskFormat(branches_of(env.action_space), stack_depth(env))
        self._normalizer = unwrap_vec_normalize(env)
        self._method = _method_of(env)
        self._is_observed = isinstance(env.observation_space, spaces.Dict) and KEY in env.observation_space.spaces
        # SuperSuit merges a reset's info into that of the step before, and shows an empty mask to a player who waits.
        self._is_supersuit = type(self._base).__module__.partition(".")[0] == "supersuit"

    @property
    def _asks_each_env(self) -> bool:
        """Whether the masks come from a method of the single envs, and not from one of a ``VecEnv``."""
        return isinstance(self._method, functools.partial)

    # Before training

    def check_early(self) -> None:
        """Raise for masks of the wrong shape, as far as that shows before the env's first reset."""
        if self._method is None:
            space = self.env.observation_space
            if isinstance(space, spaces.Dict) and self._is_observed:
                shape = space[KEY].shape or ()
                self._format.in_raw({KEY: np.zeros((1, *shape))}, 1)
        elif isinstance(self._base, DummyVecEnv):  # a worker's process would die of an exception
            try:
                masks = np.asarray(self._method(), bool)
            except Exception:  # the method may need a reset first
                return
            if masks.ndim > 1:
                self._format.checked(masks, self.env.num_envs, _FROM_METHOD)

    def ask_for_last_masks(self) -> None:
        """Make the envs report the mask of an episode's last state, from which a timeout bootstraps."""
        if self._asks_each_env:
            report_last_masks(self._base)

    # For training, which keeps the masks in ``current``

    def is_at(self, env: VecEnv | None, step: int) -> bool:
        """Return whether ``current`` was read from this env, when the model had counted so many steps."""
        return self.env is env and self._step == step

    def set_current(self, masks: np.ndarray, step: int) -> None:
        self.current = masks
        self._step = step

    def after_reset(self, obs: object, step: int) -> None:
        """Set ``current`` after a reset of the env."""
        self.set_current(self.read_after_reset(obs), step)

    def after_step(self, obs: object, dones: np.ndarray, infos: Sequence[_Info], step: int) -> np.ndarray:
        """Set ``current`` after a step of the env, and return the masks of the states that the step led to.

        The two differ where an episode has ended, since ``current`` is then for the start of the next episode.
        """
        before = self.current
        self.set_current(self.read_after_step(obs, dones, infos), step)
        reached = self.current.copy()
        for env in np.asarray(dones).nonzero()[0].tolist():
            reached[env] = self._last_of_episode(infos[env], before[env])
        return reached

    # Reading

    def read_after_reset(self, obs: object) -> np.ndarray:
        """Return the masks of the observations that a reset has just given."""
        return self._read(obs, self._base.reset_infos)

    def read_after_step(self, obs: object, dones: np.ndarray, infos: Sequence[_Info]) -> np.ndarray:
        """Return the masks of the observations that a step has just given."""
        if np.count_nonzero(dones) and not self._is_supersuit:
            # An env whose episode has ended has been reset, so its new mask is in the info of that reset.
            reset_infos = self._base.reset_infos
            infos = [reset_infos[env] if dones[env] else info for env, info in enumerate(infos)]
        return self._read(obs, infos)

    def _read(self, obs: object, infos: Sequence[_Info]) -> np.ndarray:
        count = self.env.num_envs
        if self._method is not None:
            masks = self._format.checked(self._method(), count, _FROM_METHOD)
        elif self._is_observed:
            raw_obs = self._normalizer.old_obs if scales_masks(self._normalizer) else obs
            assert is_in(raw_obs)
            masks = self._format.in_raw(raw_obs, count)
        else:
            masks = self._format.checked(_masks_in(infos), count, _FROM_INFO)
        if self._is_supersuit:
            return self._format.allow_all_if_empty(masks)
        self._format.check_allows_some(masks)
        return masks

    def _last_of_episode(self, info: _Info, mask_before: np.ndarray) -> np.ndarray:
        """Return the mask of the state in which one env's episode has ended."""
        last_obs = info.get("terminal_observation") if self._is_observed else None
        if LAST_MASK in info and self._asks_each_env:
            mask = self._format.checked(info[LAST_MASK], 1, _FROM_METHOD)
        elif last_obs is not None and scales_masks(self._normalizer):  # it keeps no raw copy of this observation
            mask = self._format.in_normalized(last_obs, 1, self._normalizer)
        elif last_obs is None and KEY in info and not self._is_supersuit:
            mask = self._format.checked(info[KEY], 1, _FROM_INFO)
        elif last_obs is None and info.get("TimeLimit.truncated"):
            # Only a VecEnv knew the mask, and has moved on. The actions of the mask before are at least trained.
            return mask_before
        else:
            return self._format.of_stored_steps(last_obs, 1)
        return self._format.allow_all_if_empty(mask)


def _masks_in(infos: Sequence[_Info]) -> list[np.ndarray]:
    masks = [info[KEY] for info in infos if KEY in info]
    if len(masks) < len(infos):
        raise ValueError(
            f"action_masking=True needs a mask: give the env a method {_FROM_METHOD}, a Dict observation with the key "
            f"{KEY!r}, or {_FROM_INFO} from both reset() and step()"
        )
    return masks
