"""For learning from few frames: a small network, and DrQ's augmentation (Kostrikov et al. 2021)."""

from __future__ import annotations

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional

from sb3_per._util.public import public

_LARGEST_SHIFT = 4
_INTENSITY_STD = 0.05


@public
class DataEfficientCNN(BaseFeaturesExtractor):
    """Data-efficient Rainbow's two convolutions (van Hasselt et al. 2019). ``net_arch`` gives the hidden layers.

    :param observation_space: channel-first images of at least 25 by 25
    """

    def __init__(self, observation_space: spaces.Box) -> None:
        shape = observation_space.shape or ()
        if len(shape) != 3 or min(shape[1:]) < 25:
            raise ValueError(f"DataEfficientCNN needs channel-first images of at least 25x25, got {observation_space}")
        super().__init__(observation_space, 64 * (shape[1] // 25) * (shape[2] // 25))
        first, second = nn.Conv2d(shape[0], 32, 5, stride=5), nn.Conv2d(32, 64, 5, stride=5)
        self.cnn = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Features, from images in [0, 1]."""
        return self.cnn(observations)


def shifted(images: th.Tensor) -> th.Tensor:
    """Each of ``(B, C, H, W)`` moved at random, with its edge drawn out over what comes into view."""
    count, _, height, width = images.shape
    padded = functional.pad(images, [_LARGEST_SHIFT] * 4, mode="replicate")
    down, right = th.randint(2 * _LARGEST_SHIFT + 1, (2, count), device=images.device)
    return padded.unfold(2, height, 1).unfold(3, width, 1)[th.arange(count, device=images.device), :, down, right]


def with_random_intensity(images: th.Tensor) -> th.Tensor:
    """As floats, on the same scale."""
    factors = 1 + _INTENSITY_STD * th.randn(len(images), 1, 1, 1, device=images.device).clamp_(-2, 2)
    return images.to(th.float32, copy=True).mul_(factors)
