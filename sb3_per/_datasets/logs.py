"""Steps as an env gave them: what a rollout, a mapping of arrays and a Minari episode have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._core import Ending
from sb3_per._datasets import masks
from sb3_per._datasets.blocks import Block, steps_per_block
from sb3_per._datasets.frames import Frames, differing_rows, unboxed
from sb3_per._store import inputs
from sb3_per._store.layout import RowError, first_row, flags, range_of
from sb3_per._store.store import Store
from sb3_per._util import checks

_LARGEST_ROUNDED_ACTION = 1.01
_FEWEST_BREAKS = 3  # a gap or two in a short piece say nothing about its order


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
        action_space: spaces.Space | None = None,
        picks: tuple[np.ndarray, np.ndarray] | None = None,
        own_masks: Any = None,
    ) -> None:
        self.target, self.obs, self.next_obs, self.endings, self.picks = target, obs, next_obs, endings, picks
        layout, count = target.layout, len(endings)
        self.rows = range(count) if picks is None else picks[0]
        self.action_space = target.blueprint.action_space if action_space is None else action_space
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
            self.extras = {
                name: target.extras[name].conform(unboxed(value), count, f"extras[{name!r}]")
                for name, value in extras.items()
            }
        if own_masks is not None:
            with naming_rows(range(n_rows := len(obs[0].array))):
                own_masks = target.extras[masks.NEXT].conform(unboxed(own_masks), n_rows, masks.KEY)
        self.own_masks = own_masks
        self.is_scaled = inputs.can_be_scaled(self.action_space) and (
            scale_actions or not inputs.needs_scaling(self.action_space)
        )

    def check(self) -> dict[str, str]:
        """Raise for observations that cannot be stored. Returns a warning for each kind of doubt about the data."""
        doubts: dict[str, str] = {}
        count, size = len(self.obs[0].array), steps_per_block(self.target.layout)
        is_break = np.zeros(count, bool)
        for start in range(0, count, size):
            rows = slice(start, start + size + 1)  # blocks overlap, so that each row meets the one before
            for one, other in zip(self.obs, self.next_obs, strict=True):
                frames = _inspected(one, rows, doubts)
                if self.picks is None:
                    is_break[rows][1:] |= differing_rows(frames[1:], _inspected(other, rows, doubts)[:-1])
        if self.picks is None and is_break.any():
            goes_on = self.endings[:-1] == Ending.GOES_ON
            is_break[1:] &= goes_on
            breaks, going_on = np.count_nonzero(is_break), np.count_nonzero(goes_on)
            if breaks >= _FEWEST_BREAKS and 2 * breaks > going_on:
                doubts["order"] = (
                    f"Of the {going_on:,} rows that follow no episode's end, {breaks:,} do not continue the row "
                    f"before, first row {is_break.argmax()}: their observation is not its next one. So each starts a "
                    "new episode. Sort the rows by episode and then by time, or mark unrelated ones as truncated."
                )
        if self.is_scaled and max(self.actions.max(initial=0), -self.actions.min(initial=0)) > _LARGEST_ROUNDED_ACTION:
            doubts["action"] = (
                f"The action in row {self.rows[first_row(abs(self.actions) > _LARGEST_ROUNDED_ACTION)]} is outside "
                f"{self.action_space}, and is not clipped. Convert the actions to the env's units, or clip them."
            )
        if self.own_masks is not None:
            doubts |= self._derive_masks(is_break)
        return doubts

    def _derive_masks(self, is_break: np.ndarray) -> dict[str, str]:
        """Where the next state is no row of the log, its mask is unknown, and allows all."""
        own, doubts = self.own_masks, {}
        if self.picks is None:
            is_known = (self.endings == Ending.GOES_ON) & ~np.append(is_break[1:], True)[: len(own)]
            following = np.where(is_known[:, None], np.roll(own, -1, axis=0), 1)
        else:
            own, following = own[self.picks[0]], np.where(np.equal(*self.picks)[:, None], 1, own[self.picks[1]])
        if masks.NEXT not in self.extras and (self.endings[-1:] == Ending.GOES_ON).any():
            doubts["open"] = f"The last step's episode goes on, so its next mask is unknown: pass {masks.NEXT!r} too."
        if (is_forbidden := masks.forbids(own, self.actions, self.action_space)).any():
            doubts["mask"] = (
                f"The action in row {self.rows[is_forbidden.argmax()]} is forbidden by that row's mask. A mask is true "
                "for what is allowed, in the state in which the action was chosen."
            )
        derived = {masks.NEXT: following.astype(own.dtype), masks.CURRENT: own}
        self.extras = {name: rows for name, rows in derived.items() if name in self.target.extras} | self.extras
        return doubts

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


def _inspected(source: Frames, rows: slice, doubts: dict[str, str]) -> np.ndarray:
    """Reads the rows, and notes values that can be stored, but are probably not meant."""
    with naming_rows(range(rows.start, rows.stop)):
        frames = source.read(rows)
    if source.dtype.kind == "f":
        is_odd = None if (is_finite := np.isfinite(frames)).all() else ~is_finite
        what = "a NaN or an infinity. Unless the network expects that, its weights will become NaN: fill the gaps"
    elif isinstance(source.space, spaces.Box):
        is_odd = source.array[rows] % 1 != 0 if source.array.dtype.kind == "f" else None
        what = f"a fraction, which its space's {source.dtype} cuts off. Scale images to [0, 255], and round them"
    else:
        low, high = range_of(source.space)
        is_odd = (frames < low) | (frames > high)
        what = f"a value outside {source.space}, which a policy cannot encode. Correct the value, or the space"
    if is_odd is not None and is_odd.any():
        doubts.setdefault(what, f"In row {rows.start + first_row(is_odd)}, {source.name} has {what}.")
    return frames
