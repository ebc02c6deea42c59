"""The state of a ``VecEnv`` whose envs are ``Resumable``: their journals, and what its wrappers remember."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_per._buffers.stacking import layers_of
from sb3_per._envs.resumable import REPORT, Journal, Resumable
from sb3_per._util.warn import warn

_MIRROR, _IS_FOLLOWED = "_sb3_per_mirror", "_sb3_per_is_followed"  # on the innermost VecEnv
_NORMALIZER_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma")
_REMEMBERED: dict[type, tuple[str, ...]] = {
    VecNormalize: ("obs_rms", "ret_rms", "returns", "old_obs", "old_reward", *_NORMALIZER_SETTINGS),
    VecFrameStack: ("stacked_obs",),
    VecMonitor: ("episode_returns", "episode_lengths", "episode_count"),
}


class InexactError(Exception):
    """Its text says why the envs cannot go on from where they were."""


class _Mirror:
    """A copy of the workers' journals in this process, since the signal that asks for a save may have killed them."""

    def __init__(self, base: VecEnv) -> None:
        self.journals: list[Journal] = base.env_method("_give_journal", True)
        self.is_waiting = False  # for a step, of which this process has seen nothing yet
        self._base, self._step_async, self._step_wait, self._reset = base, base.step_async, base.step_wait, base.reset
        vars(base).update({_MIRROR: self}, step_async=self.step_async, step_wait=self.step_wait, reset=self.reset)

    def step_async(self, actions: Any) -> None:
        self.is_waiting = True
        self._step_async(actions)

    def step_wait(self) -> Any:
        result = self._step_wait()
        self.is_waiting = False
        self._take_reports(result[3])
        self._take_reports(self._base.reset_infos, result[2])  # a worker sends its last reset's info at every step
        return result

    def reset(self) -> Any:
        obs = self._reset()
        self._take_reports(self._base.reset_infos)
        return obs

    def _take_reports(self, infos: Sequence[dict[str, Any]], are_new: Any = None) -> None:
        for env, (journal, info) in enumerate(zip(self.journals, infos, strict=True)):
            if (report := info.pop(REPORT, None)) is not None and (are_new is None or are_new[env]):
                journal.first_seed, journal.n_resets, journal.digest, start, new = report
                journal.calls = None if new is None else journal.calls or []
                if journal.calls is not None:
                    journal.calls[start:] = new


def _outer_wrappers(base: VecEnv) -> list[list[str]] | None:
    """For each env, the names of those outside its ``Resumable``. None unless all have one."""
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError):  # a third-party VecEnv need not answer
        if all(base.env_is_wrapped(Resumable)):
            pairs = zip(base.env_method("__str__"), base.env_method("_describe_resumable"), strict=True)
            return [re.findall(r"\w+", whole.partition(inner)[0]) for whole, inner in pairs]
    return None


def follow(env: VecEnv) -> bool:
    """Whether its state can be saved from now on, with or without living workers."""
    base = layers_of(env)[-1]
    if _IS_FOLLOWED not in vars(base):  # only the first call asks the workers
        vars(base)[_IS_FOLLOWED] = _start_following(base)
    return vars(base)[_IS_FOLLOWED]


def _start_following(base: VecEnv) -> bool:
    if (outer := _outer_wrappers(base)) is None:
        return False
    if others := [name for names in outer for place, name in enumerate(names) if place or "Monitor" not in name]:
        warn(f"Resumable must be the outermost wrapper, but {others[0]} is outside it, so a resume will not be exact.")
        return False
    if not isinstance(base, DummyVecEnv):
        _Mirror(base)
    return True


def is_waiting_for_workers(env: VecEnv) -> bool:
    mirror = vars(layers_of(env)[-1]).get(_MIRROR)
    return mirror is not None and mirror.is_waiting


def _remembering(env: VecEnv) -> list[tuple[Any, type]]:
    return [(layer, cls) for layer in layers_of(env) for cls in _REMEMBERED if isinstance(layer, cls)]


def state_of(env: VecEnv) -> dict[str, Any]:
    """Of one that is followed."""
    base = layers_of(env)[-1]
    journals = vars(base)[_MIRROR].journals if _MIRROR in vars(base) else base.env_method("_give_journal", False)
    wrappers = [
        (cls.__name__, {name: vars(layer)[name] for name in _REMEMBERED[cls] if name in vars(layer)})
        for layer, cls in _remembering(env)
    ]
    return {
        "journals": [vars(one) for one in journals],
        "wrappers": wrappers,
        "next_reset": (base._seeds, base._options),
    }


def restore(env: VecEnv, saved: dict[str, Any]) -> None:
    """If this raises ``InexactError``, the envs need a reset."""
    base, journals = layers_of(env)[-1], [Journal(**one) for one in saved["journals"]]
    if env.num_envs != len(journals):
        raise InexactError(f"it has {len(journals)} env(s), and now there are {env.num_envs}")
    if (outer := _outer_wrappers(base)) is None or not follow(env):
        raise InexactError("the new envs do not have Resumable as their outermost wrapper")
    if [cls.__name__ for _, cls in _remembering(env)] != (names := [name for name, _ in saved["wrappers"]]):
        raise InexactError(f"the new VecEnv's wrappers differ from its own, which are {names}")
    if any(journal.calls is None for journal in journals):
        raise InexactError("an episode is longer than Resumable's max_steps")
    reset_infos = []
    for number, journal in enumerate(journals):
        (replayed,) = base.env_method("_replay_journal", journal, indices=[number])
        if isinstance(replayed, str):
            raise InexactError(f"env {number} {replayed}")
        if outer[number] and journal.calls:  # a Monitor, which the replay has passed by
            base.set_attr("rewards", replayed.rewards, [number])
            base.set_attr("needs_reset", False, [number])
        reset_infos.append(replayed.reset_info)
    if _MIRROR in vars(base):
        vars(base)[_MIRROR].journals = copy.deepcopy(journals)
    base.reset_infos, (base._seeds, base._options) = reset_infos, saved["next_reset"]
    for (layer, _), (_, attributes) in zip(_remembering(env), saved["wrappers"], strict=True):
        vars(layer).update(attributes)
