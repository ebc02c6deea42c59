"""Keeps a *gap*, which is a NaN or an infinity in loaded observations, from reaching a stock model's weights.

A buffer with priorities needs none of this: it refuses the errors of such a batch before the optimiser's step.
"""

from __future__ import annotations

import math

import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

from sb3_per._buffers.batches import ReplaySamples

NOT_FINITE = (
    "the loss or its gradient is NaN, and must be finite, so training stops with the weights intact. If the stored "
    "observations hold NaN or infinity, replace those values and load the data again, or use a features extractor that "
    "does. Otherwise, lower the learning rate"
)


def has_gaps(batch: ReplaySamples) -> bool:
    """Return whether any observation of the batch is not finite."""
    total = 0.0
    for observations in (batch.observations, batch.next_observations):
        tensors = observations.values() if isinstance(observations, dict) else [observations]
        for tensor in tensors:
            if tensor.is_floating_point():
                total = total + tensor.sum()
    return not math.isfinite(total)


def guard_optimizers(model: OffPolicyAlgorithm) -> None:
    """Make each of the model's optimisers refuse gradients that are not finite.

    The batch itself cannot be refused, since a features extractor may expect gaps and fill them.
    """
    names, _ = model._get_torch_save_params()
    for name in names:
        optimizer = recursive_getattr(model, name)
        if isinstance(optimizer, th.optim.Optimizer):
            optimizer.register_step_pre_hook(_check_gradients)


def _check_gradients(optimizer: th.optim.Optimizer, *_: object) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    total = sum(parameter.grad.sum() for parameter in parameters if parameter.grad is not None)
    if not math.isfinite(total):
        raise ValueError(NOT_FINITE)
