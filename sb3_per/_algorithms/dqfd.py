"""Deep Q-learning from demonstrations (Hester et al. 2018)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import gymnasium as gym
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import configure_logger, polyak_update
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_per._algorithms.dqn import PrioritizedDQN
from sb3_per._algorithms.setup import with_defaults
from sb3_per._buffers.batches import ReplaySamples
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._training import handover
from sb3_per._util import checks
from sb3_per._util.public import public
from sb3_per._util.warn import warn

_Model = TypeVar("_Model", bound="DQfD")

DEMONSTRATIONS = "demonstrations"
# Random play at the start would undo what pretraining gives.
_DEFAULTS = {"n_steps": 10, "learning_starts": 0, "exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}


@public
class DQfD(PrioritizedDQN):
    """``PrioritizedDQN`` that also learns from demonstrations, which it never evicts.

    Load them with ``model.replay_buffer.add_rollout(..., stream="demonstrations")`` or ``add_from``, then call
    ``pretrain`` and ``learn``. These defaults differ from ``DQN``'s: ``n_steps=10``, ``learning_starts=0``, an
    exploration rate of 0.01 throughout, and in the buffer ``alpha=0.4`` and ``beta=0.6``.

    :param policy: as for ``PrioritizedDQN``
    :param env: the environment, or its id
    :param demo_size: room for demonstrations, on top of ``buffer_size``
    :param demo_share: their share of each batch
    :param margin: by how much the demonstrated action's value should exceed all others
    :param n_step_weight: the weight of the n-step loss, beside 1 for the 1-step loss
    :param margin_weight: the weight of the large-margin loss
    :param l2_weight: the weight of the sum of squared parameters
    """

    replay_buffer: SumTreeReplayBuffer

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: gym.Env | VecEnv | str,
        *args: Any,
        demo_size: int = 1_000_000,
        demo_share: float = 0.25,
        margin: float = 0.8,
        n_step_weight: float = 1.0,
        margin_weight: float = 1.0,
        l2_weight: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        self.demo_size, self.demo_share, self.margin = demo_size, demo_share, margin
        self.n_step_weight, self.margin_weight, self.l2_weight = n_step_weight, margin_weight, l2_weight
        super().__init__(policy, env, *args, **with_defaults(_DEFAULTS, args, kwargs))

    def _setup_model(self) -> None:
        self.demo_size = checks.size("demo_size", self.demo_size)
        self.demo_share = checks.number("demo_share", self.demo_share, 0, 1)
        for name in ("margin", "n_step_weight", "margin_weight", "l2_weight"):
            setattr(self, name, checks.number(name, getattr(self, name)))
        super()._setup_model()

    def _choose_buffer_class(self) -> None:
        super()._choose_buffer_class()
        if not self._uses_our_buffer():
            raise TypeError(f"DQfD needs one of sb3-per's buffers for its streams, got {self.replay_buffer_class}")

    def _buffer_keywords(self) -> dict[str, Any]:
        keywords = super()._buffer_keywords()
        if keywords.get("prioritization", "proportional") == "proportional":
            keywords = {"alpha": 0.4, "beta": 0.6, **keywords}
        given = keywords.get("streams") or ["agent"]
        streams = dict(given) if isinstance(given, Mapping) else {name: {} for name in given}
        own = {"size": self.demo_size, "share": self.demo_share, **(streams.get(DEMONSTRATIONS) or {})}
        return {**keywords, "one_step": True, "streams": {**streams, DEMONSTRATIONS: own}}

    def _adopt_buffer(self, buffer: SumTreeReplayBuffer) -> None:
        _check_serves_dqfd(buffer)
        super()._adopt_buffer(buffer)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if not self._has_demonstrations():
            warn(
                f"DQfD is learning without demonstrations: add some to the stream {DEMONSTRATIONS!r}, or after "
                "loading a model call load_replay_buffer()."
            )
        return super()._setup_learn(*args, **kwargs)

    def _has_demonstrations(self) -> bool:
        _check_serves_dqfd(self.replay_buffer)
        return len(self.replay_buffer.stored_indices(DEMONSTRATIONS)) > 0

    def pretrain(self: _Model, gradient_steps: int) -> _Model:
        """Learn from the demonstrations alone, without the env.

        The target network follows every ``target_update_interval`` gradient steps, and at the end.
        """
        gradient_steps = checks.integer("gradient_steps", gradient_steps, 0, 2**62)
        if not self._has_demonstrations():
            raise ValueError(
                "pretrain() needs demonstrations: load them with "
                f"model.replay_buffer.add_rollout(..., stream={DEMONSTRATIONS!r}) or add_from()"
            )
        handover.hand_over(self, self.replay_buffer, self._buffer_keywords())
        if not hasattr(self, "_logger"):
            self._logger = configure_logger(self.verbose)
        for done in range(0, gradient_steps, self.target_update_interval):
            self._train(min(self.target_update_interval, gradient_steps - done), self.batch_size, stream=DEMONSTRATIONS)
            polyak_update(self.q_net.parameters(), self.q_net_target.parameters(), self.tau)
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        self.logger.dump(self.num_timesteps)
        return self

    def compute_target(self, batch: ReplaySamples) -> th.Tensor:
        """``(B, 2)``: the 1-step target, then the n-step one."""
        one_step = batch._replace(discounts=None, **cast(Any, batch.one_step)._asdict())
        return th.cat((super().compute_target(one_step), super().compute_target(batch)), dim=1)

    def compute_loss(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """The 1-step and n-step losses, and on demonstrations the large-margin loss."""
        actions = batch.actions.long()
        margins = th.full_like(q_values, self.margin).scatter(1, actions, 0.0)
        shortfall = (q_values + margins).amax(dim=1, keepdim=True) - q_values.gather(1, actions)
        is_demonstration = batch.streams == store_of(self.replay_buffer).router.number(DEMONSTRATIONS)
        return (
            super().compute_loss(batch, q_values, targets[:, :1])
            + self.n_step_weight * super().compute_loss(batch, q_values, targets[:, 1:])
            + self.margin_weight * shortfall.where(th.as_tensor(is_demonstration[:, None], device=q_values.device), 0)
        )

    def compute_priority(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """The error of the 1-step target."""
        return self._priority_signal(batch, q_values, targets[:, :1], super().compute_loss)

    def _batch_loss(self, batch: ReplaySamples, row_losses: th.Tensor) -> th.Tensor:
        squares = sum(parameter.square().sum() for parameter in self.q_net.parameters())
        return super()._batch_loss(batch, row_losses) + self.l2_weight * squares


def _check_serves_dqfd(buffer: Any) -> None:
    if not (
        isinstance(buffer, SumTreeReplayBuffer)
        and DEMONSTRATIONS in buffer.stream_names
        and store_of(buffer).options.one_step
    ):
        raise ValueError(
            f"DQfD needs a buffer with one_step=True and a stream {DEMONSTRATIONS!r}. To use another buffer's data, "
            "call model.replay_buffer.add_from(it, stream=...)"
        )
