"""An env that fails when it is given a forbidden action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker

N_ACTIONS = 4


def mask_of(state):
    return (int(state) >> np.arange(N_ACTIONS) & 1).astype(np.int8)


class Strict(gym.Env):
    """Its state's bits are its mask. An episode's last state may allow nothing."""

    observation_space, action_space = spaces.Box(0, 15, (1,)), spaces.Discrete(N_ACTIONS)

    def __init__(self, has_info=True):
        self.has_info = has_info

    def move(self, least):
        self.state = self.np_random.integers(least, 16)
        return np.float32([self.state]), {"action_mask": mask_of(self.state)} if self.has_info else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.move(1)

    def step(self, action):
        assert mask_of(self.state)[action], "a forbidden action"
        ending = self.np_random.random()
        obs, info = self.move(int(0.1 <= ending <= 0.8))
        return obs, float(action), ending < 0.1, ending > 0.8, info


def strict(source):
    env = Strict(source == "info")
    if source == "method":
        return ActionMasker(env, lambda env: mask_of(env.state))
    if source == "observation":
        space = spaces.Dict(state=env.observation_space, action_mask=spaces.Box(0, 1, (N_ACTIONS,)))
        return gym.wrappers.TransformObservation(
            env, lambda obs: {"state": obs, "action_mask": np.float32(mask_of(obs[0]))}, space
        )
    return env
