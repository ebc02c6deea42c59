"""Rainbow (Hessel et al. 2018)."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, get_args

import gymnasium as gym
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_per._buffers.batches import ReplaySamples
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._dqn import defaults
from sb3_per._dqn.arguments import Distribution, PrioritySignal, explaining_misplaced
from sb3_per._dqn.base import BURN_IN, SEQUENCE_LENGTH
from sb3_per._dqn.dqn import PrioritizedDQN
from sb3_per._networks.branches import MOST_OUTPUTS
from sb3_per._networks.heads import CategoricalHead, Head
from sb3_per._networks.network import RainbowQNetwork
from sb3_per._networks.noisy import NoisyLinear
from sb3_per._networks.policies import (
    RAINBOW_ADAM_EPSILON,
    RAINBOW_OPTIONS,
    RainbowCnnPolicy,
    RainbowMlpPolicy,
    RainbowMultiInputPolicy,
    RainbowPolicy,
    rainbow_options,
)
from sb3_per._networks.recurrent import RainbowCnnLstmPolicy, RainbowMlpLstmPolicy, RainbowMultiInputLstmPolicy
from sb3_per._util import checks
from sb3_per._util.patching import temporarily
from sb3_per._util.settings import setting
from sb3_per._util.warn import warn

_DEFAULTS = {"learning_rate": 6.25e-5, "learning_starts": 20_000, "target_update_interval": 8_000}
_WITH_NOISE = {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}
_N_STEPS = 3
_MOST_ATOMS = 10_000
_MOST_QUANTILES = 4_096
_MOST_PAIRS = 2**29  # of quantiles in a batch, of which the loss makes several copies
_TARGETS_TO_JUDGE_BY = 500


class Rainbow(PrioritizedDQN):
    """``PrioritizedDQN`` with a distribution over returns, noisy layers and dueling heads.

    Its defaults are the paper's, for Atari: ``learning_rate=6.25e-5``, ``learning_starts=20_000``, ``n_steps=3``,
    ``target_update_interval=8_000``, Adam's epsilon 1.5e-4, in the buffer ``alpha=0.5``, and with ``noisy`` no
    epsilon-greedy exploration.

    With more than one atom, ``compute_target`` gives the projected distribution, ``(B, n_atoms)``. The other two hooks
    take log-probabilities, ``(B, n_actions, n_atoms)``, and give the cross-entropy and the KL divergence. With the
    other two distributions they get quantiles in the same shapes, and give the quantile Huber loss and the mean error.

    :param policy: a name, as for ``PrioritizedDQN``, or a subclass of Rainbow's policies
    :param env: the environment, or its id
    :param n_atoms: how many returns a categorical distribution has, or 1 for plain Q-values; else how many
        quantiles
    :param v_min: the least of a categorical distribution's returns
    :param v_max: the greatest. Discounted returns beyond the two are clipped.
    :param noisy: whether to explore by noise on the weights
    :param noise_std: its first scale
    :param distribution: ``"categorical"`` (C51), ``"quantile"`` (QR-DQN) or ``"implicit"`` (IQN). The last two need no
        ``v_min`` or ``v_max``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": RainbowMlpPolicy,
        "CnnPolicy": RainbowCnnPolicy,
        "MultiInputPolicy": RainbowMultiInputPolicy,
        "MlpLstmPolicy": RainbowMlpLstmPolicy,
        "CnnLstmPolicy": RainbowCnnLstmPolicy,
        "MultiInputLstmPolicy": RainbowMultiInputLstmPolicy,
    }
    n_atoms: int = setting(checks.integer, is_fixed=True, low=1, high=_MOST_ATOMS)
    v_min: float = setting(checks.number, low=-math.inf)
    v_max: float = setting(checks.number, low=-math.inf)
    noisy: bool = setting(checks.flag, is_fixed=True)
    noise_std: float = setting(checks.number, is_fixed=True)
    distribution: Distribution = setting(
        checks.choice, default="categorical", is_fixed=True, choices=get_args(Distribution)
    )
    q_net: RainbowQNetwork
    q_net_target: RainbowQNetwork
    _proportional_defaults: ClassVar[dict[str, float]] = {"alpha": 0.5}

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
        n_atoms: int = 51,
        v_min: float = -10.0,
        v_max: float = 10.0,
        noisy: bool = True,
        noise_std: float = 0.5,
        distribution: Distribution = "categorical",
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
        self.n_atoms = n_atoms
        self.v_min = v_min
        self.v_max = v_max
        self.noisy = noisy
        self.noise_std = noise_std
        self.distribution = distribution
        self._may_start_too_late = learning_starts is None
        self._target_means: list[th.Tensor] | None = []  # None once they have been warned about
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
        published = super()._published_defaults() | _DEFAULTS
        if self.noisy:
            published |= _WITH_NOISE
        return published

    def _check_options(self) -> None:
        super()._check_options()
        if self.v_min >= self.v_max:
            raise ValueError(f"v_min must be less than v_max, got {self.v_min} and {self.v_max}")
        if self.distribution != "categorical" and (self.v_min, self.v_max) != (-10, 10):
            raise ValueError(
                f"v_min and v_max do not go with distribution={self.distribution!r}, which finds the range of the "
                "returns by itself: leave them out"
            )
        self._check_size()

    def _check_size(self) -> None:
        outputs = self._branches.n_outputs * self.n_atoms
        if outputs > MOST_OUTPUTS:
            raise ValueError(
                f"n_atoms={self.n_atoms:,} for each of {self._branches.n_outputs:,} choices makes {outputs:,} outputs, "
                f"and a network can have at most {MOST_OUTPUTS:,}: lower n_atoms"
            )
        rows = self.batch_size * (self.sequence_length if self._is_recurrent else 1) * self._branches.count
        most = min(math.isqrt(_MOST_PAIRS // max(rows, 1)), _MOST_QUANTILES)
        if self.distribution != "categorical" and self.n_atoms > most:
            raise ValueError(
                f"the loss compares every quantile with every other, so with batch_size={self.batch_size:,} n_atoms "
                f"must be at most {most:,}, got {self.n_atoms:,}. The papers use 8 to 200"
            )

    def _prepare_buffer(self, buffer: Any) -> None:
        if self.distribution == "implicit" and not isinstance(buffer, SumTreeReplayBuffer):
            raise TypeError(f"distribution='implicit' needs one of sb3-per's buffers, not a {type(buffer).__name__}")
        super()._prepare_buffer(buffer)

    def _policy_settings(self) -> dict[str, Any]:
        if not issubclass(self.policy_class, RainbowPolicy):
            raise TypeError(
                f"Rainbow needs one of its own policies, not {self.policy_class.__name__}: pass a name such as "
                "'MlpPolicy', or a subclass of sb3_per.RainbowMlpPolicy"
            )
        if misplaced := self.policy_kwargs.keys() & RAINBOW_OPTIONS:
            raise TypeError(f"pass {' and '.join(sorted(misplaced))} to Rainbow itself, not in policy_kwargs")
        keywords = super()._policy_settings()["policy_kwargs"]
        if keywords.get("optimizer_class", th.optim.Adam) in (th.optim.Adam, th.optim.AdamW):
            keywords["optimizer_kwargs"] = {"eps": RAINBOW_ADAM_EPSILON, **(keywords.get("optimizer_kwargs") or {})}
        return {"policy_kwargs": keywords}

    def save(self, path: str | Path | io.BufferedIOBase, *args: Any, **kwargs: Any) -> None:
        """As in SB3. The file's policy class knows the atoms, so that stock ``DQN.load`` reads the same values."""
        bound = functools.partial(self.policy_class, **rainbow_options(self))
        with temporarily(self, policy_class=bound):
            super().save(path, *args, **kwargs)

    def _make_head(self) -> Head:
        head = self.q_net.make_head()
        if isinstance(head, CategoricalHead):
            head.v_min, head.v_max, head.on_targets = self.v_min, self.v_max, self._watch_range
        return head

    def _predictions(self, network: Any, batch: ReplaySamples) -> th.Tensor:
        return (
            super()._predictions(network, batch) if network.is_plain() else network.log_distribution(batch.observations)
        )

    def _layers_with_noise(self) -> Sequence[NoisyLinear]:
        return [*self.q_net.noisy_layers, *self.q_net_target.noisy_layers]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_target_means"]

    def _warn_before_learning(self, total_timesteps: int) -> None:
        super()._warn_before_learning(total_timesteps)
        if self._may_start_too_late and total_timesteps <= self.learning_starts == _DEFAULTS["learning_starts"]:
            self._may_start_too_late = False
            warn(
                f"This run ends at step {total_timesteps:,}, before Rainbow starts to learn: its defaults are for "
                f"Atari. Pass a lower learning_starts than {self.learning_starts:,}, and see the manual for the rest."
            )

    def _watch_range(self, means: th.Tensor) -> None:
        if (seen := self._target_means) is None:
            return
        seen.append(means.detach())
        if sum(map(len, seen)) < _TARGETS_TO_JUDGE_BY:
            return
        means, self._target_means = th.cat(seen).cpu(), []
        slack = 1e-4 * (self.v_max - self.v_min)  # for rounding
        if (share := ((means < self.v_min - slack) | (means > self.v_max + slack)).float().mean()) > 0.1:
            self._target_means = None
            warn(
                f"{share:.0%} of Rainbow's targets lie outside [v_min, v_max] = [{self.v_min:g}, {self.v_max:g}], "
                f"where it cannot tell good from better. So far they range from {means.min():.3g} to "
                f"{means.max():.3g}: widen the two to cover every discounted return, or scale the rewards."
            )
