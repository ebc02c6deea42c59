"""The gradient step, its three hooks, and the parts that they hand over to."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_per._buffers.access import lap_threshold, log_stats
from sb3_per._buffers.batches import ReplaySamples
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.serving import logs
from sb3_per._dqn.base import DQNBase
from sb3_per._dqn.stepper.precision import MixedPrecision
from sb3_per._dqn.update.sequences import SequenceMemory
from sb3_per._dqn.update.targets import GreedyTarget, MunchausenTarget, TargetRule
from sb3_per._dqn.update.terms import Conservative, Term
from sb3_per._dqn.update.transitions import TransitionMemory
from sb3_per._envs import masks
from sb3_per._networks import weights
from sb3_per._networks.heads import SCALAR, Head
from sb3_per._networks.noisy import NoisyLinear, fresh_noise

_FULL_PRECISION = contextlib.nullcontext()


class Learning(DQNBase):
    def _gradient_step(self, memory: TransitionMemory, batch_size: int) -> float:
        stepper, optimizer = self._stepper, self.policy.optimizer
        batch = self._make_head().with_draws(memory.sample(batch_size))
        with self._make_precision(), fresh_noise(self._layers_with_noise()), memory.unrolled(self.q_net_target):
            with th.no_grad():
                targets = self.compute_target(batch)
            q_values = self._predictions(self.q_net, batch)
            losses = memory.as_column(batch, self.compute_loss(batch, q_values, targets))
            if self.conservative_weight:
                losses = losses + self._make_conservative_term()(batch, q_values, targets)
            loss = self._with_penalty(memory.weighted_mean(batch, losses))
            stepper.backward(loss, optimizer)
            with th.no_grad():
                stepper.clip(optimizer, self.max_grad_norm)
                errors = self.compute_priority(batch, q_values, targets) if memory.takes_errors else None
                value = memory.feed_back(batch, errors, loss)  # first, so that NaN leaves the weights intact
                stepper.step(optimizer)
        self._watch(batch, q_values, targets)
        return value

    def compute_target(self, batch: ReplaySamples) -> th.Tensor:
        """The values, ``(B, 1)``, towards which the Q-values of the batch's actions move. Runs without gradients."""
        return self._make_target_rule()(batch)

    def compute_loss(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Each row's loss, ``(B, 1)``, before importance weights.

        :param batch: the transitions
        :param q_values: ``(B, n_actions)``
        :param targets: from ``compute_target``
        """
        threshold, taken = lap_threshold(self.replay_buffer) or 1.0, self._branches.taken(q_values, batch.actions)
        return self._branches.mean(self._make_head().at(batch).loss(taken, targets, threshold))

    def compute_priority(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Each row's error, ``(B, 1)``, for ``update_priorities``. Runs without gradients."""
        return self._priority_signal(batch, q_values, targets, self.compute_loss)

    def _priority_signal(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor, loss: Term) -> th.Tensor:
        if self.priority_signal == "td":
            errors = self._make_head().error(self._branches.taken(q_values, batch.actions), targets)
            return errors if self._branches.count == 1 else self._branches.mean(errors.abs())
        irreducible = loss(batch, self._predictions(self.q_net_target, batch), targets)
        losses = loss(batch, q_values, targets)
        return (losses - irreducible).clamp(min=0).masked_fill(losses.isinf(), 0)

    def _predictions(self, network: th.nn.Module, batch: ReplaySamples) -> th.Tensor:
        head = self._make_head().at(batch)
        return head.predictions(self._stepper.outputs(network, batch.observations, head))

    def _first_errors(self, batch: ReplaySamples) -> np.ndarray:
        """For the steps that an actor sends."""
        batch = self._make_memory().for_hooks(batch)
        with th.no_grad():
            q_values = self._predictions(self.q_net, batch)
            errors = self.compute_priority(batch, q_values, self.compute_target(batch)).reshape(-1)
        return errors.masked_fill(errors.isinf(), 0).numpy(force=True)

    # The parts. They are made at each use, so an attribute that a callback assigns has its effect at once.

    def _make_head(self) -> Head:
        return SCALAR

    def _make_target_rule(self) -> TargetRule:
        shared = self._stepper, self._make_head(), self._branches, self.q_net_target
        settings = self.gamma, self.action_masking, self.value_rescaling
        if self.munchausen_weight:
            return MunchausenTarget(*shared, *settings, self.munchausen_weight, self.munchausen_temperature)
        chooser = self.q_net if self.double_q else self.q_net_target
        return GreedyTarget(*shared, *settings, chooser, bool(self.batch_norm_stats))

    def _make_conservative_term(self) -> Term:
        return Conservative(self._make_head(), self._branches, self.action_masking, self.conservative_weight)

    def _make_memory(self) -> TransitionMemory:
        form = masks.MaskFormat.of(self) if self._needs_current_masks() else None
        network: Any = self.q_net
        shared = self.replay_buffer, self._vec_normalize_env, self._stepper, network, self._branches
        if not self._is_recurrent:
            return TransitionMemory(*shared, self._image_layouts, form)
        hooks = self.compute_target, self.compute_loss, self.compute_priority
        are_own = all(getattr(hook, "__globals__", {}).get("__name__", "").startswith("sb3_per.") for hook in hooks)
        are_own = are_own and all(map(self._stepper.is_unobserved, (network, self.q_net_target)))
        return SequenceMemory(*shared, self._image_layouts, form, self.sequence_length, self.burn_in, not are_own)

    def _make_precision(self) -> contextlib.AbstractContextManager[None]:
        if not self.mixed_precision:
            return _FULL_PRECISION
        self._precision = self._precision or MixedPrecision(self.device)
        return self._precision.of(self.q_net, self.q_net_target)

    def _needs_current_masks(self) -> bool:
        return self.action_masking and bool(self.conservative_weight or self.munchausen_weight)

    def _layers_with_noise(self) -> Sequence[NoisyLinear]:
        return ()

    def _with_penalty(self, loss: th.Tensor) -> th.Tensor:
        """For a term that belongs to no row."""
        return loss

    def _watch(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> None:
        """Called after each gradient step, with what its hooks were given. The next step may overwrite the tensors."""

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take gradient steps on weighted batches, and feed their errors back."""
        memory = self._make_memory()
        if isinstance(buffer := self.replay_buffer, SumTreeReplayBuffer):
            buffer.set_progress(self._current_progress_remaining)
        self._set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        total_loss = 0.0
        for _ in range(gradient_steps):
            total_loss += self._gradient_step(memory, batch_size)
            self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", total_loss / max(gradient_steps, 1))
        if not logs.has_stats(self.logger):
            log_stats(self)

    def _set_training_mode(self, mode: bool) -> None:
        self._stepper.set_training_mode(self.policy, mode)

    def _on_step(self) -> None:
        super()._on_step()
        is_due = self._n_calls % (self.target_update_interval // self.n_envs or 1) == 0
        if is_due and self._stepper.may_have_buffers(self.q_net):
            weights.copy_buffers(self.q_net, self.q_net_target)  # SB3 copies only those of batch normalisation
