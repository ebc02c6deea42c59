"""Rainbow's range of returns."""

import gymnasium as gym
import pytest
import torch as th
from helpers import Noise, assert_same
from models import PICTURE, build_with_defaults

from sb3_per import Rainbow
from sb3_per._actors.weights import acting_weights, load_acting_weights

QUICK = {"batch_size": 16, "train_freq": 1, "target_update_interval": 4, "learning_rate": 3e-3}


def rainbow(reward=1, env=None, **settings):
    env = gym.wrappers.TransformReward(env or gym.make("MountainCar-v0"), lambda _: reward)
    return build_with_defaults(env, Rainbow, **settings)


def ends_of(model):
    assert_same(model.q_net.support, model.q_net_target.support)
    assert model.q_net.support[[0, -1]].tolist() == [model.v_min, model.v_max]
    return model.v_min, model.v_max


@pytest.mark.parametrize("sign", [1, -1])
def test_the_range_grows_on_the_side_of_the_returns_until_it_holds_them(sign):
    model = rainbow(sign, gamma=0.9, noisy=False, **QUICK).learn(300)
    assert sorted(sign * end for end in ends_of(model)) == [-2, 14]
    assert model.q_net(model.replay_buffer.sample(9).observations).mean().item() == pytest.approx(10 * sign, abs=1)


def test_a_reward_that_no_batch_holds_widens_the_range():
    model = rainbow(replay={"streams": {"agent": {"share": 1}, "other": {"size": 9, "share": 0}}})
    model.replay_buffer.add_from(rainbow(500).learn(4).replay_buffer, stream="other")
    assert ends_of(model.learn(24)) == (-1_024, 1_024)


@pytest.mark.parametrize(("reward", "ends"), [(1, (-10, 10)), (-1, (-10, 10)), (25, (-10, 30))])
def test_with_images_it_stays_the_papers_while_rewards_are_clipped(reward, ends):
    assert ends_of(rainbow(reward, Noise(PICTURE), batch_size=4).learn(24)) == ends


@pytest.mark.filterwarnings("ignore:.*targets lie outside")
@pytest.mark.parametrize("given", [{"v_min": -10}, {"v_max": 10}])
def test_a_given_end_fixes_both(given, tmp_path):
    model = rainbow(50, **given)
    model.save(tmp_path / "model")
    assert ends_of(Rainbow.load(tmp_path / "model", model.env).learn(24)) == (-10, 10)


@pytest.mark.filterwarnings("ignore:.*targets lie outside")
def test_a_released_file_keeps_its_range(tmp_path):
    model = rainbow(50)
    model.save(tmp_path / "model", exclude=["_follows_returns", "_is_range_left_out"])
    assert ends_of(Rainbow.load(tmp_path / "model", model.env).learn(24)) == (-10, 10)


def test_with_value_rescaling_the_range_is_in_the_networks_units():
    assert ends_of(rainbow(900, value_rescaling=True).learn(24)) == (-64, 64)


@pytest.mark.parametrize("dueling", [True, False])
def test_doubling_the_range_hardly_moves_the_values(dueling):
    model = rainbow(gamma=0.8, policy_kwargs={"dueling": dueling}, **QUICK).learn(100)
    obs = model.replay_buffer.sample(9).observations
    before = model.q_net(obs)
    assert ends_of(model) == (-2, 6)
    model.v_max = 14
    th.testing.assert_close(model.q_net(obs), before, atol=1, rtol=0)  # the same logits would give 6 more


def test_a_range_that_is_assigned_stays():
    model = rainbow(50)
    model.v_max = 22
    with pytest.raises(ValueError, match="v_min must be less"):
        model.v_min = 30
    with pytest.warns(UserWarning, match="targets lie outside"):
        assert ends_of(model.learn(32)) == (-10, 22)


def test_the_range_travels_with_the_weights(tmp_path):
    model = rainbow(50).learn(24)
    model.save(tmp_path / "model")
    assert ends_of(model) == (-128, 128)

    other = rainbow()
    first_weights = {"policy": {key: value.clone() for key, value in other.policy.state_dict().items()}}
    other.set_parameters(tmp_path / "model")
    assert ends_of(other) == (-128, 128)
    other.set_parameters(first_weights, exact_match=False)
    assert ends_of(other) == (-10, 10)

    load_acting_weights(other.policy, acting_weights(model.policy, with_target=False))
    assert_same(other.q_net(th.eye(2)), model.q_net(th.eye(2)))
    assert ends_of(Rainbow.load(tmp_path / "model", v_max=300)) == (-128, 300)
