"""What a store is made of: one lock, the compiled core behind it, and the parts around that."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sb3_per._core import Core, Prioritization, PriorityRules, Stream, Transitions
from sb3_per._store import footprint, keeping, routing
from sb3_per._store.advice import Advice
from sb3_per._store.disk import StreamFiles, new_workspace
from sb3_per._store.exponents import Exponents
from sb3_per._store.goals import GoalEvidence, check_goal_space
from sb3_per._store.hints import Observations
from sb3_per._store.infos import Infos
from sb3_per._store.layout import build_layout, stack_depths
from sb3_per._store.options import Blueprint
from sb3_per._store.resets import ResetWatch
from sb3_per._store.shifts import Shifts
from sb3_per._util import forks


class Fill(NamedTuple):
    """How full a stream is."""

    first_index: int
    held: int
    capacity: int
    evicted: int
    rewarded: int

    @classmethod
    def of(cls, stream: Stream) -> Fill:
        ring = stream.ring
        return cls(stream.first_index, ring.count, ring.capacity, ring.evicted, stream.n_rewarded)


class StreamPlan(NamedTuple):
    """What the core needs to build one stream."""

    files: StreamFiles | None
    capacity: int
    share: float
    expected_writers: int
    first_counter: int


class StoreBase:
    """Builds a store's parts, empties them, and tells how much they hold."""

    def __init__(self, blueprint: Blueprint, first_counters: Sequence[int] | None = None) -> None:
        """Build an empty store.

        :param first_counters: where each stream's indices begin. Loading passes them, and then sets the generators.
        """
        options = blueprint.options
        self.blueprint = blueprint
        self.options = options
        self.n_envs = blueprint.n_envs
        if blueprint.goals is not None:
            check_goal_space(blueprint.observation_space, options.extras)
        self.layout = build_layout(blueprint.observation_space, blueprint.action_space, options.extras)
        self.extras = dict(zip(options.extras, self.layout.columns[1:], strict=True))
        self.depths = stack_depths(blueprint.observation_space, options.frame_stack)
        self.capacities = routing.capacities(options.streams, blueprint.buffer_size)
        self.router = routing.Router(options.streams, self.n_envs)
        self.renew_lock()
        forks.call_in_children(self.renew_lock)

        self.is_newly_loaded = False  # until a model has taken the store over
        self.was_loaded = False  # from a file or a pickle
        self.has_outside_data = False  # any but a model's own steps
        self.only_stream: str | None = None  # for draws that name none
        self.pickled_device: str | None = None  # of the tensors that came with a pickled store
        self._exponents = Exponents(options)
        self._advice = Advice(options)
        self._batch_limit = footprint.BatchLimit(self.layout)

        seed = options.seed
        if seed is None and first_counters is None:  # so that SB3's seed, which is NumPy's global one, counts
            seed = int(np.random.randint(2**62, dtype=np.int64))
        self.shifts = Shifts(blueprint.observation_space, options.random_shift, seed)
        self._reservoir_generator = np.random.PCG64(seed).jumped(2)
        rules = PriorityRules(
            prioritization=Prioritization[options.prioritization.upper()],
            alpha=options.alpha.value(1.0),
            epsilon=options.epsilon,
            cap=options.priority_cap,
            normalize_weights=options.normalize_weights,
            rewarded_share=options.rewarded_share,
            reward_threshold=options.reward_threshold,
        )
        self._start_empty(rules, np.random.PCG64(seed), first_counters or [0] * len(options.streams))
        self._footprint = footprint.Footprint(self.layout, self.depths, options, sum(self.capacities))

    def renew_lock(self) -> None:
        """Make a new lock. A forked child needs one, since the thread that held the old one is gone."""
        self.lock = threading.RLock()

    def _start_empty(self, rules: PriorityRules, generator: np.random.BitGenerator, counters: Sequence[int]) -> None:
        """Replace the core, and all that describes its transitions. A failure leaves the transitions as they were."""
        plans = self._plan_streams(counters)
        goals = self.blueprint.goals
        infos = None
        if goals is not None and goals.copy_info_dict:
            infos = Infos(len(plans))
        self._scorers = keeping.new_scorers(self.blueprint)
        keepers = keeping.new_keepers(self.options.streams, self._scorers, self._reservoir_generator, infos)
        self._core = Core(self.layout, rules, self.depths, self.options.compress, plans, generator, keepers)
        self._files = [plan.files for plan in plans if plan.files is not None]
        self.infos = infos
        self._last_draw: Transitions | None = None
        self._resets = ResetWatch(self.layout, self.n_envs)
        self.goal_evidence = GoalEvidence(examined=[0] * len(plans))

    def _plan_streams(self, counters: Sequence[int]) -> list[StreamPlan]:
        streams = self.options.streams
        directory = self.options.directory
        workspace = None if directory is None else new_workspace(directory)
        plans = []
        for settings, capacity, share, counter in zip(
            streams.values(), self.capacities, routing.shares(streams), counters, strict=True
        ):
            files = None if workspace is None else StreamFiles(workspace, capacity * len(self.depths))
            n_writers = len(settings.get("envs", ())) or self.n_envs
            plans.append(StreamPlan(files, capacity, share, n_writers, counter))
        return plans

    def reset(self) -> None:
        """Drop all transitions. Their indices are not used again."""
        with self.lock:
            counters = [stream.ring.oldest + stream.ring.count for stream in self._core.streams]
            self._start_empty(self._core.rules, self._core.bit_generator, counters)

    def restack_if_empty(self, depth: int) -> None:
        """Change ``frame_stack`` to ``depth``, unless there are transitions already."""
        with self.lock:
            if self.n_transitions == 0:
                self.depths = stack_depths(self.blueprint.observation_space, depth)
                self.options.frame_stack = depth
                self._footprint.is_stacked = True
                self.reset()

    def default_extra(self, name: str, derive: Callable[[Observations, int], np.ndarray]) -> None:
        """Give ``derive(next_obs, rows)`` to steps that come without this extra. Files do not keep the function."""
        self.extras[name].default = derive

    def fill(self, number: int) -> Fill:
        """Tell how full the stream of this number is."""
        with self.lock:
            return Fill.of(self._core.streams[number])

    def fills(self) -> list[Fill]:
        """Tell how full each stream is."""
        with self.lock:
            return [Fill.of(stream) for stream in self._core.streams]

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
