"""An env that is no more than its spaces."""

from __future__ import annotations

import contextlib
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

_NO_SIMULATOR = (
    "a PlaceholderEnv has only spaces, and cannot take a step. Train on the buffer's data with "
    "sb3_per.learn_offline(model, ...), or give the model a real env with model.set_env(env)"
)


class PlaceholderEnv(gym.Env):
    """Stands in for an env that has no simulator, so that a model can be built and trained on a log.

    It takes wrappers like any env, but ``learn()`` refuses it. Train with ``learn_offline``.

    ```python
    import numpy as np
    from gymnasium import spaces

    from sb3_per import PlaceholderEnv, PrioritizedDQN, learn_offline

    env = PlaceholderEnv(spaces.Box(0, 1, (3,)), spaces.Discrete(2))
    log = {  # yours goes here, with one row for each step
        "observations": np.random.rand(500, 3),
        "actions": np.random.randint(2, size=500),
        "rewards": np.random.rand(500),
        "terminals": np.arange(500) % 50 == 49,
    }
    model = PrioritizedDQN("MlpPolicy", env, conservative_weight=1.0)
    model.replay_buffer.add_from(log)
    learn_offline(model, 1_000)
    ```

    :param observation_space: the space of the real env's observations
    :param action_space: the space of the real env's actions
    """

    is_sb3_per_placeholder = True  # a VecEnv can ask for this through any wrapper, and across processes

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space = _checked_space("observation_space", observation_space)
        self.action_space = _checked_space("action_space", action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Return a valid observation, which is always the same."""
        super().reset(seed=seed)
        return _fixed_value(self.observation_space), {}

    def step(self, action: object) -> NoReturn:
        """Raise ``RuntimeError``, since there is nothing to simulate."""
        raise RuntimeError(_NO_SIMULATOR)


def check_can_step(env: VecEnv | None) -> None:
    """Raise if the env is a placeholder. Call this before a reset, which would change ``VecNormalize``'s statistics."""
    if env is None:
        return
    is_placeholder = False
    with contextlib.suppress(AttributeError, NotImplementedError):  # a third-party VecEnv need not answer
        is_placeholder = env.has_attr("is_sb3_per_placeholder") is True
    if is_placeholder:
        raise RuntimeError(_NO_SIMULATOR)


def _checked_space(name: str, space: object) -> spaces.Space:
    if not isinstance(space, spaces.Space):
        raise TypeError(f"{name} must be a Gymnasium space, such as a Box or a Discrete, got {space!r}")
    return space


def _fixed_value(space: spaces.Space) -> object:
    """Return a member of a space, without drawing a random number."""
    if isinstance(space, spaces.Dict):
        return {key: _fixed_value(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_fixed_value(part) for part in space)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return space.start.copy()
    zeros = np.zeros(space.shape or (), space.dtype)
    if isinstance(space, spaces.Box):
        return zeros.clip(space.low, space.high)
    return zeros
