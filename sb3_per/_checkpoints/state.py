"""A run's state: all that a resume needs besides the model's file and the buffer's."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_per._buffers.pickles import BufferAttributes, Pickles
from sb3_per._checkpoints.generators import Generators
from sb3_per._checkpoints.moments import Moment
from sb3_per._checkpoints.resuming.callbacks import Callbacks, Saved, with_history
from sb3_per._checkpoints.resuming.envs import InexactError
from sb3_per._checkpoints.resuming.pending import pending_of
from sb3_per._checkpoints.resuming.rollout import Acting, ReplaySettings
from sb3_per._loop.runs import Interruption, Position
from sb3_per._util.warn import warn

# These two are attributes of the model, so that a plain model.save keeps them too.
_NAME = "_sb3_per_run"
_LAST_CHECKPOINT = "_sb3_per_last_checkpoint"
_WITH_THEIR_BUFFERS: weakref.WeakSet[Any] = weakref.WeakSet()


class Owner(Protocol):
    """Of one piece of the state."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, saved: Any) -> None: ...


class RunState:
    """A view of a model, and the only way to what is kept on it."""

    def __init__(self, model: Any) -> None:
        self._model, self._kept = model, vars(model)

    # For checkpoints

    def state_dict(self, root: BaseCallback, moment: Moment) -> dict[str, Any]:
        """If what an exact moment needs cannot be pickled, the state is that of one that is not exact."""
        model = self._model
        pickles = Pickles(model, model.replay_buffer)
        acting = self._pickled_acting(pickles, moment) if moment.is_exact else None
        repeats_last_step = moment.unstored_steps > 0 and acting is None
        owners: dict[str, Owner] = {
            "buffer": BufferAttributes(pickles),
            "callbacks": Callbacks(root, pickles, repeats_last_step),
            "generators": Generators(model),
        }
        state = {"device": model.device.type, **{name: owner.state_dict() for name, owner in owners.items()}}
        if acting is not None:
            state |= {"is_offline": moment.is_offline, "acting": acting}
        return state

    def _pickled_acting(self, pickles: Pickles, moment: Moment) -> bytes | None:
        acting = Acting(self._model).state_dict() if moment.has_env else None
        interruption = moment.interruption
        stop = None if interruption is None else (tuple(interruption.position), interruption.step)
        settings = ReplaySettings(self._model).state_dict()
        return pickles.dumps((acting, stop, settings), "the state that an exact resume needs")

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Older checkpoints lack some pieces, and the oldest all."""
        model, pending = self._model, pending_of(self._model)
        pending.saved_device = saved.get("device", "cuda" if saved.get("generators", {}).get("cuda") else "cpu")
        pickles = Pickles(model, model.replay_buffer, pending.saved_device)
        BufferAttributes(pickles).load_state_dict(saved.get("buffer", {}))
        pending.callbacks = saved.get("callbacks") or _callbacks_of_a_release(saved)
        acting, stop, settings = pickles.loads(saved["acting"]) if "acting" in saved else (None, None, None)
        is_restored, is_offline = acting is not None and self._restore_acting(acting, stop), saved.get("is_offline")
        pending.has_exact_env = is_restored and not is_offline
        if is_restored or is_offline:
            pending.exact_pieces = [(ReplaySettings, settings), (Generators, saved["generators"])]
        if not (is_restored or is_offline):  # offline they stay open, until the env's next reset ends them
            model.replay_buffer.end_episodes()
        if "generators" in saved:  # last, since a replay may draw random numbers
            Generators(model).load_state_dict(saved["generators"])
        pending.leave_if_done()

    def _restore_acting(self, acting: dict[str, Any], stop: Any) -> bool:
        try:
            Acting(self._model).load_state_dict(acting)
        except InexactError as reason:
            warn(f"The run cannot go on exactly from its checkpoint, since {reason}. Its open episodes are cut.")
            return False
        if stop is not None and (stop[1] or self._model.use_sde):  # version 0.2.0 saved after gSDE's first draw
            pending_of(self._model).interruption = Interruption(Position(*stop[0]), stop[1])
        return True

    # For a run that goes on in another way than by load_checkpoint and learn()

    def forget_callbacks(self) -> None:
        (pending := pending_of(self._model)).callbacks = {}
        pending.leave_if_done()

    def keep_to_its_steps(self, callbacks: Iterable[BaseCallback]) -> None:
        """Make training, and callbacks that count calls, come at the steps at which an unbroken run has them."""
        model, pending = self._model, pending_of(self._model)
        calls, (length, unit) = model.num_timesteps // model.n_envs, model.train_freq
        if not pending.has_exact_env and unit is TrainFrequencyUnit.STEP and calls % length:
            pending.interruption = Interruption(Position(calls % length), {})
            if model.use_sde:
                model.actor.reset_noise(model.n_envs)
        for callback in callbacks:
            callback.n_calls = calls + (pending.interruption is not None and "dones" in pending.interruption.step)
        pending.leave_if_done()

    def drop_interrupted_rollout(self) -> None:
        """Before stored data takes the env's place. An env that stands between two rollouts can wait."""
        if (pending := pending_of(self._model)).interruption is not None:
            self.leave_own_env()
        pending.leave_if_done()

    def leave_own_env(self) -> Position:
        """Before actors take its place. Returns how far their first rollout has come."""
        pending = pending_of(self._model)
        interruption = pending.interruption
        pending.give_up_exactness()
        pending.interruption = None
        pending.leave_if_done()
        return Position(interruption.position.steps if interruption else 0)

    # Which checkpoints are this run's

    @property
    def given_name(self) -> str | None:
        return self._kept.get(_NAME)

    def name(self) -> str:
        """A run gets a random one with its first checkpoint."""
        return self._kept.setdefault(_NAME, secrets.token_hex(8))

    @property
    def last_checkpoint(self) -> str | None:
        return self._kept.get(_LAST_CHECKPOINT)

    @property
    def has_its_buffer(self) -> bool:
        """Whether this very object has saved or resumed a checkpoint. One from the model's file has only the name."""
        return self._model in _WITH_THEIR_BUFFERS

    def note_checkpoint(self, folder_name: str) -> None:
        _WITH_THEIR_BUFFERS.add(self._model)
        self.name()
        self._kept[_LAST_CHECKPOINT] = folder_name


def _callbacks_of_a_release(saved: dict[str, Any]) -> Saved:
    """Its command kept the history of its evaluations among its notes."""
    arrays = saved.get("notes", {}).get("evaluations")
    return {"Evaluation": [{"n_calls": 0, "attributes": with_history(arrays)}]} if arrays else {}
