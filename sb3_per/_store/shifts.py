"""``random_shift``: DrQ-v2's augmentation (Yarats et al. 2022) of the images that are sampled."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._core import Shifter
from sb3_per._store.layout import subspaces


def _is_image(space: Any) -> bool:
    """As in SB3, except that it may have more axes in front, as a stack of colour pictures does."""
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) >= 3 and space.low.size
    return bool(is_bytes and np.all(space.low == 0) and np.all(space.high == 255))


def _as_planes(shape: tuple[int, ...], is_channel_last: bool) -> tuple[int, ...]:
    """(planes, height, width, bytes of a pixel)"""
    if not is_channel_last:
        shape = (*shape, 1)
    return math.prod(shape[:-3]), *shape[-3:]


class Shifts:
    """Its generator is not the one that draws rows, so the option leaves those as they are. Hold the store's lock."""

    def __init__(self, observation_space: spaces.Space, most: int, seed: int | None) -> None:
        self.bit_generator = np.random.PCG64(seed).jumped()
        self._most = most
        parts = subspaces(observation_space).items()
        self._shapes = {key: space.shape for key, space in parts if most and _is_image(space)}
        # The channels are the shorter of the outer axes.
        self.shifters = {key: self._shifter(shape, shape[-1] < shape[-3]) for key, shape in self._shapes.items()}
        if most and not self.shifters:
            raise ValueError(
                f"random_shift={most} needs images: a uint8 Box from 0 to 255 with an axis for the channels, alone or "
                f"in a Dict. The observations are {observation_space}, so leave random_shift at 0, or keep "
                "VecNormalize away from the images with norm_obs=False or norm_obs_keys"
            )

    def _shifter(self, shape: tuple[int, ...], is_channel_last: bool) -> Shifter:
        return Shifter(_as_planes(shape, is_channel_last), self._most, self.bit_generator)

    def note_transposed(self, keys: Collection[Any]) -> None:
        """SB3 has moved these images' channels to the front, which the shape hides if they outnumber the columns."""
        for key in self._shapes.keys() & keys:
            self.shifters[key] = self._shifter(self._shapes[key], is_channel_last=False)

    def apply(self, obs: Any, groups: np.ndarray | None = None) -> Any:
        """Shift observations that have been read, in place, and return them. Rows of one group move alike."""
        for key, shifter in self.shifters.items():
            images = obs if key is None else obs[key]
            shifter.apply(images, np.arange(len(images), dtype=np.int64) if groups is None else groups)
        return obs
