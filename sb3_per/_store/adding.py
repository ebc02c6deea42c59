"""A store's methods that add transitions, end their episodes and edit them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sb3_per._core import Core, Source, Steps, info_values
from sb3_per._store import inputs
from sb3_per._store.base import StoreBase, StreamPlan
from sb3_per._store.hints import Info, Observations
from sb3_per._store.layout import LossyCastError, as_indices, flags
from sb3_per._util.warn import warn

_NO_INFO_VALUES = (None,) * len(inputs.INFO_KEYS)


class Adding(StoreBase):
    """The way into a store. Each method stores all that it is given, or nothing."""

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: object,
        reward: object,
        done: object,
        infos: Any,  # SB3's list of dicts, Gymnasium's dict of arrays, or None
        truncated: object,
        mask: object,
        errors: object,
        stream: object,
        extras: object,
    ) -> None:
        """Store one step of each env. This is one function, since a call more would slow every step of a run."""
        layout = self.layout
        n_envs = self.n_envs

        # Read the infos.
        is_from_gymnasium = truncated is not None
        if type(infos) is not list and isinstance(infos, Mapping):
            is_from_gymnasium = True
            infos = inputs.infos_per_env(infos, n_envs, self.extras if self.infos is None else None)
        kept = None if mask is None else flags(mask, n_envs, "mask")
        values = _NO_INFO_VALUES if infos is None else info_values(infos, n_envs, inputs.INFO_KEYS)
        timeouts, stream_names, final_obs, played = values
        endings = layout.endings(n_envs, done, truncated, timeouts, self.blueprint.handle_timeout_termination)
        if final_obs is not None:
            next_obs, infos = inputs.before_resets(layout, next_obs, infos, endings, truncated is not None)
            _, stream_names, _, played = info_values(infos, n_envs, inputs.INFO_KEYS)
        if played is not None:
            action = inputs.with_played_actions(self.blueprint.action_space, layout.columns[0], action, played, kept)

        # Find the streams.
        targets = self.router.usual
        if targets is None or stream is not None or stream_names is not None or kept is not None:
            targets = self.router.for_envs(stream, stream_names, kept)

        # Check the arrays.
        has_extras = self.extras or extras is not None
        try:
            columns = inputs.read_extras(self.extras, n_envs, next_obs, extras, infos, kept) if has_extras else ()
            steps = Steps(layout, n_envs, obs, next_obs, action, reward, endings, errors, columns)
        except LossyCastError:
            if kept is None:
                raise
            # An env that is skipped may have any value, such as NaN for its action.
            obs = inputs.zeroed(obs, kept)
            next_obs = inputs.zeroed(next_obs, kept)
            action = inputs.zeroed(action, kept)
            columns = inputs.read_extras(self.extras, n_envs, next_obs, inputs.zeroed(extras, kept), infos, kept)
            steps = Steps(layout, n_envs, obs, next_obs, action, reward, endings, errors, columns)

        with self.lock:
            core = self._core
            if core.steps_until_review < n_envs:
                self._review(n_envs)
            if is_from_gymnasium and self._resets.is_watching:
                resets = self._resets
                if kept is not None or final_obs is not None:  # the caller's loop takes care of resets
                    resets.is_watching = False
                elif resets.last_states or endings != resets.no_endings:
                    resets.look(core, obs, next_obs, reward, done, endings)
            if self.infos is None:
                lacks_overlap = core.add(steps, targets)
            else:
                numbers = targets if isinstance(targets, list) else [targets] * n_envs
                with self.infos.keeping(core, [{}] * n_envs if infos is None else infos, numbers):
                    lacks_overlap = core.add(steps, targets)
            if lacks_overlap:
                self._advice.lacks_overlap()

    def _review(self, incoming: int) -> None:
        """Run the checks that are too slow for every add. Whatever needs them sets ``steps_until_review`` to 0."""
        for scorer in self._scorers.values():
            scorer.check()
        self._footprint.review(self._core, incoming)

    def check_room_for_load(self, counts: Mapping[int, int]) -> None:
        """Raise ``MemoryError`` if a load cannot fit. ``counts`` has its steps by the stream's number."""
        with self.lock:
            self._footprint.check_room_for_load(self._core, counts)

    def expect_load(self, stream: int, count: int) -> None:
        """Warn if a load of ``count`` steps will not be kept whole, or evicts data that was meant to stay."""
        name = self.router.names[stream]
        capacity = self.capacities[stream]
        settings = self.options.streams[name]
        is_for_loads = "size" in settings and "envs" not in settings
        if count > capacity:
            warn(
                f"The stream {name!r} holds {capacity:,} transitions, so only the newest of "
                f"the {count:,} being loaded are kept."
            )
        elif is_for_loads and self._core.streams[stream].ring.count + count > capacity:
            self._advice.evicts_loaded_data(name, capacity)

    def add_consecutive(
        self, steps: Steps, stream: int, source: int, infos: Sequence[Info] = (), is_offered: bool = True
    ) -> None:
        """Store steps that follow each other, from one source such as an actor.

        :param is_offered: whether the keeping streams get the episodes that these steps end
        """
        with self.lock:
            self.has_outside_data = True
            if self._core.steps_until_review < steps.count:
                self._review(steps.count)
            if self.infos is None:
                lacks_overlap = self._core.add(steps, stream, source, is_offered)
            else:
                infos = infos or [{}]  # the infos of evicted steps must go, even if no new ones come
                with self.infos.keeping(self._core, infos, [stream] * len(infos)):
                    lacks_overlap = self._core.add(steps, stream, source, is_offered)
            # The steps are stored. If packing them fails, this source's next add tries again and says so.
            with contextlib.suppress(OSError, MemoryError):
                self._core.seal(stream, source)
            if lacks_overlap:
                self._advice.lacks_overlap()

    def offer(self, pieces: Iterable[tuple[Steps, Sequence[Info]]], length: int) -> None:
        """Offer one episode to the keeping streams, and store it in no other. Each piece has steps and their infos."""
        plan = StreamPlan(files=None, capacity=length, share=1.0, expected_writers=1, first_counter=0)
        core = self._core
        holder = Core(self.layout, core.rules, self.depths, self.options.compress, [plan], core.bit_generator, [])
        infos: list[Info] = []
        for steps, infos_of_piece in pieces:
            holder.add(steps, 0, Source.BULK_LOADS)
            infos += infos_of_piece
        with self.lock:
            if self._core.steps_until_review < length:
                self._review(length)
            self._core.offer_from(holder, dict(enumerate(infos)))

    def open_step(self, stream: int, source: int) -> int | None:
        """Return the index of a source's last step, which may have been evicted, or None if that ended its episode."""
        with self.lock:
            held = self._core.streams[stream]
            counter = held.writer(source).open_step
            if counter < 0:
                return None
            return held.first_index - held.ring.oldest + counter

    def end_episodes(self, source: int | None = None) -> None:
        """Cut the open episodes of one source, or of all."""
        with self.lock:
            can_score = not any(scorer.is_lost for scorer in self._scorers.values())
            self._core.end_episodes(source, offers=can_score)

    def edit(self, indices: object, rewards: object = None, actions: object = None, extras: object = None) -> None:
        """Replace stored values, once all of the new ones have been checked."""
        checked_indices = as_indices(indices)
        with self.lock:
            transitions = self._core.locate(checked_indices)
            count = len(transitions)
            columns = {}  # by their numbers in the layout, where the action is 0
            if actions is not None:
                columns[0] = inputs.checked_actions(self.blueprint.action_space, self.layout.columns[0], actions, count)
            for name, values in inputs.declared_extras(self.extras, extras).items():
                field = self.extras[name]
                columns[self.layout.columns.index(field)] = field.conform(values, count, f"extras[{name!r}]")
            new_rewards = None
            if rewards is not None:
                new_rewards = self.layout.reward.conform(rewards, count, "rewards").copy()
            transitions.edit(new_rewards, columns)
