"""Rainbow (Hessel et al. 2018)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, get_args

import gymnasium as gym
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._dqn import defaults
from sb3_per._dqn.arguments import PrioritySignal, explaining_misplaced
from sb3_per._dqn.base import BURN_IN, SEQUENCE_LENGTH
from sb3_per._dqn.return_range import ReturnRange
from sb3_per._networks.atoms import PAPERS_RANGE
from sb3_per._networks.branches import MOST_OUTPUTS
from sb3_per._networks.heads import Head
from sb3_per._networks.noisy import NoisyLinear
from sb3_per._networks.policies import (
    RAINBOW_ADAM_EPSILON,
    RAINBOW_OPTIONS,
    Distribution,
    RainbowCnnPolicy,
    RainbowMlpPolicy,
    RainbowMultiInputPolicy,
    RainbowPolicy,
)
from sb3_per._networks.recurrent import RainbowCnnLstmPolicy, RainbowMlpLstmPolicy, RainbowMultiInputLstmPolicy
from sb3_per._offline.exploration import is_left_out
from sb3_per._util import checks
from sb3_per._util.settings import setting

_DEFAULTS = {"learning_rate": 6.25e-5, "learning_starts": 20_000, "target_update_interval": 8_000}
_WITH_NOISE = {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}
_N_STEPS = 3
_MOST_ATOMS = 10_000
_MOST_QUANTILES = 4_096
_MOST_PAIRS = 2**29  # of quantiles in a batch, of which the loss makes several copies


class Rainbow(ReturnRange):
    """``PrioritizedDQN`` with a distribution over returns, noisy layers and dueling heads.

    ```python
    from sb3_per import Rainbow

    model = Rainbow("MlpPolicy", "CartPole-v1")
    model.learn(500)
    ```

    The model takes all of ``PrioritizedDQN``'s arguments. These defaults differ: ``n_steps=3``, Adam's epsilon of
    1.5e-4, in the buffer ``alpha=0.5``, and with ``noisy`` no epsilon-greedy exploration. With images, so do the
    paper's ``learning_rate=6.25e-5``, ``learning_starts=20_000`` and ``target_update_interval=8_000``.

    With more than one atom, ``compute_target`` gives the projected distribution, ``(B, n_atoms)``. The other two hooks
    take log-probabilities, ``(B, n_actions, n_atoms)``, and give the cross-entropy and the KL divergence. With the
    other two distributions they get quantiles in the same shapes, and give the quantile Huber loss and the mean error.
    The implicit head's fractions are ``batch.extras["quantile_fractions"]`` and ``"next_quantile_fractions"``.

    :param policy: a name, as for ``PrioritizedDQN``, or a subclass of Rainbow's policies
    :param env: the environment, or its id
    :param n_atoms: how many returns a categorical distribution has, or 1 for plain Q-values; else how many
        quantiles
    :param v_min: the least of a categorical distribution's returns. Unless you give this or ``v_max``, the range
        follows the returns that the model meets. With images and rewards within [-1, 1] it stays [-10, 10].
    :param v_max: the greatest of those returns. A range that you give stays, and returns beyond it are clipped.
    :param noisy: whether to explore by noise on the weights
    :param noise_std: the first scale of that noise
    :param distribution: ``"categorical"`` (C51), ``"quantile"`` (QR-DQN) or ``"implicit"`` (IQN). The last two take no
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
    noisy: bool = setting(checks.flag, is_fixed=True)
    noise_std: float = setting(checks.number, is_fixed=True)
    distribution: Distribution = setting(
        checks.choice, default="categorical", is_fixed=True, choices=get_args(Distribution)
    )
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
        v_min: float | None = None,
        v_max: float | None = None,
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
        self._start_range(v_min, v_max)
        self.noisy = noisy
        self.noise_std = noise_std
        self.distribution = distribution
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
        if self.distribution != "categorical" and (self.v_min, self.v_max) != PAPERS_RANGE:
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
        rows = self.batch_size * self._branches.count
        if self._is_recurrent:
            rows *= self.sequence_length
        most = min(math.isqrt(_MOST_PAIRS // max(rows, 1)), _MOST_QUANTILES)
        if self.distribution != "categorical" and self.n_atoms > most:
            raise ValueError(
                f"the loss compares every quantile with every other, so with batch_size={self.batch_size:,} n_atoms "
                f"must be at most {most:,}, got {self.n_atoms:,}. The papers use 8 to 200"
            )

    def _prepare_buffer(self, buffer: object) -> None:
        if self.distribution == "implicit" and not isinstance(buffer, SumTreeReplayBuffer):
            raise TypeError(f"distribution='implicit' needs one of sb3-per's buffers, not a {type(buffer).__name__}")
        super()._prepare_buffer(buffer)

    def _policy_settings(self) -> dict[str, Any]:
        if not issubclass(self.policy_class, RainbowPolicy):
            raise TypeError(
                f"Rainbow needs one of its own policies, not {self.policy_class.__name__}: pass a name such as "
                "'MlpPolicy', or a subclass of sb3_per.RainbowMlpPolicy"
            )
        misplaced = self.policy_kwargs.keys() & RAINBOW_OPTIONS
        if misplaced:
            raise TypeError(f"pass {' and '.join(sorted(misplaced))} to Rainbow itself, not in policy_kwargs")
        keywords = super()._policy_settings()["policy_kwargs"]
        if keywords.get("optimizer_class", th.optim.Adam) in (th.optim.Adam, th.optim.AdamW):
            keywords["optimizer_kwargs"] = {"eps": RAINBOW_ADAM_EPSILON, **(keywords.get("optimizer_kwargs") or {})}
        return {"policy_kwargs": keywords}

    def _make_head(self) -> Head:
        return self.q_net.make_head()

    def _layers_with_noise(self) -> Sequence[NoisyLinear]:
        return [*self.q_net.noisy_layers, *self.q_net_target.noisy_layers]

    def _warn_before_learning(self, total_timesteps: int) -> None:
        super()._warn_before_learning(total_timesteps)
        has_papers_start = self.learning_starts == _DEFAULTS["learning_starts"]
        if has_papers_start and total_timesteps <= self.learning_starts and is_left_out(self, "learning_starts"):
            self._warn_once(
                "start",
                f"This run ends at step {total_timesteps:,}, before Rainbow starts to learn: with images, its defaults "
                f"are for Atari. Pass a lower learning_starts than {self.learning_starts:,}.",
            )
