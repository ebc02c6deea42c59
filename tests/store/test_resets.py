"""A loop over Gymnasium's vector envs cannot store their resets as steps."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import make

pytestmark = pytest.mark.skipif(not hasattr(gym.vector, "AutoresetMode"), reason="an older Gymnasium has one mode")


class Drifting(gym.Env):
    """A random walk in episodes of ten steps. Its resets lead to `start`, or else leave it where it is."""

    observation_space = spaces.Dict(place=spaces.Box(-np.inf, np.inf, (3,)), side=spaces.Discrete(2))
    action_space = spaces.Discrete(2)

    def __init__(self, reward, start=None):
        self.reward = reward
        self.start = start
        self.place = np.zeros(3, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        if self.start is not None:
            self.place = np.full(3, self.start, np.float32)
        return {"place": self.place, "side": 0}, {}

    def step(self, action):
        self.steps += 1
        self.place = self.place + self.np_random.random(3, np.float32)
        return {"place": self.place, "side": 0}, self.reward, False, self.steps == 10, {}


def grid():
    """Its few states are floats, and most rewards are 0."""
    env = gym.wrappers.FlattenObservation(gym.make("FrozenLake-v1", max_episode_steps=3))
    return gym.wrappers.DtypeObservation(env, np.float32)


def setup(make_env, mode="NextStep"):
    envs = gym.vector.SyncVectorEnv([make_env] * 3, autoreset_mode=gym.vector.AutoresetMode(mode))
    return envs, make(999, 3, envs.single_observation_space, actions=envs.single_action_space)


def collect(envs, buffer, masks=False, joins_flags=False, seed=0):
    envs.action_space.seed(seed)
    obs, _ = envs.reset(seed=seed)
    ended = np.zeros(3, bool)
    for _ in range(250):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, infos = envs.step(action)
        if joins_flags:
            buffer.add(obs, next_obs, action, reward, terminated | truncated, infos)
        else:
            buffer.add(obs, next_obs, action, reward, terminated, truncated=truncated, mask=~ended if masks else None)
        obs = next_obs
        ended = terminated | truncated
        if ended.any() and envs.autoreset_mode is gym.vector.AutoresetMode.DISABLED:
            obs, _ = envs.reset(options={"reset_mask": ended})


@pytest.mark.parametrize("joins_flags", [False, True])
@pytest.mark.parametrize(
    "make_env", [lambda: gym.make("CartPole-v1"), lambda: gym.make("Pendulum-v1"), lambda: Drifting(0.0, start=0)]
)
def test_the_first_reset_is_refused_and_the_remedy_works(make_env, joins_flags):
    envs, buffer = setup(make_env)
    with pytest.raises(ValueError, match=r"is a reset.*mask=~"):
        collect(envs, buffer, joins_flags=joins_flags)
    assert len(list(buffer.episodes())) == 3
    collect(envs, buffer, masks=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("make_env", [lambda: Drifting(0.0), lambda: Drifting(1.0), grid])
def test_an_env_that_starts_where_it_ended_is_not_refused(make_env, seed):
    envs, buffer = setup(make_env, "Disabled")
    collect(envs, buffer, seed=seed)
    assert buffer.n_transitions == 750
