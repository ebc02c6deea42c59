"""When a checkpoint is saved, and which older ones may go."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers import saving
from sb3_per._buffers.access import our_buffer
from sb3_per._buffers.buffer import store_of
from sb3_per._checkpoints import contents, folders
from sb3_per._checkpoints.moments import Moment, moment_of
from sb3_per._checkpoints.resuming import envs
from sb3_per._checkpoints.resuming.callbacks import resumable_envs
from sb3_per._checkpoints.resuming.pending import KeepsCallbacks
from sb3_per._checkpoints.signals import SignalGuard
from sb3_per._checkpoints.state import RunState
from sb3_per._datasets.buffers import check_same_spaces
from sb3_per._loop.joining import has_own_loop, join, run_if_not_entered
from sb3_per._loop.runs import Phase, Run, Source
from sb3_per._store.files.container import UnreadableFileError
from sb3_per._util import atomic, checks
from sb3_per._util.patching import temporarily
from sb3_per._util.warn import warn


class AtomicCheckpointCallback(BaseCallback, KeepsCallbacks):
    """Saves the model, its buffer and ``VecNormalize`` so that a run can be killed at any moment and go on.

    It also saves at the end of training, and on SIGTERM or Ctrl-C, which then take their usual effect.
    Resume with ``load_checkpoint``. It keeps the state of the other callbacks too, and with ``Resumable`` the envs'.

    :param save_freq: save after this many calls of ``env.step()``, once the gradient steps then due are done. In
        ``learn_offline`` it counts gradient steps.
    :param directory: gets one folder per checkpoint. It must hold none of another run.
    :param keep: how many checkpoints to keep
    :param verbose: 1 prints each checkpoint's path
    """

    model: OffPolicyAlgorithm

    def __init__(self, save_freq: int, directory: str | os.PathLike[str], keep: int = 2, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.save_freq = checks.integer("save_freq", save_freq, 1, 2**62)
        self.directory = checks.path("directory", directory)
        self.keep = checks.integer("keep", keep, 1, 2**62)
        self._run: Run | None = None  # these two while it is in the loop
        self._guard: SignalGuard | None = None
        self._is_due = False
        self._follows_env = False

    def _init_callback(self) -> None:
        buffer = our_buffer(self.model, "AtomicCheckpointCallback")
        for checkpoint in folders.list_checkpoints(self.directory):
            if not _belongs_to(self.model, checkpoint.folder):
                raise ValueError(
                    f"{str(self.directory)!r} holds checkpoints of another run, which this one would delete. "
                    "Resume that run with load_checkpoint(), or give this one another directory"
                )
            if not (RunState(self.model).has_its_buffer or store_of(buffer).was_loaded):
                raise ValueError(
                    f"{str(self.directory)!r} holds checkpoints of this model's run, with a replay buffer that the "
                    "model lacks and would delete. Resume with load_checkpoint(), or give it another directory"
                )
        try:
            with atomic.workbench(self.directory, "checkpoint"):
                pass
        except OSError as error:
            message = f"cannot write checkpoints to {str(self.directory)!r}: {error.strerror}. Choose another directory"
            raise OSError(error.errno, message) from None
        join(self.model, self._saving)

    @contextlib.contextmanager
    def _saving(self, run: Run) -> Iterator[None]:
        """Its part in the loop."""
        self._is_due = False
        self._follows_env = run.source is not Source.ACTORS and envs.follow(self.training_env)
        resumable_envs(run.callback)
        guard = SignalGuard(self._try_to_save)
        run.listeners += [guard.poll, self._on_phase]
        with temporarily(self, _run=run, _guard=guard), guard:
            yield

    def _on_step(self) -> bool:
        if self._run is None:
            raise has_own_loop(self.model)
        self._is_due |= self.n_calls % self.save_freq == 0
        if self._is_due and self.parent is not None:  # whatever event has called it is the moment that was meant
            self._try_to_save()
        return True

    def _on_phase(self) -> None:
        assert self._run is not None
        phase = self._run.phase
        is_child = self.parent is not None
        is_last = phase in (Phase.STOPPED, Phase.ENDED)
        if (is_last and not is_child) or (self._is_due and (is_child or phase is Phase.BETWEEN_ROLLOUTS)):
            self._try_to_save()

    def _on_training_end(self) -> None:
        run_if_not_entered(self)

    def _try_to_save(self) -> None:
        """Unless the loop's phase makes it wait."""
        assert self._run is not None
        assert self._guard is not None
        moment = moment_of(self._run, self._follows_env)
        if moment is not None:
            with self._guard.holding_signals():
                self._save(self._run.callback, moment)

    def _save(self, root: BaseCallback, moment: Moment) -> None:
        model, steps = self.model, self.model.num_timesteps - moment.unstored_steps
        if not _is_finite(model):
            self._is_due = False
            warn(
                f"The model is no longer finite, so it is not saved, and the checkpoints in {self.directory} stay. "
                "Look for NaN in the observations, or lower the learning rate, and resume from those."
            )
            return
        with temporarily(model, num_timesteps=steps):
            state = {**RunState(model).state_dict(root, moment), "notes": self._notes()}
        older, folder = folders.list_checkpoints(self.directory), folders.next_folder(self.directory, steps)
        with atomic.workbench(self.directory, "checkpoint") as bench:
            with temporarily(model, num_timesteps=steps):
                contents.write(model, bench / "new", state)
            atomic.rename(bench / "new", folder)
            atomic.sync_folder(self.directory)
            # The one that this run went on from is known to be good. Newer ones were damaged, or given up.
            older.sort(key=lambda checkpoint: checkpoint.folder.name == RunState(model).last_checkpoint)
            RunState(model).note_checkpoint(folder.name)
            for checkpoint in older[: max(len(older) + 1 - self.keep, 0)]:
                try:
                    atomic.rename(checkpoint.folder, bench / checkpoint.folder.name)  # never half deleted in place
                except OSError as error:
                    warn(f"An old checkpoint could not be deleted, and stays until the next save: {error}")
        self._on_saved(folder, steps)
        self._is_due = False

    def _notes(self) -> dict[str, Any]:
        return {}

    def _on_saved(self, folder: Path, steps: int) -> None:
        if self.verbose:
            print(f"Saved a checkpoint at step {steps:,} to {folder}", flush=True)


def _belongs_to(model: OffPolicyAlgorithm, folder: Path) -> bool:
    if (manifest := folders.read_manifest(folder)) is not None:
        return manifest["run"] == RunState(model).given_name
    # It is damaged, or from the first release: any model that was trained on the same spaces may be its heir.
    try:
        with contextlib.suppress(OSError, UnreadableFileError), saving.reading(folder / folders.BUFFER) as saved:
            check_same_spaces(saved.blueprint, model)
    except ValueError:
        return False
    return RunState(model).given_name is not None or model.num_timesteps > 0


def _is_finite(model: OffPolicyAlgorithm) -> bool:
    # One pass without a copy: a sum is finite only if its terms are. A constant may be infinite on purpose.
    sums = [float(parameter.detach().sum()) for parameter in model.policy.parameters()]
    if (normalizer := model.get_vec_normalize_env()) is not None:
        moments = getattr(normalizer, "obs_rms", {})
        sums += [
            np.sum(one.var)
            for one in (*(moments.values() if isinstance(moments, dict) else [moments]), normalizer.ret_rms)
        ]
    return bool(np.isfinite(sums).all()) and not any(constant.isnan().any() for constant in model.policy.buffers())
