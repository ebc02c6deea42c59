"""Steps as an env gave them: what a rollout, a mapping of arrays and a Minari episode have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._core import Ending
from sb3_per._datasets import masks
from sb3_per._datasets.actions import check_bounds
from sb3_per._datasets.blocks import Block, steps_per_block
from sb3_per._datasets.doubts import Doubts, Kind
from sb3_per._datasets.frames import Frames, differing_rows, unboxed
from sb3_per._store import inputs
from sb3_per._store.layout import RowError, first_row, flags, range_of
from sb3_per._store.store import Store
from sb3_per._util import checks

_FEWEST_BREAKS = 3  # a gap or two in a short piece say nothing about its order
_NOT_FINITE = Kind("Fill the gaps, unless your network expects them.")
_UNSORTED = Kind("Each starts a new episode. Sort the rows by episode and then by time, or mark them all as truncated.")


@contextlib.contextmanager
def naming_rows(numbers: range | np.ndarray) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise ValueError(f"in row {numbers[error.row]}, {error}" if len(numbers) else str(error)) from None


def count_of(rewards: Any) -> int:
    shape = checks.numeric_array("rewards", unboxed(rewards)).shape
    if not shape:
        raise ValueError("rewards must have one entry per step, got a single number")
    return shape[0]


def endings_of(target: Store, count: int, **named: Any) -> np.ndarray:
    """From the flags of terminations and of timeouts, under the names that the source gives them."""
    with naming_rows(range(count)):
        terminated, truncated = (flags(unboxed(value), count, name) for name, value in named.items())
    return np.asarray(target.layout.endings(count, terminated, truncated, None, True))


class Log:
    """Raises for bad actions, rewards and extras. Observations are only read by ``check`` and ``block``.

    :param picks: for each step, the rows of its obs and of its next_obs, if they are not simply the step's number
    :param own_masks: the action mask of each row of ``obs``
    """

    def __init__(
        self,
        target: Store,
        obs: list[Frames],
        next_obs: list[Frames],
        actions: Any,
        rewards: Any,
        endings: np.ndarray,
        extras: Mapping[str, Any],
        scale_actions: Any,
        picks: tuple[np.ndarray, np.ndarray] | None = None,
        own_masks: Any = None,
    ) -> None:
        self.target, self.obs, self.next_obs, self.endings, self.picks = target, obs, next_obs, endings, picks
        layout, count = target.layout, len(endings)
        self.rows = range(count) if picks is None else picks[0]
        self.action_space = target.blueprint.action_space
        self.were_scaled = bool(scale_actions)
        for one, other in zip(obs, next_obs, strict=True):
            if one.form[2:] != other.form[2:]:
                raise ValueError(f"{one.name} and {other.name} must both be stacks, or single frames of one shape")
        with naming_rows(self.rows):
            self.rewards = layout.reward.conform(unboxed(rewards), count, "rewards")
            if not (is_finite := np.isfinite(self.rewards)).all():
                raise RowError.at(~is_finite, f"rewards must be finite as float32, got {self.rewards[~is_finite][0]}")
            self.actions = inputs.stored_actions(
                self.action_space, layout.columns[0], unboxed(actions), count, scale_actions
            )
            self.extras = {name: self._extra(name, value) for name, value in extras.items()}
        if own_masks is not None:
            with naming_rows(range(n_rows := len(obs[0].array))):
                own_masks = masks.flat_rows(masks.KEY, own_masks, self.action_space)
                own_masks = target.extras[masks.NEXT].conform(own_masks, n_rows, masks.KEY)
            if masks.CURRENT in target.extras:
                self.extras.setdefault(masks.CURRENT, own_masks if picks is None else own_masks[picks[0]])
        self.own_masks = own_masks
        self._has_next_mask: np.ndarray | None = None  # for each step, if next masks are derived from own ones

    def _extra(self, name: str, value: Any) -> np.ndarray:
        label = f"extras[{name!r}]"
        if masks.is_mask(name, self.target):
            value = masks.flat_rows(label, value, self.action_space)
        return self.target.extras[name].conform(unboxed(value), len(self.endings), label)

    def check(self, doubts: Doubts) -> None:
        """Raise for data that cannot be meant, and note in ``doubts`` what may not be."""
        doubts.n_steps += len(self.endings)
        count, size = len(self.obs[0].array), steps_per_block(self.target.layout)
        is_break = np.zeros(count, bool)
        for start in range(0, count, size):
            rows = slice(start, start + size + 1)  # blocks overlap, so that each row meets the one before
            for one, other in zip(self.obs, self.next_obs, strict=True):
                frames = _inspected(one, rows, doubts)
                if self.picks is None:
                    is_break[rows][1:] |= differing_rows(frames[1:], _inspected(other, rows, doubts)[:-1])
        if self.picks is None and is_break.any():
            self._check_order(is_break, doubts)
        check_bounds(self.actions, self.action_space, self.rows, doubts, self.were_scaled)
        if self.own_masks is not None:
            self._derive_masks(is_break, doubts)

    def _check_order(self, is_break: np.ndarray, doubts: Doubts) -> None:
        goes_on = self.endings[:-1] == Ending.GOES_ON
        is_jump = is_break[1:] & goes_on
        n_jumps = np.count_nonzero(is_jump)
        n_going_on = np.count_nonzero(goes_on)
        if n_jumps < _FEWEST_BREAKS or 2 * n_jumps <= n_going_on:
            return
        jumps = (
            f"Of the {n_going_on:,} rows that follow no episode's end, {n_jumps:,} do not continue the row before, "
            f"first row {is_jump.argmax() + 1}: their observation is not its next one."
        )
        if self.needs_stacking:
            raise ValueError(
                f"{jumps} So their frames cannot be stacked. Sort the rows by episode and then by time, "
                "or give whole stacks."
            )
        doubts.note(_UNSORTED, jumps)

    def _derive_masks(self, is_break: np.ndarray, doubts: Doubts) -> None:
        own = self.own_masks
        if self.picks is None:
            following = np.roll(own, -1, axis=0)
            is_known = (self.endings == Ending.GOES_ON) & ~np.append(is_break[1:], True)[: len(own)]
        else:
            following = own[self.picks[1]]
            own = own[self.picks[0]]
            is_known = self.picks[0] != self.picks[1]
        masks.note_forbidden(own, self.actions, self.action_space, self.rows, doubts)
        if masks.NEXT in self.extras:
            return
        self.extras[masks.NEXT] = following
        self._has_next_mask = is_known
        is_lacking = ~is_known & (self.endings != Ending.TERMINATED)
        is_lacking[-1:] &= self.endings[-1:] != Ending.GOES_ON  # the rollout's next piece brings that one
        if is_lacking.any() and masks.are_needed(self.target) and not own.all():
            raise ValueError(
                f"row {self.rows[int(is_lacking.argmax())]} does not terminate, and no row goes on from it, so the "
                f"actions that its next state allows are unknown. Give {masks.NEXT!r} too, with the mask that each "
                "action led to. Or, if the rows are whole episodes, load them with add_from and without "
                "'next_observations', which uses such a row only as the next state of the row before"
            )

    def block(self, steps: slice, before: list[np.ndarray] | None) -> Block:
        """``before`` has each key's next_obs of the step before these, unless that ended an episode."""
        rows, next_rows = (steps, steps) if self.picks is None else (one[steps] for one in self.picks)
        pairs = [(one.read(rows), other.read(next_rows)) for one, other in zip(self.obs, self.next_obs, strict=True)]
        endings = self.endings[steps]
        if self.needs_stacking:
            # An episode starts where the core will start one: after an end, and wherever a key does not continue.
            is_first = np.append(before is None, endings != Ending.GOES_ON)[:-1]
            for key, (frames, next_frames) in enumerate(pairs):
                is_first[1:] |= differing_rows(frames[1:], next_frames[:-1])
                if before is not None:
                    is_first[:1] |= differing_rows(frames[:1], self.obs[key].split(before[key])[-1:])
            for key, source in enumerate(self.obs):
                pairs[key] = source.stacks(*pairs[key], is_first, None if before is None else before[key])
        keys = self.target.layout.keys
        obs, next_obs = (
            arrays[0] if keys is None else dict(zip(keys, arrays, strict=True)) for arrays in zip(*pairs, strict=True)
        )
        given = {name: array[steps] for name, array in self.extras.items()}
        if self._has_next_mask is not None:
            observed = self.target.extras[masks.NEXT].default(next_obs, len(endings))
            given[masks.NEXT] = np.where(self._has_next_mask[steps, None], given[masks.NEXT], observed)
        extras = inputs.read_extras(self.target.extras, len(endings), next_obs, given)
        return Block(obs, next_obs, self.actions[steps], self.rewards[steps], endings, extras)

    def blocks(self, infos: Sequence[Any] = ()) -> Iterator[Block]:
        size, before = steps_per_block(self.target.layout), None
        for start in range(0, len(self.endings), size):
            block = self.block(steps := slice(start, start + size), before)
            before = block.open_end()
            yield block._replace(infos=infos[steps])

    @property
    def needs_stacking(self) -> bool:
        return any(frames.form.depth > 1 for frames in self.obs)


def _inspected(source: Frames, rows: slice, doubts: Doubts) -> np.ndarray:
    """Read the rows, and refuse values that the space would give another meaning."""
    with naming_rows(range(rows.start, rows.stop)):
        frames = source.read(rows)
        if not isinstance(source.space, spaces.Box):
            low, high = range_of(source.space)
            is_outside = (frames < low) | (frames > high)
            if is_outside.any():
                message = f"{source.name} has a value outside {source.space}: correct the value, or the space"
                raise RowError.at(is_outside, message)
        elif source.array.dtype.kind == "f" and source.dtype.kind != "f":
            _check_whole_numbers(source, source.array[rows], source.space)
        elif source.array.dtype == np.uint8 and source.dtype.kind == "f":
            _check_not_bytes(source, frames, source.space)
    if source.dtype.kind == "f" and not (is_finite := np.isfinite(frames)).all():
        row = rows.start + first_row(~is_finite)
        doubts.note(_NOT_FINITE, f"In row {row}, {source.name} has a NaN or an infinity.")
    return frames


def _check_whole_numbers(source: Frames, given: np.ndarray, space: spaces.Box) -> None:
    """Floats for a Box of integers."""
    is_image = given.ndim > 2 and space.high.min(initial=255) == 255
    if is_image and given.max(initial=0) == 1:
        raise RowError.at(
            given > 0,
            f"{source.name} has images from 0 to 1, but its space has them up to 255: multiply by 255, and round. "
            f"If the env gives these values, pass them as {source.dtype}",
        )
    is_fraction = given % 1 != 0
    if is_fraction.any():
        raise RowError.at(
            is_fraction,
            f"{source.name} has a fraction, which its space's {source.dtype} cannot hold: round the values, and first "
            "multiply them by 255 if they are images from 0 to 1",
        )


def _check_not_bytes(source: Frames, frames: np.ndarray, space: spaces.Box) -> None:
    """Bytes for a Box of floats."""
    if frames.ndim > 2 and space.high.max(initial=0) <= 1 and frames.max(initial=0) > 1:
        message = f"{source.name} has images of bytes, but its space has floats up to 1: scale them as the env does"
        raise RowError.at(frames > 1, message)
