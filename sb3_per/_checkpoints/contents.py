"""A model and all that goes with it, into a checkpoint's folder and back."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import cloudpickle
import gymnasium as gym
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_per._buffers import saving
from sb3_per._buffers.access import meet
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._buffers.serving import handover
from sb3_per._buffers.state import refill
from sb3_per._checkpoints import folders, generators
from sb3_per._checkpoints.folders import ALGORITHM, BUFFER, MODEL, NORMALIZER, STATE
from sb3_per._checkpoints.state import RunState
from sb3_per._envs.normalizers import copy_statistics, with_statistics
from sb3_per._networks.weights import save_portably
from sb3_per._util import atomic, checks


def write(model: OffPolicyAlgorithm, folder: Path, state: Mapping[str, Any]) -> None:
    buffer = cast(SumTreeReplayBuffer, model.replay_buffer)
    store, run_name = store_of(buffer), RunState(model).name()  # before the model is saved, since its file keeps it
    saving.warn_about_functions(
        store.functions().keys() - handover.functions_in(model.replay_buffer_kwargs, store.blueprint)
    )
    pickles: dict[str, Any] = {ALGORITHM: type(model), STATE: state}
    if (normalizer := model.get_vec_normalize_env()) is not None:
        pickles[NORMALIZER] = normalizer
    folder.mkdir()
    with contextlib.ExitStack() as closing:  # synced together at the end, which the disk does sooner than one by one
        files = {name: closing.enter_context(atomic.synced(folder / name)) for name in (MODEL, BUFFER, *pickles)}
        save_portably(model, files[MODEL])
        store.save(files[BUFFER], saving.label_of(buffer))
        for name, thing in pickles.items():
            cloudpickle.dump(thing, files[name])
        for file in files.values():
            file.flush()
        folders.write_manifest(folder, run_name, {name: folders.fingerprint(folder / name) for name in files})
    atomic.sync_folder(folder)


def load_checkpoint(directory: str | os.PathLike[str], env: gym.Env | VecEnv, device: th.device | str = "auto") -> Any:
    """The model of the newest whole checkpoint, for ``learn(total - model.num_timesteps, reset_num_timesteps=False)``.

    Like any SB3 model file, a checkpoint holds pickles: load only those you trust.

    :param directory: the one given to ``AtomicCheckpointCallback``, or one checkpoint's folder in it
    :param env: a new env. Its ``VecNormalize`` gets the saved statistics; if it needs one and has none, it is wrapped.
    :param device: where the model and its batches go
    :raises FileNotFoundError: only if there is no checkpoint yet
    :raises ValueError: if there are some, but none is whole
    """
    directory = checks.path("directory", directory)
    if not (checkpoints := folders.list_checkpoints(directory)):
        raise FileNotFoundError(f"there is no checkpoint in {str(directory)!r}")
    folder = folders.newest_whole(checkpoints).folder
    try:
        algorithm = pickle.loads((folder / ALGORITHM).read_bytes())
        if (folder / NORMALIZER).exists():
            env = with_statistics(algorithm._wrap_env(env), (folder / NORMALIZER).read_bytes())
        elif isinstance(env, VecEnv) and unwrap_vec_normalize(env) is not None:
            raise ValueError(
                f"the run in {str(directory)!r} had no VecNormalize, which would change what observations and rewards "
                "mean to the model: leave that wrapper out of the env"
            )
        model = algorithm.load(folder / MODEL, env, device)
        restore_run(model, folder)
    except FileNotFoundError as error:
        raise ValueError(f"the checkpoint {str(folder)!r} needs a file that is not there: {error}") from error
    return model


def restore_run(model: OffPolicyAlgorithm, folder: Path) -> None:
    """Give a checkpoint's model the rest of it."""
    _restore_buffer(model, folder / BUFFER)
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and (folder / NORMALIZER).exists():
        copy_statistics(pickle.loads((folder / NORMALIZER).read_bytes()), normalizer)
    run = RunState(model)
    run.note_checkpoint(folder.name)
    generators.move_on(model)
    run.load_state_dict(_state_of(folder))


def _state_of(folder: Path) -> dict[str, Any]:
    return pickle.loads((folder / STATE).read_bytes()) if (folder / STATE).exists() else {}


def notes_of(folder: Path) -> Mapping[str, Any]:
    return _state_of(folder).get("notes", {})


def _restore_buffer(model: OffPolicyAlgorithm, path: Path) -> None:
    """The model has just built an empty buffer, with the arguments and on the device that its own should have."""
    buffer: Any = model.replay_buffer
    with saving.reading(path) as saved:
        changes = {"n_envs": model.n_envs, **handover.functions_in(model.replay_buffer_kwargs, saved.blueprint)}
        directory = model.replay_buffer_kwargs.get("directory")
        if directory is not None:  # that of the model's settings is made if need be, unlike a file's own
            changes["directory"] = directory
        if saved.label.classes[:1] != saving.label_of(buffer).classes[:1]:  # the user had put another in its place
            buffer = saving.blank_buffer(saved, SumTreeReplayBuffer, {}, has_saved_attributes=True)[0]
        refill(buffer, saved, cast(Any, model.replay_buffer).device, changes)
    store_of(buffer).unpickle_infos()
    model.replay_buffer = buffer
    meet(model)
    if buffer.gamma is None:  # in version 0.2.0, a stock model's buffer could lack it
        buffer.gamma = model.gamma
