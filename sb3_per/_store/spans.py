"""Stretches of episodes around drawn steps, for a recurrent learner. Each observation in them is read once."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from sb3_per._core import Transitions
from sb3_per._store.store import Store


class Spans(NamedTuple):
    """The states that ``B`` spans pass through, and the steps among them that are learned from.

    The states come in four blocks, so that the first three are one slice: those of the learned steps, those of later
    steps that returns reach, each span's last, and those of the burn-in. Each goes span by span, in order of time.
    """

    observations: Any  # of all states
    owners: np.ndarray  # each state's span
    times: np.ndarray  # each state's place in it: 0 at the first learned step, and negative in the burn-in
    lengths: np.ndarray  # (B,): the time of each span's last state
    firsts: Transitions  # each span's earliest step
    learned: Transitions


def read_spans(store: Store, drawn: Transitions, length: int, burn_in: int) -> Spans:
    """Each drawn step gets a random place among ``length``, and the span is cut where its episode is."""
    count, look_ahead, look_back = len(drawn), store.options.n_steps - 1, length + burn_in
    places = store.random.integers(length, size=count)
    history, is_stored = drawn.histories(look_back, False)
    n_earlier = is_stored.sum(axis=1) - 1
    n_before = np.minimum(places, n_earlier)
    n_burnt, n_learned = np.minimum(n_earlier - n_before, burn_in), n_before + length - places
    firsts = history.take(np.arange(1, count + 1) * look_back - 1 - n_before - n_burnt)

    steps, owners = firsts.unfold(look_back + look_ahead)
    n_steps = np.bincount(owners, minlength=count)
    zeros = n_steps.cumsum() - n_steps + n_burnt  # where each span's time 0 is among the steps
    times, lengths = np.arange(len(owners)) - zeros[owners], np.minimum(n_steps - n_burnt, n_learned + look_ahead)
    is_burnt, is_later = times < 0, times >= n_learned[owners]
    learned, later = (~is_burnt & ~is_later).nonzero()[0], (is_later & (times < lengths[owners])).nonzero()[0]
    order = np.concatenate((learned, later, zeros + lengths - 1, is_burnt.nonzero()[0]))
    is_last = np.zeros(len(order), np.uint8)  # such a state is the next observation of its step
    is_last[len(learned) + len(later) :][:count] = 1

    chosen, keys = steps.take(order), store.layout.keys
    obs = chosen.states(0, is_last) if keys is None else {key: chosen.states(i, is_last) for i, key in enumerate(keys)}
    owners = owners[order]
    return Spans(store.shifts.apply(obs, owners), owners, times[order] + is_last, lengths, firsts, steps.take(learned))
