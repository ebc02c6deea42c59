"""Loads a model that will only play, as an actor or the command's ``enjoy`` does."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._loop.own_algorithm import OwnAlgorithm

_Model = TypeVar("_Model", bound=BaseAlgorithm)


def load_to_play(algorithm: type[_Model], path: str | Path | io.BufferedIOBase, **kwargs: Any) -> _Model:
    """Load a model with a buffer of one step, which takes no memory and touches no directory.

    :param kwargs: as for ``algorithm.load``
    """
    if issubclass(algorithm, OffPolicyAlgorithm):
        kwargs.update(
            replay_buffer_class=SumTreeReplayBuffer,
            replay_buffer_kwargs={},
            buffer_size=1,
            demo_size=1,
            n_steps=1,
        )
    if issubclass(algorithm, OwnAlgorithm):
        kwargs["_only_plays"] = True  # so the model gives no advice on learning
    return algorithm.load(path, **kwargs)
