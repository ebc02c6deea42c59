"""Saves and restores a ``VecEnv`` whose envs are ``Resumable``: their journals, and the state of its wrappers."""

from __future__ import annotations

import contextlib
import copy
import re
from typing import Any, NamedTuple, TypedDict

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_per._buffers.stacking import layers_of
from sb3_per._checkpoints.resuming.mirror import add_mirror, mirror_of
from sb3_per._envs.resumable import Journal, Resumable
from sb3_per._util.warn import warn

_IS_FOLLOWED = "_sb3_per_is_followed"  # an attribute of the innermost VecEnv
_NORMALIZER_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma")
# The attributes in which SB3's wrappers keep their state.
_STATEFUL_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    VecNormalize: ("obs_rms", "ret_rms", "returns", "old_obs", "old_reward", *_NORMALIZER_SETTINGS),
    VecFrameStack: ("stacked_obs",),
    VecMonitor: ("episode_returns", "episode_lengths", "episode_count"),
}


class InexactError(Exception):
    """The envs cannot go on from where they were. The text gives the reason, as the end of a sentence."""


class SavedEnv(TypedDict):
    journals: list[dict[str, Any]]  # the fields of each env's Journal
    wrappers: list[tuple[str, dict[str, Any]]]  # the class and the attributes of each that has state, outermost first
    next_reset: tuple[list[int | None], list[dict[str, Any]]]  # the seeds and options that the VecEnv holds for it


# Following an env


def follow(env: VecEnv) -> bool:
    """Make sure that the env's state can be saved from now on, even if its workers die. Return whether it can."""
    base = layers_of(env)[-1]
    if _IS_FOLLOWED not in vars(base):  # only the first call asks the workers
        vars(base)[_IS_FOLLOWED] = _start_following(base)
    return vars(base)[_IS_FOLLOWED]


def _start_following(base: VecEnv) -> bool:
    outer_wrappers = _wrappers_outside_resumable(base)
    if outer_wrappers is None:
        return False
    for names in outer_wrappers:
        # A replay passes these wrappers by. Only the state of one outermost Monitor can be made up for.
        has_monitor = bool(names) and "Monitor" in names[0]
        others = names[1:] if has_monitor else names
        if others:
            warn(
                f"Resumable must be the outermost wrapper, but {others[0]} is outside it, "
                "so a resume will not be exact."
            )
            return False
    if not isinstance(base, DummyVecEnv):
        add_mirror(base)
    return True


def _wrappers_outside_resumable(base: VecEnv) -> list[list[str]] | None:
    """Return for each env the names of the wrappers outside its ``Resumable``, or None unless each env has one."""
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError):  # a third-party VecEnv need not answer
        if all(base.env_is_wrapped(Resumable)):
            # An env in another process can only describe itself, as in "<Monitor<Resumable<CartPoleEnv>>>".
            wholes = base.env_method("__str__")
            inner_parts = base.env_method("_describe_resumable")
            outer_parts = [whole.partition(inner)[0] for whole, inner in zip(wholes, inner_parts, strict=True)]
            return [re.findall(r"\w+", outer) for outer in outer_parts]
    return None


def is_waiting_for_workers(env: VecEnv) -> bool:
    """Return whether a followed env has sent a step to its workers, and has had no answer yet."""
    mirror = mirror_of(layers_of(env)[-1])
    return mirror is not None and mirror.is_waiting


# Saving and restoring


class _StatefulWrapper(NamedTuple):
    class_name: str  # that of SB3's class, even for a subclass
    attributes: dict[str, Any]  # the wrapper's own __dict__
    stateful_names: tuple[str, ...]

    def state(self) -> dict[str, Any]:
        return {name: self.attributes[name] for name in self.stateful_names if name in self.attributes}


def _stateful_wrappers(env: VecEnv) -> list[_StatefulWrapper]:
    wrappers = []
    for layer in layers_of(env):
        for wrapper_class, names in _STATEFUL_ATTRIBUTES.items():
            if isinstance(layer, wrapper_class):
                wrappers.append(_StatefulWrapper(wrapper_class.__name__, vars(layer), names))
    return wrappers


def state_of(env: VecEnv) -> SavedEnv:
    """Return the state of an env for which ``follow`` has returned True."""
    base = layers_of(env)[-1]
    mirror = mirror_of(base)
    journals = base.env_method("_give_journal", reports_changes=False) if mirror is None else mirror.journals
    return SavedEnv(
        journals=[vars(journal) for journal in journals],
        wrappers=[(wrapper.class_name, wrapper.state()) for wrapper in _stateful_wrappers(env)],
        next_reset=(base._seeds, base._options),
    )


def restore(env: VecEnv, saved: SavedEnv) -> None:
    """Bring a new env into a saved state, by playing each open episode again.

    :raises InexactError: if that cannot be done. The env then needs a reset.
    """
    base = layers_of(env)[-1]
    journals = [Journal(**fields) for fields in saved["journals"]]
    if env.num_envs != len(journals):
        raise InexactError(f"it has {len(journals)} env(s), and now there are {env.num_envs}")
    outer_wrappers = _wrappers_outside_resumable(base)
    if outer_wrappers is None or not follow(env):
        raise InexactError("the new envs do not have Resumable as their outermost wrapper")
    wrappers = _stateful_wrappers(env)
    saved_classes = [class_name for class_name, _ in saved["wrappers"]]
    if [wrapper.class_name for wrapper in wrappers] != saved_classes:
        raise InexactError(f"the new VecEnv's wrappers differ from its own, which are {saved_classes}")
    if any(journal.calls is None for journal in journals):
        raise InexactError("an episode is longer than Resumable's max_steps")

    base.reset_infos = [
        _replay(base, number, journal, has_monitor=bool(outer_wrappers[number]))
        for number, journal in enumerate(journals)
    ]
    base._seeds, base._options = saved["next_reset"]
    mirror = mirror_of(base)
    if mirror is not None:
        mirror.journals = copy.deepcopy(journals)
    for wrapper, (_, state) in zip(wrappers, saved["wrappers"], strict=True):
        wrapper.attributes.update(state)


def _replay(base: VecEnv, number: int, journal: Journal, has_monitor: bool) -> dict[str, Any]:
    """Play a journal again in the env with this number, and return the info of its last reset."""
    (replayed,) = base.env_method("_replay_journal", journal, indices=[number])
    if isinstance(replayed, str):
        raise InexactError(f"env {number} {replayed}")
    if has_monitor and journal.calls:  # a Monitor outside Resumable has seen nothing of the replay
        base.set_attr("rewards", replayed.rewards, [number])
        base.set_attr("needs_reset", False, [number])
    return replayed.reset_info
