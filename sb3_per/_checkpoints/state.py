"""A run's state: all that a resume needs besides the model's file and the buffer's.

Each piece of it has an owner, a small class with ``state_dict`` and ``load_state_dict``. ``RunState`` asks them all.
"""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, TypedDict

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_per._buffers.access import our_buffer
from sb3_per._buffers.pickles import BufferAttributes, Pickles
from sb3_per._checkpoints.generators import Generators, SavedGenerators
from sb3_per._checkpoints.moments import Moment
from sb3_per._checkpoints.resuming.callbacks import Callbacks, SavedCallbacks, attributes_for_history
from sb3_per._checkpoints.resuming.envs import InexactError
from sb3_per._checkpoints.resuming.pending import ExactPieces, pending_of
from sb3_per._checkpoints.resuming.rollout import Acting, SavedActing
from sb3_per._checkpoints.resuming.settings import ReplaySettings, SavedSettings
from sb3_per._loop.feeds import reset_gsde_noise
from sb3_per._loop.runs import Interruption, Position, Step
from sb3_per._util.warn import warn

# These two are attributes of the model, so that a plain model.save keeps them too.
_NAME = "_sb3_per_run"
_LAST_CHECKPOINT = "_sb3_per_last_checkpoint"
_MODELS_WITH_THEIR_BUFFERS: weakref.WeakSet[OffPolicyAlgorithm] = weakref.WeakSet()


class SavedRun(TypedDict, total=False):
    """The content of ``state.pkl``. Checkpoints of earlier releases lack some of the keys, or all."""

    device: str  # the type of the device that the run was on
    buffer: dict[str, bytes]  # the attributes that a subclass or the user gave the buffer
    callbacks: SavedCallbacks
    generators: SavedGenerators
    notes: dict[str, Any]  # from a subclass of the callback
    # Only an exact checkpoint has these two.
    is_offline: bool
    acting: bytes  # a pickled _ExactState


class _ExactState(NamedTuple):
    """What only an exact resume needs. It is pickled as plain tuples, so that a file names no class of ours."""

    acting: SavedActing | None  # None if the env's state could not be saved
    interruption: tuple[tuple[int, int, bool], Step] | None
    settings: SavedSettings


class RunState:
    """Saves and restores the state of a model's run. It is only a view, so one is made wherever it is needed."""

    def __init__(self, model: OffPolicyAlgorithm) -> None:
        self._model = model

    # Saving

    def state_dict(self, root: BaseCallback, moment: Moment) -> SavedRun:
        """Return the run's state. If what an exact moment needs cannot be pickled, the state is an inexact one."""
        model = self._model
        pickles = Pickles(model, model.replay_buffer)
        exact_state = self._pickled_exact_state(pickles, moment) if moment.is_exact else None
        repeats_last_step = moment.unstored_steps > 0 and exact_state is None
        state = SavedRun(
            device=model.device.type,
            buffer=BufferAttributes(pickles).state_dict(),
            callbacks=Callbacks(root, pickles, repeats_last_step).state_dict(),
            generators=Generators(model).state_dict(),
        )
        if exact_state is not None:
            state["is_offline"] = moment.is_offline
            state["acting"] = exact_state
        return state

    def _pickled_exact_state(self, pickles: Pickles, moment: Moment) -> bytes | None:
        interruption = None
        if moment.interruption is not None:
            (steps, episodes, is_started), step = moment.interruption
            interruption = ((steps, episodes, is_started), step)
        state = _ExactState(
            acting=Acting(self._model).state_dict() if moment.has_env else None,
            interruption=interruption,
            settings=ReplaySettings(self._model).state_dict(),
        )
        return pickles.dumps(tuple(state), "the state that an exact resume needs")

    # Restoring

    def load_state_dict(self, saved: SavedRun) -> None:
        """Restore all that can be restored now, and leave the rest pending for the model's next ``learn()``."""
        model = self._model
        pending = pending_of(model)
        pending.saved_device = _device_in(saved)
        pickles = Pickles(model, model.replay_buffer, pending.saved_device)
        BufferAttributes(pickles).load_state_dict(saved.get("buffer", {}))
        pending.callbacks = saved.get("callbacks") or _callbacks_in_notes(saved)

        goes_on_exactly = False
        if "acting" in saved:
            exact_state = _ExactState(*pickles.loads(saved["acting"]))
            is_env_restored = self._restore_env(exact_state)
            is_offline = saved.get("is_offline", False)
            goes_on_exactly = is_env_restored or is_offline
            pending.has_exact_env = is_env_restored and not is_offline
            if goes_on_exactly:
                pending.exact_pieces = ExactPieces(exact_state.settings, saved["generators"])
        if not goes_on_exactly:  # in an offline run the episodes stay open, until the env's next reset ends them
            our_buffer(model, "a checkpoint").end_episodes()

        if "generators" in saved:  # last, since the replay of an episode may draw random numbers
            Generators(model).load_state_dict(saved["generators"])
        pending.leave_if_done()

    def _restore_env(self, saved: _ExactState) -> bool:
        """Bring the env, and the rollout in it, to where they were. Return whether that could be done."""
        if saved.acting is None:
            return False
        try:
            Acting(self._model).load_state_dict(saved.acting)
        except InexactError as reason:
            warn(f"The run cannot go on exactly from its checkpoint, since {reason}. Its open episodes are cut.")
            return False
        if saved.interruption is not None:
            position, step = saved.interruption
            # Version 0.2.0 also saved at a rollout's start, with no step. Only gSDE had drawn anything by then.
            if step or self._model.use_sde:
                pending_of(self._model).interruption = Interruption(Position(*position), step)
        return True

    # For a run that goes on in another way than by load_checkpoint and learn()

    def forget_callbacks(self) -> None:
        """Let the callbacks start anew, without their saved states."""
        pending = pending_of(self._model)
        pending.callbacks = {}
        pending.leave_if_done()

    def keep_to_its_steps(self, callbacks: Iterable[BaseCallback]) -> None:
        """Make training, and callbacks that count calls, come at the steps at which an unbroken run has them."""
        model = self._model
        pending = pending_of(model)
        n_calls = model.num_timesteps // model.n_envs
        assert isinstance(model.train_freq, TrainFreq)
        length, unit = model.train_freq
        is_mid_rollout = unit is TrainFrequencyUnit.STEP and n_calls % length != 0
        if is_mid_rollout and not pending.has_exact_env:  # with an exact env, the saved position is pending already
            pending.interruption = Interruption(Position(steps=n_calls % length), step={})
            if model.use_sde:
                reset_gsde_noise(model)
        if pending.interruption is not None and pending.interruption.is_played:
            n_calls += 1  # the callbacks have heard of that step, though the model has not counted it
        for callback in callbacks:
            callback.n_calls = n_calls
        pending.leave_if_done()

    def drop_interrupted_rollout(self) -> None:
        """Give up a half-finished rollout, before offline training. An env between two rollouts can wait as it is."""
        pending = pending_of(self._model)
        if pending.interruption is not None:
            self.leave_own_env()
        pending.leave_if_done()

    def leave_own_env(self) -> Position:
        """Give up the env's saved state, before actors play in its place. Return where their first rollout starts."""
        pending = pending_of(self._model)
        steps = 0 if pending.interruption is None else pending.interruption.position.steps
        pending.give_up_exactness()
        pending.interruption = None
        pending.leave_if_done()
        return Position(steps)

    # Which checkpoints are this run's

    @property
    def given_name(self) -> str | None:
        """The run's name, or None before its first checkpoint."""
        return vars(self._model).get(_NAME)

    def name(self) -> str:
        """Return the run's name, after giving it a random one if it has none."""
        return vars(self._model).setdefault(_NAME, secrets.token_hex(8))

    @property
    def last_checkpoint(self) -> str | None:
        """The name of the folder that the run was last saved in or resumed from."""
        return vars(self._model).get(_LAST_CHECKPOINT)

    @property
    def has_its_buffer(self) -> bool:
        """Whether this very model has saved or resumed a checkpoint. One from a model's file has only the name."""
        return self._model in _MODELS_WITH_THEIR_BUFFERS

    def note_checkpoint(self, folder_name: str) -> None:
        """Note that the model has just been saved in, or resumed from, the folder with this name."""
        _MODELS_WITH_THEIR_BUFFERS.add(self._model)
        self.name()
        vars(self._model)[_LAST_CHECKPOINT] = folder_name


def _device_in(saved: SavedRun) -> str:
    """Return the type of the device that a run was saved on. An older checkpoint shows it only by CUDA's generator."""
    if "device" in saved:
        return saved["device"]
    if "generators" in saved and saved["generators"].get("cuda"):
        return "cuda"
    return "cpu"


def _callbacks_in_notes(saved: SavedRun) -> SavedCallbacks:
    """Return the state of the command's evaluations from an older checkpoint, which has it among its notes."""
    history = saved.get("notes", {}).get("evaluations")
    if not history:
        return {}
    return {"Evaluation": [{"n_calls": 0, "attributes": attributes_for_history(history)}]}
