"""Behaviour cloning for SB3's actor-critic algorithms (Fujimoto and Gu 2021)."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_per._buffers.access import last_batch, our_buffer
from sb3_per._buffers.batches import ReplaySamples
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
    ``Q`` makes one weight suit rewards of any size. With TD3 and the default weight this is the loss of TD3+BC, which
    also normalises observations, as ``VecNormalize`` can. The term has no importance weights, and its squared error is
    logged as ``train/cloning_error``.

    ```python
    from stable_baselines3 import TD3

    from sb3_per import CloningCallback, PlaceholderEnv, SumTreeReplayBuffer, learn_offline, read_log

    table = {"level": [0.3, 0.1, 0.4, 0.2], "dose": [0.5, 1.5, 0.2, 0.9], "benefit": [2.0, 1.0, 3.0, 1.5]}
    log = read_log(table, observations="level", actions="dose", rewards="benefit", terminated=True)
    env = PlaceholderEnv(log.observation_space, log.action_space)
    model = TD3("MlpPolicy", env, replay_buffer_class=SumTreeReplayBuffer, batch_size=4)
    model.replay_buffer.add_from(log)
    learn_offline(model, 100, CloningCallback(weight=0.4))
    ```

    :param weight: a number, or a schedule as for the buffer's ``alpha``. ``(start, end, n)`` counts the actor's steps.
    :param stream: clone only the rows of a batch that come from this stream
    """

    model: Any  # SB3 has no common type for the algorithms with an actor and a critic

    def __init__(self, weight: ScheduleLike = 0.4, stream: str | None = None) -> None:
        super().__init__()
        self.weight = weight
        self.stream = stream
        self._has_warned = False

    @property
    def weight(self) -> ScheduleLike:
        """The weight of the cloning term. Assign a number or a schedule at any time."""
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
            buffer = our_buffer(model, "CloningCallback(stream=...)")
            store_of(buffer).router.number(self.stream)  # raises for an unknown name
        join(model, self._hook_optimizer)

    def _on_training_start(self) -> None:
        check_trains_itself(self.model, "CloningCallback")
        only_stream = self.locals.get("stream")  # of learn_offline
        if self.stream is not None and only_stream not in (None, self.stream):
            raise ValueError(
                f"CloningCallback clones the stream {self.stream!r}, but learn_offline draws only from "
                f"{only_stream!r}, so nothing would be cloned: name the same stream, or leave one out"
            )

    def _hook_optimizer(self, run: Run) -> contextlib.AbstractContextManager[object]:
        return self.model.actor.optimizer.register_step_pre_hook(self._add_gradient)

    def _on_step(self) -> bool:
        if run_of(self.model) is None:
            raise own_loop_error(self.model)
        return True

    def _on_training_end(self) -> None:
        run_if_not_entered(self)

    def _add_gradient(self, *_: object) -> None:
        """Add the term's gradient to that of the algorithm's own loss, just before the actor's step."""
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
            self._warn_if_empty()
            return
        with evaluating(model.actor, model.critic), th.enable_grad():
            actions = model.actor._predict(batch.observations, deterministic=True)
            value_size = self._mean_value_size(batch, actions)
            error = (actions[rows] - batch.actions[rows]).square().mean()
            (weight * value_size * error).backward()
        self.logger.record("train/cloning_error", error.item())

    @th.no_grad()
    def _mean_value_size(self, batch: ReplaySamples, actions: th.Tensor) -> th.Tensor:
        """Return ``mean(abs(Q))`` of the first critic, at the actor's actions."""
        values = self.model.critic(batch.observations, actions.detach())
        if isinstance(values, th.Tensor):  # TQC's are (rows, critics, quantiles)
            return values[:, 0].mean(dim=1).abs().mean()
        return values[0].abs().mean()

    def _warn_if_empty(self) -> None:
        if self._has_warned or len(self.model.replay_buffer.stored_indices(self.stream, newest=1)):
            return
        self._has_warned = True
        warn(f"The stream {self.stream!r} is empty, so nothing is cloned. Fill it with add_from() or add_rollout().")

    def _rows_of(self, batch: ReplaySamples) -> slice | th.Tensor:
        """Return the rows of a batch that are cloned."""
        if self.stream is None:
            return slice(None)
        number = store_of(self.model.replay_buffer).router.number(self.stream)
        return th.as_tensor(np.flatnonzero(batch.streams == number), device=self.model.device)

    def state_dict(self) -> dict[str, int]:
        """Return what a checkpoint keeps: how many of the actor's steps the schedule has counted."""
        return {"calls": self._schedule.calls}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Restore what ``state_dict`` returned."""
        self._schedule.calls = state["calls"]
