"""A table's actions and masks, and the space that the actions show."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_per._datasets import masks
from sb3_per._datasets.actions import check_bounds
from sb3_per._datasets.cells import Column, Ranked, are_whole, ranked
from sb3_per._datasets.doubts import Doubts
from sb3_per._store import inputs
from sb3_per._store.labels import folded, labelled, labels_by_decision, labels_of, numbers_by_label
from sb3_per._store.layout import build_layout, range_of

_MOST_RARE_CHOICES = 1_000
_MOST_FORBIDDEN_SHARE = 0.01  # Masks in the wrong order forbid more. add_from warns about fewer.
_MARGIN_OF_CONSTANTS = 1e-5  # SB3 divides by a Box's width.


class Decisions(NamedTuple):
    """The actions in the table's order, and their space."""

    actions: np.ndarray
    space: spaces.Space


def read_decisions(columns: Sequence[Column], space: spaces.Space | None) -> Decisions:
    """Read the actions for the given space, or else find the space from them."""
    parts = [part for column in columns for part in _parts(column)]
    if space is not None and labels_of(space) is not None:
        return Decisions(_numbered_for(space, parts), space)
    if space is not None:
        return Decisions(_actions_in(space, parts), space)
    numbers = [part.numbers() if part.texts is None or part.is_mostly_numbers() else None for part in parts]
    has_fractions = [values is not None and not are_whole(values) for values in numbers]
    if any(has_fractions):
        for part, values in zip(parts, numbers, strict=True):
            if values is None:
                raise ValueError(
                    f"the column {part.name!r} has labels, and {parts[has_fractions.index(True)].name!r} has "
                    "fractions, but no space holds both. Round the fractions to a few whole numbers, with pd.cut"
                )
        return _continuous(parts)
    choices = [_choices(part, values) for part, values in zip(parts, numbers, strict=True)]
    labels = [one.distinct.tolist() for one in choices]
    if len(parts) == 1:
        return Decisions(choices[0].ranks, labelled(spaces.Discrete(len(labels[0])), labels[0]))
    actions = np.column_stack([one.ranks for one in choices])
    return Decisions(actions, labelled(spaces.MultiDiscrete([len(one) for one in labels]), labels))


def _parts(column: Column) -> list[Column]:
    """Split a column whose cells hold arrays into a column for each decision."""
    flat = column.cells.reshape(len(column.cells), -1)
    if flat.shape[1] == 0:
        raise ValueError(f"the column {column.name!r} holds empty arrays. Give each row its action")
    return [Column(column.name, column.rows, cells, column.texts) for cells in flat.T]


def _choices(column: Column, numbers: np.ndarray | None) -> Ranked:
    """Number one decision's labels, which are texts unless its whole ``numbers`` are given."""
    choices = column.labels() if numbers is None else ranked(numbers)
    n_choices = len(choices.distinct)
    if n_choices > max(_MOST_RARE_CHOICES, len(column.cells) / 2):
        raise ValueError(
            f"the column {column.name!r} has {n_choices:,} different actions in {len(column.cells):,} rows, too many "
            "to learn one by one. If they are amounts, pass action_space=Box(low, high, shape). Otherwise group them"
        )
    if numbers is None or numbers.dtype == bool:
        return choices
    return Ranked(np.array([int(label) for label in choices.distinct], object), choices.ranks)


def _numbered_for(space: spaces.Space, parts: Sequence[Column]) -> np.ndarray:
    """Give the labels the numbers that they have in a space from another table."""
    by_decision = labels_by_decision(space)
    _check_count(space, parts)
    actions = []
    for part, names, numbers in zip(parts, by_decision, numbers_by_label(space), strict=True):
        if isinstance(names[0], str):
            choices = part.labels()
            labels = [folded(str(label)) for label in choices.distinct]
        else:
            choices = ranked(part.numbers())
            labels = choices.distinct.tolist()
        found = np.array([numbers.get(label, -1) for label in labels])[choices.ranks]
        if (found < 0).any():
            raise part.error(
                found < 0,
                f"but action_space= has only the labels {names!r:.200}. Correct the cell, or leave its episode out. "
                "For a new action, join the tables with pd.concat, read them together, and build a new model",
            )
        actions.append(found)
    return np.column_stack(actions).reshape(-1, *(space.shape or ()))


def _check_count(space: spaces.Space, parts: Sequence[Column]) -> None:
    n_decisions = math.prod(space.shape or ())
    if len(parts) != n_decisions:
        raise ValueError(f"an action of {space} has {n_decisions} numbers, but {_names_of(parts)} gives {len(parts)}")


def _names_of(parts: Sequence[Column]) -> str:
    return ", ".join(dict.fromkeys(repr(part.name) for part in parts))


def _continuous(parts: Sequence[Column]) -> Decisions:
    floats = [part.floats() for part in parts]
    low = np.array([values.min() for values in floats])
    high = np.array([values.max() for values in floats])
    margin = np.where(low == high, _MARGIN_OF_CONSTANTS * np.maximum(abs(low), 1), 0).astype(np.float32)
    return Decisions(np.column_stack(floats), spaces.Box(low - margin, high + margin))


def _actions_in(space: spaces.Space, parts: Sequence[Column]) -> np.ndarray:
    """Take the values as they are, and refuse those that ``add_from`` would, while their rows still have names."""
    field = build_layout(spaces.Discrete(1), space, {}).columns[0]
    _check_count(space, parts)
    shape = space.shape or ()
    lows, highs = (np.broadcast_to(bound, shape).ravel() for bound in range_of(space))
    is_continuous = field.dtype.kind == "f"
    actions = np.empty((len(parts[0].cells), len(parts)), space.dtype)
    for place, part in enumerate(parts):
        if part.texts is not None and not part.is_mostly_numbers():
            problem = "but with action_space= the actions must be numbers. Leave it out, and the labels are numbered"
            raise part.error(np.ones(len(actions), bool), problem)
        numbers = part.numbers()
        if is_continuous:
            part.floats()  # It refuses what a buffer cannot hold.
        else:
            is_outside = (numbers < lows[place]) | (numbers > highs[place]) | (numbers % 1 != 0)
            if is_outside.any():
                raise part.error(is_outside, f"which is no action of {space}. Correct the cell, or action_space=")
        actions[:, place] = numbers
    if inputs.can_be_scaled(space):
        doubts = Doubts(len(actions))
        stored = inputs.stored_actions(space, field, actions, len(actions), True)
        try:
            check_bounds(stored, space, parts[0].rows, doubts, were_scaled=True)
            doubts.refuse_if_many()
        except ValueError as error:
            raise ValueError(f"{_names_of(parts)} does not fit action_space: {error}") from None
    return actions.reshape(len(actions), *shape)


def read_masks(columns: Sequence[Column], decisions: Decisions, step_rows: np.ndarray) -> np.ndarray:
    """Read a flat mask for each row. It must allow the actions of ``step_rows``, the rows that become steps."""
    space = decisions.space
    names = ", ".join(repr(column.name) for column in columns)
    if isinstance(space, spaces.Box):
        raise ValueError(f"action_mask needs discrete actions, but these are {space}. Leave it out")
    parts = [masks.flat_rows(names, column.flags(), space) for column in columns]
    allowed = np.column_stack(parts)
    n_choices = masks.sizes_of(space).sum()
    labels = labels_of(space)
    order = f"those of {space}" if labels is None else f"{labels!r:.300}"
    if allowed.shape[1] != n_choices:
        raise ValueError(
            f"action_mask needs a flag for each of the {n_choices} actions, which are {order}, but {names} gives "
            f"{allowed.shape[1]}. If the log lacks some actions, pass action_space=: that of a log which has them all, "
            "or your own, with a column of its numbers"
        )
    actions = decisions.actions.reshape(len(allowed), -1)
    is_forbidden = masks.forbidden_rows(allowed, actions, space)[step_rows]
    if is_forbidden.sum() > _MOST_FORBIDDEN_SHARE * len(step_rows):
        raise ValueError(
            f"in row {columns[0].rows[step_rows[is_forbidden].min()]}, the mask in {names} forbids the action that was "
            f"taken, as in {is_forbidden.sum():,} of {len(step_rows):,} steps. A mask is true for what is allowed, and "
            f"has the actions in this order: {order}"
        )
    return allowed
