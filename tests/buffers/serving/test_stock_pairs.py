"""Every pair of stock algorithm, buffer, wrapper and way to run, with each gradient step checked from outside."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch as th
from covering import as_parameters
from gymnasium import spaces
from helpers import Every, assert_same, everything
from models import all_bits, build
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_per

CHOICES = {
    "algorithm": ["DQN", "QRDQN", "SAC", "TD3", "DDPG", "TQC", "CrossQ"],
    "prioritization": ["proportional", "rank", "lap"],
    "observations": ["vector", "dict", "goals"],
    "streams": [None, "by env", "keeping"],
    "normalize": [False, True],
    "frame_stack": [1, 2],
    "n_steps": [1, 3],
    "way": ["learn", "actors", "offline first", "resumed", "resumed exactly"],
    "device": [False, True],
}
NEEDS = {
    ("prioritization", "lap"): {"algorithm": ["DQN", "SAC", "TD3", "DDPG", "CrossQ"]},
    ("algorithm", "CrossQ"): {"observations": ["vector"]},
    ("observations", "goals"): {"frame_stack": [1]},
    ("way", "resumed exactly"): {"device": [False]},
}
STREAMS = {
    None: None,
    "by env": {"first": {"envs": [0]}, "second": {"envs": [1]}},
    "keeping": {"agent": {}, "best": {"size": 500, "keep": "best"}},
}
TOTAL = 56
STOP = 38
GAMMA = 0.5
BATCH = 6


class Walk(gym.Env):
    """Episodes of five steps, each with a reward of 1. A shield plays the first action in the second step."""

    def __init__(self, case):
        vector = spaces.Box(-9, 9, (2,))
        keys = {"dict": ["observation"], "goals": ["observation", "achieved_goal", "desired_goal"]}
        self.keys = keys.get(case["observations"])
        self.observation_space = spaces.Dict(dict.fromkeys(self.keys, vector)) if self.keys else vector
        self.action_space = spaces.Discrete(3) if "DQN" in case["algorithm"] else spaces.Box(0, 4, (1,))

    def observe(self):
        vector = np.float32([self.np_random.random(), self.age])
        return dict.fromkeys(self.keys, vector) if self.keys else vector

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        return self.observe(), 1.0, False, self.age == 5, {"replay_action": 0} if self.age == 2 else {}

    def compute_reward(self, achieved, desired, infos):
        return np.ones(len(achieved))


def make_env(case, actor=None):
    wrapper = sb3_per.Resumable if case["way"] == "resumed exactly" else None
    env = make_vec_env(lambda: Walk(case), 2 if actor is None else 1, wrapper_class=wrapper)
    env = VecFrameStack(env, 2) if case["frame_stack"] > 1 else env
    return VecNormalize(env) if case["normalize"] and actor is None else env


def new_model(case, device):
    cls = getattr(stable_baselines3, case["algorithm"], None) or getattr(sb3_contrib, case["algorithm"])
    has_goals = case["observations"] == "goals"
    replay = {"prioritization": case["prioritization"], "streams": STREAMS[case["streams"]], "epsilon": 0.01, "beta": 1}
    settings = {"gamma": GAMMA, "n_steps": case["n_steps"], "batch_size": BATCH, "train_freq": 2, "device": device}
    buffer_class = sb3_per.HindsightReplayBuffer if has_goals else sb3_per.SumTreeReplayBuffer
    network = {"net_arch": [4]}
    return build(
        make_env(case), cls, replay=replay, replay_buffer_class=buffer_class, policy_kwargs=network, **settings
    )


class Witness:
    """It computes each loss again from plain copies of its arguments, and checks the gradient and the priorities."""

    def __init__(self, case, monkeypatch):
        self.case = case
        self.pairs = []
        self.n_checked = 0
        self.least_weight = 1
        if case["algorithm"] in ("QRDQN", "TQC"):
            owner = getattr(sb3_contrib, case["algorithm"]).train.__globals__
            name = "quantile_huber_loss"
        else:
            owner = getattr(stable_baselines3, case["algorithm"], sb3_contrib.CrossQ).train.__globals__
            name = "F"
        self.stock = owner[name]
        monkeypatch.setitem(owner, name, self if name == "F" else functools.partial(self.loss, self.stock))

    def __getattr__(self, name):
        return functools.partial(self.loss, getattr(self.stock, name))

    def watch(self, model):
        self.buffer = model.replay_buffer
        critic = model.critic if hasattr(model, "critic") else model.policy
        critic.optimizer.register_step_pre_hook(self.check)
        return model

    def loss(self, function, values, target, **options):
        values = values.clone()
        values.retain_grad()
        plain = th.tensor(target.cpu().tolist())
        self.pairs.append((functools.partial(function, **options), values, plain))
        return function(values, target, **options)

    def check(self, *_):
        batch = self.buffer._link.last_batch
        errors = []
        is_lap = self.case["prioritization"] == "lap"
        for function, values, target in self.pairs:
            own = values.detach().cpu().requires_grad_()
            (th.nn.functional.huber_loss(own, target, delta=0.01) if is_lap else function(own, target)).backward()
            share = 0.5 if self.case["algorithm"] in ("SAC", "CrossQ") else 1  # of each critic's loss
            weights = batch.weights.cpu().reshape(-1, *[1] * (own.ndim - 1))
            th.testing.assert_close(values.grad.cpu(), share * own.grad * weights)
            errors.append((own.mean(-1) - target.mean(-1)).detach().reshape(BATCH, -1))
        sizes = th.cat(errors, dim=1).abs().amax(dim=1).tolist()
        by_index = dict(zip(batch.indices.tolist(), sizes, strict=True))  # the last of duplicates wins
        expected = [max(size, 0.01) if is_lap else size + 0.01 for size in by_index.values()]
        assert self.buffer.get_priorities(list(by_index)) == pytest.approx(expected, rel=1e-4, abs=1e-5)
        self.pairs.clear()
        self.n_checked += 1
        self.least_weight = min(self.least_weight, batch.weights.min().item())


def trained(case, folder, device, witness, stops):
    def learn(model, *callbacks):
        steps = TOTAL - model.num_timesteps
        if case["way"] != "actors":
            return model.learn(steps, list(callbacks), reset_num_timesteps=False)
        return sb3_per.learn_with_actors(model, functools.partial(make_env, case), steps, n_actors=2, chunk_steps=5)

    model = witness.watch(new_model(case, device))
    if case["way"] == "offline first":
        sb3_per.learn_offline(model.learn(20), 4)
    if stops:
        learn(model, sb3_per.AtomicCheckpointCallback(99, folder), Every(lambda step: step != STOP))
        model = witness.watch(sb3_per.load_checkpoint(folder, make_env(case), device))
    return learn(model)


@pytest.mark.parametrize("case", as_parameters(CHOICES, NEEDS))
def test_each_step_is_weighted_and_fed_back(case, tmp_path, monkeypatch, request, quick_actors):
    device = request.getfixturevalue("device") if case["device"] else "cpu"
    witness = Witness(case, monkeypatch)
    model = trained(case, tmp_path, device, witness, stops=case["way"].startswith("resumed"))
    assert witness.n_checked == model._n_updates > 5
    assert witness.least_weight < 1

    batch = everything(model.replay_buffer)
    obs = batch.observations["observation"] if isinstance(batch.observations, dict) else batch.observations
    ages = obs[:, -1].cpu()
    if case["n_steps"] > 1:
        assert set(batch.rewards[:, 0].tolist()) == {1, 1 + GAMMA, 1 + GAMMA + GAMMA**2}
        assert set(batch.rewards.cpu()[ages == 4, 0].tolist()) == {1}
    assert set(batch.actions.cpu()[ages == 1, 0].tolist()) == {0 if "DQN" in case["algorithm"] else -1}
    assert set(model.replay_buffer._store.depths) == {case["frame_stack"]}
    if case["way"] == "resumed exactly":
        assert_same(all_bits(model), all_bits(trained(case, tmp_path, device, witness, stops=False)))
