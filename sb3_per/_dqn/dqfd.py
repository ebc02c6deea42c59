"""Deep Q-learning from demonstrations (Hester et al. 2018)."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import gymnasium as gym
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import configure_logger, polyak_update
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_per._buffers.access import log_stats
from sb3_per._buffers.batches import ReplaySamples
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._buffers.serving import handover
from sb3_per._dqn import defaults, replay
from sb3_per._dqn.arguments import PrioritySignal, explaining_misplaced
from sb3_per._dqn.base import BURN_IN, SEQUENCE_LENGTH
from sb3_per._dqn.dqn import PrioritizedDQN
from sb3_per._dqn.update.terms import LargeMargin, OnTarget, Term
from sb3_per._envs.statistics import prepare_normalizer
from sb3_per._loop.feeds import OfflineFeed
from sb3_per._loop.loop import Loop
from sb3_per._loop.runs import run_of
from sb3_per._networks.weights import copy_buffers
from sb3_per._store.routing import parse_streams
from sb3_per._util import checks
from sb3_per._util.patching import temporarily
from sb3_per._util.settings import setting
from sb3_per._util.warn import warn

_Model = TypeVar("_Model", bound="DQfD")

DEMONSTRATIONS = "demonstrations"
# Random play at the start would undo what pretraining gives.
_DEFAULTS = {"learning_starts": 0, "exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}
_N_STEPS = 10
_LOG_INTERVAL = 1_000


class _Pretraining(OfflineFeed):
    """Gradient steps that move no schedule, and no count that ``learn`` goes by."""

    def after_step(self) -> None:
        model = self.model
        is_last = not self.has_more(model._total_timesteps)
        if is_last or model.num_timesteps % model.target_update_interval == 0:
            polyak_update(model.q_net.parameters(), model.q_net_target.parameters(), model.tau)
            copy_buffers(model.q_net, model.q_net_target)

    def write_log(self) -> None:
        log_stats(self.model)
        self.model.logger.dump(self.model._n_updates)


class DQfD(PrioritizedDQN):
    """``PrioritizedDQN`` that also learns from demonstrations, which it never evicts.

    ```python
    import numpy as np

    from sb3_per import DQfD

    log = {  # yours goes here
        "observations": np.random.uniform(-0.1, 0.1, (100, 4)),
        "actions": np.random.randint(2, size=100),
        "rewards": np.ones(100),
        "terminals": np.arange(100) % 20 == 19,
    }
    model = DQfD("MlpPolicy", "CartPole-v1", demo_size=10_000)
    model.replay_buffer.add_from(log, stream="demonstrations")
    model.pretrain(50)
    model.learn(100)
    ```

    The model takes all of ``PrioritizedDQN``'s arguments. These defaults differ: ``n_steps=10``, ``learning_starts=0``,
    an exploration rate of 0.01 throughout, and in the buffer ``alpha=0.4`` and ``beta=0.6``.

    A fixed share of each batch replaces the paper's priority bonus for demonstrations. The paper also turns each Atari
    reward into ``sign(r) * log(1 + abs(r))``, whereas this model takes rewards as the env gives them.

    :param policy: as for ``PrioritizedDQN``
    :param env: the environment, or its id
    :param demo_size: room for demonstrations, on top of ``buffer_size``
    :param demo_share: their share of each batch
    :param margin: by how much the demonstrated action's value should exceed all others
    :param n_step_weight: the weight of the n-step loss, beside 1 for the 1-step loss
    :param margin_weight: the weight of the large-margin loss
    :param l2_weight: the weight of the sum of squared parameters
    """

    demo_size: int = setting(checks.size, is_fixed=True)
    margin: float = setting(checks.number)
    n_step_weight: float = setting(checks.number)
    margin_weight: float = setting(checks.number)
    l2_weight: float = setting(checks.number)
    _lacks_demonstrations = False  # whether it has learned without any from the start
    _proportional_defaults: ClassVar[dict[str, float]] = {"alpha": 0.4, "beta": 0.6}

    @explaining_misplaced
    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: gym.Env | VecEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | str | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        demo_size: int = 1_000_000,
        demo_share: float = 0.25,
        margin: float = 0.8,
        n_step_weight: float = 1.0,
        margin_weight: float = 1.0,
        l2_weight: float = 1e-5,
        double_q: bool = True,
        priority_signal: PrioritySignal = "td",
        action_masking: bool = False,
        augment_images: bool = False,
        conservative_weight: float = 0.0,
        munchausen_weight: float = 0.0,
        munchausen_temperature: float = 0.03,
        value_rescaling: bool = False,
        sequence_length: int = SEQUENCE_LENGTH,
        burn_in: int = BURN_IN,
        mixed_precision: bool = False,
    ) -> None:
        self.demo_size = demo_size
        self.demo_share = demo_share
        self.margin = margin
        self.n_step_weight = n_step_weight
        self.margin_weight = margin_weight
        self.l2_weight = l2_weight
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=defaults.n_steps_or(_N_STEPS, n_steps, replay_buffer_kwargs),
            target_update_interval=target_update_interval,
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
            double_q=double_q,
            priority_signal=priority_signal,
            action_masking=action_masking,
            augment_images=augment_images,
            conservative_weight=conservative_weight,
            munchausen_weight=munchausen_weight,
            munchausen_temperature=munchausen_temperature,
            value_rescaling=value_rescaling,
            sequence_length=sequence_length,
            burn_in=burn_in,
            mixed_precision=mixed_precision,
        )

    def _published_defaults(self) -> dict[str, Any]:
        return super()._published_defaults() | _DEFAULTS

    def _small_task_defaults(self) -> dict[str, Any]:
        return super()._small_task_defaults() | _DEFAULTS

    @property
    def demo_share(self) -> float:
        """The demonstrations' share of each batch. Assign it, or the buffer's ``shares``, at any time."""
        shares = getattr(vars(self).get("replay_buffer"), "shares", {})
        return shares.get(DEMONSTRATIONS, vars(self)["demo_share"])

    @demo_share.setter
    def demo_share(self, share: float) -> None:
        share = checks.number("demo_share", share, 0, 1)
        if vars(self).get("replay_buffer") is not None:
            self._prepare_buffer(self.replay_buffer)
            store_of(self.replay_buffer).set_share(DEMONSTRATIONS, share)
            self._remember_share()
        else:
            vars(self)["demo_share"] = share

    def _remember_share(self) -> None:
        """Keep the share for the model's file, unless a loaded model could not build its streams with it."""
        with contextlib.suppress(ValueError):
            parse_streams(self._streams(self.demo_share), checks.MAX_ENVS)
            vars(self)["demo_share"] = self.demo_share

    def save(
        self,
        path: str | Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save the model as ``PrioritizedDQN`` does. The demonstrations are in the buffer, and not in this file."""
        if self.replay_buffer is not None:
            self._remember_share()
        super().save(path, exclude, include)

    def _check_options(self) -> None:
        checks.number("demo_share", self.demo_share, 0, 1)  # load() does not go through the property
        if not issubclass(replay.chosen_class(self.replay_buffer_class), SumTreeReplayBuffer):
            raise TypeError(f"DQfD needs one of sb3-per's buffers for its streams, got {self.replay_buffer_class}")
        super()._check_options()

    def _buffer_keywords(self) -> dict[str, Any]:
        streams = self._streams(vars(self)["demo_share"])
        return super()._buffer_keywords() | {"one_step": True, "streams": streams}

    def _streams(self, share: float) -> dict[str, Any]:
        """Give the user's streams, and one for the demonstrations."""
        given = super()._buffer_keywords().get("streams") or ["agent"]
        streams = dict(given) if isinstance(given, Mapping) else {name: {} for name in given}
        own = {"size": self.demo_size, "share": share, **(streams.get(DEMONSTRATIONS) or {})}
        return {**streams, DEMONSTRATIONS: own}

    def _prepare_buffer(self, buffer: object) -> None:
        if not (
            isinstance(buffer, SumTreeReplayBuffer)
            and DEMONSTRATIONS in buffer.stream_names
            and store_of(buffer).options.one_step
        ):
            raise ValueError(
                f"DQfD needs a buffer with one_step=True and a stream {DEMONSTRATIONS!r}. To use another buffer's "
                "data, call model.replay_buffer.add_from(it, stream=...)"
            )
        super()._prepare_buffer(buffer)

    def _check_loaded_buffer(self, buffer: object) -> None:
        if isinstance(buffer, SumTreeReplayBuffer) and DEMONSTRATIONS not in buffer.stream_names:
            raise ValueError(
                f"DQfD needs a buffer with a stream {DEMONSTRATIONS!r}, and cannot tell whether this one's steps are "
                "demonstrations. Open it yourself, and call model.replay_buffer.add_from(it, stream=...)"
            )

    def _check_before_learning(self) -> None:
        if len(self.replay_buffer.stored_indices(DEMONSTRATIONS, newest=1)):
            self._lacks_demonstrations = False
        elif self.demo_share == 0:
            return
        elif self._n_updates and not self._lacks_demonstrations:
            raise ValueError(
                "this DQfD would go on without its demonstrations, since a model's file does not hold them. Call "
                f"load_replay_buffer(), add them to the stream {DEMONSTRATIONS!r} again, or resume with "
                "load_checkpoint(). To do without them, assign model.demo_share = 0"
            )
        else:
            self._lacks_demonstrations = True
            warn(f"DQfD is learning without demonstrations: add some to the stream {DEMONSTRATIONS!r}.")

    def pretrain(self: _Model, gradient_steps: int) -> _Model:
        """Learn from the demonstrations alone, without the env.

        The target network follows every ``target_update_interval`` gradient steps, and at the end. Unlike
        ``learn_offline``, this leaves ``num_timesteps`` and the schedules where they are. For callbacks and
        checkpoints, use ``learn_offline(model, gradient_steps, callback, stream="demonstrations")``.
        """
        gradient_steps = checks.integer("gradient_steps", gradient_steps, 0, 2**62)
        self._prepare_buffer(self.replay_buffer)
        if not len(self.replay_buffer.stored_indices(DEMONSTRATIONS)):
            raise ValueError(
                "pretrain() needs demonstrations: load them with "
                f"model.replay_buffer.add_rollout(..., stream={DEMONSTRATIONS!r}) or add_from()"
            )
        self._lacks_demonstrations = False
        handover.hand_over(self, self.replay_buffer)
        prepare_normalizer(self, store_of(self.replay_buffer))
        is_in_learn = self._is_learning or run_of(self) is not None  # as when a callback calls this
        if not (self._custom_logger or is_in_learn):
            self._logger = configure_logger(self.verbose, self.tensorboard_log, "pretrain")
        with temporarily(self, num_timesteps=0, _total_timesteps=gradient_steps):
            no_callback = self._init_callback(None)
            feed = _Pretraining(self, no_callback, DEMONSTRATIONS, _LOG_INTERVAL)
            Loop(feed, no_callback).learn({"total_timesteps": gradient_steps})
        return self

    def compute_target(self, batch: ReplaySamples) -> th.Tensor:
        """Give ``(B, 2)`` targets: the 1-step one, then the n-step one."""
        one_step = batch._replace(discounts=None, **cast(Any, batch.one_step)._asdict())
        return th.cat((super().compute_target(one_step), super().compute_target(batch)), dim=1)

    def compute_loss(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Give the sum of the 1-step and n-step losses, and on demonstrations the large-margin loss."""
        first, *others = (term(batch, q_values, targets) for term in self._make_loss_terms())
        return sum(others, first)

    def _make_loss_terms(self) -> list[Term]:
        demonstrations = store_of(self.replay_buffer).router.number(DEMONSTRATIONS)
        return [
            LargeMargin(self._branches, demonstrations, self.margin, self.margin_weight),
            OnTarget(super().compute_loss, 0, 1.0),
            OnTarget(super().compute_loss, 1, self.n_step_weight),
        ]

    def compute_priority(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Give the error of the 1-step target."""
        return self._priority_signal(batch, q_values, targets[:, :1], super().compute_loss)

    def _with_penalty(self, loss: th.Tensor) -> th.Tensor:
        squares = sum(parameter.square().sum() for parameter in self.q_net.parameters())
        return super()._with_penalty(loss) + self.l2_weight * squares

    def _largest_bonus(self) -> float:
        return super()._largest_bonus() + self.margin
