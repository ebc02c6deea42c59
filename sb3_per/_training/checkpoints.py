"""Checkpoints of a whole run: model, buffer and ``VecNormalize`` as one unit."""

from __future__ import annotations

import os
import pickle
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_per._buffers import saving
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._store.files.container import UnreadableFileError
from sb3_per._training import handover
from sb3_per._training.stock.signals import SignalGuard, is_learning
from sb3_per._util import atomic, checks
from sb3_per._util.public import public
from sb3_per._util.warn import warn

MODEL = "model.zip"
BUFFER = "replay_buffer.sb3per"
_ALGORITHM = "algorithm.pkl"
_NORMALIZER = "vecnormalize.pkl"
_NAME = re.compile(r"checkpoint-(\d+)-(\d+)-steps")


class Checkpoint(NamedTuple):
    number: int  # counts up even if a new learn() starts its steps from 0
    steps: int
    folder: Path


def list_checkpoints(directory: Path) -> list[Checkpoint]:
    """Oldest first."""
    matches = ((_NAME.fullmatch(folder.name), folder) for folder in directory.glob("checkpoint-*") if folder.is_dir())
    return sorted(Checkpoint(int(match[1]), int(match[2]), folder) for match, folder in matches if match)


@public
class AtomicCheckpointCallback(BaseCallback):
    """Saves the model, its buffer and ``VecNormalize`` so that a run can be killed at any moment and go on.

    It also saves at the end of training, and on SIGTERM or Ctrl-C, which then take their usual effect.
    Resume with ``load_checkpoint``.

    :param save_freq: save after this many calls of ``env.step()``, once the gradient steps then due are done
    :param directory: gets one folder per checkpoint
    :param keep: how many checkpoints to keep
    :param verbose: 1 prints each checkpoint's path
    """

    model: OffPolicyAlgorithm

    def __init__(self, save_freq: int, directory: str | os.PathLike[str], keep: int = 2, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.save_freq = checks.integer("save_freq", save_freq, 1, 2**62)
        self.directory = Path(directory).expanduser()
        self.keep = checks.integer("keep", keep, 1, 2**62)
        self._guard: SignalGuard | None = None
        self._is_due = self._is_mid_rollout = False

    def _init_callback(self) -> None:
        buffer = getattr(self.model, "replay_buffer", None)
        if not isinstance(buffer, SumTreeReplayBuffer):
            raise TypeError(
                "AtomicCheckpointCallback needs an off-policy model with one of sb3-per's buffers, such as "
                f"replay_buffer_class=sb3_per.SumTreeReplayBuffer; this one has {type(buffer).__name__}"
            )
        self.directory.mkdir(parents=True, exist_ok=True)

    def _on_training_start(self) -> None:
        self._is_due = self._is_mid_rollout = False
        self._guard = SignalGuard(self.model, self._save)
        self._guard.install()

    def _on_step(self) -> bool:
        # SB3 has counted this step but not stored it yet.
        self._is_due |= self.n_calls % self.save_freq == 0
        self._is_mid_rollout = True
        return True

    def _on_rollout_end(self) -> None:
        self._is_mid_rollout = False

    def _on_rollout_start(self) -> None:
        if self._is_due and self._guard is not None:
            with self._guard.holding_signals():
                self._save(0)

    def _on_training_end(self) -> None:
        guard, self._guard = self._guard, None
        if guard is None:
            return
        try:
            if is_learning(self.model):  # RL Zoo also calls this after an exception
                with guard.holding_signals():
                    self._save(self.model.n_envs if self._is_mid_rollout else 0)
        finally:
            guard.remove()

    def _save(self, unstored_steps: int) -> None:
        older = list_checkpoints(self.directory)
        steps = self.model.num_timesteps - unstored_steps
        folder = self.directory / f"checkpoint-{older[-1].number + 1 if older else 1:06d}-{steps}-steps"
        bench = atomic.workbench(self.directory, "checkpoint")
        partial = bench.path / "checkpoint"
        self.model.num_timesteps -= unstored_steps
        try:
            _write(self.model, partial)
            os.rename(partial, folder)
        finally:
            self.model.num_timesteps += unstored_steps
        atomic.sync_folder(self.directory)
        for checkpoint in older[: max(len(older) + 1 - self.keep, 0)]:
            os.rename(checkpoint.folder, partial)  # a half-deleted one must not look like a checkpoint
            shutil.rmtree(partial)
        self._is_due = False
        self._on_saved(folder, steps)

    def _on_saved(self, folder: Path, steps: int) -> None:
        if self.verbose:
            print(f"Saved a checkpoint at step {steps:,} to {folder}", flush=True)


def _write(model: OffPolicyAlgorithm, folder: Path) -> None:
    buffer = model.replay_buffer
    assert isinstance(buffer, SumTreeReplayBuffer)
    saving.warn_about_functions(
        store_of(buffer).functions().keys() - handover.function_schedules(model.replay_buffer_kwargs)
    )
    with atomic.replacing(folder / MODEL) as file:
        model.save(file)  # type: ignore[arg-type]
    with atomic.replacing(folder / BUFFER) as file:
        store_of(buffer).save(file, saving.label_of(buffer))
    with atomic.replacing(folder / _ALGORITHM) as file:
        cloudpickle.dump(type(model), file)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        with atomic.replacing(folder / _NORMALIZER) as file:
            pickle.dump(normalizer, file)


@public
def load_checkpoint(directory: str | os.PathLike[str], env: gym.Env | VecEnv, device: th.device | str = "auto") -> Any:
    """The model of the newest checkpoint, ready for ``learn(total - model.num_timesteps, reset_num_timesteps=False)``.

    Like any SB3 model file, a checkpoint holds pickles: load only those you trust.

    :param directory: the one given to ``AtomicCheckpointCallback``, or one checkpoint's folder in it
    :param env: a new env. Its ``VecNormalize`` gets the saved statistics; if it needs one and has none, it is wrapped.
    :param device: where the model and its batches go
    :raises FileNotFoundError: if there is no checkpoint yet
    """
    directory = Path(directory).expanduser()
    folders = [directory] if _NAME.fullmatch(directory.name) else [one.folder for one in list_checkpoints(directory)]
    if not folders:
        raise FileNotFoundError(f"there is no checkpoint in {str(directory)!r}")
    while len(folders) > 1:
        try:
            return _load(folders.pop(), env, device)
        except (UnreadableFileError, FileNotFoundError, EOFError, pickle.UnpicklingError) as error:
            warn(f"Resuming from an older checkpoint, since the newest cannot be read: {error}")
    return _load(folders[0], env, device)


def _load(folder: Path, env: gym.Env | VecEnv, device: th.device | str) -> OffPolicyAlgorithm:
    algorithm = pickle.loads((folder / _ALGORITHM).read_bytes())
    try:
        with zipfile.ZipFile(folder / MODEL) as archive:
            is_whole = archive.testzip() is None
    except zipfile.BadZipFile:
        is_whole = False
    if not is_whole:
        raise UnreadableFileError(f"{str(folder / MODEL)!r} is damaged")
    if (folder / _NORMALIZER).exists():
        vec_env = env if isinstance(env, VecEnv) else algorithm._wrap_env(env)
        env = vec_env if unwrap_vec_normalize(vec_env) else VecNormalize.load(str(folder / _NORMALIZER), vec_env)
    model = algorithm.load(folder / MODEL, env, device)
    restore_run(model, folder)
    return model


def restore_run(model: OffPolicyAlgorithm, folder: Path) -> None:
    """Give a checkpoint's model the rest of it."""
    schedules = handover.function_schedules(model.replay_buffer_kwargs)
    buffer = SumTreeReplayBuffer.load(folder / BUFFER, model.device, n_envs=model.n_envs, **schedules)
    buffer.end_episodes()
    model.replay_buffer = buffer
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and (folder / _NORMALIZER).exists():
        saved = vars(pickle.loads((folder / _NORMALIZER).read_bytes()))
        vars(normalizer).update({name: saved[name] for name in ("obs_rms", "ret_rms") if name in saved})
