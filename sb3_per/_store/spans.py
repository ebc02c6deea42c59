"""Stretches of episodes around drawn steps, for a recurrent learner. Each observation in them is read once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sb3_per._core import Transitions
from sb3_per._store.hints import Observations
from sb3_per._store.store import Store


class Spans(NamedTuple):
    """The states that ``B`` spans pass through, and the steps among them that are learned from.

    The states come in four blocks, so that the first three are one slice: those of the learned steps, those of later
    steps that returns reach, each span's last, and those of the burn-in. Each goes span by span, in order of time.
    """

    observations: Observations  # of all states
    owners: np.ndarray  # each state's span
    times: np.ndarray  # each state's place in its span: 0 at the first learned step, and negative in the burn-in
    lengths: np.ndarray  # (B,): the time of each span's last state
    firsts: Transitions  # each span's earliest step
    learned: Transitions


def read_spans(store: Store, drawn: Transitions, length: int, burn_in: int) -> Spans:
    """Read a span around each drawn step, as in R2D2 (Kapturowski et al. 2019).

    A span has ``burn_in`` steps, then ``length`` learned steps, then the steps that their returns reach. The drawn
    step gets a random place among the learned ones, and the span is cut where its episode is.
    """
    count = len(drawn)
    look_back = length + burn_in
    look_ahead = store.options.n_steps - 1

    # Find where each span begins. These arrays have one item for each span.
    places = store.random.integers(length, size=count)
    history, is_stored = drawn.histories(look_back, False)
    n_earlier = is_stored.sum(axis=1) - 1
    n_learned_earlier = np.minimum(places, n_earlier)
    n_burnt = np.minimum(n_earlier - n_learned_earlier, burn_in)
    most_learned = n_learned_earlier + length - places
    drawn_in_history = np.arange(1, count + 1) * look_back - 1
    firsts = history.take(drawn_in_history - n_learned_earlier - n_burnt)

    # Follow each episode from there. `steps`, `owners` and `times` have one item for each step that was found.
    steps, owners = firsts.unfold(look_back + look_ahead)
    n_found = np.bincount(owners, minlength=count)
    first_learned = n_found.cumsum() - n_found + n_burnt  # each span's time 0, as a place among the steps
    times = np.arange(len(owners)) - first_learned[owners]
    lengths = np.minimum(n_found - n_burnt, most_learned + look_ahead)

    # Put the steps in the order of the four blocks.
    is_burnt = times < 0
    is_later = times >= most_learned[owners]
    learned = (~is_burnt & ~is_later).nonzero()[0]
    later = (is_later & (times < lengths[owners])).nonzero()[0]
    lasts = first_learned + lengths - 1
    burnt = is_burnt.nonzero()[0]
    order = np.concatenate((learned, later, lasts, burnt))
    is_last = np.zeros(len(order), np.uint8)  # a span's last state is the next observation of its last step
    start_of_lasts = len(learned) + len(later)
    is_last[start_of_lasts : start_of_lasts + count] = 1

    ordered = steps.take(order)
    obs: Observations
    if store.layout.keys is None:
        obs = ordered.states(0, is_last)
    else:
        obs = {key: ordered.states(number, is_last) for number, key in enumerate(store.layout.keys)}
    owners = owners[order]
    return Spans(
        observations=store.shifts.apply(obs, owners),
        owners=owners,
        times=times[order] + is_last,
        lengths=lengths,
        firsts=firsts,
        learned=steps.take(learned),
    )
