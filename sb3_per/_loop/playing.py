"""A model that only plays."""

from __future__ import annotations

from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._loop.own_algorithm import OwnAlgorithm

_NO_REPLAY = {"replay_buffer_class": SumTreeReplayBuffer, "buffer_size": 1, "demo_size": 1, "n_steps": 1}


def load_to_play(algorithm: Any, path: Any, **kwargs: Any) -> Any:
    """With a buffer of one step, which touches no directory."""
    if issubclass(algorithm, OffPolicyAlgorithm):
        kwargs |= {**_NO_REPLAY, "replay_buffer_kwargs": {}}
    if issubclass(algorithm, OwnAlgorithm):
        kwargs["_only_plays"] = True  # so it gives no advice on learning
    return algorithm.load(path, **kwargs)
