"""The replay buffer: SB3's interface to a store."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, ClassVar, Literal

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from typing_extensions import Unpack

from sb3_per._buffers import rows, saving, state
from sb3_per._buffers.attributes import StockAttributes
from sb3_per._buffers.batches import (
    Batch,
    Builder,
    Read,
    ReplaySamples,
    SequenceSamples,
    as_sequences,
    as_transitions,
    reward_normalizer,
)
from sb3_per._buffers.introspection import SignatureWithOptions
from sb3_per._buffers.serving import handover
from sb3_per._buffers.serving.callers import model_that_builds
from sb3_per._buffers.serving.link import Link
from sb3_per._buffers.transfer import in_one_copy
from sb3_per._core import Transitions, is_running
from sb3_per._datasets.loading import load_from
from sb3_per._datasets.rollouts import load_rollout
from sb3_per._datasets.to_minari import write_dataset
from sb3_per._store.episodes import each_episode, read_episode
from sb3_per._store.goals import Goals
from sb3_per._store.inputs import sequence_errors
from sb3_per._store.options import Blueprint, Keywords, Options, parse_options
from sb3_per._store.reading import Arrays, Episode, Normalize
from sb3_per._store.schedule import ScheduleLike
from sb3_per._store.store import Store
from sb3_per._util import checks, switches
from sb3_per._util.memory import readable

ObservationsLike = ArrayLike | Mapping[str, ArrayLike]

_CPU = th.device("cpu")
_STOCK_TO_TORCH = BaseBuffer.to_torch
_WEIGHTS = ReplaySamples._fields.index("weights")


class SumTreeReplayBuffer(StockAttributes):
    """A replay buffer for SB3's off-policy algorithms, whose options all combine.

    As a model's ``replay_buffer_class``, it takes the model's ``gamma``, ``n_steps`` and stack depth, weights the
    critic's loss, and sets its priorities from the TD errors.

    ```python
    from stable_baselines3 import DQN

    from sb3_per import SumTreeReplayBuffer

    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=SumTreeReplayBuffer,
        replay_buffer_kwargs={"prioritization": "rank", "alpha": 0.5},
    )
    model.learn(200)
    ```

    :param buffer_size: how many transitions to hold, rounded down to a multiple of ``n_envs``
    :param observation_space: a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict of them
    :param action_space: a Box, Discrete, MultiDiscrete or MultiBinary space
    :param device: where batches go
    :param n_envs: how many steps each ``add`` brings
    :param optimize_memory_usage: changes nothing: observations are always shared
    :param handle_timeout_termination: if true, ``dones`` is 0 at a timeout
    :param options: any of the keywords below, which are shown with their defaults. A schedule is a number;
        ``(start, end)``, linear over training; ``(start, end, n)``, linear over ``n`` sampling calls; or a function of
        ``progress_remaining``.

        - ``prioritization="uniform"``: how TD errors decide what is drawn: ``"uniform"`` (not at all),
          ``"proportional"``, ``"rank"`` or ``"lap"``. Ties share their mean rank. Beyond 256 transitions, ranks are
          sorted anew only once a quarter of the priorities have changed, or when ``alpha`` is assigned.
        - ``alpha=None``: a schedule of the exponent on priorities. ``None`` is 0.6, or 0.7 for rank and 0.4 for lap.
          A new value rewrites the tree, so a schedule moves in steps of 0.01.
        - ``beta=None``: a schedule of the exponent on importance weights. ``None`` is ``(0.4, 1.0)`` for proportional,
          ``(0.5, 1.0)`` for rank, and otherwise 0.
        - ``epsilon=None``: a priority is ``abs(error) + epsilon``, where ``None`` is 1e-6. For lap it is
          ``max(abs(error), epsilon)``, where ``None`` is 1.
        - ``priority_cap=None``: a positive limit on every priority, before ``alpha`` or ranking
        - ``normalize_weights="batch"``: divide weights by the largest in the ``"batch"``, by the largest in the
          ``"buffer"``, or with ``None`` by nothing
        - ``n_steps=1``: how many steps a return sums. A model whose own ``n_steps`` is above 1 sets this.
        - ``gamma=None``: the discount within a return. A model sets this.
        - ``one_step=False``: whether a batch also carries the 1-step view of its transitions
        - ``frame_stack=1``: how many frames the env stacks into an observation; for a Dict space, also a dict by key.
          A model reads this from its env's wrappers. One grey or colour picture does not count as a stack.
        - ``compress=False``: whether to compress observations, without loss. A camera's footage shrinks only if it has
          its axes of height and width. The early warning about memory assumes that images shrink tenfold.
        - ``directory=None``: keep observations in a private subfolder there, and not in memory. The files have no
          checksums. Those that a killed process has left under another host's name are yours to delete. A forked
          child writes files of its own, and cannot read transitions that its parent has evicted since.
        - ``random_shift=0``: sampled images move by up to this many pixels each way. The shorter of an image's first
          and last axes holds its channels, and any axes in front are a stack. A seed draws the same rows with shifts.
        - ``rewarded_share=None``: the share of draws whose own step counts as rewarded
        - ``reward_threshold=0.1``: a step counts as rewarded if ``abs(reward)`` is above this
        - ``streams=None``: parts of the buffer that never evict each other: a list of names, or
          ``{name: {"share": 0.25, "size": 50_000, "envs": [0, 1]}}``, where each key is optional. With a ``"size"`` and
          ``"keep"``, a stream holds copies of the other streams' top episodes: the ``"best"`` by return, a uniform
          ``"reservoir"``, or those that a function of an ``Episode`` scores highest. Each episode is scored once,
          when it ends or is loaded, and the newer one wins a tie. A later ``edit`` does not change the copy. Where only
          a few episodes fit, a reservoir holds short ones a little more often.
        - ``extras=None``: more fields, as ``{name: space}``, which are read from ``infos[i][name]``. An extra named
          ``next_x`` is read from ``"next_x"`` or else ``"x"``, and comes from the last step of an n-step window.
        - ``seed=None``: the seed of the buffer's own generator. ``None`` takes one from NumPy's global generator.
    """

    __signature__ = SignatureWithOptions()
    _defaults: ClassVar[Keywords] = {}

    # This must list every attribute: any other counts as the user's, and is pickled as it is.
    buffer_size: int
    observation_space: spaces.Space
    action_space: spaces.Space
    obs_shape: Any  # a tuple, or a dict of them
    action_dim: int
    device: th.device
    n_envs: int
    optimize_memory_usage: bool
    _store: Store
    _link: Link
    _keywords: Mapping[str, object] | None = None  # the plain ones with which a model has built the buffer
    _has_own_reader: bool  # whether a subclass overrides _get_samples
    _takes_shortcuts: bool
    _drawn: rows.DrawnRows | None  # while such an override runs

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
        optimize_memory_usage = checks.flag("optimize_memory_usage", optimize_memory_usage)
        handle_timeout_termination = checks.flag("handle_timeout_termination", handle_timeout_termination)

        model = model_that_builds(self)
        keywords = options if model is None else handover.first_options(model, options)
        parsed = self._parse(keywords, n_envs)
        device = _checked_device(device)
        blueprint = Blueprint(
            buffer_size=capacity,
            observation_space=observation_space,
            action_space=action_space,
            n_envs=n_envs,
            handle_timeout_termination=handle_timeout_termination,
            options=parsed,
            goals=self._goals(),
        )
        self._attach(Store(blueprint), device, optimize_memory_usage)
        if model is not None:
            self._keywords = handover.plain_keywords(model.replay_buffer_kwargs)
            self._link.recognise(model, self)

    @classmethod
    def _parse(cls, keywords: Mapping[str, object], n_envs: int) -> Options:
        """Check the keywords, and complete them with this class's defaults."""
        return parse_options({**cls._defaults, **keywords}, n_envs)

    def _goals(self) -> Goals | None:
        """Return the settings of hindsight for a new store."""
        return None

    def _attach(self, store: Store, device: th.device | str, optimize_memory_usage: bool) -> None:
        super()._attach(store, device, optimize_memory_usage)
        self._has_own_reader = type(self)._get_samples is not SumTreeReplayBuffer._get_samples
        self._drawn = None
        if self._has_own_reader and len(store.options.streams) > 1:
            raise TypeError(
                f"{type(self).__name__} overrides _get_samples, whose rows exist only with one stream: "
                "override sample() instead, and return super().sample(...)._replace(...)"
            )
        self._takes_shortcuts = switches.takes_shortcuts()
        self._link = Link()

    # Adding

    def add(
        self,
        obs: ObservationsLike,
        next_obs: ObservationsLike,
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

        An episode also ends wherever an env's ``obs`` differs from its previous ``next_obs`` in the same stream. If
        agents take turns in one env, give each a ``stream``. Each then keeps its own windows, and the env's ``done``
        ends the episodes of all.

        A buffer that cannot grow raises ``MemoryError``. It counts swap and a container's limit, and leaves 16 MiB plus
        a sixteenth of its own size, at most 1 GiB, for the rest of the run.

        :param obs: ``(n_envs, *shape)``, or a dict of such arrays
        :param next_obs: the same; at an episode's end, its last observation
        :param action: as SB3 stores it: Box actions in [-1, 1]
        :param reward: ``(n_envs,)``, or one number for all; finite
        :param done: whether the episode ended; if ``truncated`` is given, whether it terminated
        :param infos: SB3's list of dicts, or Gymnasium's dict of arrays. Where an episode ended, its ``final_obs``
            and ``final_info`` take the place of ``next_obs`` and the info. An info's ``replay_action``, in the
            env's units, takes the place of ``action``. ale-py's own vector env sends no ``final_info``, so there the
            last step of an episode gets its extras from the reset.
        :param truncated: Gymnasium's flag
        :param mask: false for envs to skip, such as those that Gymnasium has just reset. Without a mask, a step that
            looks like such a reset is refused, though only float observations can show that.
        :param errors: first errors, in place of the largest priority
        :param stream: a stream's name, or one per env
        :param extras: arrays by name, in place of those in ``infos``
        """
        link = self._link
        model = None  # unless this is a step of the buffer's model
        if is_running("_store_transition"):
            model = link.model()
            if model is None or not link.is_next_step(model, obs):
                model = link.catch_up("_store_transition", self)
                if model is not None and link.is_false_step(model, self):
                    return
        self._store.add(obs, next_obs, action, reward, done, infos, truncated, mask, errors, stream, extras)
        if model is None:
            self._store.has_outside_data = True
        else:
            link.after_step(model, self, done)

    def add_rollout(
        self,
        obs: ObservationsLike | Sequence[ObservationsLike],
        next_obs: ObservationsLike | Sequence[ObservationsLike],
        actions: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        *,
        errors: ArrayLike | None = None,
        stream: str | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
        scale_actions: bool | None = None,
        actor: int = 0,
    ) -> None:
        """Store ``T`` consecutive steps of one actor. If this raises, nothing was stored.

        They may be an episode, several, or a piece that continues this actor's last rollout to this stream.
        Each array has ``T`` rows; the rest is as in ``add``. Observations may also be as the bare env gives them:
        a sequence of dicts, channel-last images, or single frames for a buffer with ``frame_stack``.

        A stack of single frames goes on from one piece to the next. It starts anew after an episode's end, and wherever
        an observation is not the next one of the step before.

        :param stream: needed if there are several
        :param extras: arrays by name. A model with masks takes those under which the actions were chosen as
            ``"action_mask"``. A piece with a timeout, or one whose episode you will not continue, also needs those
            that the actions led to, as ``"next_action_mask"``.
        :param scale_actions: whether to map Box actions from the env's bounds to [-1, 1], where SB3 stores
            them. Needed unless those are the bounds.
        :param actor: from 0 to 9,999
        """
        steps = obs, next_obs, actions, rewards, terminated, truncated
        load_rollout(self._store, steps, errors, stream, extras, scale_actions, actor)

    def add_from(self, source: object, *, stream: str | None = None) -> None:
        """Copy another store's transitions: oldest first, whole episodes at a time, each ended.

        Priorities are not copied. The source is checked before anything is stored, so a log or a dataset is read twice.
        If the load is interrupted after that, the steps loaded so far stay.

        A load may evict played steps, but never loaded ones. In a stream that has a ``size`` and that no env feeds, the
        steps of ``add_rollout`` count as loaded too.

        A mapping's arrays may be lists, tensors or pandas columns, and are read by position. Its last row ends an
        episode, and a terminal beats a timeout. If each row is an independent transition, give ``next_observations``
        and set ``timeouts`` in every row. Keys under ``infos/`` and ``metadata/`` are never looked at. Box actions that
        are a little beyond their bounds in a few rows, as noise gives them, are stored unclipped with a warning.

        If the source's Box of actions has other bounds, each action keeps its value in the env's units. A buffer with
        ``handle_timeout_termination=False`` has stored its timeouts as terminations, and they arrive as such. The
        episodes of its keeping streams are offered to this buffer's, each once. If this buffer has none, or with
        ``stream``, those that no other stream holds are loaded as ordinary episodes. Of a Minari dataset, the recorded
        infos supply the extras, and parts of a Dict that this buffer lacks are left out.

        :param source: a stock SB3 buffer, one of ours, a Minari dataset, or a mapping of arrays in D4RL's layout. The
            last two have the env's own actions and observations, which are scaled, transposed and stacked as in SB3.
        :param stream: needed if there are several, unless the source is ours and its streams match by name
        """
        if isinstance(source, SumTreeReplayBuffer):
            source = store_of(source)
        load_from(source, self._store, stream)

    def edit(
        self,
        indices: ArrayLike,
        *,
        rewards: ArrayLike | None = None,
        actions: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Replace stored values, all or none. Priorities stay; returns and reward groups follow.

        :param indices: among duplicates the last wins
        :param rewards: one for each index, or one for all
        :param actions: as stored: Box actions finite and scaled to [-1, 1], and others within their space
        :param extras: arrays by name, for some or all of the extras
        :raises IndexError: for a transition that is gone
        """
        self._store.edit(indices, rewards, actions, extras)

    def end_episodes(self) -> None:
        """Count every open episode as truncated here."""
        self._store.end_episodes()

    def reset(self) -> None:
        """Drop all transitions. Their indices are not used again."""
        self._store.reset()

    # Sampling

    def sample(  # type: ignore[override]
        self,
        batch_size: int,
        env: VecNormalize | None = None,
        *,
        stream: str | None = None,
        uniform: bool = False,
        newest: int | None = None,
    ) -> ReplaySamples:
        """Draw a batch of transitions, with replacement, in random order.

        The draws are stratified, and each stream gets exactly its share, up to random rounding. If all priorities are
        0, the draws are uniform.

        :param batch_size: the number of rows
        :param env: normalises observations and rewards
        :param stream: draw from this stream alone
        :param uniform: ignore priorities and reward balance; all weights are then 1
        :param newest: draw as if each stream held only its last so many transitions. Probabilities, weights and reward
            balance are computed over those alone. With rank priorities, this needs ``uniform=True``.
        """
        if self._link.is_known or is_running("train"):  # a model's train() may need its loss weighted
            return self._link.draw(self, self._sample, batch_size, env, stream, uniform, newest)
        return self._sample(batch_size, env, stream, uniform, newest)

    def _sample(
        self, batch_size: int, env: VecNormalize | None, stream: str | None, uniform: bool, newest: int | None
    ) -> ReplaySamples:
        if self._has_own_reader:
            return self._sample_through_reader(batch_size, env, stream, uniform, newest)
        normalize = None if env is None else reward_normalizer(env)
        arrays = self._store.sample(batch_size, stream, uniform, normalize, newest)
        return self._on_device(as_transitions, arrays, env)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        exact: bool = False,
        env: VecNormalize | None = None,
        stream: str | None = None,
        uniform: bool = False,
        pad: Literal["start", "end"] = "start",
        newest: int | None = None,
    ) -> SequenceSamples:
        """Draw transitions as ``sample`` does, each with the steps of its episode that led to it.

        :param length: the number of steps, the drawn one being the last
        :param exact: draw only transitions that have all their earlier steps. Weights are not corrected
            for this, and drawing is slow if such transitions are rare. If there is none, raises ``ValueError``.
        :param pad: where the zeros of a short sequence go. With ``"end"``, position 0 is always a real step.
        :param newest: limits the drawn steps; those that led to them may be older
        """
        normalize = reward_normalizer(env)

        def sample() -> SequenceSamples:
            arrays = self._store.sample_sequences(batch_size, length, exact, pad, stream, uniform, newest, normalize)
            return self._on_device(as_sequences, arrays, env)

        return self._link.draw(self, sample)

    def get(self, indices: ArrayLike, env: VecNormalize | None = None) -> ReplaySamples:
        """Return the transitions with these indices, with weights of 1. Raise ``IndexError`` for one that is gone."""
        arrays = self._store.get(indices, reward_normalizer(env))
        return self._on_device(as_transitions, arrays, env)

    def stored_indices(self, stream: str | None = None, *, newest: int | None = None) -> np.ndarray:
        """Return the indices of all transitions held, or of one stream's: stream by stream, oldest first.

        :param newest: only each stream's last so many, at a cost that does not grow with the buffer
        """
        return self._store.stored_indices(stream, newest)

    def neighbours(self, indices: ArrayLike | th.Tensor, offset: int) -> np.ndarray:
        """Return the index ``offset`` steps later in each transition's episode, or earlier if ``offset`` is negative.

        The result is -1 where that step is not stored, and for -1 and transitions that are gone.
        """
        return self._store.neighbours(indices, offset)

    def probabilities(self, indices: ArrayLike | th.Tensor) -> np.ndarray:
        """Return each transition's probability of being a given row of ``sample()`` now.

        The result is 0 for -1 and for transitions that are gone. With rank priorities, this refreshes the ranks as a
        draw does, which changes a seeded run.
        """
        return self._store.probabilities(indices)

    def episodes(self, stream: str | None = None) -> Iterator[Episode]:
        """Yield the episodes held now, one in memory at a time: stream by stream, by their oldest stored step.

        Adds may go on meanwhile. What they evict before it is reached is left out.
        """
        return each_episode(self._store, stream, read_episode)

    def to_minari(
        self,
        dataset_id: str,
        *,
        stream: str | None = None,
        env: str | gym.Env | VecEnv | None = None,
        **metadata: object,
    ) -> Any:
        """Write and return a Minari dataset, the inverse of ``add_from``. If this raises, there is none.

        Box actions are written in the env's units, which may round them. Extras become infos, after a first row of
        zeros. With hindsight's ``copy_info_dict``, so do the infos' entries that hold numbers of one shape at every
        step. An episode that a keeping stream has copied can appear twice.

        :param dataset_id: such as ``"pong/replay-v0"``
        :param stream: export this stream alone
        :param env: images are laid out as it has them, and its spec is recorded for ``recover_environment()``. The
            export builds the env once more to check that spec. ``VecTransposeImage`` is not recorded, so with
            ``model.env`` the dataset's images are channel-first even if the recovered env's are not.
        :param metadata: for Minari, such as ``description`` or ``author``. ``data_format="arrow"`` needs
            ``pip install "minari[arrow]"``.
        """
        return write_dataset(self._store, dataset_id, stream, env, metadata)

    def _read(self, drawn: Transitions, normalize: Normalize) -> Arrays:
        """Read drawn transitions as ``sample`` would. Hindsight overrides this."""
        return self._store.read(drawn, normalize, self._store.shifts.shifters)

    def _on_device(self, build: Builder[Read, Batch], arrays: Read, env: VecNormalize | None) -> Batch:
        """Build a batch of tensors on the buffer's device."""
        if self._takes_shortcuts and getattr(self.to_torch, "__func__", None) is _STOCK_TO_TORCH:
            batch = build(arrays, env, th.from_numpy)  # on the CPU, to_torch comes down to this, in thrice the time
            return batch if self.device == _CPU else in_one_copy(batch, self.device)
        return build(arrays, env, functools.partial(self.to_torch, copy=False))

    # SB3's hook for subclasses, which speaks of rows and not of indices

    def _sample_through_reader(
        self, batch_size: int, env: VecNormalize | None, stream: str | None, uniform: bool, newest: int | None
    ) -> ReplaySamples:
        """Draw transitions, and hand their rows to the subclass's ``_get_samples``."""
        with self._store.drawing(batch_size, stream, uniform, newest) as transitions:
            drawn = rows.DrawnRows(rows.rows_of(self._store, transitions), transitions)
            outer = self._drawn  # the override may itself call sample()
            self._drawn = drawn
            try:
                return self._get_samples(drawn.rows.copy(), env)
            finally:
                self._drawn = outer

    def _get_samples(  # type: ignore[override]
        self, batch_inds: np.ndarray, env: VecNormalize | None = None
    ) -> ReplaySamples:
        """Read a batch from SB3's rows.

        A row that ``sample`` drew keeps its transition and its weight. Any other gives the step of a random env.
        """
        store = self._store
        with store.lock:
            if self._drawn is not None and np.array_equal(batch_inds, self._drawn.rows):
                arrays = self._read(self._drawn.transitions, reward_normalizer(env))
            else:
                indices, weights = rows.steps_in_rows(store, batch_inds, self._drawn)
                with store.locating(indices) as chosen:
                    arrays = self._read(chosen, reward_normalizer(env))
                arrays[_WEIGHTS][:] = weights
        return self._on_device(as_transitions, arrays, env)

    # Priorities and schedules

    def update_priorities(
        self,
        indices: ArrayLike | th.Tensor,
        errors: ArrayLike | th.Tensor,
        *,
        mask: ArrayLike | th.Tensor | None = None,
        eta: float = 0.9,
    ) -> None:
        """Set priorities from errors. If this raises, none was changed.

        :param indices: a batch's ``indices``. Evicted ones are passed over; among duplicates the last wins.
        :param errors: ``(B,)`` or ``(B, 1)``, signed, not weighted; an array, or a tensor on any device
        :param mask: for sequences: ``(B, T)``, as ``errors`` then is, and true for the steps that count. A row with
            none keeps its priority.
        :param eta: a sequence's error is ``eta * max + (1 - eta) * mean`` of its steps' sizes
        """
        if mask is not None:
            indices, errors = sequence_errors(indices, errors, mask, eta)
        elif type(errors) is th.Tensor and errors.dtype is th.float32:
            errors = errors.numpy(force=True)  # the core takes this as it is, without the slower checks
        self._store.update_priorities(indices, errors)
        self._link.note_update(indices)

    def get_priorities(self, indices: ArrayLike | th.Tensor) -> np.ndarray:
        """Return the priorities, before ``alpha`` or ranking. Raise ``IndexError`` for a transition that is gone."""
        return self._store.get_priorities(indices)

    def set_progress(self, progress_remaining: float) -> None:
        """Move the schedules.

        :param progress_remaining: from 1 at the start of training to 0 at its end; clamped to that
        """
        self._store.set_progress(progress_remaining)
        self._link.note_progress()

    @property
    def alpha(self) -> float:
        """The exponent on priorities. Assign a number or a schedule at any time; stored priorities follow."""
        return self._store.alpha

    @alpha.setter
    def alpha(self, setting: ScheduleLike) -> None:
        self._store.assign("alpha", setting)

    @property
    def beta(self) -> float:
        """The exponent on importance weights. Assign a number or a schedule at any time."""
        return self._store.beta

    @beta.setter
    def beta(self, setting: ScheduleLike) -> None:
        self._store.assign("beta", setting)

    @property
    def n_steps(self) -> int:
        """The longest window of a return. Assign at any time."""
        return self._store.options.n_steps

    @n_steps.setter
    def n_steps(self, value: int) -> None:
        self._link.catch_up("learn", self)  # or else the model's first step would undo the assignment
        self._store.assign("n_steps", value)

    @property
    def gamma(self) -> float | None:
        """The discount within a window. Assign at any time."""
        return self._store.options.gamma

    @gamma.setter
    def gamma(self, value: float | None) -> None:
        self._link.catch_up("learn", self)  # or else the model's first step would undo the assignment
        self._store.assign("gamma", value)

    @property
    def shares(self) -> Mapping[str, float]:
        """Each stream's share of a batch. Assign a dict at any time: streams that it leaves out split the rest."""
        return types.MappingProxyType(self._store.shares)

    @shares.setter
    def shares(self, shares: Mapping[str, float]) -> None:
        self._store.assign_shares(shares)

    # Looking at it

    @property
    def n_transitions(self) -> int:
        """How many transitions are held."""
        return self._store.n_transitions

    @property
    def nbytes(self) -> int:
        """The memory held now. Files under ``directory`` are not counted: ``stats()`` has them."""
        return self._store.nbytes

    @property
    def stream_names(self) -> list[str]:
        """The streams, in the order that a batch's ``streams`` refers to."""
        return list(self._store.router.names)

    def stats(self) -> dict[str, float]:
        """Return figures for a logger, about what is held and about the last batch drawn.

        The spread of the priorities and the effective sample size are estimated from 512 evenly spaced transitions.
        They can miss a few outliers, which ``priority_max`` shows.
        """
        return self._store.stats()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.n_transitions:,} transitions in {readable(self.nbytes)}>"

    # Saving

    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """Write everything to one file at exactly ``path``. If that is interrupted, the old file stays whole."""
        saving.warn_about_functions(self._store.functions())
        with saving.writing(path) as file:
            self._store.save(file, saving.label_of(self))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str] | BinaryIO, device: th.device | str = "auto", **options: object
    ) -> SumTreeReplayBuffer:
        """Read a file written by ``save``. Nothing in the file is run as code.

        :param path: the file
        :param device: where batches go
        :param options: a new ``n_envs``, which ends open episodes, or a new ``directory``, ``alpha`` or ``beta``.
            Without ``directory``, the saved one is used if it exists, and otherwise memory. A schedule that was a
            function has its last value.
            ``keep={name: function}`` gives keeping streams their functions back.
            Any other keyword is passed to the constructor of the saved subclass.
        :return: a buffer of the saved class or, if that has not been imported, of its nearest base
        """
        device = _checked_device(device)
        with saving.reading(path) as saved:
            buffer, changes = saving.blank_buffer(saved, SumTreeReplayBuffer, options)
            state.refill(buffer, saved, device, changes)
        return buffer

    def __getstate__(self) -> state.Pickled:
        return {**state.state_of(self), "functions": state.pickled_functions(self), "keywords": self._keywords}

    def __setstate__(self, pickled: state.Pickled) -> None:
        functions = state.unpickled_functions(pickled.get("functions", {}))
        state.restore(self, pickled, changes=functions)
        self._keywords = pickled.get("keywords")

    def __deepcopy__(self, memo: dict[int, object]) -> SumTreeReplayBuffer:
        twin = object.__new__(type(self))
        memo[id(self)] = twin
        state.copy_into(twin, self, memo)
        return twin

    # What serving a model asks of the buffer. The protocol ``Served`` describes each.

    def _overrides_sample(self) -> bool:
        return type(self).sample is not SumTreeReplayBuffer.sample

    def _changes_batches(self) -> bool:
        return self._has_own_reader or self._overrides_sample()

    def _takes_errors(self) -> bool:
        is_overridden = type(self).update_priorities is not SumTreeReplayBuffer.update_priorities
        return is_overridden or self._store.options.prioritization != "uniform"

    def _huber_threshold(self) -> float | None:
        options = self._store.options
        return options.epsilon if options.prioritization == "lap" else None

    def _default_stack(self) -> int | Mapping[str, int]:
        return self._defaults.get("frame_stack", 1)


def store_of(buffer: SumTreeReplayBuffer) -> Store:
    """Return the buffer's store, for the layers above. ``access.py`` has the rest of what they may do."""
    return buffer._store


def _checked_device(device: th.device | str) -> th.device:
    try:
        return get_device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'auto' or a torch device such as 'cpu' or 'cuda', got {device!r}") from None
