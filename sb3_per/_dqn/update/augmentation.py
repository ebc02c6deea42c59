"""DrQ's augmentation (Kostrikov et al. 2021) of the images in a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch.nn import functional

from sb3_per._buffers.batches import ReplaySamples
from sb3_per._store.layout import subspaces
from sb3_per._util.warn import warn

_LARGEST_SHIFT = 4
_INTENSITY_STD = 0.05
_MOST_COLOURS = 4
_EACH_ITS_OWN = slice(None)

Change = Callable[[th.Tensor], th.Tensor]  # of (B, C, H, W) images
Groups = tuple[int, th.Tensor]  # how many groups of images there are, and each image's: one group changes alike


def image_layouts(space: spaces.Space, are_normalized: bool, transposed: Collection[Any] = ()) -> dict[Any, bool]:
    """Whether each image has its channels last. The key is ``None`` if the whole observation is an image."""
    layouts = {
        key: _is_channel_last(part)
        for key, part in subspaces(space).items()
        if is_image_space(part, normalized_image=are_normalized)
    }
    if not layouts:
        raise ValueError(
            f"augment_images=True needs images: uint8 from 0 to 255, of three axes, or any Box of three axes with "
            f"policy_kwargs={{'normalize_images': False}}. The observations are {space}"
        )
    return {key: is_channel_last and key not in transposed for key, is_channel_last in layouts.items()}


def _is_channel_last(space: Any) -> bool:
    """The channels are the smaller outer axis, as in SB3, unless two equal axes show a board with many planes."""
    first, middle, last = space.shape
    if is_image_space(space):
        return last < first
    if first == middle == last:
        warn(f"augment_images cannot tell which axis of {space} holds the channels, and takes the first.")
    return middle != last and (first == middle > _MOST_COLOURS or last < first)


def on_each_image(obs: Any, layouts: Mapping[Any, bool], change: Change) -> Any:
    """The observations, with ``change`` applied to those parts that are images."""
    if None in layouts:
        return _changed(obs, change, is_channel_last=layouts[None])
    return obs | {key: _changed(obs[key], change, is_channel_last) for key, is_channel_last in layouts.items()}


def _changed(images: th.Tensor, change: Change, is_channel_last: bool) -> th.Tensor:
    if is_channel_last:
        return change(images.movedim(3, 1)).movedim(1, 3).contiguous()
    return change(images)


def on_images(batch: ReplaySamples, layouts: Mapping[Any, bool], change: Change) -> ReplaySamples:
    """The batch, with ``change`` applied to the images of all of its states."""
    changed = functools.partial(on_each_image, layouts=layouts, change=change)
    one_step = getattr(batch, "one_step", None)  # the batches of SB3's buffers lack it
    if one_step is not None:
        batch = batch._replace(one_step=one_step._replace(next_observations=changed(one_step.next_observations)))
    return batch._replace(observations=changed(batch.observations), next_observations=changed(batch.next_observations))


def shifted(images: th.Tensor, groups: Groups | None = None) -> th.Tensor:
    """Move each of ``(B, C, H, W)`` images at random, with its edge pixels repeated to fill the gap."""
    count, _, height, width = images.shape
    n_draws, owners = groups or (count, _EACH_ITS_OWN)
    if images.dtype is not th.uint8:
        images = images.float()
    padded = functional.pad(images, [_LARGEST_SHIFT] * 4, mode="replicate")
    down, right = th.randint(2 * _LARGEST_SHIFT + 1, (2, n_draws), device=images.device)[:, owners]
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    return windows[th.arange(count, device=images.device), :, down, right]


def with_random_intensity(images: th.Tensor, groups: Groups | None = None) -> th.Tensor:
    """Make each image a little lighter or darker. The results are floats, on the same scale."""
    n_draws, owners = groups or (len(images), _EACH_ITS_OWN)
    factors = 1 + _INTENSITY_STD * th.randn(n_draws, 1, 1, 1, device=images.device).clamp_(-2, 2)
    return images.to(th.float32, copy=True).mul_(factors[owners])
