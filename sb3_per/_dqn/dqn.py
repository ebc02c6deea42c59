"""Our DQN: its keywords, and how a call of ``learn`` begins."""

from __future__ import annotations

from typing import Any, ClassVar, cast

import gymnasium as gym
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_per._buffers.access import log_stats, start_learning
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.serving import handover
from sb3_per._dqn import migration, replay
from sb3_per._dqn.acting import Acting
from sb3_per._dqn.arguments import PrioritySignal, explaining_misplaced
from sb3_per._dqn.base import BURN_IN, SEQUENCE_LENGTH
from sb3_per._dqn.defaults import LateDecay
from sb3_per._dqn.files import Files
from sb3_per._dqn.units import Units
from sb3_per._envs import masks
from sb3_per._loop import evaluation
from sb3_per._networks.recurrent import (
    CnnLstmPolicy,
    MlpLstmPolicy,
    MultiInputLstmPolicy,
)


class PrioritizedDQN(Units, Acting, Files):
    """SB3's ``DQN`` with importance weights, TD errors fed back as priorities, and Double Q-learning.

    ```python
    from sb3_per import PrioritizedDQN

    model = PrioritizedDQN("MlpPolicy", "CartPole-v1", n_steps=3, replay_buffer_kwargs={"alpha": 0.7})
    model.learn(500)
    ```

    The model takes all of ``DQN``'s arguments, and gives its buffer ``gamma``, ``n_steps`` and the env's stack depth.
    An argument whose default is ``None`` suits itself to the task. Below, the value for images, which is SB3's, follows
    that for other observations. To change the algorithm, override ``compute_target``, ``compute_loss`` or
    ``compute_priority``. An update of the target network also copies the tensors that are not weights, such as those of
    spectral normalisation.

    The default network learns values in a unit: a power of two near the root mean square of the rewards that are not 0.
    ``train/loss`` is counted in units, whereas ``q_net(obs)``, targets and priorities stay in the rewards' own. Its
    Huber loss turns linear at eight times the median size of those rewards, or at one unit if that is more. With LAP,
    any network's threshold is the buffer's ``epsilon``. If you override ``compute_target``, the unit stays 1.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``; with an LSTM, ``"MlpLstmPolicy"``,
        ``"CnnLstmPolicy"`` or ``"MultiInputLstmPolicy"``; or a policy class
    :param env: the environment, or its id. Its actions are ``Discrete``, ``MultiDiscrete`` or ``MultiBinary``.
    :param learning_rate: by default 1e-3, falling to 5e-5 over the last 30% of each call; with images 1e-4
    :param learning_starts: by default 100
    :param batch_size: by default 128; with images or an LSTM 32
    :param target_update_interval: by default 250; with images 10,000
    :param exploration_fraction: by default 0.2; with images 0.1
    :param exploration_initial_eps: by default 1
    :param exploration_final_eps: by default 0.05
    :param replay_buffer_class: a class or a registered name; by default ``PrioritizedReplayBuffer``
    :param replay_buffer_kwargs: the options of ``SumTreeReplayBuffer``
    :param policy_kwargs: SB3's, and ``"dueling": True`` for dueling heads. Without images, the default network has two
        layers of 128 with layer norms, and adapts to the units of observations and rewards. Any ``net_arch``,
        ``activation_fn`` or features extractor means SB3's network.
    :param double_q: whether the online network chooses the action that the target network values
    :param priority_signal: ``"td"``, or ``"reducible"``: the online network's loss less the target network's, floored
        at 0. The buffer's ``epsilon`` then defaults to 0.01.
    :param action_masking: never explore, choose or bootstrap from a forbidden action. The mask comes from the env's
        ``action_masks()``, else a Dict observation's ``"action_mask"``, else ``info["action_mask"]``. The buffer
        keeps it as the extra ``next_action_mask``. A timeout bootstraps from the actions that the last state allows, or
        from all if it allows none. A ``VecEnvWrapper`` cannot be asked for that state's mask, so the mask of the step
        before stands in. Through SuperSuit, the empty mask of a player who waits allows all actions.
    :param augment_images: DrQ's random shift and intensity on the images of training batches
    :param conservative_weight: the weight of CQL's term, ``logsumexp(Q) - Q[action]``, for learning from logs. The
        term covers the allowed actions and the logged one, is added to ``compute_loss``, and sets no priorities.
    :param munchausen_weight: above 0, such as 0.9, for Munchausen targets, which replace those of ``double_q``. With
        ``pi`` the softmax of the target network's values over the temperature ``t``, a return gains
        ``weight * clip(t * log(pi(action)), -1, 0)``, and the next state's value is ``sum(pi * (Q - t * log(pi)))``.
    :param munchausen_temperature: the temperature of those targets' softmax policy
    :param value_rescaling: learn ``sign(Q) * (sqrt(abs(Q) + 1) - 1) + 0.001 * Q``, so that rewards need no clipping
    :param sequence_length: with an LSTM, the most steps of a sequence that are learned from. ``batch_size`` then counts
        sequences. The drawn step has a random place in its sequence, and n-step returns look past the sequence's end.
    :param burn_in: with an LSTM, the most earlier steps that only refresh the stored state
    :param mixed_precision: in gradient steps, large layers and convolutions multiply in bfloat16. If the last layer
        has ``2 ** 20`` weights or more, the values and the targets carry its rounding.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = DQN.policy_aliases | {
        "MlpLstmPolicy": MlpLstmPolicy,
        "CnnLstmPolicy": CnnLstmPolicy,
        "MultiInputLstmPolicy": MultiInputLstmPolicy,
    }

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
        n_steps: int = 1,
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
        migration.check_is_a_dqns(policy)
        self.double_q = double_q
        self.priority_signal = priority_signal
        self.action_masking = action_masking
        self.augment_images = augment_images
        self.conservative_weight = conservative_weight
        self.munchausen_weight = munchausen_weight
        self.munchausen_temperature = munchausen_temperature
        self.value_rescaling = value_rescaling
        self.sequence_length = sequence_length
        self.burn_in = burn_in
        self.mixed_precision = mixed_precision
        chosen = self._with_defaults(
            learning_rate=learning_rate,
            learning_starts=learning_starts,
            batch_size=batch_size,
            target_update_interval=target_update_interval,
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
        )
        super().__init__(
            policy,
            env,
            buffer_size=buffer_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            replay_buffer_class=replay.chosen_class(replay_buffer_class),
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
            **chosen,
        )

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        self._prepare_buffer(self.replay_buffer)
        self._store_stopped_step()
        if self.action_masking and not (self._masks and self._masks.is_at(self.env, self.num_timesteps)):
            self._last_obs = None  # the masks belong to another env, or to another step
        resets = reset_num_timesteps or self._last_obs is None
        if resets:
            self._state = None
            self._next_state = None
        if isinstance(self.replay_buffer, SumTreeReplayBuffer):
            handover.checked_returns_of(self)  # before anything is reset
        if not self._only_plays:
            self._check_before_learning()
        total, callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        start_learning(self)
        if isinstance(self.learning_rate, LateDecay):
            self.learning_rate.begin_call(self.num_timesteps, total)
        if self.action_masking:
            self._start_reading_masks(resets)
        if not self._only_plays:
            self._warn_before_learning(total)
        if reset_num_timesteps and not self._only_plays:  # a run that is made of many calls has no known length
            self._check_target_updates(total)
        return total, callback

    def _start_reading_masks(self, has_reset: bool) -> None:
        if has_reset and self._last_obs is not None:  # with actors there is no observation
            self._masks = masks.MaskReader(cast(VecEnv, self.env))
            self._masks.after_reset(self._last_obs, self.num_timesteps)
        if self._masks is not None and self._masks.env is self.env:
            self._masks.ask_for_last_masks()

    def _init_callback(self, *args: Any, **kwargs: Any) -> BaseCallback:
        root = super()._init_callback(*args, **kwargs)
        if self.action_masking:
            evaluation.give_masks_to_evaluations(root)
        return root

    def _check_before_learning(self) -> None:
        """Raise if the model cannot learn. Nothing has been reset yet."""

    def _warn_before_learning(self, total_timesteps: int) -> None:
        """Warn of a run that will not do what its user expects."""

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can pass the end of the run, where a falling learning rate would turn negative.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def dump_logs(self) -> None:
        """Write SB3's log, with ``train/q_mean``, and with the buffer's ``stats()`` under ``replay/``."""
        self._record_q_mean()
        log_stats(self)
        super().dump_logs()
