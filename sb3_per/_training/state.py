"""A run's state: all that a resume or an actor needs besides the model's file and the buffer's."""

from __future__ import annotations

import functools
import secrets
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_per._buffers.pickles import BufferAttributes, Pickles
from sb3_per._training.generators import Generators
from sb3_per._training.loop import Position
from sb3_per._training.resuming.callbacks import Callbacks, Saved, with_history
from sb3_per._training.resuming.envs import InexactError
from sb3_per._training.resuming.moments import Moment
from sb3_per._training.resuming.pending import pending_of
from sb3_per._training.resuming.rollout import Acting, Interruption, ReplaySettings
from sb3_per._training.weights import plain_keys
from sb3_per._util.warn import warn

# These three are attributes of the model, so that a plain model.save keeps them too.
_NAME, _LAST_CHECKPOINT, _NEXT_ACTOR_SEED = "_sb3_per_run", "_sb3_per_last_checkpoint", "_sb3_per_next_actor_seed"
_WITH_THEIR_BUFFERS: weakref.WeakSet[Any] = weakref.WeakSet()
# A policy's networks that only learning uses, by SB3's and sb3-contrib's names
_CRITICS = ("critic", "critic_target")
_TARGETS = ("actor_target", "q_net_target", "quantile_net_target")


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
        """Raises ``InexactError`` if an exact moment cannot be kept."""
        model, pickles = self._model, Pickles(self._model, self._model.replay_buffer)
        owners: dict[str, Owner] = {
            "buffer": BufferAttributes(pickles),
            "callbacks": Callbacks(root, pickles, repeats_last_step=moment.unstored_steps > 0 and not moment.is_exact),
            "generators": Generators(model),
        }
        state = {"device": model.device.type, **{name: owner.state_dict() for name, owner in owners.items()}}
        if moment.is_exact:
            stop = moment.interruption and (tuple(moment.interruption.position), moment.interruption.step)
            exact = Acting(model).state_dict() if moment.has_env else None, stop, ReplaySettings(model).state_dict()
            state["is_offline"], state["acting"] = moment.is_offline, pickles.dumps(exact, "the state of the env")
            if state["acting"] is None:
                raise InexactError("the state of the env cannot be pickled")
        return state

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
        if not is_restored:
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
        if stop is not None and (stop[1] or self._model.use_sde):  # SB3 would start any other rollout as it was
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

    # For actors

    def take_actor_seeds(self, count: int) -> int:
        """The first of so many that this run has not given out before. A model with another seed gets others."""
        origin = self._entropy if self._model.seed is None else self._model.seed
        first = int(np.random.SeedSequence(origin).generate_state(1)[0]) // count * count
        taken = self._kept.get(_NEXT_ACTOR_SEED, 0)
        self._kept[_NEXT_ACTOR_SEED] = (taken + count) % 2**32
        return (first + taken) % 2**32

    @functools.cached_property
    def _entropy(self) -> int:
        return secrets.randbits(32)

    def acting_weights(self, with_target: bool) -> dict[str, np.ndarray]:
        return {key: one.numpy(force=True) for key, one in self._acting_tensors(with_target).items()}

    def sample_of_weights(self) -> bytes:
        """Evenly spaced values of each tensor, since comparing all of a large network's would hold the learner up."""
        tensors = [one.reshape(-1)[:: one.numel() // 1_000 | 1] for one in self._acting_tensors(False).values()]
        return th.cat(tensors).numpy(force=True).tobytes()

    def _acting_tensors(self, with_target: bool) -> dict[str, th.Tensor]:
        unused = _CRITICS if with_target else _CRITICS + _TARGETS
        weights = plain_keys(self._model.policy.state_dict())
        return {key: one for key, one in weights.items() if key.partition(".")[0] not in unused}

    def load_acting_weights(self, weights: dict[str, np.ndarray]) -> None:
        policy = self._model.policy
        result = policy.load_state_dict({key: th.from_numpy(one) for key, one in weights.items()}, strict=False)
        if result.unexpected_keys:
            raise ValueError(
                f"the learner's policy has weights that its saved file does not build: {result.unexpected_keys}. "
                "Add layers in a policy class or a features extractor, not to a policy that is already built"
            )


def _callbacks_of_a_release(saved: dict[str, Any]) -> Saved:
    """Its command kept the history of its evaluations among its notes."""
    arrays = saved.get("notes", {}).get("evaluations")
    return {"Evaluation": [{"n_calls": 0, "attributes": with_history(arrays)}]} if arrays else {}
