"""Learning alike in any units: the default network standardises its inputs, and counts values in a unit of reward."""

from __future__ import annotations

import math
from typing import Any

import torch as th
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_per._buffers.access import lap_threshold
from sb3_per._buffers.batches import ReplaySamples
from sb3_per._dqn.watching import Watching
from sb3_per._networks.heads import SCALAR, CategoricalHead
from sb3_per._networks.layers import NormedReLU, Standardizer, StandardizingDictExtractor, StandardizingExtractor
from sb3_per._networks.network import HeadedQNetwork, last_linear, streams_of
from sb3_per._networks.weights import copy_buffers, uncompiled

# In usual rewards. At 1, the large errors at the ends of episodes count for too little.
_HUBER_THRESHOLD = 8
# The last biases learn in the rewards' own units. Below this unit, one step of theirs outweighs the values.
_LEAST_UNIT_FOR_BIASES = 2**-8

_Extractor = StandardizingExtractor | StandardizingDictExtractor


class Units(Watching):
    """Keeps the default network's statistics. With any other network this class changes nothing."""

    def compute_loss(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Give each row's Huber loss, ``(B, 1)``, before importance weights.

        With the default network, the loss turns linear at an error of about eight usual rewards, and not at 1.

        :param batch: the transitions. Its actions count from 0, whatever the ``start`` of their space. With several
            decisions they are ``(B, n_decisions)``.
        :param q_values: ``(B, n_actions)``. With several decisions the branches lie side by side, so add the sizes of
            the branches before it to each action.
        :param targets: from ``compute_target``
        """
        unit = self._value_unit()
        if unit is None or lap_threshold(self.replay_buffer) is not None:
            return super().compute_loss(batch, q_values, targets)
        threshold = unit
        extractor = self.q_net.features_extractor
        if self._make_head() is SCALAR and isinstance(extractor, _Extractor):  # a wider one would bias quantiles
            threshold = th.maximum(unit, _HUBER_THRESHOLD * extractor.standardizer.usual_reward)
        losses = super().compute_loss(batch, q_values / threshold, targets / threshold)
        return losses * (threshold * threshold / unit)  # an error of one unit costs half a unit, at any threshold

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Take weights as SB3 does. They bring their unit."""
        old_unit = self._unit_as_number()
        super().set_parameters(*args, **kwargs)
        self._suit_biases_to_unit(old_unit)

    def _unit_as_number(self) -> float:
        unit = self._value_unit()
        return 1.0 if unit is None else unit.item()

    def _suit_biases_to_unit(self, old_unit: float) -> None:
        """Hold the last biases still while the unit is tiny. The weights beside them can stand in."""
        may_learn = self._unit_as_number() >= _LEAST_UNIT_FOR_BIASES
        if may_learn == (old_unit >= _LEAST_UNIT_FOR_BIASES):
            return
        for stream in streams_of(self.q_net):
            for name, parameter in last_linear(stream).named_parameters():
                if name.startswith("bias"):
                    parameter.requires_grad_(may_learn)

    def _with_penalty(self, loss: th.Tensor) -> th.Tensor:
        """Count the loss in the unit, so that it meets ``max_grad_norm`` and Adam's epsilon alike in any task."""
        loss = super()._with_penalty(loss)
        unit = self._value_unit()
        if unit is None:
            return loss
        return loss / unit[0]

    def _value_unit(self) -> th.Tensor | None:
        """Give the ``(1,)`` unit in which the network learns values, if it has one."""
        if not self._network_defaults or _gives_logits(self.q_net):
            return None
        activation = _last_activation(streams_of(self.q_net)[-1])
        return None if activation is None else activation.gain

    def _look(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> None:
        super()._look(batch, q_values, targets)
        extractor = self.q_net.features_extractor
        if not isinstance(extractor, _Extractor):
            return
        features = self.q_net.extract_features(batch.observations, extractor.raw_features)  # type: ignore[arg-type]
        extractor.standardizer.update(features)
        self._follow_rewards(extractor.standardizer, batch.rewards)
        copy_buffers(extractor, self.q_net_target.features_extractor)

    def _follow_rewards(self, statistics: Standardizer, rewards: th.Tensor) -> None:
        """Keep the unit at a power of two that is within a factor of two of the rewards' size."""
        unit = self._value_unit()
        if unit is None or self.value_rescaling or not self._learns_from_rewards():
            return
        is_first = not statistics.reward_count
        statistics.update_rewards(rewards)
        size = statistics.reward_size.item()
        if not 0 < size < math.inf:
            return
        if is_first or not 0.5 < size / unit.item() < 2:
            old_unit = unit.item()
            new_unit = 2.0 ** round(math.log2(size))
            for network in (self.q_net, self.q_net_target):
                _change_unit(network, new_unit, keeps_values=not is_first)
            self._suit_biases_to_unit(old_unit)


def _gives_logits(network: nn.Module) -> bool:
    """Ask the network and not the model, since any of our classes may have loaded a Rainbow's file."""
    network = uncompiled(network)
    return isinstance(network, HeadedQNetwork) and isinstance(network.make_head(), CategoricalHead)


def _last_activation(stream: nn.Module) -> NormedReLU | None:
    """Find the activation that carries the unit. A user may have put other layers in the stream's place."""
    activations = [layer for layer in stream.modules() if isinstance(layer, NormedReLU)]
    return activations[-1] if activations else None


def _change_unit(network: QNetwork, unit: float, keeps_values: bool) -> None:
    """Set a network's unit, as in PopArt (van Hasselt et al. 2016).

    Before the first reward, values are only noise. They are then not kept, but scaled along with the unit.
    """
    for stream in streams_of(network):
        activation = _last_activation(stream)
        if activation is None:
            continue
        factor = unit / activation.gain.item()
        activation.gain.fill_(unit)
        for name, parameter in last_linear(stream).named_parameters():
            if keeps_values and name.startswith("weight"):
                parameter.div_(factor)
            if not keeps_values and name.startswith("bias"):
                parameter.mul_(factor)
