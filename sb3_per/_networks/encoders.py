"""Features extractors that SB3 lacks."""

from __future__ import annotations

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

_SHRINKAGE = 25  # of each side, by two strides of 5


class DataEfficientCNN(BaseFeaturesExtractor):
    """Data-efficient Rainbow's two convolutions (van Hasselt et al. 2019), as a features extractor.

    It has no options, and no hidden layer of its own: the policy's ``net_arch`` gives those.

    ```python
    from stable_baselines3.common.envs import FakeImageEnv

    from sb3_per import DataEfficientCNN, Rainbow

    network = {"features_extractor_class": DataEfficientCNN, "net_arch": [256]}
    model = Rainbow("CnnPolicy", FakeImageEnv(), buffer_size=10_000, policy_kwargs=network)
    ```

    :param observation_space: channel-first images of at least 25 by 25
    """

    def __init__(self, observation_space: spaces.Box) -> None:
        shape = observation_space.shape or ()
        if len(shape) != 3 or min(shape[1:]) < _SHRINKAGE:
            raise ValueError(f"DataEfficientCNN needs channel-first images of at least 25x25, got {observation_space}")
        channels, height, width = shape
        super().__init__(observation_space, features_dim=64 * (height // _SHRINKAGE) * (width // _SHRINKAGE))
        self.cnn = nn.Sequential(
            nn.Conv2d(channels, 32, kernel_size=5, stride=5),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=5, stride=5),
            nn.ReLU(),
            nn.Flatten(),
        )

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Return ``(B, features_dim)`` features of images whose values lie in [0, 1]."""
        return self.cnn(observations)
