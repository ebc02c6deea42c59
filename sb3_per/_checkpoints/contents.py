"""Writes a model and all that goes with it into a checkpoint's folder, and reads it back."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_per._buffers import saving
from sb3_per._buffers.access import meet, our_buffer
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._buffers.serving import handover
from sb3_per._buffers.state import refill
from sb3_per._checkpoints import folders, generators
from sb3_per._checkpoints.folders import ALGORITHM, BUFFER, MODEL, NORMALIZER, STATE
from sb3_per._checkpoints.state import RunState, SavedRun
from sb3_per._envs.normalizers import copy_statistics, with_statistics
from sb3_per._networks.weights import save_portably
from sb3_per._util import atomic, checks


def write(model: OffPolicyAlgorithm, folder: Path, state: SavedRun) -> None:
    """Make a checkpoint's folder with all its files. They are on the disk when this returns."""
    buffer = our_buffer(model, "AtomicCheckpointCallback")
    store = store_of(buffer)
    run_name = RunState(model).name()  # before the model is saved, since its file keeps the name
    functions_of_model = handover.functions_in(model.replay_buffer_kwargs, store.blueprint)
    saving.warn_about_functions(store.functions().keys() - functions_of_model.keys())

    to_pickle: dict[str, object] = {ALGORITHM: type(model), STATE: state}
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None:
        to_pickle[NORMALIZER] = normalizer
    names = [MODEL, BUFFER, *to_pickle]

    folder.mkdir()
    with contextlib.ExitStack() as closing:  # the files are synced together, which is quicker than one by one
        files = {name: closing.enter_context(atomic.synced(folder / name)) for name in names}
        save_portably(model, files[MODEL])
        store.save(files[BUFFER], saving.label_of(buffer))
        for name, thing in to_pickle.items():
            cloudpickle.dump(thing, files[name])
        for file in files.values():
            file.flush()
        folders.write_manifest(folder, run_name, names)
    atomic.sync_folder(folder)


def load_checkpoint(directory: str | os.PathLike[str], env: gym.Env | VecEnv, device: th.device | str = "auto") -> Any:
    """Load the newest whole checkpoint that ``AtomicCheckpointCallback`` has saved, to go on with its run.

    This script can be killed at any moment and started again:

    ```python
    import gymnasium as gym

    from sb3_per import AtomicCheckpointCallback, PrioritizedDQN, load_checkpoint

    env = gym.make("CartPole-v1")
    try:
        model = load_checkpoint("checkpoints", env)
    except FileNotFoundError:
        model = PrioritizedDQN("MlpPolicy", env)
    callback = AtomicCheckpointCallback(1_000, "checkpoints")
    model.learn(5_000 - model.num_timesteps, callback, reset_num_timesteps=False)
    ```

    The generators of Python, NumPy, torch, the action space and the buffer are restored, so two resumes of one
    checkpoint agree on the CPU. On a GPU they may drift apart, since some of torch's kernels add in no fixed order.
    Attributes that you gave the buffer come back if they can be pickled. The weights of a compiled network load into a
    plain one. Without ``Resumable``, open episodes end as truncated, and the env gets a new seed.

    Like any SB3 model file, a checkpoint holds pickles: load only those you trust.

    :param directory: the one given to ``AtomicCheckpointCallback``, or one checkpoint's folder in it
    :param env: a new env. Its ``VecNormalize`` gets the saved statistics; if it needs one and has none, it is wrapped.
    :param device: where the model and its batches go
    :return: a model of the class that was saved, with its buffer
    :raises FileNotFoundError: only if there is no checkpoint yet
    :raises ValueError: if there are some, but none is whole
    """
    directory = checks.path("directory", directory)
    checkpoints = folders.list_checkpoints(directory)
    if not checkpoints:
        raise FileNotFoundError(f"there is no checkpoint in {str(directory)!r}")
    folder = folders.newest_whole(checkpoints).folder
    try:
        algorithm: type[OffPolicyAlgorithm] = _unpickled(folder / ALGORITHM)
        if (folder / NORMALIZER).exists():
            env = with_statistics(algorithm._wrap_env(env), (folder / NORMALIZER).read_bytes())
        elif isinstance(env, VecEnv) and unwrap_vec_normalize(env) is not None:
            raise ValueError(
                f"the run in {str(directory)!r} had no VecNormalize, which would change what observations and rewards "
                "mean to the model: leave that wrapper out of the env"
            )
        model = algorithm.load(folder / MODEL, env, device)
        restore_run(model, folder)
    except FileNotFoundError as error:  # a script takes that error to mean that it may start from step 0
        raise ValueError(f"the checkpoint {str(folder)!r} needs a file that is not there: {error}") from error
    return model


def restore_run(model: OffPolicyAlgorithm, folder: Path) -> None:
    """Give a model that was loaded from a checkpoint's ``model.zip`` the rest of that checkpoint."""
    _restore_buffer(model, folder / BUFFER)
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and (folder / NORMALIZER).exists():
        copy_statistics(_unpickled(folder / NORMALIZER), normalizer)
    run_state = RunState(model)
    run_state.note_checkpoint(folder.name)
    generators.move_on(model)  # for the env, and for a checkpoint that has no generators' states
    run_state.load_state_dict(_state_in(folder))


def notes_of(folder: Path) -> Mapping[str, Any]:
    """Return the notes that a subclass of ``AtomicCheckpointCallback`` has left in a checkpoint."""
    return _state_in(folder).get("notes", {})


def _state_in(folder: Path) -> SavedRun:
    if not (folder / STATE).exists():  # the first release wrote none
        return {}
    return _unpickled(folder / STATE)


def _unpickled(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def _restore_buffer(model: OffPolicyAlgorithm, path: Path) -> None:
    """Fill the empty buffer that a loaded model has built, which has the right arguments and the right device."""
    built = model.replay_buffer
    assert built is not None
    with saving.reading(path) as saved:
        changes = {"n_envs": model.n_envs, **handover.functions_in(model.replay_buffer_kwargs, saved.blueprint)}
        directory = model.replay_buffer_kwargs.get("directory")
        if directory is not None:  # the model's directory is made if need be, unlike one that only the file names
            changes["directory"] = directory
        has_saved_class = saved.label.classes[:1] == saving.label_of(built).classes[:1]
        if has_saved_class and isinstance(built, SumTreeReplayBuffer):
            buffer = built
        else:  # the user had assigned another buffer to the model
            buffer, _ = saving.blank_buffer(saved, SumTreeReplayBuffer, {}, has_saved_attributes=True)
        refill(buffer, saved, built.device, changes)
    store_of(buffer).unpickle_infos()
    model.replay_buffer = buffer
    meet(model)
    if buffer.gamma is None:  # in version 0.2.0, a stock model's buffer could lack it
        buffer.gamma = model.gamma
