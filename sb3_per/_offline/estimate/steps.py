"""A log's steps as arrays, read through a buffer of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._datasets.actions import in_env_units
from sb3_per._datasets.frames import unboxed
from sb3_per._datasets.table_log import origin_of
from sb3_per._envs import masks
from sb3_per._store.layout import flags, subspaces
from sb3_per._util import checks

Parts: TypeAlias = dict[str | None, np.ndarray]  # observations by key, which is None unless their space is a Dict
FEWEST_EPISODES = 5
_MOST_CATEGORIES = 256  # whole numbers of an unknown space are taken for amounts if their range is wider


@dataclasses.dataclass(kw_only=True)
class Steps:
    """``N`` steps in the env's units, episode by episode."""

    observations: Parts
    actions: np.ndarray  # (N, decisions)
    rewards: np.ndarray
    next_observations: Parts
    terminations: np.ndarray
    is_continued: np.ndarray  # whether the following step's observation is this one's next
    groups: np.ndarray  # the number of each step's episode, or of its label in read_log's episode=
    times: np.ndarray  # the number of steps before it in its episode
    masks: np.ndarray | None = None  # (N, choices), all false where the log does not have the mask
    next_masks: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def n_groups(self) -> int:
        return int(self.groups[-1]) + 1


def read_steps(
    log: Any,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    frame_stack: int | Mapping[str, int],
    mask_format: masks.MaskFormat | None,
) -> Steps:
    """Load the log as a model's buffer would, with all of its checks, and read it back."""
    extras = {}
    if mask_format is not None:
        extras = dict.fromkeys((masks.CURRENT, masks.NEXT), spaces.MultiBinary(mask_format.n_actions))
    options: dict[str, Any] = {"frame_stack": frame_stack, "extras": extras, "seed": 0}
    buffer = SumTreeReplayBuffer(max(_most_steps(log), 1), observation_space, action_space, "cpu", **options)
    if mask_format is not None:
        for name in extras:
            store_of(buffer).default_extra(name, mask_format.unknown)
    buffer.add_from(log)
    indices = buffer.stored_indices()
    if not len(indices):
        raise ValueError("the log has no steps, so there is nothing to estimate a return from")

    follows = buffer.neighbours(indices, -1) >= 0
    is_whole = ~_is_remnant(log, follows)
    follows = follows[is_whole]
    batch = buffer.get(indices[is_whole])
    is_first, starts_group = _starts_in_mapping(log, follows) if isinstance(log, Mapping) else (~follows, ~follows)
    first_rows = np.flatnonzero(is_first)[is_first.cumsum() - 1]
    steps = Steps(
        observations=_parts_of(batch.observations, observation_space),
        actions=in_env_units(batch.actions.numpy(), action_space).astype(np.float64),
        rewards=batch.rewards.numpy()[:, 0].astype(np.float64),
        next_observations=_parts_of(batch.next_observations, observation_space),
        terminations=batch.dones.numpy()[:, 0] != 0,
        is_continued=np.append(follows[1:], False),
        groups=starts_group.cumsum() - 1,
        times=np.arange(len(follows)) - first_rows,
    )
    if mask_format is not None:
        steps.next_masks = _known_masks(batch.extras[masks.NEXT], steps.next_observations, mask_format)
        steps.masks = _known_masks(batch.extras[masks.CURRENT], steps.observations, mask_format)
        rows = np.flatnonzero(follows & ~steps.masks.any(axis=1))
        steps.masks[rows] = steps.next_masks[rows - 1]
    return steps


def _most_steps(log: Any) -> int:
    """Return a number of steps that the log does not exceed. ``add_from`` says what is wrong with a bad one."""
    if isinstance(log, SumTreeReplayBuffer):
        return log.n_transitions
    if isinstance(log, ReplayBuffer):
        return log.size() * log.n_envs
    if isinstance(log, Mapping):
        return checks.numeric_array("rewards", unboxed(log.get("rewards", 0))).size
    return getattr(log, "total_steps", 0)


def _is_remnant(log: object, follows: np.ndarray) -> np.ndarray:
    """Flag each env's oldest episode in a buffer that is full. It has probably lost its first steps."""
    first_rows = []
    n_envs = 0
    if isinstance(log, SumTreeReplayBuffer):
        n_envs = log.n_envs
        fills = store_of(log).fills()
        offsets = np.cumsum([0, *(fill.held for fill in fills)])
        first_rows = [offset for offset, fill in zip(offsets, fills, strict=False) if fill.evicted]
    elif isinstance(log, ReplayBuffer) and log.full:
        n_envs = log.n_envs
        first_rows = [0]
    episodes = np.cumsum(~follows)
    remnants = [episodes[row] + np.arange(n_envs) for row in first_rows if row < len(episodes)]
    is_remnant = np.isin(episodes, remnants)
    # A task without ends has nothing but remnants.
    is_enough_left = np.count_nonzero(~follows & ~is_remnant) >= FEWEST_EPISODES
    return is_remnant & is_enough_left


def _starts_in_mapping(log: Mapping[str, Any], follows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Flag the steps that start an episode, and those that start a group, by the mapping's own flags.

    A buffer also starts an episode wherever an observation is not exactly the next one of the row before.
    """
    count = _most_steps(log)
    terminals = flags(unboxed(log["terminals"]), count, "terminals").astype(bool)
    ends = terminals | flags(unboxed(log.get("timeouts", terminals)), count, "timeouts").astype(bool)
    ends[-1] = True
    # Without next observations, the last row of an episode that does not terminate is no step.
    is_step = terminals | ~ends if len(follows) < count else np.ones(count, bool)

    def starts(is_last: np.ndarray) -> np.ndarray:
        return np.diff((is_last.cumsum() - is_last)[is_step], prepend=-1) > 0

    is_first = starts(ends)
    origin = origin_of(log, count)
    if origin is not None:
        return is_first, starts(origin.ends_group) & is_first
    if 2 * np.count_nonzero(~follows & ~is_first) > np.count_nonzero(~is_first):
        raise ValueError(
            "most of the log's rows do not continue the row before, so the first states of its episodes are unknown. "
            "Build it with read_log, whose episode= and time= put the rows in order"
        )
    return is_first, is_first


def _parts_of(observations: th.Tensor | dict[str, th.Tensor], space: spaces.Space) -> Parts:
    parts = {}
    for key, part in subspaces(space).items():
        tensor = observations[key] if isinstance(observations, dict) else observations
        parts[key] = tensor.numpy().reshape(len(tensor), *part.shape)
    return parts


def _known_masks(stored: th.Tensor, observations: Parts, mask_format: masks.MaskFormat) -> np.ndarray:
    """Return the stored masks, or else those in the observations."""
    known = stored.numpy() != 0
    if masks.is_in(observations):
        observed = mask_format.of_stored_steps(observations, len(known))
        known = np.where(known.any(axis=1, keepdims=True), known, observed)
    return known


def space_of_column(log: Any, name: str) -> spaces.Space:
    """Return a space that holds a mapping's ``name``, for when neither the policy nor the log has spaces."""
    if not isinstance(log, Mapping):
        raise TypeError(
            "log must be a mapping of arrays such as read_log's result, a replay buffer or a Minari dataset, "
            f"got {type(log).__name__}"
        )
    prefix = f"{name}/"
    value = {key.removeprefix(prefix): log[key] for key in map(str, log) if key.startswith(prefix)}
    if name not in log and not value:
        raise ValueError(f"the log needs the key {name!r}, but has only {list(log)!r:.400}: rename one, or add it")
    following = log.get(f"next_{name}")
    return _space_of_values(name, log.get(name, value), following)


def _space_of_values(name: str, values: Any, next_values: Any) -> spaces.Space:
    values = _by_key(values)
    next_values = _by_key(next_values)
    if isinstance(values, Mapping):
        next_parts = next_values if isinstance(next_values, Mapping) else {}
        return spaces.Dict({key: _space_of_values(name, values[key], next_parts.get(key)) for key in values})
    array = checks.numeric_array(name, values)
    shape = array.shape[1:]
    if array.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, np.result_type(array.dtype, np.float32).type)
    if array.dtype == np.uint8 and len(shape) == 3:
        return spaces.Box(0, 255, shape, np.uint8)
    seen = [array] if next_values is None else [array, checks.numeric_array(name, next_values)]
    low = min(int(one.min(initial=0)) for one in seen)
    count = max(int(one.max(initial=0)) for one in seen) - low + 1
    if not shape and (count <= _MOST_CATEGORIES or name == "actions"):
        return spaces.Discrete(count, start=low)
    if count <= _MOST_CATEGORIES and len(shape) == 1:
        return spaces.MultiDiscrete(np.full(shape, count), start=np.full(shape, low))
    return spaces.Box(low, low + count - 1, shape, np.int64)


def _by_key(values: Any) -> Any:
    """Turn a sequence of dicts into a dict of sequences, and leave anything else as it is."""
    values = unboxed(values)
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], Mapping):
        return {key: [row[key] for row in values] for key in values[0]}
    return values
