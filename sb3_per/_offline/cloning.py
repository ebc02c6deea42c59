"""Behaviour cloning for SB3's actor-critic algorithms (Fujimoto and Gu 2021)."""

from __future__ import annotations

import contextlib
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_per._buffers.access import last_batch, our_buffer
from sb3_per._buffers.buffer import store_of
from sb3_per._buffers.serving.refusals import check_trains_itself
from sb3_per._loop.joining import join, own_loop_error, run_if_not_entered
from sb3_per._loop.runs import Run, run_of
from sb3_per._networks.modes import evaluating
from sb3_per._store.schedule import Schedule, ScheduleLike
from sb3_per._util.warn import warn


class CloningCallback(BaseCallback):
    """Keeps the actor of a SAC, TD3, DDPG, TQC or CrossQ near the stored actions, offline or online.

    The actor's loss gains ``weight * mean(abs(Q)) * mse(actor(obs), action)``, with actions in [-1, 1]. The factor of
    ``Q`` makes one weight suit rewards of any size. With TD3 and the default weight this is TD3+BC.

    :param weight: a number, or a schedule as for the buffer's ``alpha``
    :param stream: clone only the rows of a batch that come from this stream
    """

    model: Any

    def __init__(self, weight: ScheduleLike = 0.4, stream: str | None = None) -> None:
        super().__init__()
        self.weight, self.stream = weight, stream
        self._has_warned = False

    @property
    def weight(self) -> ScheduleLike:
        """Assign it at any time."""
        return self._schedule.setting

    @weight.setter
    def weight(self, setting: ScheduleLike) -> None:
        self._schedule = Schedule("weight", setting)

    def _init_callback(self) -> None:
        model = self.model
        if not (hasattr(model, "actor") and hasattr(model, "critic")):
            raise TypeError(
                f"CloningCallback serves SAC, TD3, DDPG, TQC and CrossQ, not {type(model).__name__}. "
                "For discrete actions, use sb3_per.PrioritizedDQN with conservative_weight, or sb3_per.DQfD"
            )
        if self.stream is not None:
            store_of(our_buffer(model, "CloningCallback(stream=...)")).router.number(self.stream)
        join(model, self._hooking)

    def _on_training_start(self) -> None:
        check_trains_itself(self.model, "CloningCallback")
        only_stream = self.locals.get("stream")  # of learn_offline
        if None not in (self.stream, only_stream) and self.stream != only_stream:
            raise ValueError(
                f"CloningCallback clones the stream {self.stream!r}, but learn_offline draws only from "
                f"{only_stream!r}, so nothing would be cloned: name the same stream, or leave one out"
            )

    def _hooking(self, run: Run) -> contextlib.AbstractContextManager[Any]:
        return self.model.actor.optimizer.register_step_pre_hook(self._add)

    def _on_step(self) -> bool:
        if run_of(self.model) is None:
            raise own_loop_error(self.model)
        return True

    def _on_training_end(self) -> None:
        run_if_not_entered(self)

    def _add(self, *_: object) -> None:
        """Adds the term's gradient to that of the algorithm's own loss, just before the actor's step."""
        model = self.model
        weight = self._schedule.value(max(model._current_progress_remaining, 0))
        self._schedule.calls += 1
        if weight == 0:
            return
        # SB3's own buffers do not say what they have given, but another batch from them serves as well.
        buffer = model.replay_buffer
        batch = last_batch(buffer) or buffer.sample(model.batch_size, env=model.get_vec_normalize_env())
        rows = self._rows_of(batch)
        if isinstance(rows, th.Tensor) and not len(rows):
            return self._warn_if_empty()
        with evaluating(model.actor, model.critic), th.enable_grad():
            actions = model.actor._predict(batch.observations, deterministic=True)
            with th.no_grad():
                values = model.critic(batch.observations, actions.detach())
                first = values[:, 0].mean(dim=1) if isinstance(values, th.Tensor) else values[0]  # TQC's are quantiles
            error = (actions[rows] - batch.actions[rows]).square().mean()
            (weight * first.abs().mean() * error).backward()
        self.logger.record("train/cloning_error", error.item())

    def _warn_if_empty(self) -> None:
        if not (self._has_warned or len(self.model.replay_buffer.stored_indices(self.stream, newest=1))):
            self._has_warned = True
            warn(
                f"The stream {self.stream!r} is empty, so nothing is cloned. Fill it with add_from() or add_rollout()."
            )

    def _rows_of(self, batch: Any) -> slice | th.Tensor:
        if self.stream is None:
            return slice(None)
        (rows,) = (batch.streams == store_of(self.model.replay_buffer).router.number(self.stream)).nonzero()
        return th.as_tensor(rows, device=self.model.device)

    def state_dict(self) -> dict[str, int]:
        """For checkpoints: how far a schedule over a number of the actor's steps has come."""
        return {"calls": self._schedule.calls}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The inverse of ``state_dict``."""
        self._schedule.calls = state["calls"]
