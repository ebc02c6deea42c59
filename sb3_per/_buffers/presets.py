"""Buffers that differ only in their defaults. Each takes every option."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.introspection import documents_parameters_of
from sb3_per._store.options import Keywords, Options


@documents_parameters_of(SumTreeReplayBuffer)
class PrioritizedReplayBuffer(SumTreeReplayBuffer):
    """Replays a transition more often if its TD error was large (Schaul et al. 2016, "Prioritized Experience Replay").

    This is ``SumTreeReplayBuffer`` with ``prioritization="proportional"``, and it takes all of the same options.

    ```python
    from stable_baselines3 import DQN

    from sb3_per import PrioritizedReplayBuffer

    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=PrioritizedReplayBuffer)
    model.learn(200)
    ```
    """

    _defaults: ClassVar[Keywords] = {"prioritization": "proportional"}


@documents_parameters_of(SumTreeReplayBuffer)
class MultiStepReplayBuffer(SumTreeReplayBuffer):
    """Sums the rewards of several steps into an n-step return, so that they spread faster.

    This is ``SumTreeReplayBuffer`` with ``n_steps=3``, and it takes all of the same options. It does not turn
    priorities on.

    ```python
    from stable_baselines3 import DQN

    from sb3_per import MultiStepReplayBuffer

    model = DQN("MlpPolicy", "CartPole-v1", n_steps=5, replay_buffer_class=MultiStepReplayBuffer)
    model.learn(200)
    ```
    """

    _defaults: ClassVar[Keywords] = {"n_steps": 3}


@documents_parameters_of(SumTreeReplayBuffer)
class FrameStackReplayBuffer(SumTreeReplayBuffer):
    """Stores each frame of stacked observations once.

    This is ``SumTreeReplayBuffer`` with ``frame_stack=4``, and it takes all of the same options.

    ```python
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    from sb3_per import FrameStackReplayBuffer

    env = VecFrameStack(make_vec_env("CartPole-v1"), n_stack=4)
    model = DQN("MlpPolicy", env, replay_buffer_class=FrameStackReplayBuffer)
    model.learn(200)
    ```
    """

    _defaults: ClassVar[Keywords] = {"frame_stack": 4}


@documents_parameters_of(SumTreeReplayBuffer)
class RewardBalancedReplayBuffer(SumTreeReplayBuffer):
    """Draws a fixed share of each batch from the steps that have a reward, however rare those are.

    This is ``SumTreeReplayBuffer`` with ``rewarded_share=0.5``, and it takes all of the same options.

    ```python
    from stable_baselines3 import DQN

    from sb3_per import RewardBalancedReplayBuffer

    model = DQN(
        "MlpPolicy",
        "FrozenLake-v1",
        replay_buffer_class=RewardBalancedReplayBuffer,
        replay_buffer_kwargs={"rewarded_share": 0.25},
    )
    model.learn(200)
    ```
    """

    _defaults: ClassVar[Keywords] = {"rewarded_share": 0.5}


@documents_parameters_of(SumTreeReplayBuffer)
class MultiStreamReplayBuffer(SumTreeReplayBuffer):
    """Keeps the steps of each env in a stream of their own, so that no env evicts those of another.

    This class also turns priorities on: it is ``SumTreeReplayBuffer`` with ``prioritization="proportional"``, and it
    takes all of the same options. Unless ``streams`` is given, they are ``env0``, ``env1``, and so on.

    ```python
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env

    from sb3_per import MultiStreamReplayBuffer

    model = DQN("MlpPolicy", make_vec_env("CartPole-v1", n_envs=2), replay_buffer_class=MultiStreamReplayBuffer)
    model.learn(200)
    ```
    """

    _defaults: ClassVar[Keywords] = {"prioritization": "proportional"}

    @classmethod
    def _parse(cls, keywords: Mapping[str, object], n_envs: int) -> Options:
        if keywords.get("streams") is None:
            one_for_each_env = {f"env{env}": {"envs": [env]} for env in range(n_envs)}
            keywords = {**keywords, "streams": one_for_each_env}
        return super()._parse(keywords, n_envs)
