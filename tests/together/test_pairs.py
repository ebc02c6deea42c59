"""Every pair of the learner's options, wrappers and ways to run, in as few short runs as a covering array needs."""

import copy
import functools
import inspect
import json
import os

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from covering import as_parameters
from gymnasium import spaces
from helpers import Every, assert_same, everything
from models import all_bits, build, build_with_defaults, priorities
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_per
from sb3_per import DQfD, PrioritizedDQN, Rainbow
from sb3_per._dqn.defaults import has_images
from sb3_per._dqn.stepper import precision

pytestmark = pytest.mark.usefixtures("early_recordings")
CHOICES = {
    "algorithm": ["PrioritizedDQN", "Rainbow", "DQfD"],
    "double_q": [True, False],
    "priority_signal": ["td", "reducible"],
    "action_masking": [None, "method", "observation", "info"],
    "augment_images": [False, True],
    "random_shift": [0, 1],
    "n_atoms": [1, 5],
    "distribution": ["categorical", "quantile", "implicit"],
    "range": ["fixed", "following"],
    "network": ["SB3's", "default"],
    "conservative_weight": [0, 0.5],
    "munchausen_weight": [0, 0.9],
    "value_rescaling": [False, True],
    "mixed_precision": [False, True],
    "lstm": [False, True],
    "actions": ["one", "one from 5", "several"],
    "offline": [False, True],
    "noisy": [False, True],
    "dueling": [False, True],
    "n_steps": [1, 3],
    "prioritization": ["proportional", "rank", "lap"],
    "shortcuts": ["1", "0"],
    "observations": ["vector", "image", "dict"],
    "normalize": [False, True],
    "frame_stack": [1, 2],
    "n_envs": [1, 2],
    "resumed": [None, "cut", "exactly"],
    "actors": [False, True],
    "device": [False, True],
}
ONLY_NUMBERS = {"v_min", "v_max", "noise_std", "demo_size", "demo_share", "margin", "n_step_weight"}  # choose no code
ONLY_NUMBERS |= {"margin_weight", "l2_weight", "munchausen_temperature", "sequence_length", "burn_in"}
# Each of these values goes only with the listed values of another choice.
NEEDS = {
    ("n_atoms", 5): {"algorithm": ["Rainbow"]},
    ("distribution", "quantile"): {"algorithm": ["Rainbow"]},
    ("distribution", "implicit"): {"algorithm": ["Rainbow"]},
    ("range", "following"): {"algorithm": ["Rainbow"], "n_atoms": [5], "distribution": ["categorical"]},
    ("network", "default"): {"observations": ["vector", "dict"], "augment_images": [False], "random_shift": [0]},
    ("random_shift", 1): {"observations": ["image", "dict"], "augment_images": [False]},
    ("noisy", True): {"algorithm": ["Rainbow"]},
    ("augment_images", True): {"observations": ["image", "dict"]},
    ("action_masking", "observation"): {"observations": ["dict"]},
    ("resumed", "exactly"): {"actors": [False], "device": [False]},
}
TOTAL, STOP, GAMMA, OFFLINE_STEPS = 64, 42, 0.5, 8
RANGES = {"fixed": {"v_min": -10, "v_max": 10}, "following": {"v_min": None, "v_max": None}}
ACTIONS = {
    "one": (spaces.Discrete(3), [3]),
    "one from 5": (spaces.Discrete(3, start=5), [3]),
    "several": (spaces.MultiDiscrete([3, 2], start=[0, -1]), [3, 2]),
}


class Logged(gym.Env):
    """A state is three random bytes that name the episode, and its step. The env logs each step."""

    def __init__(self, case, folder):
        self.case, self.folder = case, folder
        self.action_space, self.sizes = copy.deepcopy(ACTIONS[case["actions"]])
        parts = {"vector": spaces.Box(0, 255, (4,)), "image": spaces.Box(0, 255, (1, 25, 25), np.uint8)}
        if case["network"] == "default":  # which is for tasks without images
            del parts["image"]
        parts |= (
            {"action_mask": spaces.Box(0, 1, (sum(self.sizes),))} if case["action_masking"] == "observation" else {}
        )
        self.observation_space = parts.get(case["observations"]) or spaces.Dict(parts)
        if case["action_masking"] == "method":
            self.action_masks = lambda: self.mask

    def observe(self):
        masks = [self.np_random.integers(1, 2**size) >> np.arange(size) & 1 for size in self.sizes]
        self.mask = np.concatenate(masks) | (not self.case["action_masking"])
        image = np.resize(np.uint8(self.state), (1, 25, 25))
        parts = {"vector": np.float32(self.state), "image": image, "action_mask": np.float32(self.mask)}
        obs = parts.get(self.case["observations"])
        info = {"action_mask": self.mask} if self.case["action_masking"] == "info" else {}
        return {key: parts[key] for key in self.observation_space} if obs is None else obs, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = [*self.np_random.integers(256, size=3).tolist(), 0]
        return self.observe()

    def step(self, action):
        assert np.asarray(action) in self.action_space
        allowed, action = self.mask, np.ravel(action)
        assert allowed[np.cumsum([0, *self.sizes[:-1]]) + action - self.action_space.start].all(), "a forbidden action"
        before, self.state = self.state, [*self.state[:3], self.state[3] + 1]
        (obs, info), ending = self.observe(), self.np_random.random()
        outcome = int(self.np_random.integers(-3, 4) + action.sum()), bool(ending < 0.1), bool(ending > 0.9)
        with (self.folder / f"{os.getpid()}.log").open("a") as file:
            print(json.dumps([before, action.tolist(), *outcome, self.mask.tolist(), allowed.tolist()]), file=file)
        return obs, *outcome, info


def make_env(case, folder, actor=None):
    wrapper = sb3_per.Resumable if case["resumed"] == "exactly" else None
    env = make_vec_env(lambda: Logged(case, folder), case["n_envs"], wrapper_class=wrapper)
    env = VecFrameStack(env, case["frame_stack"]) if case["frame_stack"] > 1 else env
    if not case["normalize"] or actor is not None:
        return env
    keys = [key for key in env.observation_space if key != "image"] if case["observations"] == "dict" else None
    return VecNormalize(env, norm_obs=case["observations"] != "image", norm_obs_keys=keys)


def network_of(case):
    if case["network"] == "default":
        return {}
    if case["observations"] == "vector":
        return {"net_arch": [4]}
    return {"net_arch": [4], "features_extractor_class": Tiny}


def new_model(case, folder, device):
    cls = getattr(sb3_per, case["algorithm"])
    names = ["double_q", "priority_signal", "augment_images", "n_steps", "conservative_weight", "munchausen_weight"]
    names += ["value_rescaling", "mixed_precision", *["n_atoms", "noisy", "distribution"] * (cls is Rainbow)]
    settings = {name: case[name] for name in names} | {"action_masking": bool(case["action_masking"])}
    settings |= {"gamma": GAMMA, "batch_size": 8, "learning_rate": 0.01, "target_update_interval": 10}
    settings |= {"policy_kwargs": {"dueling": case["dueling"], **network_of(case)}, "device": device}
    if cls is Rainbow:
        settings |= RANGES[case["range"]]
    teaching = {"action_masking": settings["action_masking"], "policy_kwargs": dict(settings["policy_kwargs"])}
    if case["lstm"]:
        name = {"vector": "Mlp", "image": "Cnn", "dict": "MultiInput"}[case["observations"]]
        settings |= {"policy": f"{name}LstmPolicy", "sequence_length": 3, "burn_in": 2}
        settings["policy_kwargs"]["lstm_hidden_size"] = 4
    replay = {"prioritization": case["prioritization"], "epsilon": 0.01, "random_shift": case["random_shift"]}
    builder = build_with_defaults if case["network"] == "default" else build
    model = builder(make_env(case, folder), cls, replay=replay, **settings)
    if cls is DQfD or case["offline"]:
        teacher = builder(make_env(case, folder), seed=99, **teaching).learn(8)
        model.replay_buffer.add_from(teacher.replay_buffer, stream=model.replay_buffer.stream_names[-1])
        model.set_random_seed(0)
    if cls is DQfD:
        model.pretrain(2)
    return sb3_per.learn_offline(model, OFFLINE_STEPS) if case["offline"] else model


class Tiny(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.is_dict = isinstance(space, spaces.Dict)
        self.convolution = th.nn.Conv2d((space["image"] if self.is_dict else space).shape[0], 2, 12, 12)

    def forward(self, obs):
        features = self.convolution(obs["image"] if self.is_dict else obs).flatten(1)
        return features + obs["vector"][:, -1:] if self.is_dict else features


def trained(case, folder, device, stops):
    def learn(model, *more):
        steps, listed = TOTAL - model.num_timesteps, [sb3_per.AtomicCheckpointCallback(99, folder), *more]
        if not case["actors"]:
            return model.learn(steps, listed, reset_num_timesteps=False)
        options = {"n_actors": 1, "chunk_steps": 5, "callback": listed, "reset_num_timesteps": False}
        return sb3_per.learn_with_actors(model, functools.partial(make_env, case, folder), steps, **options)

    folder.mkdir()
    model = new_model(case, folder, device)
    if stops:
        learn(model, Every(lambda step: step != STOP))
        model = sb3_per.load_checkpoint(folder, make_env(case, folder), device)
    return learn(model)


def states_in(obs, frame):
    """Counted from the newest frame of the stack, which is 0."""
    obs = (obs["vector"] if isinstance(obs, dict) else obs).cpu()
    states = obs.unflatten(1, (-1, 4))[:, -1 - frame] if obs.ndim == 2 else obs[:, -1 - frame, 0, :4]
    return list(map(tuple, states.float().round().int().tolist()))


def assert_stored_as_logged(case, model, folder):
    lines = [json.loads(line) for path in folder.glob("*.log") for line in path.read_text().splitlines()]
    batch = everything(model.replay_buffer)
    states, next_states = states_in(batch.observations, 0), states_in(batch.next_observations, 0)
    n_taught = 8 * (case["algorithm"] == "DQfD" or case["offline"])
    assert len(set(states)) == len(states) == model.num_timesteps + n_taught - OFFLINE_STEPS * case["offline"]
    actions = dict(zip(states, batch.actions.tolist(), strict=True))
    log = {tuple(state): rest for state, action, *rest in lines if actions.get(tuple(state)) == action}
    assert log.keys() == set(states)
    for row, (*episode, t) in enumerate(states):
        window = [log[state] for k in range(case["n_steps"]) if (state := (*episode, t + k)) in log]
        _, terminated, truncated, mask, _ = window[-1]
        is_clipped = case["normalize"] and (terminated or truncated)  # SB3 has only a normalised copy of a last state
        assert next_states[row] == (*episode, t + len(window)) or is_clipped
        assert batch.rewards[row].item() == sum(GAMMA**k * step[0] for k, step in enumerate(window))
        assert batch.dones[row].item() == terminated
        if case["action_masking"]:
            is_unknown = terminated and case["action_masking"] == "method"
            assert batch.extras["next_action_mask"][row].tolist() == ([1] * len(mask) if is_unknown else mask)
            if case["conservative_weight"] or case["munchausen_weight"]:
                current = batch.extras["current_action_mask"][row].tolist()
                assert current == window[0][-1] or (n_taught and not any(current))
        if case["lstm"] and (t == 0 or not n_taught):
            assert batch.extras["lstm_state"][row].any().item() == (t > 0)
    if case["frame_stack"] > 1:
        assert states_in(batch.observations, 1) == [(*episode, t - 1) if t else (0,) * 4 for *episode, t in states]


def bits_of(model):
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and not normalizer.norm_obs:
        normalizer.obs_rms = {}  # SB3 then has no such attribute
    return all_bits(model)


def assert_networks_count_alike(case, model):
    """The target network has the online one's statistics, unit and atoms, and the model tells where those end."""
    online = dict(model.q_net.named_buffers())
    assert_same(dict(model.q_net_target.named_buffers()), online)
    if case["network"] == "default":
        assert online["features_extractor.standardizer.mean"].any()
    if case["range"] == "following":
        assert online["support"][[0, -1]].tolist() == [model.v_min, model.v_max]
        assert (model.v_min, model.v_max) != (-10, 10) or has_images(model.observation_space, model.policy_kwargs)


@pytest.mark.parametrize("case", as_parameters(CHOICES, NEEDS))
def test_what_must_always_hold(case, tmp_path, monkeypatch, request, quick_actors):
    monkeypatch.setenv("SB3_PER_SHORTCUTS", case["shortcuts"])
    for name, value in {"LARGE_LAYER": 16, "LEAST_WORK": 0, "has_fast_bfloat16": lambda device: True}.items():
        monkeypatch.setattr(precision, name, value)  # so that these tiny networks are rounded, on any processor
    device = request.getfixturevalue("device") if case["device"] else "cpu"
    model = trained(case, tmp_path / "run", device, stops=case["resumed"] is not None)
    assert_stored_as_logged(case, model, tmp_path / "run")
    assert (model._n_updates >= 4, (priorities(model) != 1).sum() > 10) == (True, True)
    assert_networks_count_alike(case, model)
    model.save(tmp_path / "model")
    obs = model.replay_buffer.get(model.replay_buffer.stored_indices()[:3], model.get_vec_normalize_env()).observations
    assert_same(type(model).load(tmp_path / "model", device=device).q_net(obs), model.q_net(obs))
    if case["resumed"] == "exactly":
        assert_same(bits_of(model), bits_of(trained(case, tmp_path / "unbroken", device, stops=False)))


def test_the_cases_cover_every_option():
    for cls in (PrioritizedDQN, Rainbow, DQfD):
        options = {one.name for one in inspect.signature(cls).parameters.values() if one.kind is one.KEYWORD_ONLY}
        assert options - ONLY_NUMBERS <= CHOICES.keys()
