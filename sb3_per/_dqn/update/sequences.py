"""The memory of a recurrent learner: R2D2's sequences (Kapturowski et al. 2019), unrolled into ordinary rows.

Both networks run over the sequences once. While a gradient step lasts, a network that is called with the batch's
observations or next observations answers from that run, so the target rules and the hooks need not know of time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn.utils.rnn import pack_padded_sequence

from sb3_per._buffers.access import on_device, reads_in_its_own_way
from sb3_per._buffers.batches import (
    OneStep,
    ReplaySamples,
    ToTensor,
    as_observations,
    check_has_weights,
    reward_normalizer,
)
from sb3_per._buffers.buffer import store_of
from sb3_per._core import Transitions
from sb3_per._datasets.blocks import for_each_key
from sb3_per._dqn.update.augmentation import on_each_image, shifted, with_random_intensity
from sb3_per._dqn.update.transitions import TransitionMemory
from sb3_per._networks.hidden_states import STATE
from sb3_per._networks.modes import evaluating
from sb3_per._networks.network import HeadedQNetwork
from sb3_per._store import reading
from sb3_per._store.inputs import sequence_errors
from sb3_per._store.spans import Spans, read_spans
from sb3_per._util import checks

_SHARE_OF_THE_LARGEST = 0.9  # error in a sequence's priority, beside their mean


class _Layout(NamedTuple):
    """How the states of a batch are arranged in time. Padding comes last, where it changes nothing before it."""

    first_state: th.Tensor  # (2, 1, B, hidden): h and c as they were stored
    n_unrolled: int  # the states after so many are those of the burn-in
    grid: th.Tensor  # (T, B): which state comes when
    burn_in_grid: th.Tensor  # the same for those spans that have a burn-in
    burn_in_spans: th.Tensor
    burn_in_lengths: list[int]


@dataclasses.dataclass
class SequenceMemory(TransitionMemory):
    """Each row is one step of a sequence. All rows of a sequence share its weight and its priority."""

    network: HeadedQNetwork
    length: int
    burn_in: int
    copies_next_observations: bool  # unless no code of the user's can look at them

    def sample(self, batch_size: int) -> ReplaySamples:
        store = store_of(self.buffer)
        self._states: Any = None  # the next batch is read sooner into the memory that the last one frees
        self._places: dict[int, tuple[Any, th.Tensor]] = {}  # by the id of what a network may be called with
        store.check_room(batch_size, self.length + self.burn_in + store.options.n_steps)
        with self._drawing(batch_size) as drawn:
            spans = read_spans(store, drawn, self.length, self.burn_in)
            count = len(spans.learned)
            _, self._drawn, _ = drawn.identities()
            self._rows = (spans.owners[:count], spans.times[:count])  # each row's span, and its place in that
            batch, states, self._layout, owners = on_device(self.buffer, self._tensors_of, spans, self.normalizer)
            self._states = self._augmented(states, owners)
            own_states = for_each_key(lambda states: states[:count], self._states)
            if batch.one_step is not None:
                batch = batch._replace(one_step=self._with_next_observations(batch.one_step))
            batch = batch._replace(observations=self._at(batch.observations, own_states))
            return self.for_hooks(self._with_next_observations(batch))

    @contextlib.contextmanager
    def _drawing(self, batch_size: int) -> Iterator[Transitions]:
        """A subclass's ``sample`` chooses the steps that sequences are read around, and their weights."""
        store = store_of(self.buffer)
        self._weights: np.ndarray | None = None
        if not reads_in_its_own_way(self.buffer):
            with store.drawing(batch_size, None, False) as drawn:
                yield drawn
            return
        with store.lock:
            chosen = self.buffer.sample(batch_size, env=self.normalizer)
            check_has_weights(chosen, self.buffer)
            _check_is_as_stored(self.buffer, chosen, self.normalizer)
            self._weights = checks.column("weights", chosen.weights, np.float32)[:, None]
            with store.locating(chosen.indices) as drawn:
                yield drawn

    def _tensors_of(self, spans: Spans, normalizer: VecNormalize | None, tensor: ToTensor) -> tuple[Any, ...]:
        """The rows, with places in the grid for their observations; the states; their layout; and their spans."""
        store = store_of(self.buffer)
        rows = spans.learned
        normalize = reward_normalizer(normalizer)
        owners, times = self._rows
        n_steps = store.options.n_steps

        def places(steps_later: int) -> th.Tensor:
            return tensor(np.minimum(times + steps_later, spans.lengths[owners]) * len(spans.lengths) + owners)

        def extras(ends: Any) -> dict[str, th.Tensor]:
            return for_each_key(tensor, reading.read_extras(rows, ends, store.extras, without=STATE))

        ends, rewards, discounts = rows.windows(n_steps, store.gamma(), normalize)
        weights, indices, streams = rows.identities()
        one_step = None
        if store.options.one_step:
            first_rewards = tensor(reading.read_rewards(rows, normalize))
            one_step = OneStep(first_rewards, places(1), tensor(rows.dones()), extras(rows))
        batch = ReplaySamples(
            observations=places(0),
            actions=tensor(rows.column(0)),
            next_observations=places(n_steps),
            dones=tensor(ends.dones()),
            rewards=tensor(rewards),
            discounts=None if n_steps == 1 else tensor(discounts),
            weights=tensor(weights if self._weights is None else self._weights[owners]),
            indices=indices,
            streams=streams,
            extras=extras(ends),
            one_step=one_step,
        )
        state_column = 1 + list(store.extras).index(STATE)  # the actions come first
        layout = _layout_of(spans, spans.firsts.column(state_column), tensor)
        return batch, as_observations(spans.observations, normalizer, tensor), layout, tensor(spans.owners)

    def _augmented(self, states: Any, owners: th.Tensor) -> Any:
        """All states of a span are augmented alike."""
        if not self.image_layouts:
            return states
        groups = len(self._drawn), owners
        states = on_each_image(states, self.image_layouts, functools.partial(shifted, groups=groups))
        states = self.stepper.arranged(states, self.network)
        return on_each_image(states, self.image_layouts, functools.partial(with_random_intensity, groups=groups))

    def _with_next_observations(self, rows: Any) -> Any:
        return rows._replace(next_observations=self._at(rows.next_observations))

    def _at(self, places: th.Tensor, obs: Any = None) -> Any:
        """The observations at these places of the grid, or a token for them where nobody can tell."""
        if obs is None and self.copies_next_observations:
            chosen = self._layout.grid.flatten()[places]
            obs = for_each_key(lambda states: states[chosen], self._states)
        if obs is None:
            obs = places
        self._places[id(obs)] = obs, places
        return obs

    @contextlib.contextmanager
    def unrolled(self, target_network: Any) -> Iterator[None]:
        states = self.stepper.arranged(self._states, self.network)
        online = _unroll(self.network, states, self._layout)
        with th.no_grad():
            target = _unroll(target_network, states, self._layout)
        with self.network.recalling(self._recall(online)), target_network.recalling(self._recall(target)):
            yield

    def _recall(self, outputs: th.Tensor) -> Any:
        def outputs_for(obs: Any) -> th.Tensor:
            if id(obs) not in self._places:
                raise ValueError(
                    "in a gradient step, a network with an LSTM takes only batch.observations and "
                    "batch.next_observations themselves, since it knows the past of no others. Call it with those, "
                    "and then select or change the values that it gives"
                )
            return outputs.index_select(0, self._places[id(obs)][1])

        return outputs_for

    def _update_priorities(self, batch: ReplaySamples, errors: np.ndarray) -> None:
        if len(errors) != len(batch.rewards):
            raise ValueError(f"compute_priority must return one error for each of {len(batch.rewards)} rows")
        by_span = np.zeros((len(self._drawn), self.length))
        by_span[self._rows] = errors
        is_row = np.zeros(by_span.shape, bool)
        is_row[self._rows] = True
        self.buffer.update_priorities(*sequence_errors(self._drawn, by_span, is_row, _SHARE_OF_THE_LARGEST))


def _check_is_as_stored(buffer: Any, batch: ReplaySamples, normalizer: VecNormalize | None) -> None:
    """Raises if a subclass's ``sample`` has changed more of the batch than its weights."""
    stored = buffer.get(batch.indices, normalizer)
    names = ["rewards", "actions", "dones", "discounts", "extras"]
    if not store_of(buffer).options.random_shift:
        names += ["observations", "next_observations"]
    for name in names:
        if not _are_equal(getattr(batch, name), getattr(stored, name)):
            raise TypeError(
                f"{type(buffer).__name__}'s override of sample() or _get_samples() changes the batch's {name}, but an "
                "LSTM policy takes only its indices and weights, and reads the sequences itself: make that change in "
                "the model's compute_target() or compute_loss(), or store it with the buffer's edit()"
            )


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(other, dict):
        return one.keys() == other.keys() and all(_are_equal(one[key], other[key]) for key in other)
    if one is None or other is None:
        return one is other
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def _layout_of(spans: Spans, first_state: np.ndarray, tensor: ToTensor) -> _Layout:
    n_spans = len(spans.lengths)
    n_unrolled = int((spans.times >= 0).sum())
    grid = np.zeros((spans.lengths.max() + 1, n_spans), np.int64)
    grid[spans.times[:n_unrolled], spans.owners[:n_unrolled]] = np.arange(n_unrolled)

    # The times of the burn-in are negative.
    owners = spans.owners[n_unrolled:]
    times = spans.times[n_unrolled:]
    lengths = np.bincount(owners, minlength=n_spans)
    earlier = np.zeros((lengths.max(), n_spans), np.int64)
    earlier[times + lengths[owners], owners] = np.arange(len(owners))
    longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    return _Layout(
        first_state=tensor(np.ascontiguousarray(first_state.swapaxes(0, 1)[:, None], np.float32)),
        n_unrolled=n_unrolled,
        grid=tensor(grid),
        burn_in_grid=tensor(np.ascontiguousarray(earlier[:, longest_first])),
        burn_in_spans=tensor(longest_first),
        burn_in_lengths=lengths[longest_first].tolist(),
    )


def _unroll(network: HeadedQNetwork, states: Any, layout: _Layout) -> th.Tensor:
    """``(T * B, hidden)``: the LSTM's outputs after the burn-in. The extractor sees each state once, and no padding."""
    state = layout.first_state
    if layout.burn_in_lengths:
        with th.no_grad(), evaluating(network.features_extractor):  # these may be too few for batch statistics
            features = network.encode(for_each_key(lambda part: part[layout.n_unrolled :], states))
            packed = pack_padded_sequence(_in_time(features, layout.burn_in_grid), layout.burn_in_lengths)
            _, refreshed = network.lstm(packed, state.index_select(2, layout.burn_in_spans).unbind())
            state = state.clone()  # index_copy would do, but older versions of torch lack it on Apple's GPUs
            state[:, :, layout.burn_in_spans] = th.stack(refreshed)
    features = network.encode(for_each_key(lambda part: part[: layout.n_unrolled], states))
    return network.lstm(_in_time(features, layout.grid), state.unbind())[0].flatten(0, 1)


def _in_time(features: th.Tensor, grid: th.Tensor) -> th.Tensor:
    return features.index_select(0, grid.flatten()).unflatten(0, grid.shape)
