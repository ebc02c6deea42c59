"""Envs whose observations tell whose step they are, and checks of what a buffer holds of them."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from gymnasium import spaces

from sb3_per import PrioritizedDQN

LENGTH, GAMMA = 7, 0.5


class Tagged(gym.Env):
    """An observation is (actor, seed, episode, t), and step t's reward is t. Every other episode times out."""

    observation_space, action_space = spaces.Box(0, 2**33, (4,), np.float64), spaces.Discrete(3)

    def __init__(self, actor=0, folder=None, fault=None, at=12, actions=None):
        self.actor, self.folder, self.fault, self.at = actor, folder, fault, at
        self.seed = self.episode = self.steps = 0
        self.action_space = actions or self.action_space
        if folder is not None:
            Path(folder, f"pid-{os.getpid()}").touch()

    def observe(self):
        return np.float64([self.actor, self.seed, self.episode, self.t])

    def reset(self, *, seed=None, options=None):
        self.seed, self.episode, self.t = self.seed if seed is None else seed, self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.folder is not None:
            with Path(self.folder, f"steps-{self.actor}").open("a") as file:
                file.write(".")
        if self.fault is not None and self.steps == self.at:
            self.fault(self)
        ended = self.t == LENGTH
        return self.observe(), self.t - 1.0, ended and self.episode % 2 == 0, ended and self.episode % 2 == 1, {}

    def close(self):
        if self.folder is not None:
            Path(self.folder, f"closed-{self.actor}").touch()


class Levels(Tagged):
    """Its reward is its level."""

    level = 0

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.level), *rest

    def rise(self, by=1):
        self.level += by
        return self.level

    def refuse(self):
        raise KeyError("the env's own")


def with_a_simulator(env):
    """In a process of its own, which nothing tells to stop."""
    simulator = subprocess.Popen([sys.executable, "-I", "-S", "-c", "import time; time.sleep(600)"])
    Path(env.folder, f"pid-{simulator.pid}").touch()
    return env


def die(env):
    psutil.Process().kill()


def die_once(env):
    if not (mark := Path(env.folder, "died")).exists():
        mark.touch()
        die(env)


def hang(env):
    time.sleep(600)


def hang_with_the_gil(env):
    if sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(600_000)
    ctypes.PyDLL(None).sleep(600)


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)


def fail(env):
    raise KeyError("the env's own")


def model_of(cls=PrioritizedDQN, env=None, **settings):
    defaults = {"gamma": GAMMA, "learning_starts": 20, "batch_size": 4, "seed": 0, "device": "cpu"}
    defaults |= {"policy_kwargs": {"net_arch": [4]}, "replay_buffer_class": "prioritized"}
    if issubclass(cls, PrioritizedDQN):
        defaults |= {"n_steps": 3, "replay_buffer_kwargs": {"priority_cap": 1e3}}
    return cls("MlpPolicy", env or Tagged(), **defaults | settings)


def assert_exact(model):
    """No step twice, and each window as long as the stored steps of its episode allow. Returns the observations."""
    batch, n_steps = model.replay_buffer.get(model.replay_buffer.stored_indices()), model.replay_buffer.n_steps
    rows = list(map(tuple, batch.observations.tolist()))
    held = set(rows)
    assert len(held) == len(rows) == model.num_timesteps
    for (*episode, t), last, reward, done in zip(
        rows, batch.next_observations.tolist(), batch.rewards, batch.dones, strict=True
    ):
        steps = [t + k for k in range(n_steps) if (*episode, t + k) in held]
        assert (last, reward) == ([*episode, steps[-1] + 1], sum(GAMMA**k * step for k, step in enumerate(steps)))
        assert done == (last[3] == LENGTH and episode[2] % 2 == 0)
        assert t == 0 or (*episode, t - 1) in held
    return np.array(rows)


def living_actors(folder):
    processes = [int(path.name[4:]) for path in Path(folder).glob("pid-*")]
    assert processes
    for _ in range(100):
        alive = {one.pid for one in psutil.process_iter(["status"]) if one.info["status"] != psutil.STATUS_ZOMBIE}
        if not alive & set(processes):
            break
        time.sleep(0.1)
    return alive & set(processes)
