"""Chosen transitions, read into new NumPy arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from sb3_per._core import Ending, Shifter, Transitions
from sb3_per._store.hints import Observations
from sb3_per._store.layout import subspaces
from sb3_per._store.options import Blueprint, Options

Normalize = Callable[[np.ndarray], np.ndarray] | None  # maps rewards, before they are summed
Shifters = dict[Any, Shifter] | None  # by observation key
Arrays = tuple[Any, ...]  # a batch's fields in a plain tuple, since a named one would cost a fiftieth of a cycle

_ACTIONS = 0  # the first of the layout's columns, which the extras follow


def read_batch(starts: Transitions, options: Options, gamma: float, normalize: Normalize, shifters: Shifters) -> Arrays:
    """Read the window of ``n_steps`` that begins at each of these steps, in the order of ``ReplaySamples``."""
    if options.n_steps == 1:
        ends = starts
        discounts = None
        rewards = starts.rewards() if normalize is None else read_rewards(starts, normalize)
    else:
        ends, rewards, discounts = starts.windows(options.n_steps, gamma, normalize)
    first_step = None
    if options.one_step:
        first_step = (read_rewards(starts, normalize), starts.dones())
    return read_windows(starts, ends, rewards, ends.dones(), discounts, first_step, options.extras, shifters)


def read_windows(
    starts: Transitions,
    ends: Transitions,
    rewards: np.ndarray,
    dones: np.ndarray,
    discounts: np.ndarray | None,
    first_step: tuple[np.ndarray, np.ndarray] | None,
    extra_names: Collection[str],
    shifters: Shifters = None,
) -> Arrays:
    """Read the rest of a batch whose rewards and dones are known, in the order of ``ReplaySamples``.

    :param first_step: the rewards and the dones of the 1-step view, if the batch is to have that
    """
    obs, next_obs = starts.observations(ends, shifters)
    actions = starts.column(_ACTIONS)
    weights, indices, streams = starts.identities()
    extras = read_extras(starts, ends, extra_names) if extra_names else {}
    one_step = None
    if first_step is not None:
        first_rewards, first_dones = first_step
        _, first_next_obs = starts.observations(starts, shifters)
        one_step = (first_rewards, first_next_obs, first_dones, read_extras(starts, starts, extra_names))
    return obs, actions, next_obs, dones, rewards, discounts, weights, indices, streams, extras, one_step


def read_sequences(
    ends: Transitions,
    length: int,
    pads_end: bool,
    extra_names: Collection[str],
    normalize: Normalize,
    shifters: Shifters,
) -> Arrays:
    """Read the ``length`` steps that end at each of these steps, in the order of ``SequenceSamples``."""
    steps, mask = ends.histories(length, pads_end)
    obs, next_obs = steps.observations(steps, shifters)
    actions = steps.column(_ACTIONS)
    dones = steps.dones()
    rewards = read_rewards(steps, normalize)
    extras = read_extras(steps, steps, extra_names)
    weights, indices, streams = ends.identities()
    return obs, actions, next_obs, dones, rewards, extras, mask, weights, indices, streams


def read_rewards(steps: Transitions, normalize: Normalize) -> np.ndarray:
    """Read each step's own reward, as a column."""
    if normalize is None:
        return steps.rewards()
    return normalize(steps.rewards()).astype(np.float32)


def read_extras(
    starts: Transitions, ends: Transitions, names: Collection[str], without: str | None = None
) -> dict[str, np.ndarray]:
    """Read the extras of windows. Those named ``next_*`` come from a window's last step, the others from its first.

    :param names: all of the store's extras, in their order
    :param without: one to leave out
    """
    extras = {}
    for number, name in enumerate(names, start=_ACTIONS + 1):
        if name != without:
            steps = ends if name.startswith("next_") else starts
            extras[name] = steps.column(number)
    return extras


@dataclasses.dataclass(eq=False, kw_only=True)
class Episode:
    """``T`` steps as NumPy arrays of raw 1-step data. An episode that is still open ends with neither flag.

    A buffer's ``episodes()`` gives these, and a keeping stream's function scores them.

    ```python
    from sb3_per import PrioritizedDQN

    model = PrioritizedDQN("MlpPolicy", "CartPole-v1").learn(100)
    for episode in model.replay_buffer.episodes():
        print(len(episode.rewards), "steps, up to", episode.observations[-1])
    ```

    :ivar observations: ``(T + 1, *shape)``, or a dict of such arrays
    :ivar actions: ``(T, *shape)``, as stored: Box actions in [-1, 1]
    :ivar rewards: ``(T,)``
    :ivar terminations: ``(T,)`` bool
    :ivar truncations: ``(T,)`` bool: at a timeout, at ``end_episodes()``, or where the observations jumped
    :ivar indices: ``(T,)``, for ``edit`` and ``get_priorities``
    :ivar extras: ``(T, *shape)`` arrays by name
    :ivar stream: its stream's name
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    indices: np.ndarray
    extras: dict[str, np.ndarray]
    stream: str


def as_episode(blueprint: Blueprint, steps: Transitions, ending: int) -> Episode:
    """Read the steps of one episode, whose last step has this ``Ending``."""
    count = len(steps)
    _, indices, streams = steps.identities()
    obs_by_key = {}
    for number, (key, space) in enumerate(subspaces(blueprint.observation_space).items()):
        obs_by_key[key] = steps.trail(number).reshape(count + 1, *space.shape)
    action_shape = blueprint.action_space.shape or ()
    terminations = np.zeros(count, bool)
    terminations[-1] = ending == Ending.TERMINATED
    truncations = np.zeros(count, bool)
    truncations[-1] = ending in (Ending.TIMED_OUT, Ending.CUT)
    return Episode(
        observations=obs_by_key.get(None, obs_by_key),  # a space that is no Dict has the key None
        actions=steps.column(_ACTIONS).reshape(count, *action_shape),
        rewards=steps.rewards()[:, 0],
        terminations=terminations,
        truncations=truncations,
        indices=indices,
        extras=read_extras(steps, steps, blueprint.options.extras),
        stream=blueprint.stream_names[streams[0]],
    )
