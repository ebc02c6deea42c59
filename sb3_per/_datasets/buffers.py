"""What reading another buffer takes, whether it is SB3's or ours: spaces, extras and actions that fit the target."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np
from gymnasium import spaces

from sb3_per._datasets import masks
from sb3_per._datasets.actions import are_stored_alike, check_bounds, in_env_units
from sb3_per._datasets.blocks import steps_per_block
from sb3_per._datasets.doubts import Doubts
from sb3_per._datasets.numbering import check_same_labels
from sb3_per._store.inputs import can_be_scaled, stored_actions
from sb3_per._store.layout import range_of, subspaces
from sb3_per._store.store import Store


class HasSpaces(Protocol):
    """A buffer, a blueprint, a model or an env."""

    @property
    def observation_space(self) -> spaces.Space: ...

    @property
    def action_space(self) -> spaces.Space: ...


def check_same_spaces(source: HasSpaces, target: HasSpaces) -> None:
    """Refuse a source whose values would mean something else in the target."""
    _check_same_space("observation_space", source.observation_space, target.observation_space)
    _check_same_space("action_space", source.action_space, target.action_space)
    check_same_labels(source.action_space, target.action_space)


def _check_same_space(name: str, offered: spaces.Space, needed: spaces.Space) -> None:
    offered_parts = subspaces(offered)
    needed_parts = subspaces(needed)
    has_same_keys = offered_parts.keys() == needed_parts.keys()
    if not (has_same_keys and all(_means_the_same(offered_parts[key], part) for key, part in needed_parts.items())):
        raise ValueError(
            f"the source's {name} is {offered}, but {needed} is needed: "
            "convert the data yourself, and load it with add_rollout()"
        )


def _means_the_same(offered: spaces.Space, needed: spaces.Space) -> bool:
    """Tell whether ``needed`` holds ``offered``'s values as they are. Boxes of one kind may differ in their bounds."""
    if offered.shape != needed.shape or offered.shape is None:
        return False
    if isinstance(offered, spaces.Box) and np.dtype(offered.dtype).kind == "f":
        return np.dtype(needed.dtype).kind == "f"
    offered_low, offered_high = range_of(offered)
    needed_low, needed_high = range_of(needed)
    if isinstance(offered, spaces.Box) and isinstance(needed, spaces.Box):
        lies_within = np.all(needed_low <= offered_low) and np.all(offered_high <= needed_high)
        return offered.dtype == needed.dtype or bool(lies_within)
    return bool(np.all(offered_low == needed_low) and np.all(offered_high == needed_high))


def fitting_extras(offered: Mapping[str, spaces.Space], target: Store) -> list[str]:
    """List the target's extras that the source can fill. Any other must have a default, which it then gets."""
    names = []
    for name, needed in target.options.extras.items():
        is_offered_mask = name in offered and masks.is_mask(name, target)
        if is_offered_mask:
            fits = offered[name].shape == needed.shape
        else:
            fits = name in offered and _means_the_same(offered[name], needed)
        if fits:
            names.append(name)
        elif is_offered_mask or target.extras[name].default is None:
            # The state of an LSTM of another size is no loss, but masks would be.
            raise ValueError(f"the source has no extra {name!r} that fits {needed}: use add_rollout with extras=")
    return names


def converted_actions(stored: np.ndarray, space: spaces.Space, target: Store) -> np.ndarray:
    """Convert the flat actions of a buffer with this space, so that they mean the same in the target."""
    needed = target.blueprint.action_space
    count = len(stored)
    is_converted = not are_stored_alike(space, needed)
    if is_converted:
        unscaled = in_env_units(stored, space)
        stored = stored_actions(needed, target.layout.columns[0], unscaled, count, can_be_scaled(needed))
    doubts = Doubts(count)
    check_bounds(stored, needed, range(count), doubts, were_scaled=is_converted)
    doubts.settle()
    return stored


def block_rows(count: int, target: Store) -> Iterator[slice]:
    """Cut ``count`` steps into the rows of one block after the other."""
    size = steps_per_block(target.layout)
    for start in range(0, count, size):
        yield slice(start, start + size)
