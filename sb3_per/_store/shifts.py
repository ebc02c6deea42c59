"""``random_shift``: DrQ-v2's augmentation (Yarats et al. 2022) of the images that are sampled."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._core import Shifter
from sb3_per._store.layout import subspaces


def _is_image(space: Any) -> bool:
    """As in SB3, except that it may have more axes in front, as a stack of colour pictures does."""
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) >= 3 and space.low.size
    return bool(is_bytes and np.all(space.low == 0) and np.all(space.high == 255))


def _as_planes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """(planes, height, width, bytes of a pixel). The channels are the smaller of the outer axes, as in SB3."""
    if shape[-1] >= min(shape[-3:-1]):
        shape = (*shape, 1)
    return math.prod(shape[:-3]), *shape[-3:]


class Shifts:
    """Its generator is not the one that draws rows, so the option leaves those as they are. Hold the store's lock."""

    def __init__(self, observation_space: spaces.Space, most: int, seed: int | None) -> None:
        self.bit_generator = np.random.PCG64(seed).jumped()
        parts = subspaces(observation_space).items()
        self.shifters = {
            key: Shifter(_as_planes(space.shape), most, self.bit_generator)
            for key, space in parts
            if most and _is_image(space)
        }
        if most and not self.shifters:
            raise ValueError(
                f"random_shift={most} needs images: a uint8 Box from 0 to 255 with an axis for the channels, alone or "
                f"in a Dict. The observations are {observation_space}, so leave random_shift at 0, or keep "
                "VecNormalize away from the images with norm_obs=False or norm_obs_keys"
            )

    def apply(self, obs: Any, groups: np.ndarray | None = None) -> Any:
        """Shift observations that have been read, in place, and return them. Rows of one group move alike."""
        for key, shifter in self.shifters.items():
            images = obs if key is None else obs[key]
            shifter.apply(images, np.arange(len(images), dtype=np.int64) if groups is None else groups)
        return obs
