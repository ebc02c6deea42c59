"""``random_shift``: DrQ-v2's augmentation (Yarats et al. 2022) of the images that are sampled."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from gymnasium import spaces

from sb3_per._core import Shifter
from sb3_per._store.hints import Observations
from sb3_per._store.layout import subspaces


def _is_image(space: spaces.Space) -> bool:
    """Recognise an image as SB3 does, but allow more axes in front, which a stack of colour pictures has."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    if len(space.shape) < 3 or space.low.size == 0:
        return False
    return bool(np.all(space.low == 0) and np.all(space.high == 255))


def _as_planes(shape: tuple[int, ...], is_channel_last: bool) -> tuple[int, ...]:
    """Return an image's shape as the core takes it: planes, height, width, and the bytes of a pixel."""
    if is_channel_last:
        *planes, height, width, pixel_bytes = shape
    else:
        *planes, height, width = shape
        pixel_bytes = 1
    return math.prod(planes), height, width, pixel_bytes


class Shifts:
    """Moves images by up to ``most`` pixels. Hold the store's lock while you use it.

    It has a generator of its own, so that a seed draws the same rows with and without shifts.
    """

    def __init__(self, observation_space: spaces.Space, most: int, seed: int | None) -> None:
        self.bit_generator = np.random.PCG64(seed).jumped()
        self._most = most
        parts = subspaces(observation_space)
        self._shapes = {key: space.shape for key, space in parts.items() if most and _is_image(space)}
        # The channels are the shorter of an image's outer axes.
        self.shifters = {
            key: self._shifter(shape, is_channel_last=shape[-1] < shape[-3]) for key, shape in self._shapes.items()
        }
        if most and not self.shifters:
            raise ValueError(
                f"random_shift={most} needs images: a uint8 Box from 0 to 255 with an axis for the channels, alone or "
                f"in a Dict. The observations are {observation_space}, so leave random_shift at 0, or keep "
                "VecNormalize away from the images with norm_obs=False or norm_obs_keys"
            )

    def _shifter(self, shape: tuple[int, ...], is_channel_last: bool) -> Shifter:
        return Shifter(_as_planes(shape, is_channel_last), self._most, self.bit_generator)

    def note_transposed(self, keys: Collection[object]) -> None:
        """Note that SB3 has put these images' channels first, which the shape hides if they outnumber the columns."""
        for key in self._shapes.keys() & keys:
            self.shifters[key] = self._shifter(self._shapes[key], is_channel_last=False)

    def apply(self, obs: Observations, groups: np.ndarray | None = None) -> Observations:
        """Shift observations that have been read, in place, and return them. Rows of one group move alike."""
        for key, shifter in self.shifters.items():
            images = obs if key is None else obs[key]
            if groups is None:
                groups = np.arange(len(images), dtype=np.int64)
            shifter.apply(images, groups)
        return obs
