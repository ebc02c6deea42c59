"""Batches, and how chosen transitions are read into them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._core.engine import Transitions
from sb3_per._util.public import public

Observations = Any  # a tensor, or a dict of them for a Dict space
ToTensor = Callable[[np.ndarray], th.Tensor]


class OneStep(NamedTuple):
    """What differs in the 1-step view of a batch."""

    rewards: th.Tensor
    next_observations: Observations
    dones: th.Tensor
    extras: dict[str, th.Tensor]


@public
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


@public
class SequenceSamples(NamedTuple):
    """``B`` sequences of 1-step rows, each ending at a drawn transition.

    The fields are those of ``ReplaySamples``, with a ``length`` axis after the first.
    ``weights``, ``indices`` and ``streams`` have no such axis: they are the drawn step's.

    :ivar mask: ``(B, length)`` bool: false where the episode has no such earlier step, and the row is zeros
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


def read_transitions(
    transitions: Transitions,
    n_steps: int,
    gamma: float,
    extras: Collection[str],
    one_step: bool,
    env: VecNormalize | None,
    tensor: ToTensor,
) -> ReplaySamples:
    if n_steps == 1:
        ends, rewards, discounts = transitions, _rewards(transitions, env), None
    else:
        ends, rewards, window_discounts = transitions.windows(
            n_steps, gamma, None if env is None else env.normalize_reward
        )
        discounts = tensor(window_discounts)
    obs, next_obs = transitions.observations(ends)
    weights, indices, streams = transitions.identities()
    is_plain = env is None and type(obs) is not dict
    return ReplaySamples(
        tensor(obs) if is_plain else _observations(obs, env, tensor),
        tensor(transitions.column(0)),
        tensor(next_obs) if is_plain else _observations(next_obs, env, tensor),
        tensor(ends.dones()),
        tensor(rewards),
        discounts,
        tensor(weights),
        indices,
        streams,
        _extras(transitions, ends, extras, tensor) if extras else {},
        _one_step(transitions, extras, env, tensor) if one_step else None,
    )


def read_sequences(
    transitions: Transitions, length: int, extras: Collection[str], env: VecNormalize | None, tensor: ToTensor
) -> SequenceSamples:
    steps, mask = transitions.histories(length)
    obs, next_obs = steps.observations(steps)
    weights, indices, streams = transitions.identities()

    def masked_tensor(array: np.ndarray) -> th.Tensor:
        array[~mask] = 0  # normalising has moved the zeros
        return tensor(array)

    return SequenceSamples(
        _observations(obs, env, tensor if env is None else masked_tensor),
        tensor(steps.column(0)),
        _observations(next_obs, env, tensor if env is None else masked_tensor),
        tensor(steps.dones()),
        tensor(_rewards(steps, env)),
        _extras(steps, steps, extras, tensor),
        tensor(mask),
        tensor(weights),
        indices,
        streams,
    )


def _one_step(transitions: Transitions, extras: Collection[str], env: VecNormalize | None, tensor: ToTensor) -> OneStep:
    return OneStep(
        tensor(_rewards(transitions, env)),
        _observations(transitions.observations(transitions)[1], env, tensor),
        tensor(transitions.dones()),
        _extras(transitions, transitions, extras, tensor),
    )


def _observations(obs: Any, env: VecNormalize | None, tensor: ToTensor) -> Observations:
    if env is not None:
        obs = env.normalize_obs(obs)
    return {key: tensor(array) for key, array in obs.items()} if isinstance(obs, dict) else tensor(obs)


def _rewards(transitions: Transitions, env: VecNormalize | None) -> np.ndarray:
    return transitions.rewards() if env is None else env.normalize_reward(transitions.rewards()).astype(np.float32)


def _extras(
    transitions: Transitions, ends: Transitions, names: Collection[str], tensor: ToTensor
) -> dict[str, th.Tensor]:
    return {
        name: tensor((ends if name.startswith("next_") else transitions).column(number))
        for number, name in enumerate(names, start=1)
    }
