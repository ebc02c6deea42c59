"""Hindsight replay, in the place of SB3's ``HerReplayBuffer``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, cast

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer
from typing_extensions import Unpack

from sb3_per._buffers.batches import ReplaySamples, as_transitions, reward_normalizer
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._buffers.introspection import documents_parameters_of
from sb3_per._core import Transitions
from sb3_per._store.goals import FUNCTIONS, LOST, GoalFunction, Goals
from sb3_per._store.hindsight import read_relabelled
from sb3_per._store.options import Keywords
from sb3_per._store.reading import Arrays, Normalize
from sb3_per._util import checks

_UNUSED_METHODS_OF_SB3 = ("_get_real_samples", "_get_virtual_samples", "_sample_goals", "_compute_episode_length")


def _goals_of(buffer: SumTreeReplayBuffer) -> Goals:
    return cast(Goals, store_of(buffer).blueprint.goals)


def _none_if_lost(value: object) -> object:
    return None if value is LOST else value


def _as_sb3s_strategy(name: str) -> GoalSelectionStrategy:
    return GoalSelectionStrategy[name.upper()]


def _setting(name: str, doc: str, shown_as: Callable[[Any], object] = _none_if_lost) -> Any:
    """Return a property for one of the store's settings of hindsight."""

    def read(buffer: SumTreeReplayBuffer) -> object:
        return shown_as(getattr(_goals_of(buffer), name))

    def assign(buffer: SumTreeReplayBuffer, value: object) -> None:
        store_of(buffer).assign(name, value)

    return property(read, assign, doc=f"{doc} Assign at any time.")


@documents_parameters_of(SumTreeReplayBuffer)
class HindsightReplayBuffer(SumTreeReplayBuffer, HerReplayBuffer):  # type: ignore[misc]
    """Replays steps with goals that their episodes achieved (Andrychowicz et al. 2017, "Hindsight Experience Replay").

    This class takes the arguments of SB3's ``HerReplayBuffer``, and all the options of ``SumTreeReplayBuffer``.
    A batch's ``extras["is_relabelled"]`` marks the rows that got a new goal.

    ```python
    from stable_baselines3 import DQN
    from stable_baselines3.common.envs import BitFlippingEnv

    from sb3_per import HindsightReplayBuffer

    model = DQN(
        "MultiInputPolicy",
        BitFlippingEnv(n_bits=8),
        replay_buffer_class=HindsightReplayBuffer,
        replay_buffer_kwargs={"goal_selection_strategy": "final", "prioritization": "proportional"},
    )
    model.learn(200)
    ```

    Only ``sample`` relabels. ``get``, ``sample_sequences`` and reward balance use the stored data, and a row's error
    sets the priority of its stored transition, whatever goal the row had. ``VecNormalize`` applies after relabelling.

    Where the env ends at its goal, a relabelled step is terminal if it reaches its new goal, or if it was terminal
    without reaching its old one, as in a crash. A step that ended only by reaching the old goal counts as truncated.
    An n-step window stops at its first terminal step.

    :param env: computes rewards, unless ``compute_reward`` does; a ``VecEnv`` or a plain env. SB3 passes its own.
    :param n_sampled_goal: relabelled rows for each that keeps its goal; may be infinite
    :param goal_selection_strategy: the goal is what a step of the row's episode achieved: any from its own to the
        last (``"future"``), the last (``"final"``), or any (``"episode"``)
    :param copy_info_dict: whether to keep each step's info, for the two functions. The steps of ``add_rollout`` have
        empty infos. Of an info's values, ``load`` gives back only numbers, strings, bytes, arrays and containers of
        those, whereas checkpoints and pickles keep all that can be pickled.
    :param compute_reward: ``(achieved, desired, infos) -> (B,)``, on raw batches
    :param compute_terminated: a function of the same arguments that says where the goal is reached; ``"success"``
        for where the reward equals that of standing on the goal; or ``None`` for ``"success"`` once the stored
        episodes show that the env ends at its goal, and else the stored ``dones``. They show that once a step has
        terminated at its own goal, for as long as no step has gone on from there. The finding is saved with the buffer.
        A function that returns zeros always keeps the stored ``dones``, as SB3 does.
    """

    env: VecEnv | gym.Env | None = None  # type: ignore[assignment]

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
        goal_selection_strategy: GoalSelectionStrategy | Literal["future", "final", "episode"] = "future",
        copy_info_dict: bool = False,
        *,
        compute_reward: GoalFunction | None = None,
        compute_terminated: GoalFunction | Literal["success"] | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        for name in _UNUSED_METHODS_OF_SB3:
            if getattr(type(self), name, None) is not getattr(HerReplayBuffer, name, None):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, which this buffer never calls: pass compute_reward or "
                    "compute_terminated, or override sample() and return super().sample(...)._replace(...)"
                )
        goals = Goals(checks.flag("copy_info_dict", copy_info_dict))
        goals.assign("n_sampled_goal", n_sampled_goal)
        goals.assign("goal_selection_strategy", goal_selection_strategy)
        goals.assign("compute_reward", compute_reward)
        goals.assign("compute_terminated", compute_terminated)
        _check_is_env(env)
        self._first_goals = goals
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            **options,
        )
        self.set_env(env)

    def _goals(self) -> Goals:
        """Hand the constructor's settings to the store, which alone holds them from then on."""
        return vars(self).pop("_first_goals")

    n_sampled_goal: Any = _setting("n_sampled_goal", "How many rows are relabelled for each that keeps its goal.")
    her_ratio: Any = _setting("her_ratio", "The share of rows that are relabelled.")
    goal_selection_strategy: Any = _setting("goal_selection_strategy", "Where new goals come from.", _as_sb3s_strategy)
    compute_reward: Any = _setting("compute_reward", "The function that computes rewards, or ``None`` to ask the env.")
    compute_terminated: Any = _setting("compute_terminated", "The rule that says where a new goal ends the episode.")

    @property
    def copy_info_dict(self) -> bool:  # type: ignore[override]
        """Whether each step's info is kept."""
        return _goals_of(self).copy_info_dict

    def set_env(self, env: VecEnv | gym.Env | None) -> None:
        """Give the buffer the env that computes rewards. This may be called again."""
        _check_is_env(env)
        if env is not None and _goals_of(self).compute_reward is None:
            _check_computes_rewards(env)
        self.env = env

    def truncate_last_trajectory(self) -> None:
        """Count every open episode as truncated here. This is SB3's name for ``end_episodes``."""
        self.end_episodes()

    def _sample(
        self, batch_size: int, env: VecNormalize | None, stream: str | None, uniform: bool, newest: int | None
    ) -> ReplaySamples:
        """Draw a batch in which some of the rows get a new goal and its reward."""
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

    def _ask_env(self, achieved: np.ndarray, desired: np.ndarray, infos: object) -> ArrayLike:
        assert self.env is not None
        if isinstance(self.env, VecEnv):
            return self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0]
        return self.env.get_wrapper_attr("compute_reward")(achieved, desired, infos)

    def __deepcopy__(self, memo: dict[int, object]) -> HindsightReplayBuffer:
        """Return a copy that shares this buffer's env and functions."""
        twin = cast(HindsightReplayBuffer, super().__deepcopy__(memo))
        twin.env = self.env
        vars(_goals_of(twin)).update(vars(_goals_of(self)))
        return twin


def _check_is_env(env: object) -> None:
    if not (env is None or isinstance(env, (VecEnv, gym.Env))):
        hint = ": pass the device as device=" if isinstance(env, (str, th.device)) else ""
        raise TypeError(
            f"env, the fourth argument as in HerReplayBuffer, must be a VecEnv or an env, got {env!r}{hint}"
        )


def _check_computes_rewards(env: VecEnv | gym.Env) -> None:
    has_attribute = env.has_attr if isinstance(env, VecEnv) else env.has_wrapper_attr
    try:
        computes_rewards = has_attribute("compute_reward")
    except NotImplementedError:  # a third-party VecEnv need not answer
        return
    if not computes_rewards:
        raise ValueError(
            "the env has no method compute_reward(achieved, desired, infos): add one, or pass such a function as "
            "compute_reward in replay_buffer_kwargs"
        )
