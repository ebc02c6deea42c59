"""Buffers that differ only in their defaults. Each takes every option."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._store.options import Options


class PrioritizedReplayBuffer(SumTreeReplayBuffer):
    """Prioritized replay: ``prioritization="proportional"``."""

    _defaults: ClassVar[dict[str, Any]] = {"prioritization": "proportional"}


class MultiStepReplayBuffer(SumTreeReplayBuffer):
    """n-step returns: ``n_steps=3``."""

    _defaults: ClassVar[dict[str, Any]] = {"n_steps": 3}


class FrameStackReplayBuffer(SumTreeReplayBuffer):
    """Each frame of a stack stored once: ``frame_stack=4``."""

    _defaults: ClassVar[dict[str, Any]] = {"frame_stack": 4}


class RewardBalancedReplayBuffer(SumTreeReplayBuffer):
    """Half of each batch from steps with a reward: ``rewarded_share=0.5``."""

    _defaults: ClassVar[dict[str, Any]] = {"rewarded_share": 0.5}


class MultiStreamReplayBuffer(SumTreeReplayBuffer):
    """Prioritized replay with one stream per env: ``env0``, ``env1``, and so on."""

    _defaults: ClassVar[dict[str, Any]] = {"prioritization": "proportional"}

    @classmethod
    def _parse(cls, keywords: Mapping[str, Any], n_envs: int) -> Options:
        if keywords.get("streams") is None:
            keywords = {**keywords, "streams": {f"env{env}": {"envs": [env]} for env in range(n_envs)}}
        return super()._parse(keywords, n_envs)
