"""The spec that a dataset records, from which Minari's ``recover_environment()`` builds the env again."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import warnings
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_per._datasets.from_minari import transposed_keys
from sb3_per._store.store import Store
from sb3_per._util import credentials
from sb3_per._util.warn import warn


class _AsksForPickle(type):
    def __instancecheck__(cls, env: Any) -> bool:
        try:
            pickle.dumps(env.spec)
        except Exception:
            return True
        return False


class _HasUnpicklableSpec(metaclass=_AsksForPickle):
    """A worker dies if it cannot pickle an answer, and ``env_is_wrapped`` is the one way to ask it beforehand."""


def spec_of(env: gym.Env | VecEnv) -> EnvSpec | None:
    if not isinstance(env, VecEnv):
        return env.spec
    if isinstance(env.unwrapped, SubprocVecEnv) and env.env_is_wrapped(_HasUnpicklableSpec, [0])[0]:  # type: ignore[arg-type]
        warn("The dataset records no env, since its spec cannot leave its process. Pass one such env, or its id.")
        return None
    with contextlib.suppress(Exception):  # a third-party VecEnv need not answer
        if isinstance(spec := env.get_attr("spec", [0])[0], EnvSpec):
            return spec
    return None


def fits(env: gym.Env | VecEnv, store: Store) -> bool:
    try:
        transposed_keys(env.observation_space, env.action_space, store)
    except ValueError:
        return False
    return True


def without_secrets(spec: EnvSpec) -> EnvSpec:
    """A dataset is made to be shared, so it gets no keyword that is named like a key or a password."""
    kwargs = credentials.hidden(spec.kwargs)
    wrappers = [dataclasses.replace(one, kwargs=credentials.hidden(one.kwargs)) for one in spec.additional_wrappers]
    if names := credentials.hidden_names([kwargs, *(one.kwargs for one in wrappers)]):
        warn(
            f"The dataset leaves out {', '.join(names)}, which may be secret. recover_environment() takes the env's "
            "keywords, so give any that it needs there."
        )
    wrappers = [dataclasses.replace(one, kwargs=credentials.without_hidden(one.kwargs)) for one in wrappers]
    return dataclasses.replace(spec, kwargs=credentials.without_hidden(kwargs), additional_wrappers=tuple(wrappers))


def recoverable(spec: EnvSpec, store: Store) -> EnvSpec | None:
    """``spec`` with as many of its wrappers as Gymnasium can build again from JSON. Only a trial shows which."""
    # The trial gets the secrets as the dataset's reader would give them.
    secrets = {name: value for name, value in spec.kwargs.items() if credentials.has_secrets({name: value})}
    spec = without_secrets(spec)
    wrappers = _wrappers_of(spec)
    kept = None
    failure = ""
    known = next((place for place, wrapper in enumerate(wrappers) if wrapper.kwargs is None), len(wrappers))
    for count in dict.fromkeys([len(wrappers), *range(known, -1, -1)]):
        try:
            trial = _through_json(spec, wrappers[:count])
            kept = kept or trial
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                with contextlib.closing(gym.make(trial, **secrets)) as made:
                    missing = [wrapper.name for wrapper in wrappers[len(_wrappers_of(made.spec or trial)) :]]
        except Exception as error:
            failure = credentials.hidden_in_text(str(error))
            continue
        if missing or not fits(made, store):
            warn(
                f"recover_environment() will give {spec.id} without {', '.join(missing) or 'its VecEnv wrappers'}, "
                "which a dataset cannot record. Wrap the recovered env as the one that was played."
            )
        return trial
    warn(f"recover_environment() will fail for this dataset, since {spec.id} cannot be built from JSON: {failure}")
    return kept


def _wrappers_of(spec: EnvSpec) -> list[WrapperSpec]:
    """Without SB3's ``Monitor``, which cannot be recorded, and changes no step."""
    return [one for one in spec.additional_wrappers if one.entry_point != "stable_baselines3.common.monitor:Monitor"]


def _through_json(spec: EnvSpec, wrappers: list[WrapperSpec]) -> EnvSpec:
    def named(entry_point: Any) -> Any:
        return f"{entry_point.__module__}:{entry_point.__qualname__}" if callable(entry_point) else entry_point

    points = {name: named(getattr(spec, name)) for name in ("entry_point", "vector_entry_point")}
    return EnvSpec.from_json(dataclasses.replace(spec, additional_wrappers=tuple(wrappers), **points).to_json())
