"""The store: checked calls, one lock, and the compiled core behind it."""

from __future__ import annotations

import contextlib
import io
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sb3_per._core import Core, Prioritization, PriorityRules, Source, Steps, Strategy, Transitions, info_values
from sb3_per._store import footprint, inputs, keeping, reading, routing, stats
from sb3_per._store.advice import FALLBACK_GAMMA, Advice
from sb3_per._store.disk import StreamFiles, new_workspace
from sb3_per._store.exponents import SCHEDULED, Exponents
from sb3_per._store.files.saved import Label, SavedStore, write_file
from sb3_per._store.files.streams import pack_streams, unpack_streams
from sb3_per._store.goals import ASSIGNABLE, FUNCTIONS, GoalEvidence, check_goal_space
from sb3_per._store.infos import Infos
from sb3_per._store.layout import LossyCastError, build_layout, flags, stack_depths
from sb3_per._store.options import Blueprint, parse_option
from sb3_per._store.reading import Arrays, Normalize, Shifters
from sb3_per._store.resets import ResetWatch
from sb3_per._store.shifts import Shifts
from sb3_per._util import checks, forks
from sb3_per._util.warn import warn

_ALL_STREAMS = -1
_FARTHEST = 2**62  # in steps
_NO_INFOS = (None,) * len(inputs.INFO_KEYS)


class Fill(NamedTuple):
    """How full a stream is."""

    first_index: int
    held: int
    capacity: int
    evicted: int
    rewarded: int


def _as_indices(value: Any) -> np.ndarray:
    """Most come from a batch, and checking those would take longer than looking them up."""
    is_ready = type(value) is np.ndarray and value.dtype == np.int64 and value.ndim == 1 and value.flags.contiguous
    return value if is_ready else checks.column("indices", value, np.int64)


class Store:
    """Transitions, their priorities and their options. Each method is atomic; hold ``lock`` to join several.

    The buffer's methods of the same names document the arguments. ``Transitions`` are valid while the lock is held.
    """

    def __init__(self, blueprint: Blueprint, first_counters: Sequence[int] | None = None) -> None:
        """Loading passes the counters, and sets the generator itself."""
        self.blueprint, self.options, self.n_envs = blueprint, blueprint.options, blueprint.n_envs
        options = self.options
        if blueprint.goals is not None:
            check_goal_space(blueprint.observation_space, options.extras)
        self.layout = build_layout(blueprint.observation_space, blueprint.action_space, options.extras)
        self.extras = dict(zip(options.extras, self.layout.columns[1:], strict=True))
        self.depths = stack_depths(blueprint.observation_space, options.frame_stack)
        self.capacities = routing.capacities(options.streams, blueprint.buffer_size)
        self.router = routing.Router(options.streams, self.n_envs)
        self.renew_lock()
        forks.call_in_children(self.renew_lock)
        self.is_newly_loaded = False  # until a model has taken it over
        self.was_loaded = False  # from a file or a pickle
        self.has_outside_data = False  # any but a model's own steps
        self.only_stream: str | None = None  # for draws that name none
        self.pickled_device: str | None = None  # of the tensors that came with it
        self._exponents, self._advice = Exponents(options), Advice(options)
        self._batch_limit = footprint.BatchLimit(self.layout)

        seed = options.seed
        if seed is None and first_counters is None:
            seed = int(np.random.randint(2**62, dtype=np.int64))
        self.shifts = Shifts(blueprint.observation_space, options.random_shift, seed)
        self._reservoir_generator = np.random.PCG64(seed).jumped(2)
        rules = PriorityRules(
            Prioritization[options.prioritization.upper()],
            options.alpha.value(1.0),
            options.epsilon,
            options.priority_cap,
            options.normalize_weights,
            options.rewarded_share,
            options.reward_threshold,
        )
        self._start_empty(rules, np.random.PCG64(seed), first_counters or [0] * len(options.streams))
        self._footprint = footprint.Footprint(self.layout, self.depths, options, sum(self.capacities))

    def renew_lock(self) -> None:
        """In a forked child, the thread that held the lock is gone."""
        self.lock = threading.RLock()

    def _start_empty(self, rules: PriorityRules, generator: np.random.BitGenerator, counters: Sequence[int]) -> None:
        options = self.options
        files: list[Any] = []
        if options.directory is not None:
            workspace = new_workspace(options.directory)
            files = [StreamFiles(workspace, capacity * len(self.depths)) for capacity in self.capacities]
        shares = routing.shares(options.streams)
        env_counts = [len(settings.get("envs", ())) or self.n_envs for settings in options.streams.values()]
        streams = zip(files or [None] * len(shares), self.capacities, shares, env_counts, counters, strict=True)
        goals = self.blueprint.goals
        infos = Infos(len(self.capacities)) if goals is not None and goals.copy_info_dict else None
        self._scorers = keeping.new_scorers(self.blueprint)
        keepers = keeping.new_keepers(options.streams, self._scorers, self._reservoir_generator, infos)
        self._core = Core(self.layout, rules, self.depths, options.compress, list(streams), generator, keepers)
        self._files, self.infos = files, infos
        self._last_draw: Transitions | None = None
        self._resets = ResetWatch(self.layout, self.n_envs)
        self.goal_evidence = GoalEvidence([0] * len(shares))

    def reset(self) -> None:
        with self.lock:
            counters = [stream.ring.oldest + stream.ring.count for stream in self._core.streams]
            self._start_empty(self._core.rules, self._core.bit_generator, counters)

    def restack_if_empty(self, depth: int) -> None:
        with self.lock:
            if self.n_transitions == 0:
                self.depths, self.options.frame_stack = stack_depths(self.blueprint.observation_space, depth), depth
                self._footprint.is_stacked = True
                self.reset()

    def default_extra(self, name: str, derive: Callable[[Any, int], np.ndarray]) -> None:
        """Steps that come without this extra get ``derive(next_obs, rows)``. Files do not keep that."""
        self.extras[name].default = derive

    @property
    def shares(self) -> dict[str, float]:
        return dict(zip(self.router.names, routing.shares(self.options.streams), strict=True))

    def assign_shares(self, shares: Any) -> None:
        if not isinstance(shares, Mapping):
            raise TypeError(f"shares must be a dict from the names of streams to numbers, got {shares!r}")
        for name in shares:
            self.router.number(name, "a key of shares")
        with self.lock:
            self._set_shares({name: shares.get(name) for name in self.router.names})
            self.blueprint.has_assigned_shares = True

    def set_share(self, name: str, share: float) -> None:
        """Other shares that were declared stay. Any that were assigned make way, in proportion."""
        with self.lock:
            others = {other: one for other, one in self.shares.items() if other != name}
            rest, are_assigned = sum(others.values()), self.blueprint.has_assigned_shares
            scaled = {other: one / rest * (1 - share) if rest else None for other, one in others.items()}
            self._set_shares({**(scaled if are_assigned else {}), name: share})

    def _set_shares(self, shares: Mapping[str, float | None]) -> None:
        changed = {name: {**self.options.streams[name], "share": share} for name, share in shares.items()}
        self.options.streams = routing.parse_streams(self.options.streams | changed, checks.MAX_ENVS)
        for stream, share in zip(self._core.streams, self.shares.values(), strict=True):
            stream.set_share(share)

    # Adding

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: Any,
        truncated: Any,
        mask: Any,
        errors: Any,
        stream: Any,
        extras: Any,
    ) -> None:
        layout, n_envs = self.layout, self.n_envs
        is_gymnasiums = truncated is not None
        if type(infos) is not list and isinstance(infos, Mapping):
            is_gymnasiums = True
            infos = inputs.infos_per_env(infos, n_envs, None if self.infos is not None else self.extras)
        kept = None if mask is None else flags(mask, n_envs, "mask")
        timeouts, names, finals, played = _NO_INFOS if infos is None else info_values(infos, n_envs, inputs.INFO_KEYS)
        endings = layout.endings(n_envs, done, truncated, timeouts, self.blueprint.handle_timeout_termination)
        if finals is not None:
            next_obs, infos = inputs.before_resets(layout, next_obs, infos, endings, truncated is not None)
            _, names, _, played = info_values(infos, n_envs, inputs.INFO_KEYS)
        if played is not None:
            action = inputs.with_played_actions(self.blueprint.action_space, layout.columns[0], action, played, kept)
        targets = self.router.usual if stream is None and names is None and kept is None else None
        if targets is None:
            targets = self.router.for_envs(stream, names, kept)
        has_extras = self.extras or extras is not None
        try:
            columns = inputs.read_extras(self.extras, n_envs, next_obs, extras, infos, kept) if has_extras else ()
            steps = Steps(layout, n_envs, obs, next_obs, action, reward, endings, errors, columns)
        except LossyCastError:
            if kept is None:
                raise
            # An env that is skipped may have any value, such as NaN for its action.
            obs, next_obs, action, extras = (inputs.zeroed(value, kept) for value in (obs, next_obs, action, extras))
            columns = inputs.read_extras(self.extras, n_envs, next_obs, extras, infos, kept)
            steps = Steps(layout, n_envs, obs, next_obs, action, reward, endings, errors, columns)
        with self.lock:
            core = self._core
            if core.steps_until_review < n_envs:
                self._review(n_envs)
            if is_gymnasiums and self._resets.is_watching:
                resets = self._resets
                if kept is not None or finals is not None:  # the loop takes care of resets
                    resets.is_watching = False
                elif resets.last_states or endings != resets.no_endings:
                    resets.look(core, obs, next_obs, reward, done, endings)
            if self.infos is None:
                lacks_overlap = core.add(steps, targets)
            else:
                numbers: Any = targets if type(targets) is list else [targets] * n_envs
                with self.infos.keeping(core, [{}] * n_envs if infos is None else infos, numbers):
                    lacks_overlap = core.add(steps, targets)
            if lacks_overlap:
                self._advice.lacks_overlap()

    def _review(self, incoming: int) -> None:
        """The checks that are too slow for every add. Whatever needs one sets the core's count to 0."""
        for scorer in self._scorers.values():
            scorer.check()
        self._footprint.review(self._core, incoming)

    def check_room_for_load(self, stream: int, count: int) -> None:
        """Raise ``MemoryError`` if a load of ``count`` steps cannot fit."""
        with self.lock:
            self._footprint.check_room_for_load(self._core, stream, count)

    def expect_load(self, stream: int, count: int) -> None:
        """Warn if a load of ``count`` steps will not be kept whole, or evicts data that was meant to stay."""
        name, capacity = self.router.names[stream], self.capacities[stream]
        settings = self.options.streams[name]
        if count > capacity:
            warn(
                f"The stream {name!r} holds {capacity:,} transitions, so only the newest of "
                f"the {count:,} being loaded are kept."
            )
        elif "size" in settings and "envs" not in settings and self._core.streams[stream].ring.count + count > capacity:
            self._advice.evicts_loaded_data(name, capacity)

    def add_consecutive(
        self, steps: Steps, stream: int, source: int, infos: Sequence[Any] = (), is_offered: bool = True
    ) -> None:
        with self.lock:
            self.has_outside_data = True
            if self._core.steps_until_review < steps.count:
                self._review(steps.count)
            if self.infos is None:
                lacks_overlap = self._core.add(steps, stream, source, is_offered)
            else:
                with self.infos.keeping(self._core, infos or [{}], [stream] * (len(infos) or 1)):
                    lacks_overlap = self._core.add(steps, stream, source, is_offered)
            # The steps are stored. If packing them fails, this source's next add tries again and says so.
            with contextlib.suppress(OSError, MemoryError):
                self._core.seal(stream, source)
            if lacks_overlap:
                self._advice.lacks_overlap()

    def offer(self, pieces: Iterable[tuple[Steps, Sequence[Any]]], length: int) -> None:
        """Offer one episode to the keeping streams, and store it in no other. Each piece has steps and their infos."""
        stream = (None, length, 1.0, 1, 0)
        core = self._core
        holder = Core(self.layout, core.rules, self.depths, self.options.compress, [stream], core.bit_generator, [])
        infos: list[Any] = []
        for steps, own_infos in pieces:
            holder.add(steps, 0, Source.BULK_LOADS)
            infos += own_infos
        with self.lock:
            if self._core.steps_until_review < length:
                self._review(length)
            self._core.offer_from(holder, dict(enumerate(infos)))

    def open_step(self, stream: int, source: int) -> int | None:
        """The index of a source's last step, which may have been evicted, unless that ended its episode."""
        with self.lock:
            held = self._core.streams[stream]
            counter = held.writer(source).open_step
            return None if counter < 0 else held.first_index - held.ring.oldest + counter

    def edit(self, indices: Any, rewards: Any = None, actions: Any = None, extras: Any = None) -> None:
        with self.locating(indices) as transitions:
            count, columns = len(transitions), {}
            if actions is not None:
                columns[0] = inputs.checked_actions(self.blueprint.action_space, self.layout.columns[0], actions, count)
            for name, values in inputs.declared_extras(self.extras, extras).items():
                number = 1 + list(self.extras).index(name)
                columns[number] = self.extras[name].conform(values, count, f"extras[{name!r}]")
            if rewards is not None:
                rewards = self.layout.reward.conform(rewards, count, "rewards").copy()
            transitions.edit(rewards, columns)

    def end_episodes(self, source: int | None = None) -> None:
        with self.lock:
            can_score = not any(scorer.is_lost for scorer in self._scorers.values())
            self._core.end_episodes(source, offers=can_score)

    # Choosing and reading

    def sample(self, batch_size: Any, stream: Any, uniform: Any, normalize: Normalize, newest: Any = None) -> Arrays:
        if type(batch_size) is not int or not 0 < batch_size <= self._batch_limit.surely_fits:
            batch_size = self._batch_limit.checked_size(batch_size)
        with self.lock:
            drawn = self._draw(batch_size, 1, stream, uniform, newest)
            return reading.read_batch(drawn, self.options, self.gamma(), normalize, self.shifts.shifters)

    def sample_sequences(
        self,
        batch_size: Any,
        length: Any,
        exact: Any,
        pad: Any,
        stream: Any,
        uniform: Any,
        newest: Any,
        normalize: Normalize,
    ) -> Arrays:
        length = checks.integer("length", length, 1, checks.MAX_SEQUENCE_LENGTH)
        batch_size = self._batch_limit.checked_size(batch_size, length)
        pads_end = checks.choice("pad", pad, ("start", "end")) == "end"
        required = length if checks.flag("exact", exact) else 1
        with self._drawing(batch_size, required, stream, uniform, newest) as ends:
            return reading.read_sequences(ends, length, pads_end, self.extras, normalize, self.shifts.shifters)

    def check_room(self, batch_size: Any, length: int) -> None:
        """For a batch of sequences."""
        self._batch_limit.checked_size(batch_size, length)

    def drawing(
        self, batch_size: Any, stream: Any, uniform: Any, newest: Any = None
    ) -> contextlib.AbstractContextManager[Transitions]:
        """For a caller with a step of its own between drawing and reading. If that raises, nothing was drawn."""
        return self._drawing(self._batch_limit.checked_size(batch_size), 1, stream, uniform, newest)

    @contextlib.contextmanager
    def _drawing(self, batch_size: int, length: int, stream: Any, uniform: Any, newest: Any) -> Iterator[Transitions]:
        with self.lock:
            core, last_draw = self._core, self._last_draw
            generator, exponents = core.bit_generator.state, self._exponents.state(core)
            try:
                yield self._draw(batch_size, length, stream, uniform, newest)
            except BaseException:
                core.bit_generator.state, self._last_draw = generator, last_draw
                self._exponents.restore(core, exponents)
                raise

    @property
    def random(self) -> np.random.Generator:
        """The generator that draws use. Hold the lock."""
        return np.random.Generator(self._core.bit_generator)

    def _draw(self, batch_size: int, length: int, stream: Any, uniform: Any, newest: Any) -> Transitions:
        stream = self.only_stream if stream is None else stream
        number = _ALL_STREAMS if stream is None else self.router.number(stream)
        if uniform is not False:
            uniform = checks.flag("uniform", uniform)
        newest = 0 if newest is None else checks.size("newest", newest, _FARTHEST)
        drawn = self._last_draw = self._core.draw(batch_size, number, uniform, self._exponents.beta, length, newest)
        if self.options.alpha.n_calls or self.options.beta.n_calls:
            self._exponents.count_draw(self._core)
        if self._advice.awaits_update and not uniform:
            self._advice.drew_without_update()
        if self._core.outliers.dominate:
            self._advice.is_dominated()
        return drawn

    def choose_goals(self, drawn: Transitions, strategy: Strategy, share: float) -> tuple[np.ndarray, Transitions]:
        return self._core.choose_goals(drawn, strategy, share)

    def unexamined_with_terminals(self) -> list[tuple[int, range]]:
        """Each stream that has a terminal step among those that ``goal_evidence`` lacks, with all of their indices."""
        found = []
        for number, stream in enumerate(self._core.streams):
            start = max(self.goal_evidence.examined[number], stream.first_index)
            if stream.past_terminals > start:
                found.append((number, range(start, stream.first_index + stream.ring.count)))
        return found

    def get(self, indices: Any, normalize: Normalize) -> Arrays:
        indices = _as_indices(indices)
        with self.lock:
            transitions = self._core.locate(indices)
            self._batch_limit.check(len(transitions))
            return self.read(transitions, normalize)

    @contextlib.contextmanager
    def locating(self, indices: Any) -> Iterator[Transitions]:
        """Holds the lock. Raises ``IndexError`` for a transition that is gone."""
        indices = _as_indices(indices)
        with self.lock:
            yield self._core.locate(indices)

    def read(self, transitions: Transitions, normalize: Normalize, shifters: Shifters = None) -> Arrays:
        return reading.read_batch(transitions, self.options, self.gamma(), normalize, shifters)

    def infos_of(self, transitions: Transitions) -> list[dict[Any, Any]]:
        """A copy of each one's info, or an empty list if the store keeps none."""
        return [] if self.infos is None else self.infos.copies(*transitions.identities()[1:]).tolist()

    def gamma(self) -> float:
        if self.options.gamma is not None:
            return self.options.gamma
        if self.options.n_steps > 1:
            self._advice.lacks_gamma()
        return FALLBACK_GAMMA

    def next_episode(self, stream: int, start: int, past: int, given: dict[int, int]) -> tuple[Transitions, int] | None:
        return self._core.next_episode(stream, start, past, given)

    def stored_indices(self, stream: Any = None, newest: Any = None) -> np.ndarray:
        most = _FARTHEST if newest is None else checks.size("newest", newest, _FARTHEST)
        fills = self.fills() if stream is None else [self.fills()[self.router.number(stream)]]
        places = (np.arange(max(fill.held - most, 0), fill.held, dtype=np.int64) + fill.first_index for fill in fills)
        return np.concatenate(list(places))

    def neighbours(self, indices: Any, offset: Any) -> np.ndarray:
        if type(offset) is not int or abs(offset) > _FARTHEST:
            offset = checks.integer("offset", offset, -_FARTHEST, _FARTHEST)
        indices = _as_indices(indices)
        with self.lock:
            return self._core.neighbours(indices, offset)

    def probabilities(self, indices: Any) -> np.ndarray:
        indices = _as_indices(indices)
        with self.lock:
            number = _ALL_STREAMS if self.only_stream is None else self.router.number(self.only_stream)
            return self._core.probabilities(indices, number)

    # Priorities and schedules

    def update_priorities(self, indices: Any, errors: Any) -> None:
        with self.lock:
            if not self._core.update(indices, errors):
                self._core.update(
                    checks.column("indices", indices, np.int64), checks.column("errors", errors, np.float64)
                )
            self._advice.updated_priorities()

    def get_priorities(self, indices: Any) -> np.ndarray:
        indices = _as_indices(indices)
        with self.lock:
            return self._core.locate(indices).priorities()

    def set_progress(self, progress_remaining: Any) -> None:
        if type(progress_remaining) is not float or not 0 <= progress_remaining <= 1:
            progress_remaining = min(max(checks.number("progress_remaining", progress_remaining, -math.inf), 0.0), 1.0)
        with self.lock:
            self._exponents.move(self._core, progress_remaining)
            self._advice.awaits_progress = False

    def assign(self, name: str, value: Any) -> None:
        """Change ``alpha``, ``beta``, ``n_steps``, ``gamma``, ``keep``, or a setting of hindsight."""
        if name == "keep":
            with self.lock:
                self.options.streams = keeping.with_functions(self.options.streams, value)
                return None
        if self.blueprint.goals is not None and name in ASSIGNABLE:
            with self.lock:
                return self.blueprint.goals.assign(name, value)
        parsed = parse_option(name, value)
        with self.lock:
            if name in SCHEDULED:
                self._exponents.follow(self._core, parsed)
            setattr(self.options, name, parsed)

    @property
    def alpha(self) -> float:
        return self._core.rules.alpha

    @property
    def progress_remaining(self) -> float:
        return self._exponents.progress_remaining

    @property
    def beta(self) -> float:
        return self._exponents.beta

    # Looking at it

    def fills(self) -> list[Fill]:
        with self.lock:
            streams = self._core.streams
            return [Fill(s.first_index, s.ring.count, s.ring.capacity, s.ring.evicted, s.n_rewarded) for s in streams]

    @property
    def n_transitions(self) -> int:
        with self.lock:
            return self._core.count

    @property
    def nbytes(self) -> int:
        with self.lock:
            return self._core.nbytes

    @property
    def disk_bytes(self) -> int:
        return sum(files.nbytes for files in self._files)

    def stats(self) -> dict[str, float]:
        with self.lock:
            return {
                "alpha": self.alpha,
                "beta": self.beta,
                "n_transitions": self.n_transitions,
                "nbytes": self.nbytes,
                **({"disk_bytes": self.disk_bytes} if self._files else {}),
                **stats.stored_stats(self._core, self.router.names),
                **({} if self._last_draw is None else stats.batch_stats(self._last_draw, self.router.names)),
            }

    # Files

    def _generators(self) -> dict[str, np.random.BitGenerator]:
        """Those in use, by their keys in a file."""
        return {
            "generator": self._core.bit_generator,
            **({"shift_generator": self.shifts.bit_generator} if self.shifts.shifters else {}),
            **({"reservoir_generator": self._reservoir_generator} if self.router.keeping else {}),
        }

    def save(self, file: BinaryIO, label: Label) -> None:
        with self.lock:
            size = self.nbytes + self.disk_bytes
            if isinstance(file, io.BytesIO):
                footprint.check_room_for_file(size)
            parts = self._exponents, self._core, self.infos, self.goal_evidence, self._generators()
            write_file(file, label, self.blueprint, *parts, size)

    @classmethod
    def load(cls, saved: SavedStore, replacements: Mapping[str, Any]) -> Store:
        """A ``directory`` among the replacements is made. The file's own is used only if it exists."""
        blueprint = saved.adapted_blueprint(replacements)
        with saved.reporting_damage():
            store = cls(blueprint, saved.first_counters)
            store._footprint.check_room_to_open(*saved.size())
            saved.fill(store._core, store._exponents, store.infos, store.goal_evidence, store._generators())
        store.assign("keep", replacements.get("keep", {}))
        if blueprint.n_envs != saved.blueprint.n_envs:
            store.end_episodes()
        for name in (*SCHEDULED, *ASSIGNABLE):
            if name in SCHEDULED and callable(replacements.get(name)):
                # If it is the function that was saved, the value in force stays, and so does the next draw.
                setattr(store.options, name, parse_option(name, replacements[name]))
                store._exponents.move(store._core, store._exponents.progress_remaining)
            elif name in replacements:
                store.assign(name, replacements[name])
        store.is_newly_loaded = True
        store.was_loaded = True
        store.has_outside_data = True
        return store

    def unpickle_infos(self) -> None:
        """Get back the objects in a loaded store's infos. This runs code, so it is for pickles and checkpoints."""
        with self.lock:
            if self.infos is not None:
                self.infos.unpickle()

    def packed(self) -> bytes:
        """The transitions alone, for ``unpack`` of a store with the same blueprint."""
        with self.lock:
            return pack_streams(self._core)

    def unpack(self, data: bytes) -> None:
        """Replace the stored transitions with those that ``packed`` returned."""
        with self.lock:
            self._start_empty(self._core.rules, self._core.bit_generator, [0] * len(self.capacities))
            unpack_streams(data, self._core)

    def functions(self) -> dict[str, Any]:
        """What a file cannot hold, as the keywords of ``load`` that give it back."""
        settings = {name: getattr(self.options, name).setting for name in SCHEDULED}
        if self.blueprint.goals is not None:
            settings |= {name: getattr(self.blueprint.goals, name) for name in FUNCTIONS}
        found = {name: setting for name, setting in settings.items() if callable(setting)}
        keep = {name: one for name, one in keeping.scored_by_function(self.options.streams).items() if callable(one)}
        return found | ({"keep": keep} if keep else {})
