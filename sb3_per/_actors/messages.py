"""What a learner and its actors tell each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

Observations = np.ndarray | dict[str, np.ndarray]
EnvCallKind = Literal["get_attr", "set_attr", "env_method"]
Answers = dict[int, Any]  # to an EnvCall, by the index of the learner's env


class Briefing(NamedTuple):
    """What every actor needs in order to start. It is the same for all, and each gets it once."""

    make_env: Callable[[int], gym.Env | VecEnv]
    algorithm: type[OffPolicyAlgorithm]
    model: bytes  # its file
    buffer_keywords: dict[str, Any]  # of the buffers in which chunks are packed and unpacked
    chunk_steps: int
    sends_errors: bool  # whether chunks come with their TD errors, for their first priorities


class Identity(NamedTuple):
    """What sets one actor apart. It comes with the briefing."""

    number: int  # a replacement has the number of the actor that died
    seed: int  # no other actor of the run has it


class Orders(NamedTuple):
    """How to play one chunk."""

    n_steps: int  # of all its envs together. It rounds that up to a step of each, and plays no more than a chunk
    is_warming_up: bool  # whether to act at random
    attributes: dict[str, float]  # to set on the model
    action_noises: list[ActionNoise]  # one for each of the learner's envs, or one for all, or none
    normalizer: VecNormalize | None  # without its env


class EnvCall(NamedTuple):
    """A call of one of ``VecEnv``'s methods, for some of the learner's ``n_envs`` envs."""

    kind: EnvCallKind
    name: str  # of the envs' attribute or method
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    indices: tuple[int, ...]
    n_envs: int


class Chunk(NamedTuple):
    """Steps in the order in which they were taken: one of each env, then the next."""

    n_envs: int
    packed: bytes  # a compressed buffer, in the file format
    infos: list[dict[str, Any]]
    dones: np.ndarray
    errors: np.ndarray | None
    returns: np.ndarray | None  # discounted so far, for VecNormalize's statistics


class Failure(NamedTuple):
    """An exception of the user's code. The learner raises it, and does not replace the actor."""

    pickled: bytes | None  # None if the exception cannot be pickled
    traceback: str
