"""Prioritized replay for SB3's own algorithms."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._training import handover, logs
from sb3_per._training.feeds import OwnAlgorithm
from sb3_per._training.stock.arming import ArmedTraining, armed_training, disarm
from sb3_per._training.stock.weighting import WeightedTraining
from sb3_per._util.public import public


@public
class PrioritizedReplayCallback(BaseCallback):
    """Gives prioritized replay to a stock DQN, QR-DQN, SAC, TD3, DDPG, TQC or CrossQ with one of our buffers.

    At every gradient step it weights the critic's loss and feeds the errors back. It also gives the buffer the
    model's ``gamma``, ``n_steps`` and stack depth, moves its schedules and logs its ``stats()``. It does nothing on
    ``PrioritizedDQN``, which does all that itself.

    :param verbose: as for any callback
    """

    model: OffPolicyAlgorithm

    def __init__(self, verbose: int = 0) -> None:
        super().__init__(verbose)
        self._training: WeightedTraining | None = None
        self._armed: ArmedTraining | None = None

    @property
    def _buffer(self) -> SumTreeReplayBuffer:
        return cast(SumTreeReplayBuffer, self.model.replay_buffer)

    def _init_callback(self) -> None:
        self._detach()
        if isinstance(self.model, OwnAlgorithm):
            return
        disarm(self.model)
        training = WeightedTraining(self.model)
        buffer = training.check_buffer()
        handover.hand_over(self.model, buffer, self.model.replay_buffer_kwargs)
        handover.tell_stack_depth(self.model, buffer)
        handover.start_learning(self.model, buffer)
        self._training = training

    def _on_training_start(self) -> None:
        if self._training is not None:
            self._armed = armed_training(self)
            self._armed.replacement = self._train

    def _train(self, *args: Any, **kwargs: Any) -> None:
        cast(WeightedTraining, self._training)(*args, **kwargs)
        if not logs.has_stats(self.logger):
            logs.log_stats(self.logger, self._buffer)

    def _detach(self) -> None:
        if self._armed is not None:
            self._armed.detach()
        self._armed = self._training = None

    def _on_rollout_start(self) -> None:
        disarm(self.model)

    def _on_step(self) -> bool:
        interval = self.locals.get("log_interval")
        if self._training is not None and interval and (ended := np.count_nonzero(self.locals["dones"])):
            episodes = self.model._episode_num
            if (episodes + ended) // interval > episodes // interval:  # SB3 is about to write its log
                logs.log_stats(self.logger, self._buffer)
        return True

    def _on_training_end(self) -> None:
        disarm(self.model)
        self._detach()
