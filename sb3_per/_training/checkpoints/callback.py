"""When a checkpoint is saved, and which older ones may go."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers import saving
from sb3_per._buffers.buffer import our_buffer, store_of
from sb3_per._datasets.buffers import check_same_spaces
from sb3_per._store.files.container import UnreadableFileError
from sb3_per._training.checkpoints import contents, folders
from sb3_per._training.resuming import envs, moments
from sb3_per._training.resuming.callbacks import resumable_envs
from sb3_per._training.resuming.moments import Moment
from sb3_per._training.resuming.pending import KeepsCallbacks
from sb3_per._training.state import RunState
from sb3_per._training.stock.places import Place, place_of
from sb3_per._training.stock.signals import SignalGuard
from sb3_per._util import atomic, checks
from sb3_per._util.patching import temporarily
from sb3_per._util.public import public
from sb3_per._util.warn import warn


@public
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
        self._guard: SignalGuard | None = None
        self._is_due = self._is_mid_rollout = self._is_exact = False
        self._offline: Moment | None = None  # the one kind of moment that learn_offline has
        self._root: BaseCallback = self

    def _init_callback(self) -> None:
        self._guard = None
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

    def _on_training_start(self) -> None:
        self._begin().install()

    def _begin(self) -> SignalGuard:
        self._leave_root()  # if the last learn() raised
        place = place_of(self.model)
        self._is_due = self._is_mid_rollout = False
        self._root = self if place is None else place.variables().get("callback", self)
        self._is_exact = place is not None and place.plays_own_env() and envs.follow(self.training_env)
        self._offline = None
        if place is not None and place.is_offline():  # the env may be played in before and after
            self._offline = Moment(0, True, is_offline=True, has_env=envs.follow(self.training_env))
        resumable_envs(self._root)
        self._guard = SignalGuard(self.model, self._moment_at, self._save)
        return self._guard

    def _on_step(self) -> bool:
        # SB3 has counted this step but not stored it yet. It tells a callback_on_new_best of nothing earlier.
        guard = self._guard or self._begin()
        self._is_due |= self.n_calls % self.save_freq == 0
        self._is_mid_rollout = True
        if self._is_due and self._offline:
            self._save_before_next_rollout()
        elif self._is_due and self.parent is not None:  # an event callback tells its child of no later moment
            if self._is_exact:
                guard.save_at_next_moment()
            else:
                self._save_undisturbed(Moment(self.model.n_envs))
        return True

    def _on_rollout_end(self) -> None:
        self._is_mid_rollout = False
        if self._is_due and self._is_exact:
            self._save_before_next_rollout()

    def _save_before_next_rollout(self) -> None:
        """No callback may hear of that before the save."""
        vars(self._root).setdefault("on_rollout_start", self._save_and_start_rollout)

    def _save_and_start_rollout(self) -> None:
        self._leave_root()
        self._on_rollout_start()
        self._root.on_rollout_start()

    def _leave_root(self) -> None:
        if vars(self._root).get("on_rollout_start") == self._save_and_start_rollout:
            del vars(self._root)["on_rollout_start"]

    def _on_rollout_start(self) -> None:
        if self._is_due:
            between = moments.BETWEEN_ROLLOUTS if self._is_exact else Moment(0)
            self._save_undisturbed(self._offline or between)

    def _on_training_end(self) -> None:
        if self._guard is None:
            return
        try:
            if (place := place_of(self.model)) is not None:  # RL Zoo also calls this after an exception
                self._save_undisturbed(self._last_moment(place))
        finally:
            self._leave_root()
            self._guard.remove()
            self._guard = None

    def _moment_at(self, place: Place) -> Moment | None:
        if self._offline:
            return self._offline if moments.is_between_gradient_steps(place) else None
        if self.parent is not None and place.callee == "on_training_end" and place.is_entering:
            return self._last_moment(place)
        return (moments.exact if self._is_exact else moments.agreeing)(self.model, place)

    def _last_moment(self, place: Place) -> Moment:
        if self._offline:
            return self._offline
        rollout = place.variables().get("rollout")
        if not (self._is_mid_rollout if rollout is None else not rollout.continue_training):
            return Moment(0, self._is_exact)
        exact = moments.stopped_by_callback(self.model, self._root.locals) if self._is_exact else None
        return exact or Moment(self.model.n_envs)

    def _save_undisturbed(self, moment: Moment) -> None:
        with contextlib.nullcontext() if self._guard is None else self._guard.holding_signals():
            self._save(moment)

    def _save(self, moment: Moment) -> None:
        model, steps = self.model, self.model.num_timesteps - moment.unstored_steps
        if not _is_finite(model):
            self._is_due = False
            warn(
                f"The model is no longer finite, so it is not saved, and the checkpoints in {self.directory} stay. "
                "Look for NaN in the observations, or lower the learning rate, and resume from those."
            )
            return
        with temporarily(model, num_timesteps=steps):
            try:
                state = {**RunState(model).state_dict(self._root, moment), "notes": self._notes()}
            except envs.InexactError as reason:
                self._is_due = False
                return warn(f"The run is not saved at step {steps:,}, since {reason}. The previous checkpoint stands.")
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
