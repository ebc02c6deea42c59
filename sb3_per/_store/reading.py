"""Chosen transitions, read into new NumPy arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from sb3_per._core import Ending, Shifter, Transitions
from sb3_per._store.layout import subspaces
from sb3_per._store.options import Blueprint, Options

Normalize = Callable[[np.ndarray], np.ndarray] | None  # maps rewards, before they are summed
Shifters = dict[Any, Shifter] | None  # by observation key
Arrays = tuple[Any, ...]  # plain, since a named tuple would cost a fiftieth of a cycle


def read_batch(starts: Transitions, options: Options, gamma: float, normalize: Normalize, shifters: Shifters) -> Arrays:
    """In the order of ``ReplaySamples``."""
    if options.n_steps == 1:
        ends, discounts = starts, None
        rewards = starts.rewards() if normalize is None else read_rewards(starts, normalize)
    else:
        ends, rewards, discounts = starts.windows(options.n_steps, gamma, normalize)
    first_step = (read_rewards(starts, normalize), starts.dones()) if options.one_step else None
    return read_windows(starts, ends, rewards, ends.dones(), discounts, first_step, options.extras, shifters)


def read_windows(
    starts: Transitions,
    ends: Transitions,
    rewards: np.ndarray,
    dones: np.ndarray,
    discounts: np.ndarray | None,
    first_step: tuple[np.ndarray, np.ndarray] | None,
    names: Collection[str],
    shifters: Shifters = None,
) -> Arrays:
    """The batch around rewards and dones that are known. ``first_step`` has those of the 1-step view."""
    obs, next_obs = starts.observations(ends, shifters)
    weights, indices, streams = starts.identities()
    extras, one_step = read_extras(starts, ends, names) if names else {}, None
    if first_step is not None:
        following = starts.observations(starts, shifters)[1]
        one_step = first_step[0], following, first_step[1], read_extras(starts, starts, names)
    return obs, starts.column(0), next_obs, dones, rewards, discounts, weights, indices, streams, extras, one_step


def read_sequences(
    ends: Transitions, length: int, pads_end: bool, extras: Collection[str], normalize: Normalize, shifters: Shifters
) -> Arrays:
    """In the order of ``SequenceSamples``."""
    steps, mask = ends.histories(length, pads_end)
    obs, next_obs = steps.observations(steps, shifters)
    rows = (
        obs,
        steps.column(0),
        next_obs,
        steps.dones(),
        read_rewards(steps, normalize),
        read_extras(steps, steps, extras),
    )
    return *rows, mask, *ends.identities()


@dataclasses.dataclass(eq=False, kw_only=True)
class Episode:
    """``T`` steps as NumPy arrays of raw 1-step data. An episode that is still open ends with neither flag.

    :ivar observations: ``(T + 1, *shape)``, or a dict of such arrays
    :ivar actions: ``(T, *shape)``, as stored: Box actions in [-1, 1]
    :ivar rewards: ``(T,)``
    :ivar terminations: ``(T,)`` bool
    :ivar truncations: ``(T,)`` bool: at a timeout, at ``end_episodes()``, or where the observations jumped
    :ivar indices: ``(T,)``, for ``edit`` and ``get_priorities``
    :ivar extras: ``(T, *shape)`` arrays by name
    :ivar stream: its stream's name
    """

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    indices: np.ndarray
    extras: dict[str, np.ndarray]
    stream: str


def as_episode(blueprint: Blueprint, steps: Transitions, ending: int) -> Episode:
    count, (_, indices, streams) = len(steps), steps.identities()
    parts = subspaces(blueprint.observation_space)
    obs = {key: steps.trail(number).reshape(count + 1, *parts[key].shape) for number, key in enumerate(parts)}
    terminations, truncations = np.zeros(count, bool), np.zeros(count, bool)
    terminations[-1], truncations[-1] = ending == Ending.TERMINATED, ending in (Ending.TIMED_OUT, Ending.CUT)
    return Episode(
        observations=obs.get(None, obs),
        actions=steps.column(0).reshape(count, *(blueprint.action_space.shape or ())),
        rewards=steps.rewards()[:, 0],
        terminations=terminations,
        truncations=truncations,
        indices=indices,
        extras={name: steps.column(number) for number, name in enumerate(blueprint.options.extras, start=1)},
        stream=list(blueprint.options.streams)[streams[0]],
    )


def read_rewards(steps: Transitions, normalize: Normalize) -> np.ndarray:
    return steps.rewards() if normalize is None else normalize(steps.rewards()).astype(np.float32)


def read_extras(
    starts: Transitions, ends: Transitions, names: Collection[str], without: str | None = None
) -> dict[str, np.ndarray]:
    return {
        name: (ends if name.startswith("next_") else starts).column(number)
        for number, name in enumerate(names, start=1)
        if name != without
    }
