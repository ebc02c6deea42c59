"""The gradient step, its three hooks, and the parts that they hand over to."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_per._buffers.access import lap_threshold, log_stats
from sb3_per._buffers.batches import ReplaySamples
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.serving import logs
from sb3_per._dqn.base import DQNBase
from sb3_per._dqn.stepper import purity
from sb3_per._dqn.stepper.plain import Task, has_usual_zero_grad, parameters_of
from sb3_per._dqn.stepper.precision import MixedPrecision
from sb3_per._dqn.stepper.recording import taken_out
from sb3_per._dqn.update.sequences import SequenceMemory
from sb3_per._dqn.update.targets import GreedyTarget, MunchausenTarget, TargetRule, outputs_of
from sb3_per._dqn.update.terms import Conservative, Term
from sb3_per._dqn.update.transitions import TransitionMemory
from sb3_per._envs import masks
from sb3_per._networks import weights
from sb3_per._networks.heads import SCALAR, Head
from sb3_per._networks.noisy import NoisyLinear, fresh_noise
from sb3_per._util import checks

_FEW_WEIGHTS = 2**16  # copying so many takes less time than a call for each layer
# No recording is made if a user has overridden one of these members, and a change of one ends a recording.
# Only DQfD has _make_loss_terms.
_HOOKS = ("compute_target", "compute_loss", "compute_priority")
_OF_THE_TARGET = ("gamma", "_branches", "_make_head", "_make_target_rule", "_target_by_rule")
_OF_THE_LOSS = ("_predictions", "_priority_signal", "_make_conservative_term", "_make_loss_terms", "_with_penalty")


def _steps_every_weight(model: Learning) -> bool:
    """A recording gives gradients only to the optimiser's weights."""
    stepped = set(parameters_of(model.policy.optimizer))
    return all(weight in stepped for weight in model.q_net.parameters() if weight.requires_grad)


_TARGET = Task(uses=_OF_THE_TARGET, keep=th.clone)
_BACKWARD = Task(
    uses=(*_HOOKS, *_OF_THE_TARGET, *_OF_THE_LOSS, "_layers_with_noise"),
    keep=lambda outcome: outcome,
    suits=_steps_every_weight,
    has_gradients=True,
)


class _Outcome(NamedTuple):
    """What a backward pass gives."""

    q_values: th.Tensor
    targets: th.Tensor
    gradients: list[th.Tensor | None]  # for each of the optimiser's parameters
    # One read from the device serves for all: the rows' errors, the loss, and the square of the gradients' length.
    figures: th.Tensor


class Learning(DQNBase):
    """The side of our DQN that takes gradient steps."""

    def _gradient_step(self, memory: TransitionMemory, batch_size: int) -> float:
        """One whole update. Returns its loss."""
        optimizer = self.policy.optimizer
        batch = memory.sample(batch_size)
        outcome = self._recorded_backward_pass(batch, memory)
        figures = checks.numeric_array("errors", outcome.figures)
        loss, squared_norm = figures[-2:].tolist()
        errors = figures[:-2]
        memory.feed_back(batch, errors, loss)  # first, so that NaN leaves the weights intact
        self._stepper.clip(optimizer, self.max_grad_norm, math.sqrt(squared_norm))
        self._stepper.step(optimizer)
        self._watch(batch, outcome.q_values, outcome.targets)
        return loss

    def _backward_pass(self, batch: ReplaySamples, memory: TransitionMemory) -> _Outcome:
        """From a batch to gradients and errors. This is recorded, so it is torch alone, with no state in Python."""
        optimizer = self.policy.optimizer
        batch = self._make_head().with_draws(batch)
        with self._make_precision(), fresh_noise(self._layers_with_noise()), memory.unrolled(self.q_net_target):
            with th.no_grad():
                targets = self.compute_target(batch)
            q_values = self._predictions(self.q_net, batch)
            losses = memory.as_column(batch, self.compute_loss(batch, q_values, targets))
            if self.conservative_weight:
                losses = losses + self._make_conservative_term()(batch, q_values, targets)
            loss = self._with_penalty(memory.weighted_mean(batch, losses))
            self._stepper.backward(loss, optimizer)
            with th.no_grad():
                gradients = [parameter.grad for parameter in parameters_of(optimizer)]
                figures = [loss, _squared_norm(gradients)]
                if memory.takes_errors:
                    figures.insert(0, self.compute_priority(batch, q_values, targets))
                return _Outcome(q_values.detach(), targets, gradients, th.cat([one.reshape(-1) for one in figures]))

    def _recorded_backward_pass(self, batch: ReplaySamples, memory: TransitionMemory) -> _Outcome:
        """What ``_backward_pass`` does, from a recording if there is one."""
        optimizer = self.policy.optimizer
        if not has_usual_zero_grad(optimizer):
            return self._backward_pass(batch, memory)
        parameters = parameters_of(optimizer)
        settings = memory.settings, list(map(id, parameters))
        outcome = self._stepper.run(_BACKWARD, self._backward_pass, (batch, memory), self._both_networks(), settings)
        for parameter, gradient in zip(parameters, outcome.gradients, strict=True):
            # A replay overwrites its own gradients, and a user may keep a weight's, or change it.
            if gradient is not parameter.grad:
                parameter.grad = None if gradient is None else taken_out(gradient)
        return outcome

    def _both_networks(self) -> tuple[th.nn.Module, ...]:
        return self.q_net, self.q_net_target

    def compute_target(self, batch: ReplaySamples) -> th.Tensor:
        """The values, ``(B, 1)``, towards which the Q-values of the batch's actions move. Runs without gradients.

        With an LSTM, the two networks know the past of ``batch.observations``, ``batch.next_observations`` and
        ``batch.one_step.next_observations``. Within any of the three hooks, call them with those very objects, since
        a slice or a copy raises an error. Both networks have run before the hook, so editing those has no effect.
        """
        if th.is_grad_enabled():  # a user has called it, and may want them
            return self._target_by_rule(batch)
        return self._stepper.run(_TARGET, self._target_by_rule, (batch,), self._both_networks())

    def _target_by_rule(self, batch: ReplaySamples) -> th.Tensor:
        return self._make_target_rule()(batch)

    def compute_loss(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Each row's loss in the rewards' own units. ``Units.compute_loss`` describes the arguments."""
        threshold = lap_threshold(self.replay_buffer) or 1.0
        taken = self._branches.taken(q_values, batch.actions)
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
        return head.predictions(outputs_of(network, batch.observations, head))

    def _first_errors(self, batch: ReplaySamples) -> np.ndarray:
        """The errors that give their first priorities to the steps that an actor sends."""
        batch = self._make_memory().for_hooks(batch)
        with th.no_grad():
            q_values = self._predictions(self.q_net, batch)
            errors = self.compute_priority(batch, q_values, self.compute_target(batch)).reshape(-1)
        return errors.masked_fill(errors.isinf(), 0).numpy(force=True)

    # The parts. They are made at each use, so an attribute that a callback assigns has its effect at once.

    def _make_head(self) -> Head:
        return SCALAR

    def _make_target_rule(self) -> TargetRule:
        shared: dict[str, Any] = {
            "head": self._make_head(),
            "branches": self._branches,
            "network": self.q_net_target,
            "gamma": self.gamma,
            "is_masked": self.action_masking,
            "is_rescaled": self.value_rescaling,
        }
        if self.munchausen_weight:
            return MunchausenTarget(**shared, weight=self.munchausen_weight, temperature=self.munchausen_temperature)
        chooser = self.q_net if self.double_q else self.q_net_target
        return GreedyTarget(**shared, chooser=chooser, has_batch_statistics=bool(self.batch_norm_stats))

    def _make_conservative_term(self) -> Term:
        return Conservative(self._make_head(), self._branches, self.action_masking, self.conservative_weight)

    def _make_memory(self) -> TransitionMemory:
        shared: dict[str, Any] = {
            "buffer": self.replay_buffer,
            "normalizer": self._vec_normalize_env,
            "stepper": self._stepper,
            "network": self.q_net,
            "branches": self._branches,
            "image_layouts": self._image_layouts,
            "current_masks": masks.MaskFormat.of(self) if self._needs_current_masks() else None,
        }
        if not self._is_recurrent:
            return TransitionMemory(**shared)
        has_own_hooks = purity.is_not_overridden(self, _HOOKS)
        is_unobserved = (
            self._takes_shortcuts and has_own_hooks and all(map(purity.is_unobserved, self._both_networks()))
        )
        return SequenceMemory(
            **shared, length=self.sequence_length, burn_in=self.burn_in, copies_next_observations=not is_unobserved
        )

    def _make_precision(self) -> contextlib.AbstractContextManager[object]:
        """The context that chooses how large layers multiply in a gradient step."""
        if not self.mixed_precision:
            return self._stepper.products(self._both_networks())
        self._precision = self._precision or MixedPrecision(self.device)
        return self._precision.of(self._both_networks())

    def _needs_current_masks(self) -> bool:
        return self.action_masking and bool(self.conservative_weight or self.munchausen_weight)

    def _layers_with_noise(self) -> Sequence[NoisyLinear]:
        return ()

    def _with_penalty(self, loss: th.Tensor) -> th.Tensor:
        """Add any term that belongs to no row."""
        return loss

    def _watch(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> None:
        """Called after each gradient step, with what its hooks were given. The next step may overwrite the tensors."""

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take gradient steps on weighted batches, and feed their errors back."""
        memory = self._make_memory()
        if isinstance(self.replay_buffer, SumTreeReplayBuffer):
            self.replay_buffer.set_progress(self._current_progress_remaining)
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
        if is_due and _has_buffers(self.q_net):
            weights.copy_buffers(self.q_net, self.q_net_target)  # SB3 copies only those of batch normalisation


def _squared_norm(gradients: list[th.Tensor | None]) -> th.Tensor:
    flat = [gradient.reshape(-1) for gradient in gradients if gradient is not None]
    if sum(numbers.numel() for numbers in flat) < _FEW_WEIGHTS:
        together = th.cat(flat)
        return together.dot(together)
    return th.stack([numbers.dot(numbers) for numbers in flat]).sum()


def _has_buffers(network: th.nn.Module) -> bool:
    """Asking ``network.buffers()`` takes ten times as long."""
    modules = [network]
    for module in modules:
        if vars(module).get("_buffers", True):
            return True
        modules += [child for child in vars(module)["_modules"].values() if child is not None]
    return False
