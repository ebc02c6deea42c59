"""Prioritized replay for SB3's own algorithms."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._algorithms.dqn import PrioritizedDQN
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._training import handover
from sb3_per._training.stock.weighting import WeightedTraining
from sb3_per._util.public import public


@public
class PrioritizedReplayCallback(BaseCallback):
    """Gives prioritized replay to a stock DQN, QR-DQN, SAC, TD3, DDPG, TQC or CrossQ with one of our buffers.

    At every gradient step it weights the critic's loss and feeds the errors back. It also moves the
    buffer's schedules and logs its ``stats()``. It does nothing on ``PrioritizedDQN``, which does all that itself.

    :param verbose: as for any callback
    """

    model: OffPolicyAlgorithm

    def __init__(self, verbose: int = 0) -> None:
        super().__init__(verbose)
        self._training: WeightedTraining | None = None
        self._root: BaseCallback | None = None
        self._start_time = 0.0
        self._n_updates = 0

    @property
    def _buffer(self) -> SumTreeReplayBuffer:
        return cast(SumTreeReplayBuffer, self.model.replay_buffer)

    def _init_callback(self) -> None:
        self._detach()
        if isinstance(self.model, PrioritizedDQN):
            return
        self._disarm()
        training = WeightedTraining(self.model)
        buffer = training.check_buffer()
        handover.hand_over(self.model, buffer, self.model.replay_buffer_kwargs)
        handover.start_learning(self.model, buffer)
        handover.warn_if_resuming_empty(self.model, buffer.n_transitions == 0)
        self._training = training

    def _on_training_start(self) -> None:
        if self._training is None:
            return
        # SB3 tells no callback about an exception. So the model is changed only between the moment when all
        # callbacks have finished with a rollout and the call of train() that follows at once.
        self._root = self.locals["callback"]
        vars(self._root)["on_rollout_end"] = self._end_rollout_and_arm
        self._start_time, self._n_updates = self.model.start_time, self.model._n_updates

    def _end_rollout_and_arm(self) -> None:
        root, model = cast(BaseCallback, self._root), self.model
        type(root).on_rollout_end(root)
        if root.model is not model or model.start_time != self._start_time:  # left over from a learn() that raised
            self._detach()
            return
        self._check_all_steps_were_weighted()
        if model.num_timesteps > model.learning_starts and model.gradient_steps != 0:
            vars(model)["train"] = self._train

    def _train(self, *args: Any, **kwargs: Any) -> None:
        self._disarm()
        cast(WeightedTraining, self._training)(*args, **kwargs)
        self._n_updates = self.model._n_updates
        if not handover.has_stats(self.logger):
            handover.log_stats(self.logger, self._buffer)

    def _check_all_steps_were_weighted(self) -> None:
        if self.model._n_updates != self._n_updates:
            raise RuntimeError(
                f"{type(self.model).__name__} took gradient steps that PrioritizedReplayCallback could not weight: "
                "something calls train() other than learn() does after a rollout"
            )

    def _disarm(self) -> None:
        if isinstance(getattr(vars(self.model).get("train"), "__self__", None), PrioritizedReplayCallback):
            del vars(self.model)["train"]

    def _detach(self) -> None:
        if self._root is not None and vars(self._root).get("on_rollout_end") == self._end_rollout_and_arm:
            del vars(self._root)["on_rollout_end"]
        self._root = self._training = None

    def _on_rollout_start(self) -> None:
        self._disarm()

    def _on_step(self) -> bool:
        interval = self.locals.get("log_interval")
        if self._training is not None and interval and (ended := np.count_nonzero(self.locals["dones"])):
            episodes = self.model._episode_num
            if (episodes + ended) // interval > episodes // interval:  # SB3 is about to write its log
                handover.log_stats(self.logger, self._buffer)
        return True

    def _on_training_end(self) -> None:
        self._disarm()
        self._detach()
