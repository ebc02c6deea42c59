"""Reading SB3's own buffers. A slot is a place in their arrays once the axes of rows and of envs are one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3_per._core import Ending
from sb3_per._datasets.actions import are_stored_alike, overshoots
from sb3_per._datasets.blocks import Block, Load, by_episode, for_each_key
from sb3_per._datasets.buffers import block_rows, check_same_spaces, converted_actions, fitting_extras
from sb3_per._store.hints import Observations
from sb3_per._store.inputs import can_be_scaled
from sb3_per._store.store import Store


def stock_loads(source: ReplayBuffer, target: Store, stream: str | None) -> list[Load]:
    """Check a stock buffer, and plan to copy its episodes one after the other."""
    number = target.router.for_bulk(stream)
    check_same_spaces(source, target.blueprint)
    fitting_extras({}, target)

    def by_slot(array: object) -> np.ndarray:
        return _by_slot(source, array)

    obs = for_each_key(by_slot, source.observations)
    next_obs = obs if source.optimize_memory_usage else for_each_key(by_slot, source.next_observations)
    actions = by_slot(source.actions)
    rewards = by_slot(source.rewards)
    infos = None
    if target.infos is not None and isinstance(source, HerReplayBuffer):
        infos = by_slot(source.infos)

    slots, endings = _slots_by_episode(source)
    if not np.isfinite(rewards[slots]).all():
        raise ValueError("the source holds rewards that are not finite")
    is_alike = are_stored_alike(source.action_space, target.blueprint.action_space)
    converted = None
    if not is_alike or (can_be_scaled(source.action_space) and overshoots(actions)):
        converted = converted_actions(actions[slots], source.action_space, target)

    def blocks() -> Iterator[Block]:
        for rows in block_rows(len(slots), target):
            own_slots = slots[rows]
            next_slots = own_slots
            if source.optimize_memory_usage:
                next_slots = (own_slots + source.n_envs) % len(rewards)
            reached = _take(next_obs, next_slots)
            yield Block(
                obs=_take(obs, own_slots),
                next_obs=reached,
                actions=_take(actions, own_slots) if converted is None else converted[rows],
                rewards=rewards[own_slots],
                endings=endings[rows],
                extras=[field.default(reached, len(own_slots)) for field in target.extras.values()],
                infos=() if infos is None else infos[own_slots].tolist(),
            )

    return [Load(number, len(slots), blocks(), is_played=True)]


def _by_slot(source: ReplayBuffer, array: object) -> np.ndarray:
    if not isinstance(array, np.ndarray) or array.shape[:2] != (source.buffer_size, source.n_envs):
        raise TypeError(f"the source, a {type(source).__name__}, does not keep its data in SB3's arrays")
    return array.reshape(source.buffer_size * source.n_envs, *array.shape[2:])


def _take(arrays: Observations, slots: np.ndarray) -> Observations:
    return for_each_key(lambda array: array.take(slots, axis=0), arrays)


def _slots_by_episode(source: ReplayBuffer) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots that hold steps, as whole episodes from the oldest on, and the ending of each step."""
    n_envs = source.n_envs
    rows = np.arange(source.pos)
    if source.full:
        # When observations are shared, the newest next_obs has overwritten the oldest obs.
        oldest = source.pos + 1 if source.optimize_memory_usage else source.pos
        rows = np.concatenate([np.arange(oldest, source.buffer_size), rows])
    slots = (rows[:, None] * n_envs + np.arange(n_envs)).reshape(-1)

    is_done = _by_slot(source, source.dones)[slots] != 0
    endings = np.where(is_done, np.uint8(Ending.TERMINATED), np.uint8(Ending.GOES_ON))
    if hasattr(source, "timeouts"):
        is_timeout = _by_slot(source, source.timeouts)[slots] != 0
        endings[is_timeout] = np.where(is_done[is_timeout], Ending.TIMED_OUT, Ending.CUT)

    envs = np.tile(np.arange(n_envs, dtype=np.uint16), len(rows))
    follows = np.zeros(len(slots), bool)
    follows[n_envs:] = endings[:-n_envs] == Ending.GOES_ON
    order, endings = by_episode(envs, follows, endings)
    return slots[order], endings
