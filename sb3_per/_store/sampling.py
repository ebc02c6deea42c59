"""A store's methods that draw transitions, look them up, and set their priorities."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_per._core import Strategy, Transitions
from sb3_per._store import reading
from sb3_per._store.advice import FALLBACK_GAMMA
from sb3_per._store.base import StoreBase
from sb3_per._store.layout import as_indices
from sb3_per._store.reading import Arrays, Normalize, Shifters
from sb3_per._util import checks
from sb3_per._util.checks import MAX_COUNT

_ALL_STREAMS = -1


class Sampling(StoreBase):
    """The way out of a store. ``Transitions`` are valid only while the lock is held."""

    # Drawing

    def sample(
        self, batch_size: object, stream: object, uniform: object, normalize: Normalize, newest: object = None
    ) -> Arrays:
        """Draw a batch, and read it in the order of ``ReplaySamples``."""
        if type(batch_size) is not int or not 0 < batch_size <= self._batch_limit.surely_fits:
            batch_size = self._batch_limit.checked_size(batch_size)
        with self.lock:
            drawn = self._draw(batch_size, 1, stream, uniform, newest)
            return reading.read_batch(drawn, self.options, self.gamma(), normalize, self.shifts.shifters)

    def sample_sequences(
        self,
        batch_size: object,
        length: object,
        exact: object,
        pad: object,
        stream: object,
        uniform: object,
        newest: object,
        normalize: Normalize,
    ) -> Arrays:
        """Draw the last steps of sequences, and read those in the order of ``SequenceSamples``."""
        length = checks.integer("length", length, 1, checks.MAX_SEQUENCE_LENGTH)
        batch_size = self._batch_limit.checked_size(batch_size, length)
        pads_end = checks.choice("pad", pad, ("start", "end")) == "end"
        least_length = length if checks.flag("exact", exact) else 1
        with self._drawing(batch_size, least_length, stream, uniform, newest) as ends:
            return reading.read_sequences(ends, length, pads_end, self.extras, normalize, self.shifts.shifters)

    def check_room(self, batch_size: object, length: int) -> None:
        """Refuse a batch of sequences that would not fit in memory."""
        self._batch_limit.checked_size(batch_size, length)

    def drawing(
        self, batch_size: object, stream: object, uniform: object, newest: object = None
    ) -> contextlib.AbstractContextManager[Transitions]:
        """Draw a batch for a ``with`` block, which holds the lock. If the block raises, the draw is undone."""
        return self._drawing(self._batch_limit.checked_size(batch_size), 1, stream, uniform, newest)

    @contextlib.contextmanager
    def _drawing(
        self, batch_size: int, least_length: int, stream: object, uniform: object, newest: object
    ) -> Iterator[Transitions]:
        with self.lock:
            core = self._core
            last_draw = self._last_draw
            generator_state = core.bit_generator.state
            exponents_state = self._exponents.state(core)
            try:
                yield self._draw(batch_size, least_length, stream, uniform, newest)
            except BaseException:
                core.bit_generator.state = generator_state
                self._last_draw = last_draw
                self._exponents.restore(core, exponents_state)
                raise

    def _draw(self, batch_size: int, least_length: int, stream: object, uniform: object, newest: object) -> Transitions:
        """Draw steps that each end ``least_length`` steps of an episode. The caller holds the lock."""
        if stream is None:
            stream = self.only_stream
        number = _ALL_STREAMS if stream is None else self.router.number(stream)
        is_uniform = uniform is not False and checks.flag("uniform", uniform)
        n_newest = 0 if newest is None else checks.size("newest", newest, MAX_COUNT)
        drawn = self._core.draw(batch_size, number, is_uniform, self._exponents.beta, least_length, n_newest)
        self._last_draw = drawn
        if self.options.alpha.n_calls or self.options.beta.n_calls:
            self._exponents.count_draw(self._core)
        if self._advice.awaits_update and not is_uniform:
            self._advice.drew_without_update()
        if self._core.outliers.dominate:
            self._advice.is_dominated()
        return drawn

    @property
    def random(self) -> np.random.Generator:
        """The generator that draws use. Hold the lock while you use it."""
        return np.random.Generator(self._core.bit_generator)

    # Hindsight

    def choose_goals(self, drawn: Transitions, strategy: Strategy, share: float) -> tuple[np.ndarray, Transitions]:
        """Choose which rows get a new goal, and for each of those the step of its episode that gives the goal."""
        return self._core.choose_goals(drawn, strategy, share)

    def unexamined_with_terminals(self) -> list[tuple[int, range]]:
        """List each stream's number and the indices that ``goal_evidence`` lacks, if a terminal step is among them."""
        found = []
        for number, stream in enumerate(self._core.streams):
            start = max(self.goal_evidence.examined[number], stream.first_index)
            if stream.past_terminals > start:
                found.append((number, range(start, stream.first_index + stream.ring.count)))
        return found

    # Reading

    def get(self, indices: object, normalize: Normalize) -> Arrays:
        """Read the batch with these indices, in the order of ``ReplaySamples``."""
        indices = as_indices(indices)
        with self.lock:
            transitions = self._core.locate(indices)
            self._batch_limit.check(len(transitions))
            return self.read(transitions, normalize)

    @contextlib.contextmanager
    def locating(self, indices: object) -> Iterator[Transitions]:
        """Find transitions for a ``with`` block, which holds the lock. One that is gone is an ``IndexError``."""
        indices = as_indices(indices)
        with self.lock:
            yield self._core.locate(indices)

    def read(self, transitions: Transitions, normalize: Normalize, shifters: Shifters = None) -> Arrays:
        """Read transitions that have been drawn or located, in the order of ``ReplaySamples``."""
        return reading.read_batch(transitions, self.options, self.gamma(), normalize, shifters)

    def infos_of(self, transitions: Transitions) -> list[dict[Any, Any]]:
        """Return a copy of each transition's info, or an empty list if the store keeps none."""
        if self.infos is None:
            return []
        return self.infos.copies(transitions).tolist()

    def gamma(self) -> float:
        """Return the discount of n-step returns, and warn if they need one that was never given."""
        if self.options.gamma is not None:
            return self.options.gamma
        if self.options.n_steps > 1:
            self._advice.lacks_gamma()
        return FALLBACK_GAMMA

    def next_episode(self, stream: int, start: int, past: int, given: dict[int, int]) -> tuple[Transitions, int] | None:
        """Find the steps and the ``Ending`` of the first episode that begins from index ``start`` up to ``past``.

        :param given: each source's last step so far. Begin with an empty dict, which this keeps up to date.
        """
        return self._core.next_episode(stream, start, past, given)

    # Queries

    def stored_indices(self, stream: object = None, newest: object = None) -> np.ndarray:
        """Return the indices held by one stream or by all, oldest first, or only each stream's ``newest``."""
        most = MAX_COUNT if newest is None else checks.size("newest", newest, MAX_COUNT)
        fills = self.fills() if stream is None else [self.fill(self.router.number(stream))]
        parts = []
        for fill in fills:
            past = fill.first_index + fill.held
            parts.append(np.arange(past - min(fill.held, most), past, dtype=np.int64))
        return np.concatenate(parts)

    def neighbours(self, indices: object, offset: object) -> np.ndarray:
        """Return the index ``offset`` steps later in each transition's episode, or -1 where that is not held."""
        if type(offset) is not int or abs(offset) > MAX_COUNT:
            offset = checks.integer("offset", offset, -MAX_COUNT, MAX_COUNT)
        indices = as_indices(indices)
        with self.lock:
            return self._core.neighbours(indices, offset)

    def probabilities(self, indices: object) -> np.ndarray:
        """Return each transition's probability of being a given row of a batch."""
        indices = as_indices(indices)
        with self.lock:
            number = _ALL_STREAMS if self.only_stream is None else self.router.number(self.only_stream)
            return self._core.probabilities(indices, number)

    # Priorities

    def update_priorities(self, indices: object, errors: object) -> None:
        """Set the priorities from these errors: all of them, or after an error none."""
        with self.lock:
            if not self._core.update(indices, errors):  # the core takes only plain columns
                indices = checks.column("indices", indices, np.int64)
                errors = checks.column("errors", errors, np.float64)
                self._core.update(indices, errors)
            self._advice.updated_priorities(errors)

    def get_priorities(self, indices: object) -> np.ndarray:
        """Return the priorities, before ``alpha`` or ranking."""
        indices = as_indices(indices)
        with self.lock:
            return self._core.locate(indices).priorities()
