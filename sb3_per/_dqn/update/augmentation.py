"""DrQ's augmentation (Kostrikov et al. 2021) of the images in a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch.nn import functional

from sb3_per._store.layout import subspaces
from sb3_per._util.warn import warn

_LARGEST_SHIFT = 4
_INTENSITY_STD = 0.05
_MOST_COLOURS = 4

Groups = tuple[int, th.Tensor]  # how many groups of images there are, and each image's: one group changes alike


def image_layouts(space: spaces.Space, are_normalized: bool, transposed: Collection[Any] = ()) -> dict[Any, bool]:
    """Whether each image has its channels last. The key is ``None`` if the whole observation is an image."""
    parts = subspaces(space).items()
    layouts = {key: _is_channel_last(one) for key, one in parts if is_image_space(one, normalized_image=are_normalized)}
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


def on_each_image(obs: Any, layouts: Mapping[Any, bool], change: Callable[[th.Tensor], th.Tensor]) -> Any:
    def one(images: th.Tensor, is_channel_last: bool) -> th.Tensor:
        return change(images.movedim(3, 1)).movedim(1, 3).contiguous() if is_channel_last else change(images)

    return one(obs, layouts[None]) if None in layouts else obs | {key: one(obs[key], layouts[key]) for key in layouts}


def on_images(batch: Any, layouts: Mapping[Any, bool], change: Callable[[th.Tensor], th.Tensor]) -> Any:
    changed = functools.partial(on_each_image, layouts=layouts, change=change)
    if (one_step := getattr(batch, "one_step", None)) is not None:
        batch = batch._replace(one_step=one_step._replace(next_observations=changed(one_step.next_observations)))
    return batch._replace(observations=changed(batch.observations), next_observations=changed(batch.next_observations))


def shifted(images: th.Tensor, groups: Groups | None = None) -> th.Tensor:
    """Each of ``(B, C, H, W)`` moved at random, with its edge pixels repeated to fill the gap."""
    (count, _, height, width), (n_draws, owners) = images.shape, groups or (len(images), slice(None))
    padded = functional.pad(
        images if images.dtype is th.uint8 else images.float(), [_LARGEST_SHIFT] * 4, mode="replicate"
    )
    down, right = th.randint(2 * _LARGEST_SHIFT + 1, (2, n_draws), device=images.device)[:, owners]
    return padded.unfold(2, height, 1).unfold(3, width, 1)[th.arange(count, device=images.device), :, down, right]


def with_random_intensity(images: th.Tensor, groups: Groups | None = None) -> th.Tensor:
    """As floats, on the same scale."""
    n_draws, owners = groups or (len(images), slice(None))
    factors = 1 + _INTENSITY_STD * th.randn(n_draws, 1, 1, 1, device=images.device).clamp_(-2, 2)
    return images.to(th.float32, copy=True).mul_(factors[owners])
