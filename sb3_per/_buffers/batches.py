"""Batches, and how a store's arrays become them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._store.reading import Arrays, Normalize

# A tensor, or a dict of them for a Dict space. With a union, type checkers would refuse the use of either.
Observations = Any
ToTensor = Callable[[np.ndarray], th.Tensor]
Read = TypeVar("Read")  # NumPy arrays, as a store has read them
Batch = TypeVar("Batch")  # the tensors that are built of those
Builder = Callable[[Read, VecNormalize | None, ToTensor], Batch]


class OneStep(NamedTuple):
    """The fields that differ in the 1-step view of a batch."""

    rewards: th.Tensor
    next_observations: Observations
    dones: th.Tensor
    extras: dict[str, th.Tensor]


class ReplaySamples(NamedTuple):
    """A batch of ``B`` transitions. Read it by name. The first six fields are SB3's.

    ```python
    from gymnasium import spaces

    from sb3_per import PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(1_000, spaces.Box(0, 9, (1,)), spaces.Discrete(2))
    buffer.add(obs=[[0]], next_obs=[[1]], action=[0], reward=[1.0], done=[False])

    batch = buffer.sample(32)
    errors = batch.rewards - 0.5  # your targets, less your values
    loss = (batch.weights * errors**2).mean()
    buffer.update_priorities(batch.indices, errors)
    ```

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

    ```python
    from gymnasium import spaces

    from sb3_per import PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(1_000, spaces.Box(0, 9, (1,)), spaces.Discrete(2))
    for step in range(5):
        buffer.add(obs=[[step]], next_obs=[[step + 1]], action=[0], reward=[1.0], done=[False])

    batch = buffer.sample_sequences(32, length=4)
    errors = batch.rewards[:, :, 0] - 0.5  # your targets, less your values
    buffer.update_priorities(batch.indices, errors, mask=batch.mask)
    ```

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
    """Refuse a batch from an override of ``sample`` that has dropped the weights or the indices."""
    if not (hasattr(batch, "weights") and hasattr(batch, "indices")):
        raise TypeError(
            f"{type(buffer).__name__}.sample() returned a {type(batch).__name__}, which has no weights or indices. "
            "Take the batch that super() gives, and return batch._replace(rewards=..., ...)"
        )


def as_transitions(arrays: Arrays, env: VecNormalize | None, tensor: ToTensor) -> ReplaySamples:
    """Build a batch of transitions. Every ``sample`` runs this, so the usual case calls nothing but ``tensor``."""
    obs, actions, next_obs, dones, rewards, discounts, weights, indices, streams, extras, one_step = arrays
    if env is None and type(obs) is not dict:
        obs = tensor(obs)
        next_obs = tensor(next_obs)
    else:
        obs = as_observations(obs, env, tensor)
        next_obs = as_observations(next_obs, env, tensor)
    if discounts is not None:
        discounts = tensor(discounts)
    if extras:
        extras = _tensors(extras, tensor)
    if one_step is not None:
        one_step = _as_one_step(one_step, env, tensor)
    fields = (
        obs,
        tensor(actions),
        next_obs,
        tensor(dones),
        tensor(rewards),
        discounts,
        tensor(weights),
        indices,
        streams,
        extras,
        one_step,
    )
    return tuple.__new__(ReplaySamples, fields)  # the same as ReplaySamples(*fields), with one call less


def as_sequences(arrays: Arrays, env: VecNormalize | None, tensor: ToTensor) -> SequenceSamples:
    """Build a batch of sequences, whose missing steps are zeros."""
    obs, actions, next_obs, dones, rewards, extras, mask, weights, indices, streams = arrays

    def masked_tensor(array: np.ndarray) -> th.Tensor:
        array[~mask] = 0  # normalising has moved the zeros
        return tensor(array)

    observation_tensor = tensor if env is None else masked_tensor
    return SequenceSamples(
        observations=as_observations(obs, env, observation_tensor),
        actions=tensor(actions),
        next_observations=as_observations(next_obs, env, observation_tensor),
        dones=tensor(dones),
        rewards=tensor(rewards),
        extras=_tensors(extras, tensor),
        mask=tensor(mask),
        weights=tensor(weights),
        indices=indices,
        streams=streams,
    )


def _as_one_step(arrays: Arrays, env: VecNormalize | None, tensor: ToTensor) -> OneStep:
    rewards, next_obs, dones, extras = arrays
    return OneStep(tensor(rewards), as_observations(next_obs, env, tensor), tensor(dones), _tensors(extras, tensor))


def as_observations(
    obs: np.ndarray | dict[str, np.ndarray], env: VecNormalize | None, tensor: ToTensor
) -> Observations:
    """Normalise observations if there is an ``env``, and turn them into tensors."""
    if env is not None:
        obs = env.normalize_obs(obs)
    if isinstance(obs, dict):
        return _tensors(obs, tensor)
    return tensor(obs)


def _tensors(arrays: dict[str, np.ndarray], tensor: ToTensor) -> dict[str, th.Tensor]:
    return {name: tensor(array) for name, array in arrays.items()}


def reward_normalizer(env: VecNormalize | None) -> Normalize:
    """Check the ``env`` that a caller gave, and return its function for rewards."""
    if env is None:
        return None
    if not (hasattr(env, "normalize_obs") and hasattr(env, "normalize_reward")):
        raise TypeError(f"env must be a VecNormalize or None, got {type(env).__name__}")
    return env.normalize_reward
