"""Telling from a model's private state whether SB3 has just reset its env."""

from __future__ import annotations

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def has_reset_its_env(model: OffPolicyAlgorithm) -> bool:
    """Since the last call. SB3 sets these flags at a reset; off-policy algorithms neither read nor clear them."""
    starts = model._last_episode_starts
    if starts is None or not starts.any():
        return False
    model._last_episode_starts = starts & False
    return True
