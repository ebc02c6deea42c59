"""Decides when a checkpoint is saved, and which older ones may go."""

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
from sb3_per._checkpoints.folders import Checkpoint
from sb3_per._checkpoints.moments import Moment, moment_of
from sb3_per._checkpoints.resuming import envs
from sb3_per._checkpoints.resuming.callbacks import follow_evaluation_envs
from sb3_per._checkpoints.resuming.pending import KeepsCallbacks
from sb3_per._checkpoints.signals import SignalGuard
from sb3_per._checkpoints.state import RunState
from sb3_per._datasets.buffers import check_same_spaces
from sb3_per._envs.normalizers import observation_moments
from sb3_per._loop.joining import join, own_loop_error, run_if_not_entered
from sb3_per._loop.runs import Phase, Run, Source
from sb3_per._store.files.container import UnreadableFileError
from sb3_per._util import atomic, checks
from sb3_per._util.patching import temporarily
from sb3_per._util.warn import warn


class AtomicCheckpointCallback(BaseCallback, KeepsCallbacks):
    """Saves the model, its buffer and ``VecNormalize`` so that a run can be killed at any moment and go on.

    It also saves at the end of training, and on SIGTERM or Ctrl-C, which then take their usual effect. A checkpoint
    keeps the state of the other callbacks too, and with ``Resumable`` that of the envs. Resume with
    ``load_checkpoint``. The model may be any off-policy model with one of our buffers.

    ```python
    from sb3_per import AtomicCheckpointCallback, PrioritizedDQN

    model = PrioritizedDQN("MlpPolicy", "CartPole-v1")
    model.learn(5_000, AtomicCheckpointCallback(save_freq=1_000, directory="checkpoints", keep=3))
    ```

    After a signal, the run finishes a ``train()`` that is under way but takes no further env step, so the save works
    even if the signal has killed ``SubprocVecEnv``'s workers. If a subclass overrides a stock ``collect_rollouts``, the
    save waits for the rollout's end. Python delivers signals only to the main thread. A subclass's ``learn()`` must
    call ``super().learn()``.

    The other callbacks get their state back in the first ``learn(reset_num_timesteps=False)`` that has this callback,
    just after their ``_on_training_start``. States are matched by the name of the class, and then by order. Every
    callback gets its ``n_calls``, unless you have set that. A callback with ``state_dict()`` and
    ``load_state_dict(state)`` also gets what the first returned, which must pickle. Without ``Resumable``, a run that
    is stopped during its callbacks plays that one step anew, so your own state may count it twice.

    :param save_freq: save after this many calls of ``env.step()``, once the gradient steps then due are done. In
        ``learn_offline`` it counts gradient steps. As the child of ``EveryNTimesteps`` or ``EvalCallback``, the
        callback counts their calls, saves during such a call, and does not save at the end.
    :param directory: gets one folder per checkpoint. It must hold none of another run.
    :param keep: how many checkpoints to keep. The oldest is deleted only once a new one is complete.
    :param verbose: 1 prints each checkpoint's path
    """

    model: OffPolicyAlgorithm

    def __init__(self, save_freq: int, directory: str | os.PathLike[str], keep: int = 2, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.save_freq = checks.integer("save_freq", save_freq, 1, 2**62)
        self.directory = checks.path("directory", directory)
        self.keep = checks.integer("keep", keep, 1, 2**62)
        self._is_due = False
        self._follows_env = False  # whether the state of the model's env can be saved
        # These two are set while the loop runs.
        self._run: Run | None = None
        self._guard: SignalGuard | None = None

    # Before training

    def _init_callback(self) -> None:
        self._check_may_replace_checkpoints()
        self._check_can_write()
        join(self.model, self._saving)

    def _check_may_replace_checkpoints(self) -> None:
        """Refuse a directory whose checkpoints hold something that the new ones, which replace them, would not."""
        buffer = our_buffer(self.model, "AtomicCheckpointCallback")
        has_saved_data = RunState(self.model).has_its_buffer or store_of(buffer).was_loaded
        for checkpoint in folders.list_checkpoints(self.directory):
            if not _belongs_to(self.model, checkpoint.folder):
                raise ValueError(
                    f"{str(self.directory)!r} holds checkpoints of another run, which this one would delete. "
                    "Resume that run with load_checkpoint(), or give this one another directory"
                )
            if not has_saved_data:
                raise ValueError(
                    f"{str(self.directory)!r} holds checkpoints of this model's run, with a replay buffer that the "
                    "model lacks and would delete. Resume with load_checkpoint(), or give it another directory"
                )

    def _check_can_write(self) -> None:
        try:
            with atomic.workbench(self.directory, "checkpoint"):
                pass
        except OSError as error:
            message = f"cannot write checkpoints to {str(self.directory)!r}: {error.strerror}. Choose another directory"
            raise OSError(error.errno, message) from None

    # When to save

    @contextlib.contextmanager
    def _saving(self, run: Run) -> Iterator[None]:
        """Listen to the loop's phases and handle signals, for as long as the loop runs."""
        self._is_due = False
        self._follows_env = run.source is not Source.ACTORS and envs.follow(self.training_env)
        follow_evaluation_envs(run.callback)
        guard = SignalGuard(self._try_to_save)
        run.listeners += [guard.poll, self._on_phase]
        with temporarily(self, _run=run, _guard=guard), guard:
            yield

    def _on_step(self) -> bool:
        if self._run is None:
            raise own_loop_error(self.model)
        if self.n_calls % self.save_freq == 0:
            self._is_due = True
        if self._is_due and self.parent is not None:  # an event, such as a new best model, means this very moment
            self._try_to_save()
        return True

    def _on_phase(self) -> None:
        """Save between two rollouts if that is due, and at the end. An event's child saves as soon as it can."""
        assert self._run is not None
        phase = self._run.phase
        if self.parent is not None or phase is Phase.BETWEEN_ROLLOUTS:
            should_save = self._is_due
        else:
            should_save = phase in (Phase.STOPPED, Phase.ENDED)
        if should_save:
            self._try_to_save()

    def _on_training_end(self) -> None:
        run_if_not_entered(self)

    def _try_to_save(self) -> None:
        """Save now, unless the loop is in a phase that does not allow it."""
        assert self._run is not None
        assert self._guard is not None
        moment = moment_of(self._run, self._follows_env)
        if moment is not None:
            with self._guard.holding_signals():
                self._save(self._run.callback, moment)

    # Saving

    def _save(self, root: BaseCallback, moment: Moment) -> None:
        model = self.model
        if not _is_finite(model):
            self._is_due = False
            warn(
                f"The model is no longer finite, so it is not saved, and the checkpoints in {self.directory} stay. "
                "Look for NaN in the observations, or lower the learning rate, and resume from those."
            )
            return

        steps = model.num_timesteps - moment.unstored_steps  # the saved count must agree with the buffer
        run_state = RunState(model)
        with temporarily(model, num_timesteps=steps):
            state = run_state.state_dict(root, moment)
            state["notes"] = self._notes()
        surplus = self._surplus_checkpoints(run_state.last_checkpoint)
        folder = folders.next_folder(self.directory, steps)

        with atomic.workbench(self.directory, "checkpoint") as bench:
            with temporarily(model, num_timesteps=steps):
                contents.write(model, bench / "new", state)
            atomic.rename(bench / "new", folder)
            atomic.sync_folder(self.directory)
            run_state.note_checkpoint(folder.name)
            for checkpoint in surplus:
                _discard(checkpoint, bench)
        self._on_saved(folder, steps)
        self._is_due = False

    def _surplus_checkpoints(self, last_good: str | None) -> list[Checkpoint]:
        """Return the checkpoints that go once a new one is in place.

        :param last_good: the name of the one that this run saved or was resumed from last. That is kept before any
            newer ones, which were damaged or given up.
        """
        checkpoints = folders.list_checkpoints(self.directory)
        checkpoints.sort(key=lambda checkpoint: checkpoint.folder.name == last_good)  # moves it to the end
        n_surplus = max(len(checkpoints) + 1 - self.keep, 0)
        return checkpoints[:n_surplus]

    def _notes(self) -> dict[str, Any]:
        """Return what a subclass wants to keep in the checkpoint. ``contents.notes_of`` reads it back."""
        return {}

    def _on_saved(self, folder: Path, steps: int) -> None:
        if self.verbose:
            print(f"Saved a checkpoint at step {steps:,} to {folder}", flush=True)


def _discard(checkpoint: Checkpoint, bench: Path) -> None:
    """Move a checkpoint onto the workbench, which is deleted as a whole. A kill then never leaves half of it."""
    try:
        atomic.rename(checkpoint.folder, bench / checkpoint.folder.name)
    except OSError as error:
        warn(f"An old checkpoint could not be deleted, and stays until the next save: {error}")


def _belongs_to(model: OffPolicyAlgorithm, folder: Path) -> bool:
    """Return whether the checkpoint in a folder is of the model's run."""
    run_name = RunState(model).given_name
    manifest = folders.read_manifest(folder)
    if manifest is not None:
        return manifest.run == run_name
    # The checkpoint is damaged, or from the first release. Any model that was trained on its spaces may be its heir.
    try:
        with contextlib.suppress(OSError, UnreadableFileError), saving.reading(folder / folders.BUFFER) as saved:
            check_same_spaces(saved.blueprint, model)
    except ValueError:
        return False
    return run_name is not None or model.num_timesteps > 0


def _is_finite(model: OffPolicyAlgorithm) -> bool:
    """Return whether the model's weights and its ``VecNormalize``'s statistics are free of NaN and infinity."""
    # A sum is finite only if its terms are, and takes one pass without a copy.
    sums = [float(parameter.detach().sum()) for parameter in model.policy.parameters()]
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None:
        all_moments = [*observation_moments(normalizer).values(), normalizer.ret_rms]
        sums += [float(np.sum(moments.var)) for moments in all_moments]
    has_nan_constant = any(constant.isnan().any() for constant in model.policy.buffers())  # one may be infinite
    return bool(np.isfinite(sums).all()) and not has_nan_constant
