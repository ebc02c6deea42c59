"""Features extractors that SB3 lacks."""

from __future__ import annotations

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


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
