"""Keeps a model's weights together with the ``VecNormalize`` statistics that they depend on.

A model's *statistics* are one of three things:

- a pickled ``VecNormalize``, if the model has learned under one;
- ``NOT_NORMALIZED``, if it has learned without one;
- None, if any will do: the model has learned nothing yet, or its file does not say how it has learned.
"""

from __future__ import annotations

import contextlib
import io
import json
import pickle
import weakref
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.save_util import json_to_data, open_path
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize

from sb3_per._store.layout import subspaces

NOT_NORMALIZED = b""

# These two are attributes of a model, so that its file keeps them.
STATISTICS = "_sb3_per_statistics"
_UNKNOWN_UPDATES = "_sb3_per_unknown_updates"  # how many gradient steps it had taken in a way that its file did not say

_COPIED_ATTRIBUTES = ("ret_rms", "obs_rms", "norm_obs", "norm_obs_keys", "clip_obs", "epsilon")
_ADDED_NORMALIZERS: weakref.WeakSet[VecEnv] = weakref.WeakSet()  # those that we have put around a bare env


# What a normalizer has


def has_statistics(normalizer: VecNormalize) -> bool:
    """Return whether a normalizer has seen a step. A reset does not count: one observation is too few to go by."""
    return normalizer.ret_rms.count >= 1


def has_own_statistics(env: VecEnv) -> bool:
    """Return whether an env has a normalizer that has seen a step."""
    normalizer = unwrap_vec_normalize(env)
    return normalizer is not None and has_statistics(normalizer)


def observation_moments(normalizer: VecNormalize) -> dict[Any, RunningMeanStd]:
    """Return a normalizer's moments by the observation's key, which is None for an observation that is no Dict."""
    moments = getattr(normalizer, "obs_rms", {})  # one that was made with norm_obs=False has none
    return moments if isinstance(moments, dict) else {None: moments}


def copy_statistics(source: VecNormalize, target: VecNormalize) -> None:
    """Give ``target`` the moments of ``source``, and its settings for scaling observations."""
    for name in _COPIED_ATTRIBUTES:
        if name in vars(source):
            vars(target)[name] = vars(source)[name]


# What a model has learned under


def statistics_of(model: BaseAlgorithm) -> bytes | None:
    """Return the statistics that a model's weights depend on."""
    if model.env is None:
        return vars(model).get(STATISTICS)
    normalizer = model.get_vec_normalize_env()
    if normalizer is None:
        has_learned_without = model._n_updates > vars(model).get(_UNKNOWN_UPDATES, 0)
        return NOT_NORMALIZED if has_learned_without else None
    if has_statistics(normalizer) or model._n_updates > 0:
        return cloudpickle.dumps(normalizer)
    return None


def note_unknown(model: BaseAlgorithm) -> None:
    """Note that a loaded model's file does not say whether the model has learned under a normalizer."""
    vars(model)[_UNKNOWN_UPDATES] = model._n_updates


def statistics_in(path: str | Path | io.BufferedIOBase) -> bytes | None:
    """Return the statistics in a saved model. A file that is no model gives None, and is left to SB3's ``load``."""
    file = open_path(path, "r", suffix="zip")
    start = file.tell()
    try:
        with contextlib.suppress(zipfile.BadZipFile, KeyError, ValueError), zipfile.ZipFile(file) as archive:
            return saved_attribute(json.loads(archive.read("data")), STATISTICS)
        return None
    finally:
        if file is path:  # the caller's own file, which SB3 reads next
            file.seek(start)
        else:
            file.close()


def saved_attribute(data: Mapping[str, Any], name: str) -> Any:
    """Return one attribute from the ``data`` of a saved model, or None, without unpickling the others."""
    only_that = json.dumps({name: data.get(name)})
    return json_to_data(only_that).get(name)


# Giving an env a model's statistics


def with_statistics(env: VecEnv, statistics: bytes | None) -> VecEnv:
    """Return the env with a model's statistics, so that its observations mean to the model what they did.

    An env without a normalizer is wrapped in the saved one. A normalizer that has seen steps keeps its own statistics.
    """
    if statistics is None:
        return env
    saved: VecNormalize | None = None if statistics == NOT_NORMALIZED else pickle.loads(statistics)
    given = unwrap_vec_normalize(env)
    if given is None:
        return env if saved is None else _wrapped(env, saved)
    if isinstance(given.venv, VecNormalize) and given.venv in _ADDED_NORMALIZERS:
        # The user has wrapped model.get_env(), as SB3's manual does, which would normalise twice.
        given.venv = given.venv.venv
    if saved is not None and not has_statistics(given):
        copy_statistics(saved, given)
        return env
    has_learned_from_raw = saved is None or not saved.norm_obs
    if has_learned_from_raw and given.norm_obs:
        raise ValueError(
            "this model has learned from observations that were not normalised, so a VecNormalize would change "
            "what they mean to it: leave that wrapper out, pass it norm_obs=False, or train a new model"
        )
    return env


def _wrapped(env: VecEnv, normalizer: VecNormalize) -> VecEnv:
    """Put a saved normalizer around an env."""
    candidates = [env]
    if isinstance(env, VecTransposeImage):  # SB3 has added that itself, and adds it again outside the normalizer
        candidates.append(env.venv)
    for candidate in candidates:
        if fits_around(normalizer, candidate):
            normalizer.set_venv(candidate)
            _ADDED_NORMALIZERS.add(normalizer)
            return normalizer
    raise ValueError(
        f"this model has learned under a VecNormalize of {normalizer.observation_space}, which cannot go around an "
        f"env of {env.observation_space}. Wrap the env as in training, with a new VecNormalize in its place, "
        "which then gets the statistics"
    )


def fits_around(normalizer: VecNormalize, env: VecEnv) -> bool:
    """Return whether the env's observations have the shapes that a saved normalizer saw."""
    return _shapes_of(normalizer.observation_space) == _shapes_of(env.observation_space)


def _shapes_of(space: spaces.Space) -> dict[Any, tuple[int, ...] | None]:
    return {key: part.shape for key, part in subspaces(space).items()}
