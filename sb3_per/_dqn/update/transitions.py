"""Memories. A memory gives the rows that a gradient step learns from, weighs their losses, and takes their errors."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_per._buffers.access import lap_threshold, uses_errors
from sb3_per._buffers.batches import ReplaySamples, check_has_weights
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._buffers.serving.gaps import NOT_FINITE
from sb3_per._dqn.stepper.plain import Stepper
from sb3_per._dqn.update.augmentation import on_images, shifted, with_random_intensity
from sb3_per._envs import masks
from sb3_per._networks.branches import Branches

_NOTHING = contextlib.nullcontext()


@dataclasses.dataclass
class TransitionMemory:
    """Each row is one transition. A buffer that is not ours gives no weights and takes no errors."""

    buffer: Any
    normalizer: VecNormalize | None
    stepper: Stepper
    network: nn.Module
    branches: Branches
    image_layouts: Mapping[Any, bool]  # for each image to augment, whether its channels come last
    current_masks: masks.MaskFormat | None  # if the rows need those of their own states

    def __post_init__(self) -> None:
        self._is_ours = isinstance(self.buffer, SumTreeReplayBuffer)
        self.takes_errors = self._is_ours and uses_errors(self.buffer)
        # All about the buffer on which a loss depends, besides the batch.
        self.settings = self._is_ours and (self.takes_errors, lap_threshold(self.buffer), self.buffer.stream_names)

    def sample(self, batch_size: int) -> ReplaySamples:
        with _NOTHING if self.current_masks is None else store_of(self.buffer).lock:  # so that no row is evicted
            batch = self.buffer.sample(batch_size, env=self.normalizer)
            if self._is_ours:
                check_has_weights(batch, self.buffer)
            batch = self.for_hooks(batch)
        if self.image_layouts:
            batch = on_images(batch, self.image_layouts, shifted)
        if self._is_ours:
            batch = self._arranged(batch)
        if self.image_layouts:  # last, since floats are slower to move
            batch = on_images(batch, self.image_layouts, with_random_intensity)
        return batch

    def _arranged(self, batch: ReplaySamples) -> ReplaySamples:
        obs = self.stepper.arranged(batch.observations, self.network)
        if obs is batch.observations:
            return batch
        next_obs = self.stepper.arranged(batch.next_observations, self.network)
        return batch._replace(observations=obs, next_observations=next_obs)

    def for_hooks(self, batch: ReplaySamples) -> ReplaySamples:
        """The batch as the hooks take it: with choices counted from 0, and with the masks that are needed."""
        if not self.branches.is_plain:
            batch = batch._replace(actions=self.branches.choices_in(batch.actions))
        if self.current_masks is not None:
            allowed = self.current_masks.of_own_states(store_of(self.buffer), batch.indices)
            batch.extras[masks.CURRENT] = th.as_tensor(allowed.view(np.int8), device=batch.actions.device)
            if batch.one_step is not None:
                batch.one_step.extras[masks.CURRENT] = batch.extras[masks.CURRENT]
        return batch

    def unrolled(self, target_network: nn.Module) -> contextlib.AbstractContextManager[None]:
        """A context in which the networks may be called with the last batch's observations."""
        return _NOTHING

    def as_column(self, batch: ReplaySamples, losses: th.Tensor) -> th.Tensor:
        """The rows' losses as ``(B, 1)``."""
        if losses.numel() != len(batch.rewards):
            raise ValueError(f"compute_loss must return one loss per row, got shape {tuple(losses.shape)}")
        # Even a view costs a step of the backward pass.
        return losses if losses.shape == batch.rewards.shape else losses.reshape(-1, 1)

    def weighted_mean(self, batch: ReplaySamples, losses: th.Tensor) -> th.Tensor:
        return (losses * batch.weights).mean() if self._is_ours else losses.mean()

    def feed_back(self, batch: ReplaySamples, errors: np.ndarray, loss: float) -> None:
        """Give the rows' errors to the buffer, if it takes them. Raises if the loss is NaN."""
        if math.isnan(loss):
            raise ValueError(NOT_FINITE)
        if math.isinf(loss):  # an infinite value marks a forbidden action, and teaches nothing
            errors = np.where(np.isinf(errors), 0, errors)
        if self.takes_errors:
            self._update_priorities(batch, errors)

    def _update_priorities(self, batch: ReplaySamples, errors: np.ndarray) -> None:
        self.buffer.update_priorities(batch.indices, errors)
