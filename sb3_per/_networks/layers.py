"""The layers that make the default network indifferent to a task's units. Saved models name these classes."""

from __future__ import annotations

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import TensorDict
from torch import nn
from torch.nn import functional

_WIDEST_SPAN = 6.0  # of a standardised feature's values, so that a rare flag does not drown the other features
_MOST_SPREADS = 10.0  # in a feature's scale, so that a rare huge value does not flatten the usual ones


class NormedReLU(nn.Module):
    """A layer norm without parameters (Ba et al. 2016), then a ReLU. It serves as SB3's ``activation_fn``.

    The outputs are multiplied by ``gain``. Before a network's last layer, that is the unit in which values are learned.
    """

    gain: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gain", th.ones(1))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        shape = inputs.shape[-1:]
        return functional.relu(functional.layer_norm(inputs, shape, self.gain.expand(shape)))


class Standardizer(nn.Module):
    """Centres and scales each feature, by the statistics of the rows that ``update`` has been shown.

    It also measures the rewards, so that all of a network's statistics travel with its weights.
    """

    count: th.Tensor
    mean: th.Tensor
    variance: th.Tensor
    low: th.Tensor
    high: th.Tensor
    median: th.Tensor
    spread: th.Tensor
    spread_share: th.Tensor
    centre: th.Tensor
    scale: th.Tensor
    reward_count: th.Tensor
    reward_size: th.Tensor
    usual_reward: th.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("count", th.zeros(1))  # of batches
        self.register_buffer("mean", th.zeros(width))
        self.register_buffer("variance", th.zeros(width))
        self.register_buffer("low", th.zeros(width))
        self.register_buffer("high", th.zeros(width))
        self.register_buffer("median", th.zeros(width))
        self.register_buffer("spread", th.zeros(width))  # between the quartiles
        self.register_buffer("spread_share", th.zeros(width))  # of the batches whose quartiles differ
        self.register_buffer("centre", th.zeros(width))
        self.register_buffer("scale", th.ones(width))
        self.register_buffer("reward_count", th.zeros(1))  # of batches with a reward
        self.register_buffer("reward_size", th.zeros(1))  # their root mean square, which a rare large one raises
        self.register_buffer("usual_reward", th.zeros(1))  # the median of their sizes, which such a one does not

    def forward(self, features: th.Tensor) -> th.Tensor:
        return (features - self.centre) / self.scale

    def update(self, features: th.Tensor) -> None:
        """Take ``(B, width)`` features into the statistics. All batches count alike."""
        if not self.count:
            self.low.copy_(features[0])
            self.high.copy_(features[0])
        self.count += 1
        share = 1 / self.count.item()
        mean = features.mean(dim=0)
        variance = (features - mean).square_().mean(dim=0)
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)
        th.minimum(self.low, features.amin(dim=0), out=self.low)
        th.maximum(self.high, features.amax(dim=0), out=self.high)
        span = self.high - self.low
        th.maximum(self.variance.sqrt(), span / _WIDEST_SPAN, out=self.scale)
        self.scale.masked_fill_(span == 0, 1)
        self._resist_outliers(features, share)

    def _resist_outliers(self, features: th.Tensor, share: float) -> None:
        """Keep the centre and the scale near the usual values, if a feature has rare ones such as 9999 for none."""
        ordered = features.sort(dim=0).values
        count = len(ordered)
        spread = ordered[3 * count // 4] - ordered[count // 4]
        self.median.lerp_(ordered[count // 2], share)
        self.spread.lerp_(spread, share)
        self.spread_share.lerp_((spread > 0).to(spread.dtype), share)
        limit = th.where(self.spread_share > 0.5, _MOST_SPREADS * self.spread, th.inf)  # a flag has no spread
        th.minimum(self.scale, limit, out=self.scale)
        th.clamp(self.mean, self.median - limit, self.median + limit, out=self.centre)

    def update_rewards(self, rewards: th.Tensor) -> None:
        """Take those of a batch's rewards that are not 0 into the statistics."""
        rewards = rewards[rewards != 0]
        if len(rewards):
            self.reward_count += 1
            share = 1 / self.reward_count.item()
            mean_square = self.reward_size.square().lerp_(rewards.square().mean().reshape(1), share)
            th.sqrt(mean_square, out=self.reward_size)
            self.usual_reward.lerp_(rewards.abs().median().reshape(1), share)


class StandardizingExtractor(FlattenExtractor):
    """SB3's ``FlattenExtractor``, followed by a ``Standardizer``."""

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__(observation_space)
        self.standardizer = Standardizer(self.features_dim)

    def raw_features(self, observations: th.Tensor) -> th.Tensor:
        return super().forward(observations)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.standardizer(self.raw_features(observations))


class StandardizingDictExtractor(CombinedExtractor):
    """SB3's ``CombinedExtractor`` for a Dict without images, followed by a ``Standardizer``."""

    def __init__(self, observation_space: spaces.Dict) -> None:
        super().__init__(observation_space)
        self.standardizer = Standardizer(self.features_dim)

    def raw_features(self, observations: TensorDict) -> th.Tensor:
        return super().forward(observations)

    def forward(self, observations: TensorDict) -> th.Tensor:
        return self.standardizer(self.raw_features(observations))
