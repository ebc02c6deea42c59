"""The weights that actors need, and those alone."""

from __future__ import annotations

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_per._networks.weights import plain_keys

# A policy's networks that only learning uses, by SB3's and sb3-contrib's names
_CRITICS = ("critic", "critic_target")
_TARGETS = ("actor_target", "q_net_target", "quantile_net_target")
_SAMPLED_VALUES = 1_000  # of each tensor


def acting_weights(policy: BasePolicy, with_target: bool) -> dict[str, np.ndarray]:
    """Return the weights that choose actions, and ``with_target`` also the target network, which TD errors need."""
    return {key: tensor.numpy(force=True) for key, tensor in _acting_tensors(policy, with_target).items()}


def sample_of_weights(policy: BasePolicy) -> bytes:
    """Return evenly spaced values of each tensor. Comparing all of a large network's would hold the learner up."""
    samples = []
    for tensor in _acting_tensors(policy, with_target=False).values():
        spacing = tensor.numel() // _SAMPLED_VALUES
        if spacing % 2 == 0:  # layers have even widths, so an even spacing would keep to a few columns
            spacing += 1
        samples.append(tensor.reshape(-1)[::spacing])
    return th.cat(samples).numpy(force=True).tobytes()


def _acting_tensors(policy: BasePolicy, with_target: bool) -> dict[str, th.Tensor]:
    unused = _CRITICS if with_target else _CRITICS + _TARGETS
    weights = plain_keys(policy.state_dict())
    return {key: tensor for key, tensor in weights.items() if key.partition(".")[0] not in unused}


def load_acting_weights(policy: BasePolicy, weights: dict[str, np.ndarray]) -> None:
    """Load what ``acting_weights`` has returned into an actor's policy."""
    tensors = {key: th.from_numpy(array) for key, array in weights.items()}
    result = policy.load_state_dict(tensors, strict=False)
    if result.unexpected_keys:
        raise ValueError(
            f"the learner's policy has weights that its saved file does not build: {result.unexpected_keys}. "
            "Add layers in a policy class or a features extractor, not to a policy that is already built"
        )
