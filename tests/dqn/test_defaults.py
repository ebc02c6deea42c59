"""What a model does with the arguments that its user leaves out."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noise, assert_same
from models import PICTURE, SPACES, all_bits, build, build_with_defaults
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from benchmarks.learning.small_tasks import Grid, in_other_units
from sb3_per import (
    AtomicCheckpointCallback,
    DQfD,
    PrioritizedDQN,
    Rainbow,
    Resumable,
    learn_offline,
    load_checkpoint,
)
from sb3_per._networks.layers import NormedReLU, Standardizer

pytestmark = pytest.mark.filterwarnings("ignore:DQfD is learning without")
each_algorithm = pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow, DQfD])
VECTORS = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(3, start=5))


def has_default_network(model):
    return any(isinstance(layer, NormedReLU) for layer in model.q_net.modules())


def values_of(network, model):
    buffer = model.replay_buffer
    return network(buffer.get(buffer.stored_indices()[:20]).observations)


def large_cart_pole():
    return in_other_units(gym.make("CartPole-v1"), scale=256, offset=1_000, reward_scale=512)


@each_algorithm
@pytest.mark.parametrize(("policy", "space"), [("MlpPolicy", SPACES["MlpPolicy"]), ("MultiInputPolicy", VECTORS)])
def test_without_images_the_defaults_suit_a_small_task(cls, policy, space):
    model = cls(policy, Noise(space))
    assert (model.batch_size, model.target_update_interval) == (128, 250)
    assert [model.lr_schedule(left) for left in (1, 0.5, 0.15, 0)] == [1e-3, 1e-3, 5e-4, 5e-5]
    assert model.learning_starts == {PrioritizedDQN: 100, Rainbow: 100, DQfD: 0}[cls]
    assert model.n_steps == {PrioritizedDQN: 1, Rainbow: 3, DQfD: 10}[cls]
    assert has_default_network(model)
    assert model.policy_kwargs == {}


@pytest.mark.parametrize(
    ("policy", "space", "network"),
    [
        ("CnnPolicy", PICTURE, {}),
        ("MlpPolicy", PICTURE, {}),
        ("MultiInputPolicy", SPACES["MultiInputPolicy"], {}),
        ("CnnPolicy", spaces.Box(0, 1, PICTURE.shape), {"normalize_images": False}),
    ],
)
def test_with_images_the_defaults_are_sb3s(policy, space, network):
    ours, stock = (cls(policy, Noise(space), buffer_size=9, policy_kwargs=network) for cls in (PrioritizedDQN, DQN))
    names = ["learning_rate", "learning_starts", "batch_size", "target_update_interval", "exploration_fraction"]
    names += ["exploration_initial_eps", "exploration_final_eps", "tau", "gamma", "train_freq", "max_grad_norm"]
    assert [getattr(ours, name) for name in names] == [getattr(stock, name) for name in names]
    assert str(ours.q_net) == str(stock.q_net)


def test_a_given_value_stays_even_if_it_is_sb3s_default():
    model = PrioritizedDQN("MlpPolicy", "CartPole-v1", 1e-4, batch_size=32, target_update_interval=10_000)
    assert (model.learning_rate, model.batch_size, model.target_update_interval) == (1e-4, 32, 10_000)


class OwnPolicy(DQNPolicy):
    pass


@pytest.mark.parametrize(
    ("policy", "network"),
    [
        ("MlpPolicy", {"net_arch": [7]}),
        ("MlpPolicy", {"activation_fn": th.nn.Tanh}),
        ("MlpPolicy", {"features_extractor_class": FlattenExtractor}),
        (OwnPolicy, {}),
    ],
)
def test_any_part_of_a_network_that_is_given_means_sb3s(policy, network):
    ours, stock = (cls(policy, "CartPole-v1", buffer_size=9, policy_kwargs=network) for cls in (PrioritizedDQN, DQN))
    assert (type(ours.q_net), str(ours.q_net)) == (QNetwork, str(stock.q_net))


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow])
def test_every_way_to_save_a_model_keeps_its_values(cls, tmp_path):
    model = build_with_defaults(large_cart_pole(), cls).learn(60)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    model.q_net.save(tmp_path / "network")
    fresh = build_with_defaults(large_cart_pole(), cls)
    fresh.set_parameters(tmp_path / "model")
    networks = [
        cls.load(tmp_path / "model", device="cpu", policy_kwargs={}).q_net,
        DQN.load(tmp_path / "model", device="cpu").q_net,
        type(model.policy).load(tmp_path / "policy", "cpu").q_net,
        type(model.q_net).load(tmp_path / "network", "cpu"),
        pickle.loads(pickle.dumps(model.policy)).q_net,
        fresh.q_net,
    ]
    for network in networks:
        assert_same(values_of(network, model), values_of(model.q_net, model))
    assert cls.load(tmp_path / "model").policy_class is model.policy_class


@pytest.mark.parametrize("network", [{"dueling": True}, {"dueling": False}, {"dueling": True, "net_arch": [8]}])
@pytest.mark.parametrize("loader", [DQN, PrioritizedDQN])
def test_a_file_with_the_option_dueling_opens_in_either_class(loader, network, tmp_path):
    model = build_with_defaults(large_cart_pole(), policy_kwargs=network).learn(60)
    model.save(tmp_path / "model")
    loaded = loader.load(tmp_path / "model", device="cpu")
    assert_same(values_of(loaded.q_net, model), values_of(model.q_net, model))


@pytest.mark.filterwarnings("ignore:Loading a stock DQN")
def test_a_file_without_our_defaults_gets_none_of_them(tmp_path):
    stock = DQN("MlpPolicy", "CartPole-v1", buffer_size=9)
    stock.save(tmp_path / "model")
    model = PrioritizedDQN.load(tmp_path / "model", gym.make("CartPole-v1"))
    assert (model.learning_rate, model.batch_size, str(model.q_net)) == (1e-4, 32, str(stock.q_net))

    model = PrioritizedDQN("MlpPolicy", "CartPole-v1")
    before = copy.deepcopy(model.get_parameters()["policy"])
    with pytest.raises(ValueError, match=r"policy_kwargs=\{'net_arch': \[64, 64\]\}"):
        model.set_parameters(tmp_path / "model")
    assert_same(dict(model.get_parameters()["policy"]), dict(before))


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow])
def test_a_run_resumes_exactly(cls, tmp_path):
    def make_env():
        return Resumable(large_cart_pole())

    def first_steps(_, __):
        return broken.num_timesteps < 30

    settings = {"batch_size": 8, "train_freq": 1, "target_update_interval": 5}
    unbroken = build_with_defaults(make_env(), cls, **settings).learn(100)
    broken = build_with_defaults(make_env(), cls, **settings)
    broken.learn(100, [AtomicCheckpointCallback(25, tmp_path), ConvertCallback(first_steps)])
    resumed = load_checkpoint(tmp_path, make_env(), "cpu")
    resumed.learn(100 - resumed.num_timesteps, reset_num_timesteps=False)
    assert_same(all_bits(resumed), all_bits(unbroken))


def test_after_a_log_the_model_plays_without_a_warm_up():
    model = PrioritizedDQN("MlpPolicy", "CartPole-v1")
    model.replay_buffer.add_from(build().learn(8).replay_buffer)
    learn_offline(model, 1)
    assert (model.learning_starts, model.exploration_schedule(1)) == (0, 0.05)


def test_the_standardizer_against_numpy():
    rows = np.random.default_rng(0).normal([1_000, 0, 0, 0], [10, 1e-3, 0, 0], (4, 50, 4)) + np.arange(4)[
        :, None, None
    ] * [5, 0, 0, 0]
    rows[2, 7, 3] = 1  # a rare flag
    standardizer = Standardizer(4)
    for batch in th.tensor(rows, dtype=th.float32):
        standardizer.update(batch)
    rows = rows.reshape(-1, 4)
    assert standardizer.mean.numpy() == pytest.approx(rows.mean(axis=0), rel=1e-4)
    assert standardizer.scale.numpy() == pytest.approx([*rows.std(axis=0)[:2], 1, 1 / 6], rel=1e-4)


@pytest.mark.parametrize("settings", [{}, {"cls": Rainbow, "distribution": "implicit", "n_atoms": 4}])
def test_a_new_unit_leaves_the_values_as_they_were(settings):
    model = build_with_defaults(learning_rate=0, **settings).learn(24)
    batch = model.replay_buffer.sample(8)
    before = model._value_unit().item(), model.q_net(batch.observations), model.q_net_target(batch.observations)
    with th.no_grad():
        model._follow_rewards(model.q_net.features_extractor.standardizer, 1_000 * batch.rewards)
    assert model._value_unit().item() >= 512 * before[0]
    assert_same((model.q_net(batch.observations), model.q_net_target(batch.observations)), before[1:])


@pytest.mark.parametrize(("rewards", "unit", "threshold"), [([0, 3, -3, 3], 4, 24), ([1, 1, -1, 250], 128, 128)])
def test_the_huber_loss_suits_the_rewards(rewards, unit, threshold):
    model = build_with_defaults().learn(4)
    with th.no_grad():
        model._follow_rewards(model.q_net.features_extractor.standardizer, th.tensor(rewards, dtype=th.float32))
    targets = th.tensor([[unit], [-1_000.0]])
    losses = model.compute_loss(model.replay_buffer.sample(2), th.zeros(2, 2), targets)
    assert losses[:, 0].tolist() == pytest.approx([unit / 2, threshold * (1_000 - threshold / 2) / unit])


def test_another_class_that_goes_on_from_a_rainbows_file_leaves_its_logits_unscaled(tmp_path):
    build_with_defaults(large_cart_pole(), Rainbow, batch_size=8).learn(24).save(tmp_path / "model")
    model = PrioritizedDQN.load(tmp_path / "model", large_cart_pole()).learn(32)
    assert {layer.gain.item() for layer in model.q_net.modules() if isinstance(layer, NormedReLU)} == {1}


class Bandit(gym.Env):
    """One decision, with a reward for each action."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, *rewards):
        self.rewards = rewards
        self.action_space = spaces.Discrete(len(rewards))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.rewards[action], True, False, {}


@pytest.mark.parametrize("rewards", [(20, 50), (-5_000, 2_000), (0.02, 0.05)])
@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow])
def test_returns_of_any_size_are_learned(cls, rewards):
    model = cls("MlpPolicy", Bandit(*rewards), seed=0, device="cpu").learn(600)
    values = model.q_net(th.zeros(1, 1))[0].tolist()
    assert values == pytest.approx(rewards, abs=0.1 * max(map(abs, rewards)))


@pytest.mark.parametrize(
    "settings",
    [
        {"policy": "MlpLstmPolicy", "batch_size": 2},
        {"policy_kwargs": {"dueling": True}, "munchausen_weight": 0.9, "conservative_weight": 1},
        {"mixed_precision": True, "priority_signal": "reducible", "replay": {"prioritization": "lap"}},
        {"value_rescaling": True, "env": Noise(VECTORS, spaces.MultiDiscrete([2, 3]))},
    ],
)
@each_algorithm
def test_the_default_network_combines_with_the_options(cls, settings):
    model = build_with_defaults(cls=cls, **settings).learn(32)
    for network in (model.q_net, model.q_net_target):
        assert network.features_extractor.standardizer.count == 3
    assert np.isfinite(model.policy.parameters_to_vector()).all()


@pytest.mark.slow
@pytest.mark.parametrize("units", [{}, {"scale": 200, "offset": 1_000, "reward_scale": 1_000}])
def test_a_grid_is_solved_with_no_settings_and_no_warning(units):
    env = in_other_units(Grid(), **units)
    model = PrioritizedDQN("MlpPolicy", env, seed=0, device="cpu").learn(10_000)
    obs, _ = env.reset()
    for _ in range(10):  # the shortest way
        obs, _, has_arrived, _, _ = env.step(model.predict(obs, deterministic=True)[0])
    assert has_arrived
