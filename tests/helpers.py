import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.stats import chisquare
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_per import SumTreeReplayBuffer

ROOT = Path(__file__).parents[1]
LINE = spaces.Box(-np.inf, np.inf, (1,), np.float32)
EXACT = {"prioritization": "proportional", "alpha": 1, "beta": 1, "epsilon": 0}

WINDOWS = sys.platform == "win32"
START_METHOD = "spawn" if WINDOWS else "fork"  # forking spares the imports
PROCESSES = multiprocessing.get_context(START_METHOD)
IN_PROCESSES = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": START_METHOD}}
KILLED = signal.SIGTERM if WINDOWS else -signal.SIGKILL  # the exit code after psutil's kill()

fork_only = pytest.mark.skipif(WINDOWS, reason="Windows has no fork")
rlimits_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process's resources")
FUSES = th.__version__ >= "2.4"  # whether torch has a fused Adam for the CPU
fused_only = pytest.mark.skipif(not FUSES, reason="Adam is not fused on the CPU")
EXPORTS = th.__version__ >= "2.7"  # whether torch's exporter takes the arguments that the manual gives it


def make(size=100, n_envs=1, space=LINE, cls=SumTreeReplayBuffer, actions=None, **options):
    return cls(size, space, actions or spaces.Discrete(4), "cpu", n_envs, **{"seed": 0, **options})


def add(buffer, t, reward=0.0, done=False, timeout=False, **more):
    """Step `t` of every env: it goes from observation t to t + 1, plus 1000 times the env's number."""
    n = buffer.n_envs
    obs = (t + 1000 * np.arange(n, dtype=np.float32))[:, None]
    infos = [{"TimeLimit.truncated": timeout}] * n
    buffer.add(obs, obs + 1, np.zeros(n, int), np.broadcast_to(reward, n), np.full(n, done or timeout), infos, **more)


def rollout(count, start=0, rewards=0.0):
    obs = np.arange(start, start + count, dtype=np.float32)[:, None]
    never = np.zeros(count, bool)
    return obs, obs + 1, np.zeros(count, int), np.broadcast_to(rewards, count), never, never.copy()


def with_priorities(priorities, size=None, **options):
    buffer = make(size or len(priorities), **{**EXACT, **options})
    buffer.add_rollout(*rollout(len(priorities)), errors=priorities)
    return buffer


def everything(buffer, stream=None):
    return buffer.get(buffer.stored_indices(stream))


def flat(tensor):
    return tensor.reshape(-1).tolist()


def frequencies(buffer, draws=60_000, **options):
    drawn = buffer.sample(draws, **options).indices
    return np.array([(drawn == index).sum() for index in buffer.stored_indices()]) / draws


def assert_drawn_with(buffer, chances, batch_size=1, batches=6_000):
    """A chi-square test. Batches of one are independent draws; larger ones are stratified, so closer still."""
    buffer.update_priorities([], [])
    drawn = np.concatenate([buffer.sample(batch_size).indices for _ in range(batches)])
    counts, chances = np.array([(drawn == index).sum() for index in buffer.stored_indices()]), np.array(chances)
    assert counts.sum() == len(drawn)
    assert not counts[chances == 0].any()
    assert chisquare(counts[chances > 0], chances[chances > 0] * len(drawn)).pvalue > 1e-3


def assert_same(first, second):
    """Batches, or any of their parts, bit for bit."""
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = tuple(first.values()), tuple(second[key] for key in first)
    if isinstance(first, tuple):
        for one, other in zip(first, second, strict=True):
            assert_same(one, other)
    elif first is None:
        assert second is None
    else:
        first, second = (x.numpy(force=True) if isinstance(x, th.Tensor) else np.asarray(x) for x in (first, second))
        assert (first.dtype, first.shape) == (second.dtype, second.shape)
        assert first.tobytes() == second.tobytes()


def atari(game="Pong", n_envs=1):
    import ale_py
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

    gym.register_envs(ale_py)
    return VecTransposeImage(VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", n_envs, seed=0), 4))


def stuck():
    """FrozenLake with a player who walks into the wall: observations repeat, so the bytes cannot show a reset."""
    env = gym.make("FrozenLake-v1", is_slippery=False)
    return gym.wrappers.TransformAction(env, lambda _: 0, env.action_space)


def play(env, buffers, steps):
    """Random play, handed to each buffer as SB3's algorithms do it."""
    rng, obs = np.random.default_rng(0), env.reset()
    for _ in range(steps):
        action = rng.integers(env.action_space.n, size=env.num_envs)
        new_obs, reward, done, infos = env.step(action)
        next_obs = {key: x.copy() for key, x in new_obs.items()} if isinstance(new_obs, dict) else np.copy(new_obs)
        for i in np.flatnonzero(done):
            last = infos[i]["terminal_observation"]
            for array, value in (
                [(next_obs[k], last[k]) for k in last] if isinstance(last, dict) else [(next_obs, last)]
            ):
                array[i] = value
        for buffer in buffers:
            buffer.add(obs, next_obs, action, reward, done, infos)
        obs = new_obs


class Noise(gym.Env):
    """Random observations and rewards, in short episodes that terminate or time out."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = (
            observation_space,
            spaces.Discrete(3) if action_space is None else action_space,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {"mask": np.ones(3, np.int8)}

    def step(self, action):
        ending = self.np_random.random()
        info = {"mask": self.np_random.integers(2, size=3, dtype=np.int8)}
        return self.observation_space.sample(), self.np_random.normal(), ending < 0.1, ending > 0.9, info


class Shielded(Noise):
    """It plays no action above 0.5, and its reward is the action that it played."""

    def __init__(self):
        super().__init__(spaces.Box(-1, 1, (3,)), spaces.Box(-2, 2, (1,)))

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        info = {"replay_action": np.array([0.5])} if action[0] > 0.5 else {}
        return obs, min(float(action[0]), 0.5), terminated, truncated, info


class Every(BaseCallback):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def _on_step(self):
        return self.action(self.num_timesteps) is not False


def python(source, *arguments, **popen):
    """Start a program that can import these helpers."""
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, "PYTHONPATH": path}, **popen)


def succeeds(process):
    output = process.communicate(timeout=100)[0]
    assert process.returncode == 0, output
    return output


def set_home(monkeypatch, folder):
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", str(folder))


def record_batches(buffer):
    """A list that gets every batch that the buffer gives from now on."""
    batches, sample = [], buffer.sample

    def recording(*args, **kwargs):
        batches.append(sample(*args, **kwargs))
        return batches[-1]

    buffer.sample = recording
    return batches


@contextlib.contextmanager
def signal_after(calls, step, number=signal.SIGINT, send=signal.raise_signal):
    """Sends a signal so many Python calls after ``step()`` first holds. Unlike a timer, that always hits one place."""

    def count(*_):
        nonlocal calls
        if (calls := calls - step()) < 0:
            sys.settrace(before)
            send(number)

    before = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(before)
