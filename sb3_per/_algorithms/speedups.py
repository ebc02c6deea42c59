"""Faster ways to the same gradient step. benchmarks/training.py measures them."""

from __future__ import annotations

import torch as th
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_per._buffers.batches import ReplaySamples


def fused(optimizer: th.optim.Optimizer, device: th.device) -> th.optim.Optimizer:
    """A new Adam as one kernel, where torch has that."""
    is_offered = device.type == "cuda" or (device.type == "cpu" and th.__version__ >= "2.4")
    if type(optimizer) is not th.optim.Adam or not is_offered:
        return optimizer
    return th.optim.Adam([{**group, "fused": True} for group in optimizer.param_groups], fused=True)


def clip_gradients(parameters: list[th.Tensor], max_norm: float) -> None:
    th.nn.utils.clip_grad_norm_(parameters, max_norm, foreach=parameters[0].device.type in ("cpu", "cuda"))


def channels_last(batch: ReplaySamples, extractor: th.nn.Module | None) -> ReplaySamples:
    """The same images in the memory layout in which the CPU convolves fastest.

    The weights keep theirs, so saved models stay plain. A custom network may rely on the usual layout.
    """
    if type(extractor) is not NatureCNN or batch.observations.device.type != "cpu":
        return batch
    return batch._replace(
        observations=_interleaved(batch.observations), next_observations=_interleaved(batch.next_observations)
    )


def _interleaved(images: th.Tensor) -> th.Tensor:
    return images.contiguous(memory_format=th.channels_last)
