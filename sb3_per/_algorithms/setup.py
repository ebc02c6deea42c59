"""How our DQNs build their buffer and policy, and what they tell the buffer when learning starts."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, cast

from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv

from sb3_per._algorithms import migration
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.presets import PrioritizedReplayBuffer
from sb3_per._policies import speedups
from sb3_per._policies.dueling import with_dueling_option
from sb3_per._registry import get_buffer_class
from sb3_per._training import handover, logs
from sb3_per._training.stock.patching import temporarily
from sb3_per._util import checks
from sb3_per._util.warn import warn


def with_defaults(defaults: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for ``DQN``, with other defaults than its own. Those yield to ``replay_buffer_kwargs``."""
    given = dict(zip(list(inspect.signature(DQN.__init__).parameters)[3:], args, strict=False)) | dict(kwargs)
    taken = given.keys() | ({"n_steps"} & (given.get("replay_buffer_kwargs") or {}).keys())
    return {name: value for name, value in defaults.items() if name not in taken} | dict(kwargs)


class DQNSetup(DQN, handover.PrioritizesItself):
    _stack_depth = 1

    def _setup_model(self) -> None:
        self._choose_buffer_class()
        if self.env is not None:
            self._stack_depth = handover.stack_depth(self.env)

        # SB3 builds the buffer and the policy from these attributes, which are saved as the user gave them.
        temporary: dict[str, Any] = {}
        if self._uses_our_buffer():
            temporary |= {"replay_buffer_kwargs": self._buffer_keywords(), "n_steps": 1}
            if self.env is None and self.replay_buffer is None:  # SB3 would refuse to load a model with hindsight
                self.set_random_seed(self.seed)
                self.replay_buffer = self._new_buffer()
        else:
            warn(
                f"{cast(type, self.replay_buffer_class).__name__} is not one of sb3-per's buffers, so "
                f"{type(self).__name__} trains without priorities or importance weights."
            )
        checks.flag("policy_kwargs['dueling']", self.policy_kwargs.get("dueling", True))
        with temporarily(self, **temporary, **self._policy_settings()):
            super()._setup_model()
        self._tune_optimizer()
        speedups.keep_freed_memory()
        self._sb3_per_format = 1

    def _policy_settings(self) -> dict[str, Any]:
        return {"policy_class": with_dueling_option(self.policy_class)} if "dueling" in self.policy_kwargs else {}

    def _tune_optimizer(self) -> None:
        if not {"optimizer_class", "optimizer_kwargs"} & self.policy_kwargs.keys():
            speedups.fuse_where_possible(self.policy.optimizer, self.device)

    def _choose_buffer_class(self) -> None:
        if isinstance(self.replay_buffer_class, str):
            self.replay_buffer_class = get_buffer_class(self.replay_buffer_class)
        elif self.replay_buffer_class is None:
            self.replay_buffer_class = PrioritizedReplayBuffer
        overridden = vars(self).pop("_overridden_by_load", None)
        if overridden is not None and not hasattr(self, "_sb3_per_format"):
            migration.take_over_stock_settings(self, overridden)

    def _uses_our_buffer(self) -> bool:
        return issubclass(cast(type, self.replay_buffer_class), SumTreeReplayBuffer)

    def _new_buffer(self) -> SumTreeReplayBuffer:
        cls = cast(type[SumTreeReplayBuffer], self.replay_buffer_class)
        spaces, keywords = (self.observation_space, self.action_space), self._buffer_keywords()
        return cls(
            self.buffer_size,
            *spaces,
            device=self.device,
            n_envs=self.n_envs,
            optimize_memory_usage=self.optimize_memory_usage,
            **keywords,
        )

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. A hindsight buffer gets the new env too."""
        super().set_env(env, force_reset)
        handover.give_env(self, self.replay_buffer)

    def _buffer_keywords(self) -> dict[str, Any]:
        keywords = {**self.replay_buffer_kwargs, **handover.return_settings(self)}
        if self._stack_depth > 1:
            keywords.setdefault("frame_stack", self._stack_depth)
        if hasattr(self, "_sb3_per_format") and isinstance(keywords.get("streams"), dict):
            # A model is often loaded with one env, just to play.
            keywords["streams"] = {
                name: {**settings, "envs": [env for env in settings["envs"] if env < self.n_envs]}
                if settings and settings.get("envs") is not None
                else settings
                for name, settings in keywords["streams"].items()
            }
        return keywords

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        buffer = self.replay_buffer
        if isinstance(buffer, SumTreeReplayBuffer):
            handover.hand_over(self, buffer, self._buffer_keywords())
        result = super()._setup_learn(*args, **kwargs)
        if isinstance(buffer, SumTreeReplayBuffer):
            handover.start_learning(self, buffer)
        return result

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can pass the end of the run, where a falling learning rate would turn negative.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def dump_logs(self) -> None:
        """Write SB3's log, with the buffer's ``stats()`` under ``replay/``."""
        if isinstance(self.replay_buffer, SumTreeReplayBuffer):
            logs.log_stats(self.logger, self.replay_buffer)
        super().dump_logs()
