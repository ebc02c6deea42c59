"""The base class that gives our algorithms our loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._buffers.serving.handover import OwnsReplay
from sb3_per._envs.nesting import check_not_nested
from sb3_per._envs.placeholder import check_can_step
from sb3_per._envs.statistics import check_has_statistics
from sb3_per._loop.feeds import EnvFeed, RolloutSettings, is_sb3s, play_rollout
from sb3_per._loop.joining import join, take_members
from sb3_per._loop.loop import REFILLS_UNTIL, Loop, finish_step, is_refilling, n_held, set_up
from sb3_per._loop.runs import Step, run_of
from sb3_per._networks.branches import ACTION_SPACES
from sb3_per._util.patching import temporarily

_OF_A_STEP = ("env", "replay_buffer", "action_noise", "buffer_actions", "new_obs", "rewards", "dones", "infos")


TRANSIENT = ("_is_learning", "_stopped_step", "_root_callback", "_stored_until")  # attributes that are never saved


class OwnAlgorithm(off_policy_algorithm.OffPolicyAlgorithm, OwnsReplay):
    """One of ours: it weights its loss and feeds its errors back itself, and it runs in our loop.

    As a base it comes after SB3's algorithm, so every override runs before it does. Where SB3's loop itself has been
    changed, or shortcuts are off, that one runs instead, unless something has joined ours.
    """

    _takes_shortcuts = False
    _is_recurrent = False
    _is_learning = False
    _stopped_step: Step | None = None  # which the env has played, and at which a callback stopped training
    _root_callback: BaseCallback | None = None  # while it learns
    _stored_until = 0  # the count of steps when the last was stored

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "supported_action_spaces": ACTION_SPACES})  # DQN asks for Discrete

    @staticmethod
    def _wrap_env(env: Any, *args: Any, **kwargs: Any) -> VecEnv:
        check_not_nested(getattr(env, "observation_space", None))
        return off_policy_algorithm.OffPolicyAlgorithm._wrap_env(env, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_takes_shortcuts", *TRANSIENT]

    def learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        log_interval: int = 4,
        tb_log_name: str = "run",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Any:
        check_can_step(self.env)
        check_has_statistics(self)
        options: dict[str, Any] = {
            "log_interval": log_interval,
            "tb_log_name": tb_log_name,
            "reset_num_timesteps": reset_num_timesteps,
            "progress_bar": progress_bar,
        }
        with self._learning():
            if not (self._takes_shortcuts and is_sb3s(super().learn)):
                return super().learn(total_timesteps=total_timesteps, callback=callback, **options)
            first_locals = set_up(self, total_timesteps, callback, **options)
            Loop(EnvFeed(self), first_locals["callback"], log_interval).learn(first_locals, take_members(self))
        return self

    @contextlib.contextmanager
    def _learning(self) -> Iterator[None]:
        """Whichever loop runs, and however it ends, a step that it has counted but not stored is kept."""
        with temporarily(self, _is_learning=True, _root_callback=None):
            try:
                yield
            finally:
                take_members(self)
                if self._root_callback is not None and self.num_timesteps == self._stored_until + self.n_envs:
                    known = self._root_callback.locals
                    self._stopped_step = {name: known[name] for name in _OF_A_STEP if name in known}

    def _store_transition(self, *args: Any, **kwargs: Any) -> None:
        self._stored_until = self.num_timesteps  # first, since a step that the buffer refuses is not tried again
        super()._store_transition(*args, **kwargs)

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        self._stored_until = self.num_timesteps
        if self._is_learning:
            self._root_callback = result[1]
        if reset_num_timesteps or n_held(self.replay_buffer) > self.learning_starts:
            vars(self).pop(REFILLS_UNTIL, None)
        elif self.num_timesteps > 0 and n_held(self.replay_buffer) == 0:  # a few steps would be learned by heart
            vars(self)[REFILLS_UNTIL] = self.num_timesteps + self.learning_starts
        if is_refilling(self) and self._is_learning:  # only our loop waits for that
            join(self, contextlib.nullcontext)
        return result

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        settings = RolloutSettings(*args, **kwargs)
        takes_ours = (self._takes_shortcuts or run_of(self) is not None) and is_sb3s(super().collect_rollouts)
        if takes_ours and settings.are_usual(self):
            return play_rollout(self, settings)
        return super().collect_rollouts(*args, **kwargs)

    def _store_stopped_step(self) -> None:
        """SB3 drops it, and would then store a step from the observation before it to the one after the next."""
        step = self._stopped_step
        self._stopped_step = None
        if step is None or self._last_obs is None:
            return
        is_whole = len(step) == len(_OF_A_STEP)  # a subclass's own rollout may have other names
        if not (is_whole and step["env"] is self.env and step["replay_buffer"] is self.replay_buffer):
            self._last_obs = None
            return
        feed = EnvFeed(self)
        feed.locals.update(step)
        finish_step(feed, step, log_interval=None)
