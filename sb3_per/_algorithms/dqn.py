"""The learning rule of a DQN that uses what our buffers offer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy
from torch.nn import functional

from sb3_per._algorithms import speedups
from sb3_per._algorithms.files import DQNFiles
from sb3_per._buffers.batches import ReplaySamples, check_has_weights
from sb3_per._buffers.buffer import SumTreeReplayBuffer, lap_threshold, store_of
from sb3_per._training import logs
from sb3_per._util import checks
from sb3_per._util.public import public

RowLoss = Callable[[ReplaySamples, th.Tensor, th.Tensor], th.Tensor]

_REDUCIBLE_EPSILON = 0.01


@public
class PrioritizedDQN(DQNFiles):
    """SB3's ``DQN`` with importance weights, TD errors fed back as priorities, and Double Q-learning.

    It takes all of ``DQN``'s arguments, and gives its buffer ``gamma``, ``n_steps`` and the env's stack depth.
    ``replay_buffer_class`` defaults to ``PrioritizedReplayBuffer`` and may be a registered name.
    ``policy_kwargs={"dueling": True}`` gives dueling heads.

    To change the algorithm, override ``compute_target``, ``compute_loss`` or ``compute_priority``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class
    :param env: the environment, or its id
    :param double_q: whether the online network chooses the action that the target network values
    :param priority_signal: ``"td"``, or ``"reducible"``: the online network's loss less the target network's
    """

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: gym.Env | VecEnv | str,
        *args: Any,
        double_q: bool = True,
        priority_signal: str = "td",
        **kwargs: Any,
    ) -> None:
        self.double_q = double_q
        self.priority_signal = priority_signal
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        self.double_q = checks.flag("double_q", self.double_q)
        checks.choice("priority_signal", self.priority_signal, ("td", "reducible"))
        super()._setup_model()

    def _buffer_keywords(self) -> dict[str, Any]:
        keywords = super()._buffer_keywords()
        if self.priority_signal == "reducible" and keywords.get("prioritization") != "lap":
            keywords.setdefault("epsilon", _REDUCIBLE_EPSILON)
        return keywords

    def compute_target(self, batch: ReplaySamples) -> th.Tensor:
        """The values, ``(B, 1)``, towards which the Q-values of the batch's actions move. Runs without gradients."""
        next_values = self.q_net_target(batch.next_observations)
        if self.double_q:
            with self._without_batch_statistics():
                best = next_values.gather(1, self.q_net(batch.next_observations).argmax(dim=1, keepdim=True))
        else:
            best = next_values.amax(dim=1, keepdim=True)
        discounts = self.gamma if batch.discounts is None else batch.discounts
        return th.addcmul(batch.rewards, best, (1 - batch.dones) * discounts)

    def compute_loss(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Each row's loss, ``(B, 1)``, before importance weights.

        :param batch: the transitions
        :param q_values: ``(B, n_actions)``
        :param targets: from ``compute_target``
        """
        delta = lap_threshold(self.replay_buffer) or 1.0
        return functional.huber_loss(q_values.gather(1, batch.actions.long()), targets, reduction="none", delta=delta)

    def compute_priority(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Each row's error, ``(B, 1)``, for ``update_priorities``. Runs without gradients."""
        return self._priority_signal(batch, q_values, targets, self.compute_loss)

    def _priority_signal(
        self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor, loss: RowLoss
    ) -> th.Tensor:
        if self.priority_signal == "td":
            return targets - q_values.gather(1, batch.actions.long())
        irreducible = loss(batch, self.q_net_target(batch.observations), targets)
        losses = loss(batch, q_values, targets)
        return (losses - irreducible).clamp(min=0).masked_fill(losses.isinf(), 0)

    def _batch_loss(self, batch: ReplaySamples, row_losses: th.Tensor) -> th.Tensor:
        if row_losses.numel() != len(batch.rewards):
            raise ValueError(f"compute_loss must return one loss per row, got shape {tuple(row_losses.shape)}")
        if not isinstance(self.replay_buffer, SumTreeReplayBuffer):
            return row_losses.mean()
        return (row_losses.reshape(-1, 1) * batch.weights).mean()

    @contextlib.contextmanager
    def _without_batch_statistics(self) -> Iterator[None]:
        """Choosing actions must not move batch normalisation's running averages."""
        switch = bool(self.batch_norm_stats) and self.q_net.training
        if switch:
            self.q_net.set_training_mode(False)
        try:
            yield
        finally:
            if switch:
                self.q_net.set_training_mode(True)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take gradient steps on weighted batches, and feed their errors back."""
        self._train(gradient_steps, batch_size)

    def _train(self, gradient_steps: int, batch_size: int, **sampling: Any) -> None:
        buffer: Any = self.replay_buffer
        is_ours = isinstance(buffer, SumTreeReplayBuffer)
        if is_ours:
            buffer.set_progress(self._current_progress_remaining)
        if not self.q_net.training:
            self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        parameters = [parameter for group in self.policy.optimizer.param_groups for parameter in group["params"]]
        feeds_back = is_ours and store_of(buffer).options.prioritization != "uniform"

        total_loss = 0.0
        for _ in range(gradient_steps):
            batch = buffer.sample(batch_size, env=self._vec_normalize_env, **sampling)
            if is_ours:
                check_has_weights(batch, buffer)
                batch = speedups.channels_last(batch, self.q_net.features_extractor)
            total_loss += self._gradient_step(batch, parameters, feeds_back)
            self._n_updates += 1

        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", total_loss / max(gradient_steps, 1))
        if is_ours and not logs.has_stats(self.logger):
            logs.log_stats(self.logger, buffer)

    def _gradient_step(self, batch: ReplaySamples, parameters: list[th.Tensor], feeds_back: bool) -> float:
        with th.no_grad():
            targets = self.compute_target(batch)
        q_values = self.q_net(batch.observations)
        loss = self._batch_loss(batch, self.compute_loss(batch, q_values, targets))
        for parameter in parameters:
            parameter.grad = None
        loss.backward()

        with th.no_grad():
            speedups.clip_gradients(parameters, self.max_grad_norm)
            if feeds_back:
                # One read from the device serves the priorities and the log. It comes before the optimiser's
                # step so that an error of NaN stops training with the network intact.
                errors = self.compute_priority(batch, q_values, targets)
                values = checks.numeric_array("errors", th.cat((errors.reshape(-1), loss.reshape(1))))
                if math.isinf(values[-1]):  # an infinite value marks a forbidden action, and teaches nothing
                    values[:-1][np.isinf(values[:-1])] = 0
                cast(SumTreeReplayBuffer, self.replay_buffer).update_priorities(batch.indices, values[:-1])
        self.policy.optimizer.step()
        return float(values[-1]) if feeds_back else loss.item()
