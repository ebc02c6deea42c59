"""Tasks such as a newcomer writes."""

from typing import Any

import gymnasium as gym
import numpy as np

_MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


class Grid(gym.Env):
    """Walk from one corner of a 6x6 grid to the other, in at most 50 steps. The shortest way earns 0.91."""

    observation_space = gym.spaces.Box(0, 5, (2,))
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.place = np.zeros(2, int)
        self.time = 0
        return self.place.astype(np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.place = (self.place + _MOVES[action]).clip(0, 5)
        self.time += 1
        has_arrived = bool((self.place == 5).all())
        reward = 1.0 if has_arrived else -0.01
        return self.place.astype(np.float32), reward, has_arrived, self.time == 50, {}


def in_other_units(env: gym.Env, scale: float = 1, offset: float = 0, reward_scale: float = 1) -> gym.Env:
    """Give the same task, with observations and rewards of another size."""
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    env = gym.wrappers.TransformObservation(env, lambda obs: np.float32(scale * obs + offset), space)
    return gym.wrappers.TransformReward(env, lambda reward: reward_scale * reward)
