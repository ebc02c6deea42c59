"""The spec that a dataset records, from which Minari's ``recover_environment()`` builds the env again."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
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
    """Makes ``isinstance`` tell whether an env's spec cannot be pickled."""

    def __instancecheck__(cls, env: Any) -> bool:
        try:
            pickle.dumps(env.spec)
        except Exception:
            return True
        return False


class _HasUnpicklableSpec(metaclass=_AsksForPickle):
    """A stand-in for a wrapper, with which ``env_is_wrapped`` asks a worker whether it could send its spec.

    A worker dies if it cannot pickle an answer, and there is no other way to ask it beforehand.
    """


def spec_of(env: gym.Env | VecEnv) -> EnvSpec | None:
    """Return the spec of an env, or of a VecEnv's first, if it has one that can be fetched."""
    if not isinstance(env, VecEnv):
        return env.spec
    if isinstance(env.unwrapped, SubprocVecEnv) and env.env_is_wrapped(_HasUnpicklableSpec, [0])[0]:  # type: ignore[arg-type]
        warn("The dataset records no env, since its spec cannot leave its process. Pass one such env, or its id.")
        return None
    with contextlib.suppress(Exception):  # A third-party VecEnv need not answer.
        spec = env.get_attr("spec", [0])[0]
        if isinstance(spec, EnvSpec):
            return spec
    return None


def fits(env: gym.Env | VecEnv, store: Store) -> bool:
    """Tell whether an env has the store's spaces, apart from the order of an image's axes."""
    try:
        transposed_keys(env.observation_space, env.action_space, store)
    except ValueError:
        return False
    return True


def without_secrets(spec: EnvSpec) -> EnvSpec:
    """Remove the keywords that are named like keys or passwords, since a dataset is made to be shared."""
    kwargs = credentials.hidden(spec.kwargs)
    wrappers = [dataclasses.replace(one, kwargs=credentials.hidden(one.kwargs)) for one in spec.additional_wrappers]
    names = credentials.hidden_names([kwargs] + [one.kwargs for one in wrappers])
    if names:
        warn(
            f"The dataset leaves out {', '.join(names)}, which may be secret. recover_environment() takes the env's "
            "keywords, so give any that it needs there."
        )
    wrappers = [dataclasses.replace(one, kwargs=credentials.without_hidden(one.kwargs)) for one in wrappers]
    return dataclasses.replace(spec, kwargs=credentials.without_hidden(kwargs), additional_wrappers=tuple(wrappers))


def recoverable(spec: EnvSpec, store: Store) -> EnvSpec | None:
    """Return ``spec`` with as many of its wrappers as Gymnasium can build again from JSON. Trials show which."""
    # The trial gets the secrets as the dataset's reader would give them.
    secrets = {name: value for name, value in spec.kwargs.items() if credentials.has_secrets({name: value})}
    spec = without_secrets(spec)
    wrappers = _wrappers_of(spec)
    fullest = None  # the first spec that JSON can hold
    failure = ""
    for count in _counts_to_try(wrappers):
        try:
            trial = _through_json(spec, wrappers[:count])
            fullest = fullest or trial
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                with contextlib.closing(gym.make(trial, **secrets)) as made:
                    n_built = len(_wrappers_of(made.spec or trial))
        except Exception as error:
            failure = credentials.hidden_in_text(str(error))
            continue
        missing = [wrapper.name for wrapper in wrappers[n_built:]]
        if missing or not fits(made, store):
            warn(
                f"recover_environment() will give {spec.id} without {', '.join(missing) or 'its VecEnv wrappers'}, "
                "which a dataset cannot record. Wrap the recovered env as the one that was played."
            )
        return trial
    warn(f"recover_environment() will fail for this dataset, since {spec.id} cannot be built from JSON: {failure}")
    return fullest


def _counts_to_try(wrappers: list[WrapperSpec]) -> list[int]:
    """List how many wrappers each trial gets: first all, then ever fewer of those that have recorded their keywords."""
    recorded = list(itertools.takewhile(lambda wrapper: wrapper.kwargs is not None, wrappers))
    fewer = [count for count in range(len(recorded), -1, -1) if count < len(wrappers)]
    return [len(wrappers), *fewer]


def _wrappers_of(spec: EnvSpec) -> list[WrapperSpec]:
    """List a spec's wrappers without SB3's ``Monitor``, which cannot be recorded and changes no step."""
    return [one for one in spec.additional_wrappers if one.entry_point != "stable_baselines3.common.monitor:Monitor"]


def _through_json(spec: EnvSpec, wrappers: list[WrapperSpec]) -> EnvSpec:
    """Return the spec with these wrappers, as a dataset's reader would get it."""
    named = dataclasses.replace(
        spec,
        entry_point=_import_path(spec.entry_point),
        vector_entry_point=_import_path(spec.vector_entry_point),
        additional_wrappers=tuple(wrappers),
    )
    return EnvSpec.from_json(named.to_json())


def _import_path(entry_point: Any) -> str | None:
    if callable(entry_point):
        return f"{entry_point.__module__}:{entry_point.__qualname__}"
    return entry_point
