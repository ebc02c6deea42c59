"""What a run says about its own failure."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from helpers import record_batches
from models import build, build_with_defaults
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import Rainbow


def with_values(value, **settings):
    """A model on CartPole whose every Q-value is and stays this one."""
    model = build(learning_rate=0, **settings)
    for network in (model.q_net, model.q_net_target):
        network.q_net[-1].weight.data.zero_()
        network.q_net[-1].bias.data.fill_(value)
    return model


@pytest.mark.parametrize("settings", [{}, {"cls": Rainbow, "noisy": False}])
def test_the_mean_value_of_the_actions_taken_is_in_every_row_of_the_log(settings, tmp_path):
    model = build(learning_rate=0, **settings)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    batches = record_batches(model.replay_buffer)
    model.learn(250, log_interval=1)
    batch = batches[32]  # the last that was looked at
    logged = pd.read_csv(tmp_path / "progress.csv").dropna(subset="train/loss")["train/q_mean"]
    assert logged.notna().all()
    values = model.q_net(batch.observations).gather(1, batch.actions)
    assert logged.iloc[-1] == pytest.approx(values.mean().item(), abs=1e-6)


@pytest.mark.filterwarnings("ignore:ReplayBuffer is not one of")
@pytest.mark.parametrize(
    ("value", "settings"),
    [
        (200, {}),
        (-100, {}),
        (200, {"n_steps": 5}),
        (15, {"value_rescaling": True}),
        (200, {"replay_buffer_class": ReplayBuffer}),
    ],
)
def test_values_that_no_return_can_reach_get_one_warning(value, settings):
    with pytest.warns(UserWarning, match="diverge.*only returns from 0 to 100. Lower learning_rate") as caught:
        with_values(value, **settings).learn(60)
    assert sum("diverge" in str(one.message) for one in caught) == 1


def test_a_real_divergence_is_reported():
    env = gym.wrappers.TransformObservation(gym.make("MountainCar-v0"), lambda obs: 100 * obs, None)
    model = build(env, learning_rate=0.1, target_update_interval=1, train_freq=1, gamma=0.9, double_q=False)
    with pytest.warns(UserWarning, match="diverge"):
        model.learn(100)


@pytest.mark.parametrize(
    ("value", "settings"), [(110, {}), (-5, {}), (1e6, {"gamma": 1}), (250, {"munchausen_weight": 0.9})]
)
def test_possible_values_get_no_warning(value, settings):
    assert with_values(value, **settings).learn(28).logger.name_to_value["train/q_mean"] == value


@pytest.mark.parametrize("is_normalized", [False, True])
def test_a_stored_reward_that_no_batch_holds_counts(is_normalized):
    env = make_vec_env("CartPole-v1")
    if is_normalized:  # so that each reward is four times what is stored
        env = VecNormalize(env, training=False, clip_reward=np.inf)
        env.ret_rms.var = 1 / 16
    value = 4_000 if is_normalized else 1_000
    model = with_values(value, env=env, replay={"streams": {"agent": {"share": 1}, "other": {"size": 9, "share": 0}}})
    generous = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: 10)
    model.replay_buffer.add_from(build(generous).learn(4).replay_buffer, stream="other")
    assert model.learn(28).logger.name_to_value["train/q_mean"] == value


def start(model, steps, **options):
    return model.learn(steps, lambda *_: False, **options)


@pytest.mark.parametrize(
    "settings", [{"target_update_interval": 10_000}, {"target_update_interval": 100, "tau": 0.005}]
)
def test_a_target_network_that_will_hardly_move_gets_one_warning(settings):
    model = build_with_defaults(**settings)
    with pytest.warns(UserWarning, match="hardly be updated in this run of 50,000 steps") as caught:
        start(start(model, 50_000), 50_000)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("interval", "steps", "options"),
    [(None, 1_500, {}), (10_000, 1_000, {}), (10_000, 200_000, {}), (10_000, 5_000, {"reset_num_timesteps": False})],
)
def test_other_runs_get_no_such_warning(interval, steps, options):
    assert start(build_with_defaults(target_update_interval=interval), steps, **options).num_timesteps == 1


def test_the_sampled_priorities_fall_with_the_errors_though_the_largest_stays():
    buffer = build().learn(20).replay_buffer
    buffer.update_priorities(buffer.stored_indices()[-1:], [50])
    figures = []
    for error in (9, 0.1):
        buffer.add_from(build().learn(20).replay_buffer)
        buffer.update_priorities(buffer.sample(8).indices, th.full((8,), error))
        figures.append(buffer.stats())
    assert [stats["sampled_priority_mean"] for stats in figures] == pytest.approx([9, 0.1], abs=1e-3)
    assert figures[1]["priority_max"] >= 50


@pytest.mark.parametrize(("epsilon", "n_warnings"), [(1, 1), (0.01, 0)])
def test_lap_warns_once_if_nearly_all_errors_are_below_its_floor(epsilon, n_warnings, recwarn):
    buffer = build(replay={"prioritization": "lap", "epsilon": epsilon}).learn(20).replay_buffer
    for _ in range(400):
        buffer.update_priorities(buffer.sample(256).indices, th.linspace(-0.5, 0.5, 256))
    assert sum("sit at their floor" in str(warning.message) for warning in recwarn) == n_warnings
