"""Steps as an env gave them: what a rollout, a mapping of arrays and a Minari episode have in common."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sb3_per._core import Ending
from sb3_per._datasets import masks
from sb3_per._datasets.actions import check_bounds
from sb3_per._datasets.blocks import Block, steps_per_block
from sb3_per._datasets.cells import RowNames
from sb3_per._datasets.doubts import Doubts, Kind, RowLabels, naming_rows
from sb3_per._datasets.frame_checks import checked_frames
from sb3_per._datasets.frames import Frames, differing_rows, unboxed
from sb3_per._store import inputs
from sb3_per._store.hints import Info, Observations
from sb3_per._store.layout import RowError, flags
from sb3_per._store.store import Store
from sb3_per._util import checks

_FEWEST_BREAKS = 3  # A gap or two in a short piece say nothing about its order.
_UNSORTED = Kind("Each starts a new episode. Sort the rows by episode and then by time, or mark them all as truncated.")


class Picks(NamedTuple):
    """For each step of a log without next observations, the rows that hold its obs and its next_obs."""

    rows: np.ndarray
    next_rows: np.ndarray


def count_of(rewards: object) -> int:
    """Count a log's steps by its rewards."""
    shape = checks.numeric_array("rewards", unboxed(rewards)).shape
    if not shape:
        raise ValueError("rewards must have one entry per step, got a single number")
    return shape[0]


def endings_of(target: Store, count: int, **named_flags: object) -> np.ndarray:
    """Combine the flags of terminations and of timeouts, which come in that order under the source's own names."""
    with naming_rows(range(count)):
        terminated, truncated = (flags(unboxed(value), count, name) for name, value in named_flags.items())
    return np.asarray(target.layout.endings(count, terminated, truncated, None, True))


class Log:
    """Consecutive steps, on their way into a store. Call ``check`` before ``block`` or ``blocks``.

    Bad actions, rewards and extras are refused at once. Observations may be large, so only those methods read them.

    :param obs: the frames of each key
    :param scale_actions: as in ``add_rollout``
    :param picks: None if each step's observations are simply in the row of its number
    :param own_masks: the action mask of each row of ``obs``
    :param row_names: what messages call each row of ``obs``, if not by its number
    """

    def __init__(
        self,
        target: Store,
        *,
        obs: list[Frames],
        next_obs: list[Frames],
        actions: object,
        rewards: object,
        endings: np.ndarray,
        extras: Mapping[str, object],
        scale_actions: object,
        picks: Picks | None = None,
        own_masks: object = None,
        row_names: RowNames | None = None,
    ) -> None:
        count = len(endings)
        self.target = target
        self.obs = obs
        self.next_obs = next_obs
        self.endings = endings
        self.picks = picks
        self.rows: RowLabels = range(count) if picks is None else picks.rows  # for each step
        if row_names is not None:
            self.rows = row_names if picks is None else row_names.take(picks.rows)
        self.action_space = target.blueprint.action_space
        self.were_scaled = bool(scale_actions)
        self.needs_stacking = any(frames.form.depth > 1 for frames in obs)
        for frames, next_frames in zip(obs, next_obs, strict=True):
            if not frames.form.stacks_like(next_frames.form):
                raise ValueError(
                    f"{frames.name} and {next_frames.name} must both be stacks, or single frames of one shape"
                )
        with naming_rows(self.rows):
            self.rewards = self._finite_rewards(rewards)
            action_field = target.layout.columns[0]
            self.actions = inputs.stored_actions(
                self.action_space, action_field, unboxed(actions), count, scale_actions
            )
            self.extras = {name: self._extra(name, value) for name, value in extras.items()}
        self.own_masks = None if own_masks is None else self._flat_masks(own_masks)
        if self.own_masks is not None and masks.CURRENT in target.extras:
            self.extras.setdefault(masks.CURRENT, self.own_masks if picks is None else self.own_masks[picks.rows])
        self._has_next_mask: np.ndarray | None = None  # for each step, if next masks are derived from own ones

    def _finite_rewards(self, given: object) -> np.ndarray:
        rewards = self.target.layout.reward.conform(unboxed(given), len(self.endings), "rewards")
        is_finite = np.isfinite(rewards)
        if not is_finite.all():
            raise RowError.at(~is_finite, f"rewards must be finite as float32, got {rewards[~is_finite][0]}")
        return rewards

    def _extra(self, name: str, value: object) -> np.ndarray:
        label = f"extras[{name!r}]"
        if masks.is_mask(name, self.target):
            value = masks.flat_rows(label, value, self.action_space)
        return self.target.extras[name].conform(unboxed(value), len(self.endings), label)

    def _flat_masks(self, given: object) -> np.ndarray:
        n_rows = len(self.obs[0].array)
        with naming_rows(range(n_rows)):
            rows = masks.flat_rows(masks.KEY, given, self.action_space)
            return self.target.extras[masks.NEXT].conform(rows, n_rows, masks.KEY)

    # Checking

    def check(self, doubts: Doubts) -> None:
        """Refuse data that cannot be meant, and note in ``doubts`` what may not be."""
        doubts.n_steps += len(self.endings)
        is_break = self._check_observations(doubts)
        if is_break.any():
            self._check_order(is_break, doubts)
        check_bounds(self.actions, self.action_space, self.rows, doubts, self.were_scaled)
        if self.own_masks is not None:
            self._derive_next_masks(self.own_masks, is_break, doubts)

    def _check_observations(self, doubts: Doubts) -> np.ndarray:
        """Check all frames, and tell for each row whether its obs is not the next_obs of the row before."""
        n_rows = len(self.obs[0].array)
        size = steps_per_block(self.target.layout)
        is_break = np.zeros(n_rows, bool)
        for start in range(0, n_rows, size):
            rows = slice(start, start + size + 1)  # Blocks overlap, so that each row meets the one before.
            for source, next_source in zip(self.obs, self.next_obs, strict=True):
                frames = checked_frames(source, rows, doubts)
                if self.picks is None:
                    next_frames = checked_frames(next_source, rows, doubts)
                    is_break[rows][1:] |= differing_rows(frames[1:], next_frames[:-1])
        return is_break

    def _check_order(self, is_break: np.ndarray, doubts: Doubts) -> None:
        """Doubt a log in which most rows do not continue the row before, as when it is sorted by time alone."""
        goes_on = self.endings[:-1] == Ending.GOES_ON
        is_jump = is_break[1:] & goes_on
        n_jumps = np.count_nonzero(is_jump)
        n_going_on = np.count_nonzero(goes_on)
        if n_jumps < _FEWEST_BREAKS or 2 * n_jumps <= n_going_on:
            return
        jumps = (
            f"Of the {n_going_on:,} rows that follow no episode's end, {n_jumps:,} do not continue the row before, "
            f"first row {self.rows[int(is_jump.argmax()) + 1]}: their observation is not its next one."
        )
        if self.needs_stacking:
            raise ValueError(
                f"{jumps} So their frames cannot be stacked. Sort the rows by episode and then by time, "
                "or give whole stacks."
            )
        doubts.note(_UNSORTED, jumps)

    def _derive_next_masks(self, own_masks: np.ndarray, is_break: np.ndarray, doubts: Doubts) -> None:
        """Give each step the mask of the row that goes on from it, unless the log has next masks of its own."""
        if self.picks is None:
            next_masks = np.roll(own_masks, -1, axis=0)
            is_continued = np.zeros(len(own_masks), bool)
            is_continued[:-1] = ~is_break[1:]
            is_known = is_continued & (self.endings == Ending.GOES_ON)
        else:
            next_masks = own_masks[self.picks.next_rows]
            own_masks = own_masks[self.picks.rows]
            is_known = self.picks.rows != self.picks.next_rows
        masks.note_forbidden(own_masks, self.actions, self.action_space, self.rows, doubts)
        if masks.NEXT in self.extras:
            return
        self.extras[masks.NEXT] = next_masks
        self._has_next_mask = is_known
        is_lacking = ~is_known & (self.endings != Ending.TERMINATED)
        is_lacking[-1:] &= self.endings[-1:] != Ending.GOES_ON  # The rollout's next piece brings that one.
        if is_lacking.any() and masks.are_needed(self.target) and not own_masks.all():
            raise ValueError(
                f"row {self.rows[int(is_lacking.argmax())]} does not terminate, and no row goes on from it, so the "
                f"actions that its next state allows are unknown. Give {masks.NEXT!r} too, with the mask that each "
                "action led to. Or, if the rows are whole episodes, load them with add_from and without "
                "'next_observations', which uses such a row only as the next state of the row before"
            )

    # Reading

    def blocks(self, infos: Sequence[Info] = ()) -> Iterator[Block]:
        """Read all steps, a block at a time."""
        size = steps_per_block(self.target.layout)
        before = None
        for start in range(0, len(self.endings), size):
            steps = slice(start, start + size)
            block = self.block(steps, before)
            before = block.open_end()
            yield block._replace(infos=infos[steps])

    def block(self, steps: slice, before: list[np.ndarray] | None) -> Block:
        """Read some steps as the target stores them.

        :param before: each key's next_obs of the step before these, unless that ended an episode
        """
        rows = steps if self.picks is None else self.picks.rows[steps]
        next_rows = steps if self.picks is None else self.picks.next_rows[steps]
        endings = self.endings[steps]
        frames = [source.read(rows) for source in self.obs]
        next_frames = [source.read(next_rows) for source in self.next_obs]
        if self.needs_stacking:
            is_first = self._episode_starts(frames, next_frames, endings, before)
            for key, source in enumerate(self.obs):
                stack_before = None if before is None else before[key]
                frames[key], next_frames[key] = source.stacks(frames[key], next_frames[key], is_first, stack_before)
        obs = self._by_key(frames)
        next_obs = self._by_key(next_frames)

        given = {name: array[steps] for name, array in self.extras.items()}
        if self._has_next_mask is not None:
            observed = self.target.extras[masks.NEXT].default(next_obs, len(endings))
            given[masks.NEXT] = np.where(self._has_next_mask[steps, None], given[masks.NEXT], observed)
        extras = inputs.read_extras(self.target.extras, len(endings), next_obs, given)
        return Block(obs, next_obs, self.actions[steps], self.rewards[steps], endings, extras)

    def _episode_starts(
        self,
        frames: list[np.ndarray],
        next_frames: list[np.ndarray],
        endings: np.ndarray,
        before: list[np.ndarray] | None,
    ) -> np.ndarray:
        """Tell where the core will start an episode: after an end, and wherever a key does not continue."""
        is_first = np.empty(len(endings), bool)
        is_first[:1] = before is None
        is_first[1:] = endings[:-1] != Ending.GOES_ON
        for key, source in enumerate(self.obs):
            is_first[1:] |= differing_rows(frames[key][1:], next_frames[key][:-1])
            if before is not None:
                newest_before = source.split(before[key])[-1:]
                is_first[:1] |= differing_rows(frames[key][:1], newest_before)
        return is_first

    def _by_key(self, arrays: list[np.ndarray]) -> Observations:
        keys = self.target.layout.keys
        return arrays[0] if keys is None else dict(zip(keys, arrays, strict=True))
