"""Turning the chunks that actors deliver into single steps."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._actors.messages import Chunk, Observations
from sb3_per._actors.team import Delivery
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._core import Layout
from sb3_per._datasets.blocks import for_each_key, steps_per_block
from sb3_per._store.routing import source_of
from sb3_per._store.store import Store
from sb3_per._util import checks


class ActorStep(NamedTuple):
    """One step of one of an actor's envs. Each array has one row."""

    obs: Observations
    next_obs: Observations
    action: np.ndarray
    reward: np.ndarray
    ending: np.ndarray
    error: np.ndarray | None
    extras: list[np.ndarray]
    info: dict[str, Any]
    done: bool
    actor: int
    source: int  # the store's number for that env
    cut_sources: tuple[int, ...]  # their open episodes end before this step, since their actor has died


class Unpacker:
    """Reads chunks for a model whose buffer has this ``layout``. ``buffer_keywords`` are the briefing's."""

    def __init__(self, model: OffPolicyAlgorithm, layout: Layout, buffer_keywords: dict[str, Any]) -> None:
        self._model = model
        self._layout = layout
        self._buffer_keywords = buffer_keywords
        self._stores: dict[int, Store] = {}  # to unpack into, by the size of a chunk
        self._sources: dict[tuple[int, int], int] = {}  # by actor and env

    def steps_of(self, delivery: Delivery) -> Iterator[ActorStep]:
        """Yield a chunk's steps, and count them into the model's ``VecNormalize``.

        Frames are decompressed a block at a time, so that they stay in the processor's cache until they are stored.
        """
        actor = delivery.actor
        chunk = delivery.chunk
        sources = [self._source(actor, env) for env in range(chunk.n_envs)]
        cut_sources = self._all_sources(actor) if delivery.is_first else ()
        store = self._unpacked(chunk)
        n_steps = len(chunk.dones)
        block_size = steps_per_block(self._layout)

        for start in range(0, n_steps, block_size):
            numbers = np.arange(start, min(start + block_size, n_steps))
            with store.locating(numbers) as block:
                obs, next_obs = block.observations(block)
                actions = block.column(0)
                extras = [block.column(column) for column in range(1, len(self._layout.columns))]
                rewards = block.rewards()[:, 0]
                _, _, endings = block.episodes()
            normalizer = self._model.get_vec_normalize_env()
            if normalizer is not None and chunk.returns is not None:
                _update_statistics(normalizer, obs, chunk.returns.reshape(-1)[numbers])

            for place, number in enumerate(numbers.tolist()):
                row = slice(place, place + 1)
                take_row = operator.itemgetter(row)
                error = None if chunk.errors is None else chunk.errors[number : number + 1]
                # Without keywords, which would slow each step down.
                yield ActorStep(
                    for_each_key(take_row, obs),
                    for_each_key(take_row, next_obs),
                    actions[row],
                    rewards[row],
                    endings[row],
                    error,
                    [extra[row] for extra in extras],
                    chunk.infos[number],
                    chunk.dones[number],
                    actor,
                    sources[number % chunk.n_envs],
                    cut_sources,
                )
                cut_sources = ()

    def _source(self, actor: int, env: int) -> int:
        if (actor, env) not in self._sources:
            number = checks.integer("the number of all actors' envs", len(self._sources) + 1, 1, checks.MAX_ACTOR)
            self._sources[actor, env] = source_of(number)
        return self._sources[actor, env]

    def _all_sources(self, actor: int) -> tuple[int, ...]:
        """Return the sources of this actor, and of those that it has replaced, which may have had more envs."""
        return tuple(source for (owner, _), source in self._sources.items() if owner == actor)

    def _unpacked(self, chunk: Chunk) -> Store:
        size = len(chunk.dones)
        if size not in self._stores:
            buffer = SumTreeReplayBuffer(
                size, self._model.observation_space, self._model.action_space, device="cpu", **self._buffer_keywords
            )
            self._stores[size] = store_of(buffer)
        self._stores[size].unpack(chunk.packed)
        return self._stores[size]


def _update_statistics(normalizer: VecNormalize, obs: Observations, returns: np.ndarray) -> None:
    """Update the running moments as the normalizer would have, had these steps passed through it."""
    if not normalizer.training:
        return
    normalizer.ret_rms.update(returns)
    if not normalizer.norm_obs:
        return
    if isinstance(normalizer.obs_rms, dict):
        assert isinstance(obs, dict)
        for key, moments in normalizer.obs_rms.items():
            moments.update(obs[key])
    else:
        assert isinstance(obs, np.ndarray)
        normalizer.obs_rms.update(obs)
