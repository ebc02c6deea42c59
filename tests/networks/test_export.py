"""An exported file acts as the model does."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from exporting import (
    as_inputs,
    assert_exports,
    assert_gives,
    assert_same_actions,
    exported,
    lively,
    needs_exporter,
    observations,
)
from gymnasium import spaces
from helpers import Noise
from models import PICTURE, build
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_per import (
    PlaceholderEnv,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    Rainbow,
    export_onnx,
    learn_offline,
    read_log,
)

pytestmark = [needs_exporter, pytest.mark.slow]

VECTOR = spaces.Box(-1, 1, (5,))
DECISIONS = spaces.MultiDiscrete([3, 2, 4, 2], start=[1, -1, 0, 5])
THRUST = spaces.Box(np.float32([[0, -5], [10, -1]]), np.float32([[1, 5], [30, 0]]))
MIXED = spaces.Dict(
    picture=PICTURE,
    linear=spaces.Box(-1, 1, (2,), np.float64),  # torch's exporter names a node so, too
    kind=spaces.Discrete(4, start=2),
    dice=spaces.MultiDiscrete([2, 3]),
    flags=spaces.MultiBinary(3),
)
SMALL = {"net_arch": [16]}


class Masked(Noise):
    def action_masks(self):
        return np.ones(11, bool)


def vectorized(observation_space, action_space=None):
    return DummyVecEnv([lambda: Noise(observation_space, action_space)])


def random_masks(rows, sizes):
    """Each decision has at least one allowed choice."""
    generator = np.random.default_rng(2)
    scores = [generator.random((rows, size)) for size in sizes]
    return np.hstack([(one > 0.6) | (one == one.max(axis=1, keepdims=True)) for one in scores])


OURS = {
    "categorical, noisy, dueling, decisions": (Rainbow, VECTOR, DECISIONS, {}),
    "quantile, start": (Rainbow, VECTOR, spaces.Discrete(4, start=-2), {"distribution": "quantile"}),
    "implicit, switches": (Rainbow, VECTOR, spaces.MultiBinary(3), {"distribution": "implicit"}),
    "discrete observations": (PrioritizedDQN, spaces.Discrete(30, start=3), None, {}),
    "Dict, dueling": (PrioritizedDQN, MIXED, None, {"policy_kwargs": {"dueling": True}}),
}


@pytest.mark.parametrize("name", OURS)
def test_our_heads_and_spaces(name, tmp_path):
    cls, observation_space, action_space, settings = OURS[name]
    assert_exports(lively(build(Noise(observation_space, action_space), cls, **settings)), tmp_path)


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow])
def test_the_default_networks_with_what_they_have_learned_of_a_tasks_units(cls, tmp_path):
    env = gym.wrappers.TransformReward(Noise(spaces.Box(100, 900, (5,))), lambda reward: 3 * reward)
    model = cls("MlpPolicy", env, learning_starts=20, batch_size=8, seed=0, device="cpu")
    assert_exports(lively(model.learn(200)), tmp_path)


STOCK = {
    "DQN": (DQN, None, {}),
    "QRDQN": (QRDQN, None, {}),
    "SAC": (SAC, THRUST, {}),
    "SAC with gSDE": (SAC, spaces.Box(-3, 7, (2,), np.float64), {"use_sde": True}),
    "TD3": (TD3, THRUST, {}),
    "DDPG": (DDPG, spaces.Box(-2, 2, (1,)), {}),
    "TQC": (TQC, THRUST, {}),
    "CrossQ": (CrossQ, THRUST, {}),
}


@pytest.mark.parametrize("name", STOCK)
def test_stock_algorithms_straight_after_training(name, tmp_path):
    cls, action_space, settings = STOCK[name]
    model = build(Noise(VECTOR, action_space), cls, batch_size=8, policy_kwargs=dict(SMALL), **settings)
    assert_exports(lively(model).learn(30), tmp_path)


def test_a_policy_that_does_not_squash_its_actions_has_them_clipped(tmp_path):
    model = lively(build(Noise(VECTOR, spaces.Box(-0.2, 0.3, (2,))), TD3, policy_kwargs=dict(SMALL)))
    model.policy._squash_output = False
    assert_exports(model, tmp_path)


def test_stacks_of_channel_last_images_after_training_in_mixed_precision(tmp_path):
    env = VecFrameStack(vectorized(spaces.Box(0, 255, (36, 36, 1), np.uint8)), 3)
    model = lively(build(env, mixed_precision=True, batch_size=4, learning_rate=1e-6).learn(30))
    assert model.observation_space.shape == (3, 36, 36)
    assert_exports(model, tmp_path)


def test_compiled_networks_are_exported_and_not_compiled_again(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = lively(build(Noise(VECTOR)))
    obs = observations(VECTOR)
    expected = model.predict(obs, deterministic=True)[0]
    model.policy.q_net.q_net.compile(backend=backend)
    model.policy.q_net = model.q_net = th.compile(model.q_net, backend=backend)
    model.policy = th.compile(model.policy, backend=backend)
    assert_gives(exported(model, tmp_path), {"obs": obs}, expected)
    assert not graphs


def test_masks_as_an_input(tmp_path):
    model = lively(build(Masked(VECTOR, DECISIONS), action_masking=True))
    session = exported(model, tmp_path)
    obs = observations(VECTOR)
    masks = random_masks(len(obs), DECISIONS.nvec)
    expected = model.predict(obs, deterministic=True, action_masks=masks)[0]
    assert_gives(session, {"obs": obs, "action_mask": masks}, expected)

    free = model.predict(obs, deterministic=True, action_masks=np.ones_like(masks))[0]
    assert (free != expected).any()
    assert_gives(session, {"obs": obs, "action_mask": np.zeros_like(masks)}, free)


@pytest.mark.parametrize("mask_shape", [(4,), (4, 1)], ids=["end to end", "by columns"])
def test_masks_in_a_stacked_and_normalised_dict(mask_shape, tmp_path):
    space = spaces.Dict(board=VECTOR, action_mask=spaces.Box(0, 1, mask_shape, np.int8))
    env = VecNormalize(VecFrameStack(vectorized(space, spaces.Discrete(4)), 3))
    env.obs_rms["action_mask"].update(observations(env.observation_space)["action_mask"])
    model = lively(build(env, action_masking=True))
    obs = observations(env.observation_space)
    newest = random_masks(200, [4])
    obs["action_mask"][..., -mask_shape[-1] :] = newest.reshape(200, *mask_shape)
    expected = model.predict(env.normalize_obs(obs), deterministic=True)[0]
    assert newest[np.arange(200), expected].all()
    assert_gives(exported(model, tmp_path), obs, expected)


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow])
def test_an_lstm_remembers_over_several_steps(cls, tmp_path):
    is_masked = cls is Rainbow
    settings = {"action_masking": is_masked, "policy_kwargs": {"lstm_hidden_size": 8}}
    model = lively(build(Masked(VECTOR, DECISIONS if is_masked else None), cls, "MlpLstmPolicy", **settings))
    session = exported(model, tmp_path)
    for rows in (1, 7):
        h, c = np.zeros((2, 1, rows, 8), np.float32)
        state = None
        masks = random_masks(rows, DECISIONS.nvec) if is_masked else None
        for obs in observations(VECTOR, 10 * rows).reshape(10, rows, 5):
            inputs = {"obs": obs, "h": h, "c": c} | ({"action_mask": masks} if is_masked else {})
            action, h, c = session.run(["action", "next_h", "next_c"], inputs)
            expected, state = model.predict(obs, state, deterministic=True, action_masks=masks)
            assert_same_actions(action, expected)
            np.testing.assert_allclose([h, c], state, atol=1e-5)


def test_vec_normalize_clips_and_keeps_a_small_spread_around_a_large_mean(tmp_path):
    space = spaces.Dict(price=spaces.Box(1e9, 1e9 + 1, (3,), np.float64), stock=VECTOR)
    env = VecNormalize(vectorized(space, THRUST), clip_obs=0.8, norm_obs_keys=["price"])
    env.obs_rms["price"].count = 0  # its first guess of 0 would hide the spread
    model = lively(build(env, TD3, learning_starts=100, policy_kwargs=dict(SMALL))).learn(50)
    obs = observations(space)
    normalized = env.normalize_obs(obs)
    assert 0.2 < np.mean(np.abs(normalized["price"]) == np.float32(0.8)) < 0.8
    assert_gives(exported(model, tmp_path), obs, model.predict(normalized, deterministic=True)[0])


def test_a_model_that_was_loaded_without_an_env_has_its_files_statistics(tmp_path):
    space = spaces.Box(100, 200, (5,))
    env = VecNormalize(vectorized(space))
    model = lively(build(env).learn(50))
    model.save(tmp_path / "model")
    obs = observations(space)
    expected = model.predict(env.normalize_obs(obs), deterministic=True)[0]
    assert_gives(exported(PrioritizedDQN.load(tmp_path / "model"), tmp_path), {"obs": obs}, expected)


def test_a_stock_model_that_has_lost_its_statistics_is_refused(tmp_path):
    model = build(VecNormalize(vectorized(VECTOR)), DQN, replay_buffer_class=PrioritizedReplayBuffer).learn(50)
    learn_offline(model, 1).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"VecNormalize\.load"):
        export_onnx(DQN.load(tmp_path / "model"), tmp_path / "agent.onnx")


def test_a_key_that_is_an_outputs_name_gets_a_prefix(tmp_path):
    model = lively(build(Noise(spaces.Dict(action=spaces.Discrete(3), h=VECTOR))))
    obs = observations(model.observation_space)
    inputs = {"obs_action": obs["action"], "h": obs["h"]}
    assert_gives(exported(model, tmp_path), inputs, model.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy", "gSDE"])
def test_from_another_device(policy, device, tmp_path):
    if policy == "gSDE":
        model = build(gym.make("Pendulum-v1"), SAC, use_sde=True, device=device, policy_kwargs=dict(SMALL))
    else:
        model = build(Noise(VECTOR, DECISIONS), Rainbow, policy, device=device)
    session = exported(lively(model), tmp_path)
    obs = observations(model.observation_space)
    inputs = as_inputs(obs)
    if policy == "MlpLstmPolicy":
        inputs["h"], inputs["c"] = np.zeros((2, 1, len(obs), 128), np.float32)
    assert_same_actions(session.run(["action"], inputs)[0], model.predict(obs, deterministic=True)[0])
    assert {tensor.device.type for tensor in model.policy.state_dict().values()} == {device}


@pytest.mark.parametrize("orders", [["caf\u00e9", 'a "tea"'], [10, 20], [False, True]])
def test_the_file_says_what_a_tables_actions_are_called(orders, tmp_path):
    table = {"stock": [1.0, 2.0], "order": orders, "profit": [0.0, 1.0]}
    log = read_log(table, observations="stock", actions="order", rewards="profit", terminated=True)
    DQN("MlpPolicy", PlaceholderEnv(log.observation_space, log.action_space), buffer_size=9).save(tmp_path / "model")
    session = exported(DQN.load(tmp_path / "model"), tmp_path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["action_labels"]) == sorted(orders)
