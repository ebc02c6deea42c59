"""The base class that gives our algorithms our loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._buffers.serving.handover import OwnsReplay, check_has_statistics
from sb3_per._envs.nesting import check_not_nested
from sb3_per._envs.placeholder import check_can_step
from sb3_per._loop.feeds import EnvFeed, RolloutSettings, is_sb3s, play_rollout
from sb3_per._loop.joining import join, take_members
from sb3_per._loop.loop import Loop, finish_step
from sb3_per._loop.refilling import is_refilling, plan_refilling
from sb3_per._loop.runs import Step, run_of
from sb3_per._loop.starting import set_up
from sb3_per._networks.branches import ACTION_SPACES
from sb3_per._util.patching import temporarily

# The attributes that no saved model holds.
TRANSIENT = ("_is_learning", "_stopped_step", "_root_callback", "_stored_until")
# The variables of a rollout that it takes to store a step later.
_STEP_VARIABLES = ("env", "replay_buffer", "action_noise", "buffer_actions", "new_obs", "rewards", "dones", "infos")

_Self = TypeVar("_Self", bound="OwnAlgorithm")


class OwnAlgorithm(OffPolicyAlgorithm, OwnsReplay):
    """The base of our algorithms, which run in our loop, and weight their losses and update priorities themselves.

    Among a class's bases it comes after SB3's algorithm, so every override runs before its methods do. If SB3's loop
    itself has been overridden or patched, or shortcuts are off, SB3's loop runs, unless a member has joined ours.
    """

    _takes_shortcuts = False
    _is_recurrent = False
    _is_learning = False
    _root_callback: BaseCallback | None = None  # set while the model learns
    _stored_until = 0  # num_timesteps when the last step was stored
    _stopped_step: Step | None = None  # the step at which training stopped, which was played but not stored

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["supported_action_spaces"] = ACTION_SPACES  # SB3's DQN allows only Discrete
        super().__init__(*args, **kwargs)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        check_not_nested(getattr(env, "observation_space", None))
        return OffPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_takes_shortcuts", *TRANSIENT]

    def learn(
        self: _Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "run",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> _Self:
        check_can_step(self.env)
        check_has_statistics(self)
        with self._learning():
            takes_our_loop = self._takes_shortcuts and is_sb3s(super().learn)
            if not takes_our_loop:
                return super().learn(
                    total_timesteps=total_timesteps,
                    callback=callback,
                    log_interval=log_interval,
                    tb_log_name=tb_log_name,
                    reset_num_timesteps=reset_num_timesteps,
                    progress_bar=progress_bar,
                )
            first_locals = set_up(
                self,
                total_timesteps,
                callback,
                log_interval=log_interval,
                tb_log_name=tb_log_name,
                reset_num_timesteps=reset_num_timesteps,
                progress_bar=progress_bar,
            )
            loop = Loop(EnvFeed(self), first_locals["callback"], log_interval)
            loop.learn(first_locals, take_members(self))
        return self

    @contextlib.contextmanager
    def _learning(self) -> Iterator[None]:
        """Mark the model as learning, and tidy up afterwards, whichever loop has run and however it has ended."""
        with temporarily(self, _is_learning=True, _root_callback=None):
            try:
                yield
            finally:
                take_members(self)
                self._keep_stopped_step()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        total, root = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._stored_until = self.num_timesteps
        plan_refilling(self, reset_num_timesteps)
        if self._is_learning:
            self._root_callback = root
            if is_refilling(self):  # only our loop waits for the buffer, so an empty member joins it
                join(self, contextlib.nullcontext)
        return total, root

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Play one rollout and store its steps, as in SB3."""
        settings = RolloutSettings(
            env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval
        )
        wants_our_loop = self._takes_shortcuts or run_of(self) is not None
        if wants_our_loop and is_sb3s(super().collect_rollouts) and settings.are_usual(self):
            return play_rollout(self, settings)
        return settings.pass_to(super().collect_rollouts)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        self._stored_until = self.num_timesteps  # first, since a step that the buffer refuses is not tried again
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _keep_stopped_step(self) -> None:
        """Keep the last step for ``_store_stopped_step``, if training has ended between counting and storing it."""
        is_one_step_ahead = self.num_timesteps == self._stored_until + self.n_envs
        if self._root_callback is not None and is_one_step_ahead:
            variables = self._root_callback.locals
            self._stopped_step = {name: variables[name] for name in _STEP_VARIABLES if name in variables}

    def _store_stopped_step(self) -> None:
        """Store the step at which the last ``learn()`` stopped, if there is one.

        SB3 drops that step. Its next transition would then lead from the observation before the dropped step to the
        one after the next step, which never happened.
        """
        step = self._stopped_step
        self._stopped_step = None
        if step is None or self._last_obs is None:
            return
        is_complete = len(step) == len(_STEP_VARIABLES)  # a subclass's own rollout may use other names
        can_be_stored = is_complete and step["env"] is self.env and step["replay_buffer"] is self.replay_buffer
        if not can_be_stored:
            self._last_obs = None  # so the env is reset
            return
        feed = EnvFeed(self)
        feed.locals.update(step)
        finish_step(feed, step, log_interval=None)
