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

from sb3_per._algorithms.augmentation import image_keys, on_images
from sb3_per._algorithms.masking import DQNMasking, without_forbidden
from sb3_per._buffers.batches import ReplaySamples, check_has_weights
from sb3_per._buffers.buffer import SumTreeReplayBuffer, lap_threshold, store_of
from sb3_per._policies import images, speedups
from sb3_per._training import logs, masks
from sb3_per._util import checks
from sb3_per._util.public import public

RowLoss = Callable[[ReplaySamples, th.Tensor, th.Tensor], th.Tensor]

_REDUCIBLE_EPSILON = 0.01


@public
class PrioritizedDQN(DQNMasking):
    """SB3's ``DQN`` with importance weights, TD errors fed back as priorities, and Double Q-learning.

    It takes all of ``DQN``'s arguments, and gives its buffer ``gamma``, ``n_steps`` and the env's stack depth.
    ``replay_buffer_class`` defaults to ``PrioritizedReplayBuffer`` and may be a registered name.
    ``policy_kwargs={"dueling": True}`` gives dueling heads.

    To change the algorithm, override ``compute_target``, ``compute_loss`` or ``compute_priority``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class
    :param env: the environment, or its id
    :param double_q: whether the online network chooses the action that the target network values
    :param priority_signal: ``"td"``, or ``"reducible"``: the online network's loss less the target network's
    :param action_masking: never explore, choose or bootstrap from a forbidden action. The mask comes from the env's
        ``action_masks()``, else a Dict observation's ``"action_mask"``, else ``info["action_mask"]``.
    :param augment_images: DrQ's random shift and intensity on the images of training batches
    """

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: gym.Env | VecEnv | str,
        *args: Any,
        double_q: bool = True,
        priority_signal: str = "td",
        action_masking: bool = False,
        augment_images: bool = False,
        **kwargs: Any,
    ) -> None:
        self.double_q = double_q
        self.priority_signal = priority_signal
        self.action_masking = action_masking
        self.augment_images = augment_images
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        self.double_q = checks.flag("double_q", self.double_q)
        checks.choice("priority_signal", self.priority_signal, ("td", "reducible"))
        self._image_keys = []
        if checks.flag("augment_images", self.augment_images):
            self._image_keys = image_keys(self.observation_space, not self.policy_kwargs.get("normalize_images", True))
        super()._setup_model()

    def _buffer_keywords(self) -> dict[str, Any]:
        keywords = super()._buffer_keywords()
        if self.priority_signal == "reducible" and keywords.get("prioritization") != "lap":
            keywords.setdefault("epsilon", _REDUCIBLE_EPSILON)
        return keywords

    def compute_target(self, batch: ReplaySamples) -> th.Tensor:
        """The values, ``(B, 1)``, towards which the Q-values of the batch's actions move. Runs without gradients."""
        next_values = speedups.call(self.q_net_target, batch.next_observations)
        if self.double_q or self.action_masking:
            best = next_values.gather(1, self._next_actions(batch, next_values))
        else:
            best = next_values.amax(dim=1, keepdim=True)
        return th.addcmul(batch.rewards, best, self._discounts(batch))

    def _next_actions(self, batch: ReplaySamples, target_values: th.Tensor) -> th.Tensor:
        """``(B, 1)``: those to bootstrap from."""
        values = target_values
        if self.double_q:
            with self._without_batch_statistics():
                values = speedups.call(self.q_net, batch.next_observations)
        if self.action_masking:
            values = without_forbidden(values, batch.extras[masks.EXTRA])
        return values.argmax(dim=1, keepdim=True)

    def _discounts(self, batch: ReplaySamples) -> th.Tensor:
        if batch.discounts is None:  # gamma * (1 - dones), in one call
            return th.rsub(batch.dones, self.gamma, alpha=self.gamma)
        return th.addcmul(batch.discounts, batch.discounts, batch.dones, value=-1)

    def _outputs(self, network: th.nn.Module, obs: Any) -> th.Tensor:
        """What ``compute_loss`` and ``compute_priority`` are given."""
        return speedups.call(network, obs)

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
        irreducible = loss(batch, self._outputs(self.q_net_target, batch.observations), targets)
        losses = loss(batch, q_values, targets)
        return (losses - irreducible).clamp(min=0).masked_fill(losses.isinf(), 0)

    def _first_errors(self, batch: ReplaySamples) -> np.ndarray:
        with th.no_grad():
            outputs = self._outputs(self.q_net, batch.observations)
            errors = self.compute_priority(batch, outputs, self.compute_target(batch)).reshape(-1)
        return errors.masked_fill(errors.isinf(), 0).numpy(force=True)

    def _batch_loss(self, batch: ReplaySamples, row_losses: th.Tensor) -> th.Tensor:
        if row_losses.numel() != len(batch.rewards):
            raise ValueError(f"compute_loss must return one loss per row, got shape {tuple(row_losses.shape)}")
        if not isinstance(self.replay_buffer, SumTreeReplayBuffer):
            return row_losses.mean()
        if row_losses.shape != batch.weights.shape:  # even a view costs a step of the backward pass
            row_losses = row_losses.reshape(-1, 1)
        return (row_losses * batch.weights).mean()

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
        speedups.set_training_mode(self.policy, True)
        self._update_learning_rate(self.policy.optimizer)
        parameters = [parameter for group in self.policy.optimizer.param_groups for parameter in group["params"]]
        feeds_back = is_ours and store_of(buffer).options.prioritization != "uniform"

        total_loss = 0.0
        for _ in range(gradient_steps):
            batch = buffer.sample(batch_size, env=self._vec_normalize_env, **sampling)
            if self._image_keys:
                batch = on_images(batch, self._image_keys, images.shifted)
            if is_ours:
                check_has_weights(batch, buffer)
                batch = speedups.channels_last(batch, self.q_net.features_extractor)
            if self._image_keys:  # last, since floats are slower to move
                batch = on_images(batch, self._image_keys, images.with_random_intensity)
            total_loss += self._gradient_step(batch, parameters, feeds_back)
            self._n_updates += 1

        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", total_loss / max(gradient_steps, 1))
        if is_ours and not logs.has_stats(self.logger):
            logs.log_stats(self.logger, buffer)

    def _gradient_step(self, batch: ReplaySamples, parameters: list[th.Tensor], feeds_back: bool) -> float:
        with th.no_grad():
            targets = self.compute_target(batch)
        q_values = self._outputs(self.q_net, batch.observations)
        loss = self._batch_loss(batch, self.compute_loss(batch, q_values, targets))
        for parameter in parameters:
            parameter.grad = None
        speedups.backward(loss)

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
            speedups.step(self.policy.optimizer)
        return float(values[-1]) if feeds_back else loss.item()
