"""The replay buffer: SB3's interface around the compiled core."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._buffers import arrays as _views
from sb3_per._buffers.batches import ReplaySamples, SequenceSamples, ToTensor, read_sequences, read_transitions
from sb3_per._core.engine import Core, Field, Layout, Prioritization, PriorityRules, Steps, Transitions, info_values
from sb3_per._datasets.buffers import own_loads, stock_loads
from sb3_per._datasets.loading import store_loads, store_rollout
from sb3_per._datasets.minari import is_minari_dataset, minari_loads
from sb3_per._store import footprint as _footprint
from sb3_per._store import inputs as _inputs
from sb3_per._store import routing as _streams
from sb3_per._store import stats as _stats
from sb3_per._store.advice import FALLBACK_GAMMA, Advice
from sb3_per._store.disk import StreamFiles, Workspace
from sb3_per._store.files.header import SavedBuffer, opened, warn_about_functions, write_buffer
from sb3_per._store.layout import build_layout, stack_depths
from sb3_per._store.options import Keywords, Options, parse_gamma, parse_n_steps, parse_options
from sb3_per._store.schedule import Schedule, ScheduleLike
from sb3_per._util import checks
from sb3_per._util.atomic import replacing
from sb3_per._util.public import public

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ALL_STREAMS = -1
_ALPHA_STEP = 0.01  # a new alpha rewrites the whole tree
_CPU = th.device("cpu")
_STOCK_TO_TORCH = BaseBuffer.to_torch
_UNCHECKED_BATCH_BYTES = 2**28


@public
class SumTreeReplayBuffer(ReplayBuffer):
    """A replay buffer for SB3's off-policy algorithms, whose options all combine.

    A schedule is a number; ``(start, end)``, linear over training; ``(start, end, n)``, linear over
    ``n`` sampling calls; or a function of ``progress_remaining``.

    :param buffer_size: how many transitions to hold, rounded down to a multiple of ``n_envs``
    :param observation_space: a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict of them
    :param action_space: a Box, Discrete, MultiDiscrete or MultiBinary space
    :param device: where batches go
    :param n_envs: how many steps each ``add`` brings
    :param optimize_memory_usage: changes nothing: observations are always shared
    :param handle_timeout_termination: if true, ``dones`` is 0 at a timeout
    :param options: any of these keywords:

        - ``prioritization``: ``"uniform"`` (default), ``"proportional"``, ``"rank"`` or ``"lap"``
        - ``alpha``: schedule of the exponent on priorities: 0.6; rank 0.7; lap 0.4
        - ``beta``: schedule of the exponent on weights: ``(0.4, 1.0)``; rank ``(0.5, 1.0)``; uniform and lap 0
        - ``epsilon``: a priority is ``abs(error) + epsilon`` (1e-6); for lap ``max(abs(error), epsilon)`` (1.0)
        - ``normalize_weights``: divide by the largest weight in the ``"batch"`` (default) or the ``"buffer"``,
          or ``None``
        - ``n_steps``, ``gamma``: the length (1) and the discount of the returns
        - ``one_step``: whether a batch also carries the 1-step view of its transitions
        - ``frame_stack``: how many frames the env stacks into an observation (1); for Dict, also a dict by key
        - ``compress``: whether to compress observations, without loss
        - ``directory``: keep observations in a private subfolder there, not in memory
        - ``rewarded_share``: the share of draws whose own reward has ``abs(r) > reward_threshold``
        - ``reward_threshold``: 0.1
        - ``streams``: a list of names, or ``{name: {"share": 0.25, "size": 50_000, "envs": [0, 1]}}``,
          each key optional
        - ``extras``: ``{name: space}``: more fields, read from ``infos[i][name]``
        - ``seed``: of the buffer's own generator; by default taken from NumPy's global one
    """

    _defaults: ClassVar[dict[str, Any]] = {}

    # Every attribute of this class. Pickle takes any others along as they are.
    buffer_size: int
    observation_space: spaces.Space
    action_space: spaces.Space
    obs_shape: Any
    action_dim: int
    device: th.device
    n_envs: int
    optimize_memory_usage: bool
    handle_timeout_termination: bool
    _options: Options
    _layout: Layout
    _extras: dict[str, Field]
    _router: _streams.Router
    _shared_capacity: int
    _memory: Core
    _shelves: list[StreamFiles]
    _lock: threading.RLock
    _beta: float
    _progress_remaining: float
    _largest_unchecked_batch: int
    _last_draw: Transitions | None
    _advice: Advice
    _is_newly_loaded: bool

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        **options: Unpack[Keywords],
    ) -> None:
        n_envs = checks.integer("n_envs", n_envs, 1, checks.MAX_ENVS)
        capacity = max(checks.size("buffer_size", buffer_size) // n_envs, 1) * n_envs
        self.optimize_memory_usage = checks.flag("optimize_memory_usage", optimize_memory_usage)
        self.handle_timeout_termination = checks.flag("handle_timeout_termination", handle_timeout_termination)
        parsed = self._parse(options, n_envs)
        self._set_up(capacity, observation_space, action_space, _checked_device(device), n_envs, parsed)

    @classmethod
    def _parse(cls, keywords: Mapping[str, Any], n_envs: int) -> Options:
        return parse_options({**cls._defaults, **keywords}, n_envs)

    def _set_up(
        self,
        capacity: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str,
        n_envs: int,
        options: Options,
        first_counters: Sequence[int] | None = None,
    ) -> None:
        """What the constructor and loading share. Loading passes the counters, and sets the generator itself."""
        self._layout = layout = build_layout(observation_space, action_space, options.extras)
        depths = stack_depths(observation_space, options.frame_stack)
        total_capacity = sum(_streams.capacities(options.streams, capacity))
        vars(self).pop("_memory", None)
        # ReplayBuffer's constructor would allocate SB3's arrays.
        BaseBuffer.__init__(self, max(total_capacity // n_envs, 1), observation_space, action_space, device, n_envs)
        self._options, self._shared_capacity = options, capacity
        self._extras = dict(zip(options.extras, layout.columns[1:], strict=True))
        self._router = _streams.Router(options.streams, n_envs)
        self._lock = threading.RLock()
        self._progress_remaining = 1.0
        self._beta = options.beta.value(1.0)
        self._largest_unchecked_batch = min(_UNCHECKED_BATCH_BYTES // self._batch_row_bytes, checks.MAX_BATCH_SIZE)
        self._advice = Advice(options)
        self._is_newly_loaded = False

        seed = options.seed
        if seed is None and first_counters is None:
            seed = int(np.random.randint(2**62, dtype=np.int64))
        rules = PriorityRules(
            Prioritization[options.prioritization.upper()],
            options.alpha.value(1.0),
            options.epsilon,
            options.normalize_weights,
            options.rewarded_share,
            options.reward_threshold,
        )
        self._start_empty(rules, np.random.PCG64(seed), first_counters or [0] * len(options.streams))
        _footprint.warn_unless_it_fits(layout, depths, options, total_capacity)

    def _start_empty(
        self, rules: PriorityRules, generator: np.random.BitGenerator, first_counters: Sequence[int]
    ) -> None:
        options = self._options
        capacities = _streams.capacities(options.streams, self._shared_capacity)
        shelves: list[Any] = []
        if options.directory is not None:
            workspace = Workspace(options.directory)
            shelves = [StreamFiles(workspace, capacity * len(self._layout.observations)) for capacity in capacities]
        streams = zip(
            shelves or [None] * len(capacities),
            capacities,
            _streams.shares(options.streams),
            [len(settings.get("envs", ())) or self.n_envs for settings in options.streams.values()],
            first_counters,
            strict=True,
        )
        depths = stack_depths(self.observation_space, options.frame_stack)
        memory = Core(self._layout, rules, depths, options.compress, list(streams), generator)
        self._memory, self._shelves, self._last_draw = memory, shelves, None

    def reset(self) -> None:
        """Drop all transitions. Their indices are not used again."""
        with self._lock:
            memory = self._memory
            counters = [stream.ring.oldest + stream.ring.count for stream in memory.streams]
            self._start_empty(memory.rules, memory.bit_generator, counters)

    # Adding

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
        *,
        truncated: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        errors: ArrayLike | None = None,
        stream: str | Sequence[str] | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Store one step of every env. If this raises, nothing was stored.

        :param obs: ``(n_envs, *shape)``, or a dict of such arrays
        :param next_obs: the same; at an episode's end, its last observation
        :param action: as SB3 stores it: Box actions in [-1, 1]
        :param reward: ``(n_envs,)``, finite
        :param done: whether the episode ended; if ``truncated`` is given, whether it terminated
        :param infos: SB3's list of dicts, or Gymnasium's dict of arrays
        :param truncated: Gymnasium's flag
        :param mask: false for envs to skip, such as those that Gymnasium has just reset
        :param errors: first errors, in place of the largest priority
        :param stream: a stream's name, or one per env
        :param extras: arrays by name, in place of those in ``infos``
        """
        layout, n_envs = self._layout, self.n_envs
        if type(infos) is not list and isinstance(infos, Mapping):
            infos = _inputs.infos_per_env(infos, n_envs, self._extras)
        kept = None if mask is None else layout.flag.conform(mask, n_envs, "mask")
        timeouts, names = (None, None) if infos is None else info_values(infos, n_envs, _inputs.INFO_KEYS)
        targets = self._router.for_envs(stream, names, kept)
        endings = layout.endings(n_envs, done, truncated, timeouts, self.handle_timeout_termination)
        columns = (
            _inputs.read_extras(self._extras, n_envs, extras, infos, kept) if self._extras or extras is not None else ()
        )
        steps = Steps(layout, n_envs, obs, next_obs, action, reward, endings, errors, columns)
        with self._lock:
            self._memory.add(steps, targets)
        if self._memory.lacks_overlap:
            self._advice.lacks_overlap()

    def add_rollout(
        self,
        obs: Any,
        next_obs: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        *,
        errors: ArrayLike | None = None,
        stream: str | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
        scale_actions: bool | None = None,
    ) -> None:
        """Store ``T`` consecutive steps of one actor. If this raises, nothing was stored.

        They may be an episode, several, or a piece that continues the last rollout to this stream.
        Each array has ``T`` rows; the rest is as in ``add``.

        :param stream: needed if there are several
        :param scale_actions: whether to map Box actions from the env's bounds to [-1, 1], where SB3 stores
            them. Needed unless those are the bounds.
        """
        layout, number = self._layout, self._router.for_bulk(stream)
        rewards = checks.numeric_array("rewards", rewards)
        if rewards.ndim == 0:
            raise ValueError("rewards must have one entry per step, got a single number")
        count = len(rewards)
        rewards = layout.reward.conform(rewards, count, "rewards")
        terminated = layout.flag.conform(terminated, count, "terminated")
        truncated = layout.flag.conform(truncated, count, "truncated")
        steps = Steps(
            layout,
            count,
            obs,
            next_obs,
            _inputs.stored_actions(self.action_space, layout.columns[0], actions, count, scale_actions),
            rewards,
            layout.endings(count, terminated, truncated, None, self.handle_timeout_termination),
            errors,
            _inputs.read_extras(self._extras, count, extras, None, None),
        )
        store_rollout(self, steps, number)

    def add_from(self, source: Any, *, stream: str | None = None) -> None:
        """Copy another store's transitions: oldest first, whole episodes at a time, each ended.

        Priorities are not copied. The source is checked before anything is stored.

        :param source: a stock SB3 buffer, one of ours, or a Minari dataset, whose actions are scaled and
            whose images are transposed as SB3 would
        :param stream: needed if there are several, unless the source is ours and its streams match by name
        """
        if isinstance(source, SumTreeReplayBuffer):
            loads = own_loads(source, self, stream)
        elif isinstance(source, ReplayBuffer):
            loads = stock_loads(source, self, stream)
        elif is_minari_dataset(source):
            loads = minari_loads(source, self, stream)
        else:
            raise TypeError(f"source must be an SB3 ReplayBuffer or a MinariDataset, got {type(source).__name__}")
        store_loads(self, loads)

    def end_episodes(self) -> None:
        """Count every open episode as truncated here."""
        with self._lock:
            self._memory.end_episodes()

    # Sampling

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None, *, stream: str | None = None, uniform: bool = False
    ) -> ReplaySamples:
        """Draw a batch of transitions, with replacement, in random order.

        :param batch_size: the number of rows
        :param env: normalises observations and rewards
        :param stream: draw from this stream alone
        :param uniform: ignore priorities and reward balance; all weights are then 1
        """
        if type(batch_size) is not int or not 0 < batch_size <= self._largest_unchecked_batch:
            batch_size = self._checked_batch_size(batch_size, 1)
        with self._lock:
            return self._read(self._draw(batch_size, 1, env, stream, uniform), env)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        exact: bool = False,
        env: VecNormalize | None = None,
        stream: str | None = None,
        uniform: bool = False,
    ) -> SequenceSamples:
        """Draw transitions as ``sample`` does, each with the steps of its episode that led to it.

        :param length: the number of steps, the drawn one being the last
        :param exact: draw only transitions that have all their earlier steps. Weights are not corrected
            for this. If there is none, raises ``ValueError``.
        """
        length = checks.integer("length", length, 1, checks.MAX_SEQUENCE_LENGTH)
        batch_size = self._checked_batch_size(batch_size, length)
        required = length if checks.flag("exact", exact) else 1
        with self._lock:
            generator = self._memory.bit_generator
            state = generator.state
            try:
                transitions = self._draw(batch_size, required, env, stream, uniform)
            except ValueError:
                generator.state = state
                raise
            return read_sequences(transitions, length, self._extras, env, self._to_tensor())

    def get(self, indices: ArrayLike, env: VecNormalize | None = None) -> ReplaySamples:
        """The transitions with these indices, with weights of 1. Raises ``IndexError`` for one that is gone."""
        indices = checks.column("indices", indices, np.int64)
        _check_normalizer(env)
        self._check_batch_fits(len(indices))
        with self._lock:
            return self._read(self._memory.locate(indices), env)

    def stored_indices(self, stream: str | None = None) -> np.ndarray:
        """The indices of all transitions held, or of one stream's: stream by stream, oldest first."""
        with self._lock:
            streams = self._memory.streams
            if stream is not None:
                streams = [streams[self._router.number(stream)]]
            return np.concatenate([one.first_index + np.arange(one.ring.count, dtype=np.int64) for one in streams])

    def _draw(self, batch_size: int, length: int, env: Any, stream: str | None, uniform: bool) -> Transitions:
        number = _ALL_STREAMS if stream is None else self._router.number(stream)
        if uniform is not False:
            uniform = checks.flag("uniform", uniform)
        if env is not None:
            _check_normalizer(env)
        transitions = self._last_draw = self._memory.draw(batch_size, number, uniform, self._beta, length)
        options = self._options
        if options.alpha.n_calls or options.beta.n_calls:
            options.alpha.calls += 1
            options.beta.calls += 1
            self._follow_schedules(self._progress_remaining)
        if not uniform:
            self._advice.drew_by_priority()
        return transitions

    def _read(self, transitions: Transitions, env: VecNormalize | None) -> ReplaySamples:
        options = self._options
        gamma = options.gamma
        if gamma is None:
            gamma = FALLBACK_GAMMA
            if options.n_steps > 1:
                self._advice.lacks_gamma()
        return read_transitions(
            transitions, options.n_steps, gamma, self._extras, options.one_step, env, self._to_tensor()
        )

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        raise TypeError("this buffer has no rows to pick from: use get(indices) with indices from stored_indices()")

    def _to_tensor(self) -> ToTensor:
        # On the CPU, SB3's method comes down to from_numpy, which takes a third of the time.
        if self.device == _CPU and getattr(self.to_torch, "__func__", None) is _STOCK_TO_TORCH:
            return th.from_numpy
        return functools.partial(self.to_torch, copy=False)

    @property
    def _batch_row_bytes(self) -> int:
        return 2 * sum(field.nbytes for field in self._layout.observations) + self._layout.row_bytes + 64

    def _checked_batch_size(self, batch_size: Any, length: int) -> int:
        batch_size = checks.integer("batch_size", batch_size, 1, checks.MAX_BATCH_SIZE)
        self._check_batch_fits(batch_size * length)
        return batch_size

    def _check_batch_fits(self, rows: int) -> None:
        """The system would kill the process instead of refusing the memory."""
        if rows > self._largest_unchecked_batch and rows * self._batch_row_bytes > _footprint.available_memory():
            needed = _footprint.readable(rows * self._batch_row_bytes)
            raise ValueError(f"{rows:,} rows would take {needed}, more than is available: lower batch_size or length")

    # Priorities and schedules

    def update_priorities(self, indices: ArrayLike | th.Tensor, errors: ArrayLike | th.Tensor) -> None:
        """Set priorities from errors. If this raises, none was changed.

        :param indices: a batch's ``indices``. Evicted ones are passed over; among duplicates the last wins.
        :param errors: ``(B,)`` or ``(B, 1)``, signed, not weighted; an array, or a tensor on any device
        """
        if type(errors) is th.Tensor and errors.dtype is th.float32:
            errors = errors.numpy(force=True)
        with self._lock:
            if not self._memory.update(indices, errors):
                self._memory.update(
                    checks.column("indices", indices, np.int64), checks.column("errors", errors, np.float64)
                )
            self._advice.updated_priorities()

    def get_priorities(self, indices: ArrayLike | th.Tensor) -> np.ndarray:
        """The priorities, before ``alpha`` or ranking. Raises ``IndexError`` for a transition that is gone."""
        with self._lock:
            return self._memory.locate(checks.column("indices", indices, np.int64)).priorities()

    def set_progress(self, progress_remaining: float) -> None:
        """Move the schedules.

        :param progress_remaining: from 1 at the start of training to 0 at its end; clamped to that
        """
        if type(progress_remaining) is not float or not 0 <= progress_remaining <= 1:
            progress_remaining = min(max(checks.number("progress_remaining", progress_remaining, -math.inf), 0.0), 1.0)
        with self._lock:
            self._follow_schedules(progress_remaining)
            self._advice.moved_progress()

    def _follow_schedules(self, progress_remaining: float) -> None:
        schedule = self._options.alpha
        alpha, beta = schedule.value(progress_remaining), self._options.beta.value(progress_remaining)
        change = abs(alpha - self._memory.rules.alpha)
        if change > _ALPHA_STEP * 0.999 or (change and schedule.fraction_done(progress_remaining) in (0, 1)):
            self._memory.set_alpha(alpha)
        self._beta, self._progress_remaining = beta, progress_remaining

    @property
    def alpha(self) -> float:
        """The exponent on priorities. Assign a number or a schedule at any time; stored priorities follow."""
        return self._memory.rules.alpha

    @alpha.setter
    def alpha(self, setting: ScheduleLike) -> None:
        schedule = Schedule("alpha", setting)
        with self._lock:
            self._memory.set_alpha(schedule.value(self._progress_remaining))
            self._options.alpha = schedule

    @property
    def beta(self) -> float:
        """The exponent on importance weights. Assign a number or a schedule at any time."""
        return self._beta

    @beta.setter
    def beta(self, setting: ScheduleLike) -> None:
        schedule = Schedule("beta", setting)
        with self._lock:
            self._beta, self._options.beta = schedule.value(self._progress_remaining), schedule

    @property
    def n_steps(self) -> int:
        """The longest window of a return. Assign at any time."""
        return self._options.n_steps

    @n_steps.setter
    def n_steps(self, value: int) -> None:
        self._options.n_steps = parse_n_steps(value)

    @property
    def gamma(self) -> float | None:
        """The discount within a window. Assign at any time."""
        return self._options.gamma

    @gamma.setter
    def gamma(self, value: float | None) -> None:
        self._options.gamma = parse_gamma(value)

    # Looking at it

    @property
    def n_transitions(self) -> int:
        """How many transitions are held."""
        with self._lock:
            return self._memory.count

    @property
    def nbytes(self) -> int:
        """The memory held now. Files under ``directory`` are not counted: ``stats()`` has them."""
        with self._lock:
            return sum(stream.nbytes for stream in self._memory.streams)

    @property
    def _disk_bytes(self) -> int:
        return sum(shelf.nbytes for shelf in self._shelves)

    @property
    def stream_names(self) -> list[str]:
        """The streams, in the order that a batch's ``streams`` refers to."""
        return list(self._router.names)

    def stats(self) -> dict[str, float]:
        """Figures for a logger, about what is held and about the last batch drawn."""
        with self._lock:
            names = self._router.names
            return {
                "alpha": self.alpha,
                "beta": self.beta,
                "n_transitions": self.n_transitions,
                "nbytes": self.nbytes,
                **({"disk_bytes": self._disk_bytes} if self._shelves else {}),
                **_stats.stored_stats(self._memory, names),
                **({} if self._last_draw is None else _stats.batch_stats(self._last_draw, names)),
            }

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.n_transitions:,} transitions in {_footprint.readable(self.nbytes)}>"

    # SB3's attributes

    @property
    def full(self) -> bool:
        """Whether every stream is full."""
        return all(stream.ring.count == stream.ring.capacity for stream in self._memory.streams)

    @full.setter
    def full(self, value: bool) -> None:
        self._refuse_assignment("full")

    @property
    def pos(self) -> int:
        """The row, of ``n_envs`` transitions, that SB3's buffer would write next."""
        with self._lock:
            evicted = sum(stream.ring.evicted for stream in self._memory.streams)
            if not self.full:
                return self._memory.count // self.n_envs
            return evicted % self._memory.count // self.n_envs % self.buffer_size

    @pos.setter
    def pos(self, value: int) -> None:
        self._refuse_assignment("pos")

    def _refuse_assignment(self, name: str) -> None:
        if hasattr(self, "_memory"):  # before that, it is BaseBuffer's constructor
            raise AttributeError(
                f"{name} follows from what the buffer holds and cannot be set: use reset() to empty it"
            )

    observations: Any = property(_views.observations)
    next_observations: Any = property(_views.next_observations)
    actions: Any = property(_views.actions)
    rewards: Any = property(_views.rewards)
    dones: Any = property(_views.dones)
    timeouts: Any = property(_views.timeouts)

    # Saving

    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """Write everything to one file at exactly ``path``. If that is interrupted, the old file stays whole."""
        warn_about_functions(self._options)
        with self._lock, contextlib.nullcontext(path) if hasattr(path, "write") else replacing(path) as file:
            write_buffer(self, file)  # type: ignore[arg-type]

    @classmethod
    def load(
        cls, path: str | os.PathLike[str] | BinaryIO, device: th.device | str = "auto", **options: Any
    ) -> SumTreeReplayBuffer:
        """Read a file written by ``save``. Nothing in the file is run as code.

        :param path: the file
        :param device: where batches go
        :param options: a new ``n_envs``, which ends open episodes, or a new ``directory``, ``alpha`` or ``beta``
        :return: a buffer of the saved class or, if that has not been imported, of its nearest base
        """
        device = _checked_device(device)
        with opened(path) as (file, name):
            saved = SavedBuffer(file, name)
            buffer = saved.blank_buffer(SumTreeReplayBuffer)
            saved.restore(buffer, device, options)
        return buffer

    def _state(self) -> dict[str, Any]:
        file = io.BytesIO()
        with self._lock:
            write_buffer(self, file)
        own = SumTreeReplayBuffer.__annotations__
        attributes = {name: value for name, value in vars(self).items() if name not in own}
        return {"file": file.getvalue(), "device": str(self.device), "attributes": attributes}

    def _with_n_envs(self, n_envs: int) -> SumTreeReplayBuffer:
        twin = object.__new__(type(self))
        twin._restore(self._state(), n_envs=n_envs)
        return twin

    def _restore(self, state: dict[str, Any], **replacements: Any) -> None:
        SavedBuffer(io.BytesIO(state["file"]), "the pickled buffer").restore(self, state["device"], replacements)
        vars(self).update(state["attributes"])

    def __getstate__(self) -> dict[str, Any]:
        warn_about_functions(self._options)
        return self._state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> SumTreeReplayBuffer:
        twin = memo[id(self)] = object.__new__(type(self))
        with self._lock:
            twin._restore(copy.deepcopy(self._state(), memo))
            twin._options.alpha, twin._options.beta = copy.copy(self._options.alpha), copy.copy(self._options.beta)
            twin._is_newly_loaded = self._is_newly_loaded
        return twin


def _checked_device(device: th.device | str) -> th.device:
    try:
        return get_device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'auto' or a torch device such as 'cpu' or 'cuda', got {device!r}") from None


def _check_normalizer(env: Any) -> None:
    if env is not None and not (hasattr(env, "normalize_obs") and hasattr(env, "normalize_reward")):
        raise TypeError(f"env must be a VecNormalize or None, got {type(env).__name__}")
