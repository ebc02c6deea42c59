"""Batches, and how a store's arrays become them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._store.reading import Arrays, Normalize

Observations = Any  # a tensor, or a dict of them for a Dict space
ToTensor = Callable[[np.ndarray], th.Tensor]
Batch = TypeVar("Batch")
Builder = Callable[[Any, VecNormalize | None, ToTensor], Batch]  # from what a store has read


class OneStep(NamedTuple):
    """What differs in the 1-step view of a batch."""

    rewards: th.Tensor
    next_observations: Observations
    dones: th.Tensor
    extras: dict[str, th.Tensor]


class ReplaySamples(NamedTuple):
    """A batch of ``B`` transitions. Read it by name. The first six fields are SB3's.

    :ivar observations: a tensor, or a dict of them
    :ivar actions: ``(B, action_dim)``
    :ivar next_observations: those of the window's last step
    :ivar dones: ``(B, 1)``: 1 if the window ends in a true termination
    :ivar rewards: ``(B, 1)``: the discounted sum over the window
    :ivar discounts: ``(B, 1)``: ``gamma ** steps in the window``; ``None`` if ``n_steps`` is 1
    :ivar weights: ``(B, 1)`` importance weights
    :ivar indices: ``(B,)`` int64 array, for ``update_priorities``
    :ivar streams: ``(B,)`` array of positions in ``stream_names``
    :ivar extras: ``(B, *shape)`` tensors by name
    :ivar one_step: with that option, the 1-step ``rewards``, ``next_observations``, ``dones`` and ``extras``
    """

    observations: Observations
    actions: th.Tensor
    next_observations: Observations
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor | None
    weights: th.Tensor
    indices: np.ndarray
    streams: np.ndarray
    extras: dict[str, th.Tensor]
    one_step: OneStep | None


class SequenceSamples(NamedTuple):
    """``B`` sequences of 1-step rows, each ending at a drawn transition.

    The fields are those of ``ReplaySamples``, with a ``length`` axis after the first.
    ``weights``, ``indices`` and ``streams`` have no such axis: they are the drawn step's.

    :ivar mask: ``(B, length)`` bool: false where the episode has too few earlier steps, and the row is zeros
    """

    observations: Observations
    actions: th.Tensor
    next_observations: Observations
    dones: th.Tensor
    rewards: th.Tensor
    extras: dict[str, th.Tensor]
    mask: th.Tensor
    weights: th.Tensor
    indices: np.ndarray
    streams: np.ndarray


def check_has_weights(batch: object, buffer: object) -> None:
    if not (hasattr(batch, "weights") and hasattr(batch, "indices")):
        raise TypeError(
            f"{type(buffer).__name__}.sample() returned a {type(batch).__name__}, which has no weights or indices. "
            "Take the batch that super() gives, and return batch._replace(rewards=..., ...)"
        )


def as_transitions(arrays: Arrays, env: VecNormalize | None, tensor: ToTensor) -> ReplaySamples:
    obs, actions, next_obs, dones, rewards, discounts, weights, indices, streams, extras, one_step = arrays
    is_plain = env is None and type(obs) is not dict
    fields = (
        tensor(obs) if is_plain else as_observations(obs, env, tensor),
        tensor(actions),
        tensor(next_obs) if is_plain else as_observations(next_obs, env, tensor),
        tensor(dones),
        tensor(rewards),
        None if discounts is None else tensor(discounts),
        tensor(weights),
        indices,
        streams,
        _tensors(extras, tensor) if extras else extras,
        None if one_step is None else _as_one_step(one_step, env, tensor),
    )
    return tuple.__new__(ReplaySamples, fields)  # what its constructor comes down to


def as_sequences(arrays: Arrays, env: VecNormalize | None, tensor: ToTensor) -> SequenceSamples:
    obs, actions, next_obs, dones, rewards, extras, mask, weights, indices, streams = arrays

    def masked_tensor(array: np.ndarray) -> th.Tensor:
        array[~mask] = 0  # normalising has moved the zeros
        return tensor(array)

    return SequenceSamples(
        as_observations(obs, env, tensor if env is None else masked_tensor),
        tensor(actions),
        as_observations(next_obs, env, tensor if env is None else masked_tensor),
        tensor(dones),
        tensor(rewards),
        _tensors(extras, tensor),
        tensor(mask),
        tensor(weights),
        indices,
        streams,
    )


def _as_one_step(arrays: Arrays, env: VecNormalize | None, tensor: ToTensor) -> OneStep:
    rewards, next_obs, dones, extras = arrays
    return OneStep(tensor(rewards), as_observations(next_obs, env, tensor), tensor(dones), _tensors(extras, tensor))


def as_observations(obs: Any, env: VecNormalize | None, tensor: ToTensor) -> Observations:
    if env is not None:
        obs = env.normalize_obs(obs)
    return _tensors(obs, tensor) if isinstance(obs, dict) else tensor(obs)


def _tensors(arrays: dict[str, np.ndarray], tensor: ToTensor) -> dict[str, th.Tensor]:
    return {name: tensor(array) for name, array in arrays.items()}


def reward_normalizer(env: Any) -> Normalize:
    if env is not None and not (hasattr(env, "normalize_obs") and hasattr(env, "normalize_reward")):
        raise TypeError(f"env must be a VecNormalize or None, got {type(env).__name__}")
    return None if env is None else env.normalize_reward
