"""What a learner and its actors tell each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Briefing(NamedTuple):
    """Sent once in an actor's life."""

    make_env: Callable[[int], Any]
    algorithm: type
    model: bytes  # its file
    buffer_keywords: dict[str, Any]  # of the buffers in which chunks are packed and unpacked
    chunk_steps: int
    sends_errors: bool


class Orders(NamedTuple):
    """For one chunk."""

    n_steps: int  # of all its envs together. It rounds that up to a step of each, and plays no more than a chunk
    is_warming_up: bool
    attributes: dict[str, Any]  # of the model
    action_noises: list[Any]  # one for each of the learner's envs, or one for all, or none
    normalizer: Any  # a VecNormalize without its env


class EnvCall(NamedTuple):
    """A call of ``get_attr``, ``set_attr`` or ``env_method`` for some of the learner's ``n_envs`` envs."""

    kind: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    indices: tuple[int, ...]
    n_envs: int


class Chunk(NamedTuple):
    """Steps in the order in which they were taken: one of each env, then the next."""

    n_envs: int
    packed: bytes
    infos: list[dict[str, Any]]
    dones: np.ndarray
    errors: np.ndarray | None
    returns: np.ndarray | None  # discounted so far, for VecNormalize's statistics


class Failure(NamedTuple):
    """An exception of the user's code, which is no death to recover from."""

    pickled: bytes | None
    traceback: str
