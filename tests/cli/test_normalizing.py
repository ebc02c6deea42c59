"""``normalize`` goes with ``frame_stack``, and with images, wherever the command builds an env."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_per._cli.zoo.manager import Manager

QUICK = ["--seed", 0, "--verbose", 0, "--device", "cpu", "--eval-freq", 8, "--eval-episodes", 1, "-n", 16]
SETTINGS = ["normalize:True", "frame_stack:4", "learning_starts:8", "buffer_size:99", "batch_size:4", "train_freq:4"]
VECTOR, IMAGE = spaces.Box(0, 200, (2,)), spaces.Box(0, 255, (36, 36, 3), np.uint8)
KINDS = {"MlpPolicy": VECTOR, "CnnPolicy": IMAGE, "MultiInputPolicy": spaces.Dict(camera=IMAGE, speed=VECTOR)}


class Counting(gym.Env):
    """Every number that it shows is 100 plus the step."""

    action_space = spaces.Discrete(2)

    def __init__(self, policy):
        self.observation_space = KINDS[policy]

    def observe(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.observe(part) for key, part in space.items()}
        return np.full(space.shape, 100 + self.t, space.dtype)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(self.observation_space), {}

    def step(self, action):
        self.t += 1
        return self.observe(self.observation_space), 1.0, self.t == 6, False, {}


@pytest.fixture
def started(monkeypatch):
    seen, learn = [], Manager.learn
    monkeypatch.setattr(Manager, "learn", lambda self, model: seen.append(model) or learn(self, model))
    monkeypatch.setitem(gym.registry, "Counting-v0", gym.envs.registration.EnvSpec("Counting-v0", Counting))
    return seen


def parts(obs):
    return list(obs.values()) if isinstance(obs, dict) else [obs]


@pytest.mark.parametrize(("algo", "policy"), [*(("per-dqn", policy) for policy in KINDS), ("dqn", "MlpPolicy")])
def test_raw_stacks_are_stored_and_normalised_ones_are_played(run, started, monkeypatch, algo, policy):
    if algo == "dqn":
        pytest.importorskip("rl_zoo3", "2.9", "older ones have no settings for an env that they do not know")
    flags = ("--algo", algo, "--env", "Counting-v0", "--env-kwargs", f"policy:'{policy}'", *QUICK)
    flags += ("--hyperparams", *SETTINGS, f"policy:'{policy}'")
    run("train", "--run-dir", "run", *flags)
    run("train", "--run-dir", "run", "-n", 24)
    run("train", "-i", "run", *flags, "-n", 32)
    model = started[-1]
    assert isinstance(model.env, VecNormalize)
    assert model.replay_buffer.n_transitions == 32
    for stack in parts(model.replay_buffer.get([2]).observations):
        assert stack.unique().tolist() == [0, 100, 101, 102]
        assert (str(stack.dtype), stack.shape[1]) in (("torch.uint8", 12), ("torch.float32", 8))

    seen, convert = [], BasePolicy.obs_to_tensor
    monkeypatch.setattr(BasePolicy, "obs_to_tensor", lambda self, obs: seen.append(obs) or convert(self, obs))
    run("enjoy", "--run-dir", "run", "--no-render", "-n", 1)
    normalizer = started[1].env
    normalizer.training = False
    for played, expected in zip(parts(seen[0]), parts(normalizer.reset()), strict=True):
        np.testing.assert_array_equal(played, expected)
        assert played.max() == 100 if played.ndim == 4 else played.max() < 10


def test_images_are_normalised_for_a_policy_that_does_not_scale_them(run, started):
    flags = ("--env", "Counting-v0", "--env-kwargs", "policy:'CnnPolicy'", *QUICK, "--hyperparams", *SETTINGS)
    run("train", "--run-dir", "run", *flags, "policy:'CnnPolicy'", "policy_kwargs:dict(normalize_images=False)")
    assert started[-1].env.obs_rms.mean.shape == (12, 36, 36)
    run("enjoy", "--run-dir", "run", "--no-render", "-n", 1)


def test_an_on_policy_algorithm_keeps_the_zoos_order(run, started):
    run("train", "--algo", "a2c", *QUICK, "--hyperparams", *SETTINGS[:2])
    assert isinstance(started[-1].env, VecFrameStack)


@pytest.mark.slow
def test_actors(run, started):
    run("train", "--actors", 1, *QUICK, "--hyperparams", *SETTINGS)
    assert (started[-1].env.obs_rms.mean.shape, started[-1].replay_buffer.n_transitions) == ((16,), 16)
