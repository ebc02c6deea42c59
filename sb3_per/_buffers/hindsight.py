"""Hindsight replay, in the place of SB3's ``HerReplayBuffer``."""

from __future__ import annotations

import contextlib
from typing import Any, Literal, cast

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer
from typing_extensions import Unpack

from sb3_per._buffers.batches import ReplaySamples, as_transitions, reward_normalizer
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._core import Transitions
from sb3_per._store.goals import FUNCTIONS, LOST, GoalFunction, Goals
from sb3_per._store.hindsight import read_relabelled
from sb3_per._store.options import Keywords
from sb3_per._store.reading import Arrays, Normalize
from sb3_per._util import checks

_SB3S_STEPS = ("_get_real_samples", "_get_virtual_samples", "_sample_goals", "_compute_episode_length")


def _goals_of(buffer: SumTreeReplayBuffer) -> Goals:
    return cast(Goals, store_of(buffer).blueprint.goals)


def _setting(name: str, doc: str, shown: Any = lambda value: None if value is LOST else value) -> Any:
    return property(
        lambda buffer: shown(getattr(_goals_of(buffer), name)),
        lambda buffer, value: store_of(buffer).assign(name, value),
        doc=doc,
    )


class HindsightReplayBuffer(SumTreeReplayBuffer, HerReplayBuffer):  # type: ignore[misc]
    """Hindsight experience replay. It takes ``HerReplayBuffer``'s arguments, then those of ``SumTreeReplayBuffer``.

    A batch's ``extras["is_relabelled"]`` marks the rows that got a new goal.

    :param env: computes rewards, unless ``compute_reward`` does; a ``VecEnv`` or a plain env. SB3 passes its own.
    :param n_sampled_goal: relabelled rows for each that keeps its goal; may be infinite
    :param goal_selection_strategy: the goal is what a step of the row's episode achieved: any from its own to the
        last (``"future"``), the last (``"final"``), or any (``"episode"``)
    :param copy_info_dict: whether to keep each step's info, for the two functions
    :param compute_reward: ``(achieved, desired, infos) -> (B,)``, on raw batches
    :param compute_terminated: a function of the same arguments that says where the goal is reached; ``"success"``
        for where the reward equals that of standing on the goal; or ``None`` for ``"success"`` once the stored
        episodes show that the env ends at its goal, and else the stored ``dones``
    """

    env: Any = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv | gym.Env | None = None,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: float = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        compute_reward: GoalFunction | None = None,
        compute_terminated: GoalFunction | Literal["success"] | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        for name in _SB3S_STEPS:
            if getattr(type(self), name, None) is not getattr(HerReplayBuffer, name, None):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, which this buffer never calls: pass compute_reward or "
                    "compute_terminated, or override sample() and return super().sample(...)._replace(...)"
                )
        goals = self._first_goals = Goals(checks.flag("copy_info_dict", copy_info_dict))
        goals.assign("n_sampled_goal", n_sampled_goal)
        goals.assign("goal_selection_strategy", goal_selection_strategy)
        goals.assign("compute_reward", compute_reward)
        goals.assign("compute_terminated", compute_terminated)
        _check_is_env(env)
        stock_settings = device, n_envs, optimize_memory_usage, handle_timeout_termination
        super().__init__(buffer_size, observation_space, action_space, *stock_settings, **options)
        self.set_env(env)

    def _goals(self) -> Goals:
        return vars(self).pop("_first_goals")

    n_sampled_goal: Any = _setting("n_sampled_goal", "Assign at any time.")
    her_ratio: Any = _setting("her_ratio", "The share of rows that are relabelled. Assign at any time.")
    goal_selection_strategy: Any = _setting(
        "goal_selection_strategy", "Assign at any time.", lambda name: GoalSelectionStrategy[name.upper()]
    )
    compute_reward: Any = _setting("compute_reward", "Assign at any time. ``None`` asks the env.")
    compute_terminated: Any = _setting("compute_terminated", "Assign at any time.")

    @property
    def copy_info_dict(self) -> bool:  # type: ignore[override]
        """Whether each step's info is kept."""
        return _goals_of(self).copy_info_dict

    def set_env(self, env: VecEnv | gym.Env | None) -> None:
        """Give it the env that computes rewards. This may be called again."""
        _check_is_env(env)
        if env is not None and _goals_of(self).compute_reward is None:
            _check_computes_rewards(env)
        self.env = env

    def truncate_last_trajectory(self) -> None:
        """SB3's name for ``end_episodes``."""
        self.end_episodes()

    def _sample(
        self, batch_size: int, env: VecNormalize | None, stream: str | None, uniform: bool, newest: int | None
    ) -> ReplaySamples:
        """Some of the rows get a new goal and its reward."""
        if self._has_own_reader:
            return super()._sample(batch_size, env, stream, uniform, newest)
        normalize = reward_normalizer(env)
        with self._store.drawing(batch_size, stream, uniform, newest) as drawn:
            arrays = self._read(drawn, normalize)
        return self._on_device(as_transitions, arrays, env)

    def _read(self, drawn: Transitions, normalize: Normalize) -> Arrays:
        goals = _goals_of(self)
        if goals.compute_reward is LOST or goals.compute_terminated is LOST:
            name = next(name for name in FUNCTIONS if getattr(goals, name) is LOST)
            raise ValueError(
                f"this buffer was saved with a function as {name}, for which set_env cannot stand in. Assign "
                f"buffer.{name}, pass it to load(), or train a model that has it in replay_buffer_kwargs"
            )
        if goals.compute_reward is None and self.env is None:
            raise ValueError(
                "this buffer cannot compute rewards: call set_env(env), assign buffer.compute_reward, pass either to "
                "load(), or train a model with it, which gives it its env"
            )
        return read_relabelled(self._store, drawn, goals.compute_reward or self._ask_env, normalize)

    def _ask_env(self, achieved: np.ndarray, desired: np.ndarray, infos: Any) -> Any:
        if isinstance(self.env, VecEnv):
            return self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0]
        return self.env.get_wrapper_attr("compute_reward")(achieved, desired, infos)

    def __deepcopy__(self, memo: dict[int, Any]) -> HindsightReplayBuffer:
        twin = cast(HindsightReplayBuffer, super().__deepcopy__(memo))
        twin.env = self.env
        vars(_goals_of(twin)).update(vars(_goals_of(self)))
        return twin


def _check_is_env(env: Any) -> None:
    if not (env is None or isinstance(env, (VecEnv, gym.Env))):
        hint = ": pass the device as device=" if isinstance(env, (str, th.device)) else ""
        raise TypeError(
            f"env, the fourth argument as in HerReplayBuffer, must be a VecEnv or an env, got {env!r}{hint}"
        )


def _check_computes_rewards(env: VecEnv | gym.Env) -> None:
    with contextlib.suppress(NotImplementedError):  # a third-party VecEnv need not answer
        if not (env.has_attr if isinstance(env, VecEnv) else env.has_wrapper_attr)("compute_reward"):
            raise ValueError(
                "the env has no method compute_reward(achieved, desired, infos): add one, or pass such a function as "
                "compute_reward in replay_buffer_kwargs"
            )
