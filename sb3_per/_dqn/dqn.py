"""Our DQN: its keywords, and how a call of ``learn`` begins."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

import gymnasium as gym
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_per._buffers.access import log_stats, start_learning
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.serving import handover
from sb3_per._dqn import migration
from sb3_per._dqn.acting import Acting
from sb3_per._dqn.files import Files
from sb3_per._dqn.learning import Learning
from sb3_per._envs import masks
from sb3_per._loop import evaluation
from sb3_per._networks.recurrent import (
    CnnLstmPolicy,
    MlpLstmPolicy,
    MultiInputLstmPolicy,
)
from sb3_per._offline import exploration
from sb3_per._store.options import OPTION_NAMES


def given_to_dqn(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By name. ``args`` are those that follow the env."""
    return dict(zip(list(inspect.signature(DQN.__init__).parameters)[3:], args, strict=False)) | dict(kwargs)


def with_defaults(defaults: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for ``DQN``, with other defaults than its own. Those yield to ``replay_buffer_kwargs``."""
    given = given_to_dqn(args, kwargs)
    taken = given.keys() | ({"n_steps"} & (given.get("replay_buffer_kwargs") or {}).keys())
    return {name: value for name, value in defaults.items() if name not in taken} | dict(kwargs)


def _check_arguments(policy: Any, kwargs: Mapping[str, Any]) -> None:
    misplaced = sorted(kwargs.keys() & set(OPTION_NAMES) - inspect.signature(DQN.__init__).parameters.keys())
    if misplaced:
        name = misplaced[0]
        raise TypeError(
            f"{name} is an option of the buffer: pass replay_buffer_kwargs={{{name!r}: {kwargs[name]!r:.80}}}"
        )
    if "dueling" in kwargs:
        raise TypeError(f"dueling is an option of the policy: pass policy_kwargs={{'dueling': {kwargs['dueling']!r}}}")
    migration.check_is_a_dqns(policy)


class PrioritizedDQN(Learning, Acting, Files):
    """SB3's ``DQN`` with importance weights, TD errors fed back as priorities, and Double Q-learning.

    It takes all of ``DQN``'s arguments, and gives its buffer ``gamma``, ``n_steps`` and the env's stack depth.
    ``replay_buffer_class`` defaults to ``PrioritizedReplayBuffer`` and may be a registered name.
    ``policy_kwargs={"dueling": True}`` gives dueling heads.

    To change the algorithm, override ``compute_target``, ``compute_loss`` or ``compute_priority``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``; with an LSTM, ``"MlpLstmPolicy"``,
        ``"CnnLstmPolicy"`` or ``"MultiInputLstmPolicy"``; or a policy class
    :param env: the environment, or its id. Its actions are ``Discrete``, ``MultiDiscrete`` or ``MultiBinary``.
    :param double_q: whether the online network chooses the action that the target network values
    :param priority_signal: ``"td"``, or ``"reducible"``: the online network's loss less the target network's
    :param action_masking: never explore, choose or bootstrap from a forbidden action. The mask comes from the env's
        ``action_masks()``, else a Dict observation's ``"action_mask"``, else ``info["action_mask"]``.
    :param augment_images: DrQ's random shift and intensity on the images of training batches
    :param conservative_weight: the weight of CQL's term, ``logsumexp(Q) - Q[action]``, for learning from logs
    :param munchausen_weight: above 0, such as 0.9, for Munchausen targets, which replace those of ``double_q``
    :param munchausen_temperature: that of their softmax policy
    :param value_rescaling: learn roughly the square root of the returns, so that rewards need no clipping
    :param sequence_length: with an LSTM, the most steps of a sequence that are learned from. ``batch_size`` then counts
        sequences.
    :param burn_in: with an LSTM, the most earlier steps that only refresh the stored state
    :param mixed_precision: in gradient steps, large layers and convolutions multiply in bfloat16
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = DQN.policy_aliases | {
        "MlpLstmPolicy": MlpLstmPolicy,
        "CnnLstmPolicy": CnnLstmPolicy,
        "MultiInputLstmPolicy": MultiInputLstmPolicy,
    }

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: gym.Env | VecEnv | str,
        *args: Any,
        double_q: bool = True,
        priority_signal: str = "td",
        action_masking: bool = False,
        augment_images: bool = False,
        conservative_weight: float = 0.0,
        munchausen_weight: float = 0.0,
        munchausen_temperature: float = 0.03,
        value_rescaling: bool = False,
        sequence_length: int = 20,
        burn_in: int = 10,
        mixed_precision: bool = False,
        **kwargs: Any,
    ) -> None:
        self.double_q, self.priority_signal = double_q, priority_signal
        self.action_masking, self.augment_images = action_masking, augment_images
        self.conservative_weight, self.value_rescaling = conservative_weight, value_rescaling
        self.munchausen_weight, self.munchausen_temperature = munchausen_weight, munchausen_temperature
        self.sequence_length, self.burn_in, self.mixed_precision = sequence_length, burn_in, mixed_precision
        _check_arguments(policy, kwargs)
        super().__init__(policy, env, *args, **kwargs)
        exploration.note_left_out(self, given_to_dqn(args, kwargs))

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        self._prepare_buffer(buffer := self.replay_buffer)
        self._store_stopped_step()
        if self.action_masking and not (self._masks and self._masks.is_at(self.env, self.num_timesteps)):
            self._last_obs = None  # the masks belong to another env, or to another step
        if resets := reset_num_timesteps or self._last_obs is None:
            self._state = self._next_state = None
        if isinstance(buffer, SumTreeReplayBuffer):
            handover.checked_returns_of(self)  # before anything is reset
        if not self._only_plays:
            self._check_before_learning()
        total, callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        start_learning(self)
        if self.action_masking and resets and self._last_obs is not None:  # with actors there is none
            self._masks = masks.MaskReader(cast(VecEnv, self.env))
            self._masks.after_reset(self._last_obs, self.num_timesteps)
        if self.action_masking and self._masks is not None and self._masks.env is self.env:
            self._masks.ask_for_last_masks()
        if not self._only_plays:
            self._warn_before_learning(total)
        return total, callback

    def _init_callback(self, *args: Any, **kwargs: Any) -> BaseCallback:
        root = super()._init_callback(*args, **kwargs)
        if self.action_masking:
            evaluation.give_masks_to_evaluations(root)
        return root

    def _check_before_learning(self) -> None:
        pass

    def _warn_before_learning(self, total_timesteps: int) -> None:
        pass

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can pass the end of the run, where a falling learning rate would turn negative.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def dump_logs(self) -> None:
        """Write SB3's log, with the buffer's ``stats()`` under ``replay/``."""
        log_stats(self)
        super().dump_logs()
