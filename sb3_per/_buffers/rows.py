"""Translates between the store's indices and SB3's grid of rows by envs.

A *row* holds one step of each env. A *slot* is one place in the grid, numbered ``row * n_envs + env``.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_per._core import Transitions
from sb3_per._store.store import Fill, Store
from sb3_per._util import checks


class DrawnRows(NamedTuple):
    """The transitions that ``sample`` has drawn, and the row of each."""

    rows: np.ndarray
    transitions: Transitions


def n_rows(store: Store) -> int:
    return max(sum(store.capacities) // store.n_envs, 1)


def is_full(store: Store) -> bool:
    return store.n_transitions == sum(store.capacities)


def next_row(store: Store) -> int:
    """Return the row that SB3's buffer would write next."""
    with store.lock:
        if not is_full(store):
            return store.n_transitions // store.n_envs
        n_evicted = sum(fill.evicted for fill in store.fills())
        oldest_slot = n_evicted % store.n_transitions
        return (oldest_slot // store.n_envs) % n_rows(store)


def indices_at(store: Store, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the slots that are in use, and the indices of their transitions."""
    fill = _only_fill(store)
    used = slots < fill.held
    steps_after_oldest = (slots[used] - fill.evicted) % fill.capacity
    return used, fill.first_index + steps_after_oldest


def rows_of(store: Store, transitions: Transitions) -> np.ndarray:
    """Return the row that holds each transition."""
    _, indices, _ = transitions.identities()
    fill = _only_fill(store)
    slots = (indices - fill.first_index + fill.evicted) % fill.capacity
    return slots // store.n_envs


def steps_in_rows(store: Store, batch_inds: ArrayLike, drawn: DrawnRows | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and the weight of one transition in each row: the one drawn there, or else a random env's."""
    rows = checks.column("batch_inds", batch_inds, np.int64)
    fill = _only_fill(store)
    rows = np.where(rows < 0, rows + n_rows(store), rows)
    first_slots = rows * store.n_envs
    if ((first_slots < 0) | (first_slots >= fill.held)).any():
        raise IndexError(f"batch_inds must be stored rows, of which there are {math.ceil(fill.held / store.n_envs)}")

    steps_in_row = np.minimum(fill.held - first_slots, store.n_envs)  # the newest row may be incomplete
    envs = store.random.integers(steps_in_row)
    _, indices = indices_at(store, first_slots + envs)
    weights = np.ones((len(rows), 1), np.float32)
    if drawn is not None:
        drawn_weights, drawn_indices, _ = drawn.transitions.identities()
        places = _places_among(rows, drawn.rows)
        was_drawn = places >= 0
        weights[was_drawn] = drawn_weights[places[was_drawn]]
        indices[was_drawn] = drawn_indices[places[was_drawn]]
    return indices, weights


def _places_among(rows: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Return where each row was in the draw, or -1. Each place is given once, and first to a row that stayed in it."""
    places = np.full(len(rows), -1)
    shared_length = min(len(rows), len(drawn))
    stayed = np.flatnonzero(rows[:shared_length] == drawn[:shared_length])
    places[stayed] = stayed

    free_by_row: dict[int, list[int]] = {}
    vacated = np.delete(np.arange(len(drawn)), stayed)
    for place in vacated[::-1].tolist():  # backwards, so that pop() gives the first
        free_by_row.setdefault(drawn[place], []).append(place)
    for position in np.flatnonzero(places < 0):
        free = free_by_row.get(rows[position])
        if free:
            places[position] = free.pop()
    return places


def _only_fill(store: Store) -> Fill:
    fills = store.fills()
    if len(fills) > 1:
        raise ValueError(
            "SB3's rows exist only with one stream: use get() and edit() with indices from stored_indices(stream)"
        )
    return fills[0]
