"""Faster ways to the same gradient step. benchmarks/training.py measures them."""

from __future__ import annotations

import torch as th
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_per._buffers.batches import ReplaySamples
from sb3_per._policies.images import DataEfficientCNN


def fuse_where_possible(optimizer: th.optim.Optimizer, device: th.device) -> None:
    """Run Adam as one kernel where torch has that, whatever the file that its state came from says."""
    if type(optimizer) is th.optim.Adam:
        state = optimizer.state_dict()
        for group in state["param_groups"]:
            group["fused"] = device.type == "cuda" or (device.type == "cpu" and th.__version__ >= "2.4") or None
        optimizer.load_state_dict(state)  # which puts the step counts where that kernel needs them


def clip_gradients(parameters: list[th.Tensor], max_norm: float) -> None:
    th.nn.utils.clip_grad_norm_(parameters, max_norm, foreach=parameters[0].device.type in ("cpu", "cuda"))


def channels_last(batch: ReplaySamples, extractor: th.nn.Module | None) -> ReplaySamples:
    """The same images in the memory layout in which the CPU convolves fastest.

    The weights keep theirs, so saved models stay plain. A custom network may rely on the usual layout.
    """
    if type(extractor) not in (NatureCNN, DataEfficientCNN) or batch.observations.device.type != "cpu":
        return batch
    return batch._replace(
        observations=_interleaved(batch.observations), next_observations=_interleaved(batch.next_observations)
    )


def _interleaved(images: th.Tensor) -> th.Tensor:
    return images.contiguous(memory_format=th.channels_last)
