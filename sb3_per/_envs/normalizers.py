"""Keeps a model's weights together with the ``VecNormalize`` statistics that they depend on."""

from __future__ import annotations

import contextlib
import json
import pickle
import weakref
import zipfile
from typing import Any, cast

import cloudpickle
from gymnasium import spaces
from stable_baselines3.common.save_util import json_to_data, open_path
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize

from sb3_per._store.layout import subspaces

# A model's attribute, so that its file keeps it: a pickled VecNormalize, or no bytes if the model has learned without.
STATISTICS = "_sb3_per_statistics"
# Another, for a model whose file did not say: how many gradient steps it had taken by then.
_UNKNOWN_UPDATES = "_sb3_per_unknown_updates"
_COPIED = ("ret_rms", "obs_rms", "norm_obs", "norm_obs_keys", "clip_obs", "epsilon")
_ADDED: weakref.WeakSet[VecEnv] = weakref.WeakSet()  # the normalizers that we have put around a bare env


def has_statistics(normalizer: VecNormalize) -> bool:
    """A reset alone gives it none of returns, and one observation is none to go by."""
    return normalizer.ret_rms.count >= 1


def statistics_of(model: Any) -> bytes | None:
    """None if any will do: the model has learned nothing yet, or its file does not say."""
    if model.env is None:
        return vars(model).get(STATISTICS)
    normalizer = model.get_vec_normalize_env()
    if normalizer is None:
        return b"" if model._n_updates > vars(model).get(_UNKNOWN_UPDATES, 0) else None
    return cloudpickle.dumps(normalizer) if has_statistics(normalizer) or model._n_updates else None


def note_unknown(model: Any) -> None:
    """For a model from a file that does not say how it has learned."""
    vars(model)[_UNKNOWN_UPDATES] = model._n_updates


def saved_attribute(data: dict[str, Any], name: str) -> Any:
    """One entry of a saved model's data, or None. No other is unpickled."""
    return json_to_data(json.dumps({name: data.get(name)})).get(name)


def statistics_in(path: Any) -> bytes | None:
    """Those of a saved model. SB3's ``load`` says what is wrong with a file that has none."""
    file: Any = open_path(path, "r", suffix="zip")
    start = file.tell()
    try:
        with contextlib.suppress(zipfile.BadZipFile, KeyError, ValueError), zipfile.ZipFile(file) as archive:
            return saved_attribute(json.loads(archive.read("data")), STATISTICS)
        return None
    finally:
        if file is path:
            file.seek(start)
        else:
            file.close()


def has_own_statistics(env: VecEnv) -> bool:
    normalizer = unwrap_vec_normalize(env)
    return normalizer is not None and has_statistics(normalizer)


def copy_statistics(source: VecNormalize, target: VecNormalize) -> None:
    """With the settings that say how observations are scaled by them."""
    vars(target).update({name: value for name, value in vars(source).items() if name in _COPIED})


def with_statistics(env: VecEnv, statistics: bytes | None) -> VecEnv:
    """An env whose observations mean to the model what they did. One with statistics of its own keeps them."""
    if statistics is None:
        return env
    given = unwrap_vec_normalize(env)
    saved = pickle.loads(statistics) if statistics else None
    if given is None:
        return env if saved is None else _wrapped(env, saved)
    if given.venv in _ADDED:  # the user has wrapped model.get_env() in SB3's way, which would normalise twice
        given.venv = cast(VecNormalize, given.venv).venv
    if saved is not None and not has_statistics(given):
        copy_statistics(saved, given)
    elif given.norm_obs and (saved is None or not saved.norm_obs):
        raise ValueError(
            "this model has learned from observations that were not normalised, so a VecNormalize would change "
            "what they mean to it: leave that wrapper out, pass it norm_obs=False, or train a new model"
        )
    return env


def _wrapped(env: VecEnv, normalizer: VecNormalize) -> VecEnv:
    """SB3 adds a ``VecTransposeImage`` itself, and does so again if the normalizer belongs inside that."""
    candidates = [env, env.venv] if isinstance(env, VecTransposeImage) else [env]
    for candidate in candidates:
        if fits_around(normalizer, candidate):
            normalizer.set_venv(candidate)
            _ADDED.add(normalizer)
            return normalizer
    raise ValueError(
        f"this model has learned under a VecNormalize of {normalizer.observation_space}, which cannot go around an "
        f"env of {env.observation_space}. Wrap the env as in training, with a new VecNormalize in its place, "
        "which then gets the statistics"
    )


def fits_around(normalizer: VecNormalize, env: VecEnv) -> bool:
    """Whether the env's observations have the shape that a saved normalizer saw."""
    return _shapes_of(normalizer.observation_space) == _shapes_of(env.observation_space)


def _shapes_of(space: spaces.Space) -> dict[Any, Any]:
    return {key: part.shape for key, part in subspaces(space).items()}
