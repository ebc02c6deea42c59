"""The default network learns whatever the units, the outliers and the hooks."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from models import build_with_defaults

from sb3_per import PrioritizedDQN, Rainbow

OBSERVATIONS = np.random.default_rng(1).uniform(-1, 1, (200, 2)).astype(np.float32)


class Bandit(gym.Env):
    """Each episode is one step. The right action is the sign of the first feature."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, reward=1.0, share_of_outliers=0.0):
        self.reward = reward
        self.share_of_outliers = share_of_outliers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        if self.np_random.random() < self.share_of_outliers:
            self.obs[0] = 9999
        return self.obs, {}

    def step(self, action):
        return self.obs, self.reward * float(action == (self.obs[0] > 0)), True, False, {}


def trained(cls, env, steps=500, **settings):
    return build_with_defaults(env, cls, learning_starts=100, train_freq=1, batch_size=32, **settings).learn(steps)


def accuracy(model):
    actions, _ = model.predict(OBSERVATIONS, deterministic=True)
    return np.mean(actions == (OBSERVATIONS[:, 0] > 0))


def best_value(model):
    return model.q_net(th.from_numpy(OBSERVATIONS)).amax(dim=1).mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("base", [PrioritizedDQN, Rainbow])
@pytest.mark.parametrize(("stored", "bonus"), [(1000, 0), (0.01, 1)])
def test_a_hook_may_give_the_targets_other_rewards(base, stored, bonus):
    class Shaped(base):
        def compute_target(self, batch):
            return super().compute_target(batch._replace(rewards=batch.rewards.sign() + bonus))

    model = trained(Shaped, Bandit(stored))
    assert accuracy(model) > 0.95
    assert best_value(model) == pytest.approx(1 + bonus, abs=0.2)


@pytest.mark.slow
def test_a_rare_huge_observation_does_not_flatten_its_feature():
    assert accuracy(trained(PrioritizedDQN, Bandit(share_of_outliers=0.01), steps=1_000)) > 0.95


def test_tiny_rewards_are_learned():
    assert accuracy(trained(PrioritizedDQN, Bandit(1e-6))) > 0.95


@pytest.mark.slow
def test_weights_from_a_fixed_range_keep_their_values(tmp_path):
    network = {"net_arch": [64, 64]}
    trained(Rainbow, Bandit(4), v_min=-10, v_max=10, policy_kwargs=network).save(tmp_path / "model")
    model = Rainbow("MlpPolicy", Bandit(0.1), learning_rate=1e-9, policy_kwargs=network, seed=0)
    model.set_parameters(tmp_path / "model")
    before = best_value(model)
    assert best_value(model.learn(104)) == pytest.approx(before, rel=0.25)


@pytest.mark.slow
def test_the_range_makes_room_for_munchausens_term():
    model = trained(Rainbow, Bandit(0.1), 1_000, munchausen_weight=0.9, target_update_interval=10, noisy=False)
    assert model.v_min < -0.5


def test_each_call_of_learn_has_the_whole_default_learning_rate():
    model = build_with_defaults(Bandit(), batch_size=4)
    for _ in range(10):
        model.learn(40, reset_num_timesteps=False)
    rates = []

    def note_rate(*_):
        rates.append(model.lr_schedule(model._current_progress_remaining))
        return True

    model.learn(100, note_rate, reset_num_timesteps=False)
    assert rates[1:70] == [1e-3] * 69
    assert rates[-1] == 5e-5
