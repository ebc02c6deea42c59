"""Which actions an env allows, wherever it says so."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_per._buffers.stacking import layers_of, stack_depth
from sb3_per._datasets.masks import CURRENT as CURRENT, KEY, NEXT as NEXT
from sb3_per._envs.last_masks import LAST_MASK, report_last_masks
from sb3_per._networks.branches import Branches, branches_of
from sb3_per._store.store import Store
from sb3_per._util import checks

_METHOD = "action_masks"
_IN_OBSERVATION = f"the observation's {KEY!r}"


def is_in(obs: Any) -> bool:
    return isinstance(obs, Mapping) and KEY in obs


def _scales_masks(normalizer: VecNormalize | None) -> bool:
    return normalizer is not None and normalizer.norm_obs and KEY in (normalizer.norm_obs_keys or ())


class MaskFormat(NamedTuple):
    """Reads masks as ``(count, n_actions)`` booleans. Those in observations may be stacked ``depth`` deep."""

    branches: Branches
    depth: int

    @classmethod
    def of(cls, model: Any) -> MaskFormat:
        return cls(model._branches, model._stack_depth)

    @property
    def n_actions(self) -> int:
        return self.branches.n_outputs

    def or_all(self, masks: np.ndarray) -> np.ndarray:
        """A decision for which nothing is allowed is allowed all."""
        return masks | np.repeat(self.branches.count_allowed(masks) == 0, self.branches.sizes, axis=1)

    def check_allows_some(self, masks: np.ndarray) -> np.ndarray:
        if not (counts := self.branches.count_allowed(masks)).all():
            env, decision = np.argwhere(counts == 0)[0]
            which = f" for decision {decision}" if self.branches.count > 1 else ""
            raise ValueError(
                f"the action mask of env {env} allows nothing{which}, though its episode goes on: "
                "end the episode there, or allow an action that passes"
            )
        return masks

    def checked(self, masks: Any, count: int, name: str) -> np.ndarray:
        array = checks.numeric_array(name, self._joined(masks, count))
        shapes: list[tuple[int, ...]] = [(count, self.n_actions)]
        if len(set(self.branches.sizes)) == 1:
            shapes.append((count, self.branches.count, self.branches.sizes[0]))
        if not any(array.squeeze().shape == tuple(length for length in shape if length != 1) for shape in shapes):
            raise ValueError(
                f"{name} must have an entry for each of {self.n_actions} actions: for {count} env(s), "
                f"got shape {array.shape}"
            )
        return array.reshape(count, self.n_actions) != 0

    def _joined(self, masks: Any, count: int) -> Any:
        """Gymnasium gives each decision a mask of its own, in a tuple. A ``VecEnv`` gives a list with each env's."""
        sizes = self.branches.sizes
        if len(sizes) == 1 or not isinstance(masks, (list, tuple)):
            return masks
        with contextlib.suppress(ValueError):  # a ragged part has no shape
            shapes = [np.shape(part) for part in masks]
            if count == 1 and shapes == [(size,) for size in sizes]:
                return np.concatenate(masks)
            if isinstance(masks, tuple) and shapes == [(count, size) for size in sizes]:
                return np.concatenate(masks, axis=1)
        return [np.ravel(self._joined(one, 1)) for one in masks] if len(masks) == count else masks

    def in_raw(self, obs: Mapping[str, Any], count: int) -> np.ndarray:
        return self._newest(checks.numeric_array(KEY, obs[KEY]) > 0.5, count)

    def in_normalized(self, obs: Mapping[str, Any], count: int, normalizer: Any) -> np.ndarray:
        """Undoing the scaling would not do, since clipping moves a rare 0 most of the way to 1."""
        values, moments = checks.numeric_array(KEY, obs[KEY]), normalizer.obs_rms[KEY]
        # The mean of zeros and ones lies between them, so the sign tells which it was, even if the statistics lag.
        if not ((moments.mean >= 0) & (moments.mean < 1)).all():
            zero, one = (normalizer._normalize_obs(np.full_like(moments.mean, raw), moments) for raw in (0, 1))
            if (zero == one).any():
                raise _unreadable("VecNormalize's statistics map 0 and 1 to the same number")
            values = values - (zero + one) / 2
        return self._newest(values > 0, count)

    def of_stored_steps(self, next_obs: Any, count: int) -> np.ndarray:
        """For steps that come without masks: those of their observations, or else all actions."""
        return self.or_all(self.in_raw(next_obs, count)) if is_in(next_obs) else np.ones((count, self.n_actions), bool)

    def unknown(self, next_obs: Any, count: int) -> np.ndarray:
        """What is stored for a step that comes without its own state's mask."""
        return np.zeros((count, self.n_actions), bool)

    def of_own_states(self, store: Store, indices: np.ndarray) -> np.ndarray:
        """For each step the mask that is stored, else its observation's, else the one that the step before led to."""
        columns, count = {name: number for number, name in enumerate(store.extras, start=1)}, len(indices)
        with store.locating(indices) as steps:
            masks = steps.column(columns[CURRENT]) != 0 if CURRENT in columns else self.unknown(None, count)
            if not (is_known := masks.any(axis=1, keepdims=True)).all():
                if KEY in (keys := store.layout.keys or ()):
                    derived = self.in_raw({KEY: steps.observation(keys.index(KEY), False)}, count)
                else:
                    derived = steps.histories(2, False)[0].column(columns[NEXT])[:, 0] != 0
                masks = np.where(is_known, masks, derived)
        return self.or_all(masks)

    def _newest(self, masks: np.ndarray, count: int) -> np.ndarray:
        if self.depth > 1 and masks.size == count * self.depth * self.n_actions:
            is_by_columns = self.depth != self.n_actions and masks.shape[-2:] == (self.n_actions, self.depth)
            masks = masks[..., -1] if is_by_columns else masks.reshape(count, self.depth, self.n_actions)[:, -1]
        return self.checked(masks, count, _IN_OBSERVATION)


def _unreadable(reason: str) -> ValueError:
    return ValueError(
        f"{_IN_OBSERVATION} cannot be read, since {reason}: pass the env's own as action_masks=, "
        f"or leave {KEY!r} out of VecNormalize's norm_obs_keys"
    )


NO_MASKS = (
    "this model has action_masking=True, so it cannot choose without a mask: pass the env's as "
    "model.predict(obs, action_masks=...), or np.ones(n_actions) to allow every action. To evaluate it, use any "
    "EvalCallback in learn(), or sb3-contrib's evaluate_policy for an env with action_masks()"
)


def _predict_without_masks(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(f"a policy knows no masks, and {NO_MASKS}")


def refuse_predictions(policy: Any) -> None:
    """By the policy or its networks, which would pass the masks by."""
    for part in (policy, policy.q_net, policy.q_net_target):
        vars(part)["predict"] = _predict_without_masks


def for_prediction(model: Any, obs: Any, given: Any, tensors: Any) -> np.ndarray:
    """The masks that were ``given``, or else those in ``obs``, of which the policy has made ``tensors``."""
    form, count = MaskFormat.of(model), len(next(iter(tensors.values())) if isinstance(tensors, dict) else tensors)
    if given is not None:
        return form.check_allows_some(form.checked(given, count, "action_masks"))
    if _scales_masks(normalizer := model.get_vec_normalize_env()):
        return form.check_allows_some(form.in_normalized(obs, count, normalizer))
    values = checks.numeric_array(KEY, obs[KEY])
    if (
        values.dtype.kind == "f"
        and not np.isin(values, (0, 1)).all()
        and not _is_whole(values, model.observation_space)
    ):
        raise _unreadable("it seems normalised, and this model has no VecNormalize")
    return form.check_allows_some(form.in_raw(obs, count))


def _is_whole(values: np.ndarray, space: Any) -> bool:
    low, high = (np.ravel(getattr(space[KEY], name, default)) for name, default in (("low", 0), ("high", 1)))
    return bool((values % 1 == 0).all() and low.min() <= values.min() and values.max() <= high.max())


def _method_of(env: VecEnv) -> Callable[[], Any] | None:
    """The outermost ``action_masks``: a wrapper's, the VecEnv's own, or that of the envs in it."""
    for layer in layers_of(env):
        if _METHOD in vars(layer) or hasattr(type(layer), _METHOD):
            return getattr(layer, _METHOD)
    with contextlib.suppress(AttributeError, NotImplementedError):  # a third-party VecEnv need not answer
        if env.has_attr(_METHOD):
            return functools.partial(env.env_method, _METHOD)
    return None


class MaskReader:
    """Follows an env, and reads each mask once, raw. ``current`` is for the observations that it gave last."""

    current: np.ndarray
    _step: int | None = None

    def __init__(self, env: VecEnv) -> None:
        self.env, self._format = env, MaskFormat(branches_of(env.action_space), stack_depth(env))
        self._method, self._normalizer, self._base = _method_of(env), unwrap_vec_normalize(env), layers_of(env)[-1]
        self._is_observed = isinstance(env.observation_space, spaces.Dict) and KEY in env.observation_space.spaces
        # SuperSuit merges a reset's info into that of the step before, and shows an empty mask to a player who waits.
        self._is_supersuit = type(self._base).__module__.partition(".")[0] == "supersuit"

    def check_early(self) -> None:
        """As far as can be told before the env is reset."""
        if self._method is not None and isinstance(self._base, DummyVecEnv):  # a worker would die of an exception
            answer = None
            with contextlib.suppress(Exception):
                answer = np.asarray(self._method(), bool)
            if answer is not None and answer.ndim > 1:
                self._format.checked(answer, self.env.num_envs, f"{_METHOD}()")
        elif self._is_observed and self._method is None:
            shape = cast(spaces.Dict, self.env.observation_space)[KEY].shape or ()
            self._format.in_raw({KEY: np.zeros((1, *shape))}, 1)

    def ask_for_last_masks(self) -> None:
        """A timeout bootstraps from its last state, so training needs the mask of that too."""
        if isinstance(self._method, functools.partial):  # it is that of the envs themselves
            report_last_masks(self._base)

    def is_at(self, env: VecEnv | None, step: int) -> bool:
        """Whether ``current`` was read from this env when a model had counted so many steps."""
        return self.env is env and self._step == step

    def set_current(self, masks: np.ndarray, step: int) -> None:
        self.current = masks
        self._step = step

    def read_after_reset(self, obs: Any) -> np.ndarray:
        return self._allowing_some(self._read(obs, self._base.reset_infos))

    def read_after_step(self, obs: Any, dones: np.ndarray, infos: Sequence[Any]) -> np.ndarray:
        """Where an episode has ended, the env is already in the next."""
        resets = infos if self._is_supersuit else self._base.reset_infos
        return self._allowing_some(self._read(obs, [resets[i] if dones[i] else infos[i] for i in range(len(infos))]))

    def _allowing_some(self, masks: np.ndarray) -> np.ndarray:
        return self._format.or_all(masks) if self._is_supersuit else self._format.check_allows_some(masks)

    def after_reset(self, obs: Any, step: int) -> None:
        self.set_current(self.read_after_reset(obs), step)

    def after_step(self, obs: Any, dones: np.ndarray, infos: Sequence[Any], step: int) -> np.ndarray:
        """The masks of the states that the steps led to, which at an episode's end is its last."""
        before = self.current
        self.set_current(self.read_after_step(obs, dones, infos), step)
        reached = self.current.copy()
        for i in np.flatnonzero(dones).tolist():
            reached[i] = self._last_of_episode(infos[i], before[i])
        return reached

    def _read(self, obs: Any, infos: Sequence[Mapping[str, Any]]) -> np.ndarray:
        count = self.env.num_envs
        if self._method is not None:
            return self._format.checked(self._method(), count, f"{_METHOD}()")
        if self._is_observed:
            return self._format.in_raw(
                cast(Any, self._normalizer).old_obs if _scales_masks(self._normalizer) else obs, count
            )
        if not all(KEY in info for info in infos):
            raise ValueError(
                f"action_masking=True needs a mask: give the env a method {_METHOD}(), a Dict observation with the key "
                f"{KEY!r}, or info[{KEY!r}] from both reset() and step()"
            )
        return self._format.checked([info[KEY] for info in infos], count, f"info[{KEY!r}]")

    def _last_of_episode(self, info: Mapping[str, Any], mask_before: np.ndarray) -> np.ndarray:
        if LAST_MASK in info and isinstance(self._method, functools.partial):
            return self._format.or_all(self._format.checked(info[LAST_MASK], 1, f"{_METHOD}()"))
        last = info.get("terminal_observation") if self._is_observed else None
        if last is not None and _scales_masks(self._normalizer):  # which has kept no raw copy of this one
            return self._format.or_all(self._format.in_normalized(last, 1, self._normalizer))
        if last is None and KEY in info and not self._is_supersuit:
            return self._format.or_all(self._format.checked(info[KEY], 1, f"info[{KEY!r}]"))
        if last is None and info.get("TimeLimit.truncated"):
            return mask_before  # only a VecEnv knew it. These actions, unlike all others, are known to be played
        return self._format.of_stored_steps(last, 1)
