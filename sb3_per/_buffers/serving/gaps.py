"""Keeps a NaN in loaded observations from reaching a stock model's weights. With priorities, the errors do that."""

from __future__ import annotations

import math
from typing import Any

import torch as th
from stable_baselines3.common.save_util import recursive_getattr

NOT_FINITE = (
    "the loss or its gradient is NaN, and must be finite, so training stops with the weights intact. If the stored "
    "observations hold NaN or infinity, replace those values and load the data again, or use a features extractor that "
    "does. Otherwise, lower the learning rate"
)


def has_gaps(batch: Any) -> bool:
    total = 0.0
    for observations in (batch.observations, batch.next_observations):
        for tensor in observations.values() if isinstance(observations, dict) else [observations]:
            if tensor.is_floating_point():
                total = total + tensor.sum()
    return not math.isfinite(total)


def guard_optimizers(model: Any) -> None:
    """A network may expect such values, so only its gradients can tell."""
    for name in model._get_torch_save_params()[0]:
        optimizer = recursive_getattr(model, name)
        if isinstance(optimizer, th.optim.Optimizer):
            optimizer.register_step_pre_hook(_check_gradients)


def _check_gradients(optimizer: th.optim.Optimizer, *_: object) -> None:
    gradients = [one.grad for group in optimizer.param_groups for one in group["params"] if one.grad is not None]
    if not math.isfinite(sum(gradient.sum() for gradient in gradients)):
        raise ValueError(NOT_FINITE)
