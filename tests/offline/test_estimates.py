"""``estimate_return`` against values that are known exactly."""

import copy
import random

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import assert_same, everything
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_per import (
    PlaceholderEnv,
    PrioritizedDQN,
    ReturnEstimate,
    SumTreeReplayBuffer,
    estimate_return,
    learn_offline,
    read_log,
)

PRICES = spaces.Box(900, 1100, (2,))
N_STATES = 6


class Rule:
    """A policy with nothing but ``predict``."""

    def __init__(self, choose):
        self.choose = choose

    def predict(self, obs, state=None, episode_start=None, deterministic=False):
        return self.choose(obs), None


def always(action):
    return Rule(lambda obs: np.full(len(obs), action))


def ring_log(n_episodes=20, length=10):
    """A random walk on a ring of states. Action 1 moves on, and 0 stays. The reward is the state's number."""
    actions = np.random.default_rng(0).integers(2, size=(n_episodes, length))
    next_states = actions.cumsum(axis=1) % N_STATES
    states = (next_states - actions) % N_STATES
    return {
        "observations": states.ravel(),
        "actions": actions.ravel(),
        "rewards": states.ravel().astype(float),
        "next_observations": next_states.ravel(),
        "terminals": np.zeros(actions.size, bool),
        "timeouts": np.arange(actions.size) % length == length - 1,
    }


def ring_value(moving, gamma):
    """The value of state 0, for a policy that moves on with this probability."""
    moves = (1 - moving) * np.eye(N_STATES) + moving * np.roll(np.eye(N_STATES), 1, axis=1)
    return np.linalg.solve(np.eye(N_STATES) - gamma * moves, np.arange(N_STATES))[0]


def decisions(observations, actions, rewards, **more):
    """A log of one-step episodes."""
    terminals = np.ones(len(rewards), bool)
    return {"observations": observations, "actions": actions, "rewards": rewards, "terminals": terminals, **more}


def price_log(count=300, n_actions=3):
    """One-step episodes whose reward is the action's number."""
    rng = np.random.default_rng(0)
    actions = rng.integers(n_actions, size=count)
    return decisions(rng.normal(1_000, 20, (count, 2)).astype(np.float32), actions, actions.astype(float))


def model_for(cls, observation_space=PRICES, action_space=None, wrap=lambda env: env, policy="MlpPolicy", **settings):
    action_space = spaces.Discrete(3) if action_space is None else action_space
    env = wrap(make_vec_env(lambda: PlaceholderEnv(observation_space, action_space)))
    if cls not in (PPO, RecurrentPPO):
        settings["buffer_size"] = 1_000
    return cls(policy, env, seed=0, device="cpu", policy_kwargs={"net_arch": [16]}, **settings)


def holds(estimate, gain):
    return estimate.gain_low <= gain <= estimate.gain_high


@pytest.mark.parametrize("gamma", [0.9, pytest.param(0.9999, marks=pytest.mark.slow)])
def test_a_timeout_is_bootstrapped_from(gamma):
    estimate = estimate_return(always(1), ring_log(40), gamma=gamma, seed=0)
    assert estimate.value == pytest.approx(ring_value(1, gamma), rel=0.01)
    assert estimate.logged_value == pytest.approx(ring_value(0.5, gamma), rel=0.15)
    assert holds(estimate, ring_value(1, gamma) - ring_value(0.5, gamma))
    assert estimate.agreement == ring_log(40)["actions"].mean()


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [0, 0.9, 1])
def test_episodes_that_terminate_at_a_deadline_which_the_observations_do_not_show(gamma):
    log = ring_log(100)
    log["terminals"] = log.pop("timeouts")
    log["rewards"] += 1
    estimate = estimate_return(always(1), log, gamma=gamma, seed=0)
    discounts = gamma ** np.arange(10)
    assert estimate.value == pytest.approx(discounts @ (1 + np.arange(10) % N_STATES), rel=0.05, abs=0.05)
    assert estimate.logged_value == pytest.approx(np.mean(log["rewards"].reshape(-1, 10) @ discounts), rel=0.03)


@pytest.mark.slow
def test_a_policy_that_outlives_the_logged_episodes():
    actions = np.random.default_rng(0).integers(2, size=400)
    log = {"observations": np.zeros(400), "actions": actions, "rewards": np.ones(400), "terminals": actions == 0}
    estimate = estimate_return(always(1), log | {"next_observations": np.zeros(400)}, gamma=0.95, seed=0)
    assert estimate.value == pytest.approx(20, rel=0.01)
    assert estimate.logged_value == pytest.approx(1 / (1 - 0.95 * actions.mean()), rel=0.01)


@pytest.mark.slow
def test_units_do_not_matter():
    rng = np.random.default_rng(0)
    wanted = rng.uniform(-1, 1, (500, 1))
    doses = rng.uniform(-1, 1, (500, 1))
    rewards = -np.square(doses - wanted)[:, 0]
    plain = estimate_return(Rule(lambda obs: obs / 2), decisions(wanted, doses, rewards), gamma=0.9, seed=0)
    assert plain.value == pytest.approx(-np.square(wanted / 2).mean(), abs=0.02)
    assert plain.logged_value == pytest.approx(rewards.mean(), abs=0.005)
    assert plain.agreement == pytest.approx(0.2, abs=0.05)

    log = decisions(1e12 + 1e3 * wanted, 1e-6 * doses, 1e9 + 1e7 * rewards)
    scaled = estimate_return(Rule(lambda obs: 1e-9 * (obs - 1e12) / 2), log, gamma=0.9, seed=0)
    assert (scaled.value - 1e9) / 1e7 == pytest.approx(plain.value, abs=0.005)
    assert scaled.agreement == plain.agreement


def test_a_model_acts_with_its_statistics_and_is_left_as_it_was(tmp_path, capsys):
    log = price_log()
    model = model_for(PrioritizedDQN, wrap=VecNormalize)
    model.replay_buffer.add_from(log)
    learn_offline(model, 1)
    actions, _ = model.predict(model.env.normalize_obs(log["observations"]), deterministic=True)
    assert (actions != model.predict(log["observations"], deterministic=True)[0]).mean() > 0.2
    model.save(tmp_path / "model")
    loaded = PrioritizedDQN.load(tmp_path / "model", device="cpu")
    model.policy.set_training_mode(True)

    def state():
        modes = [module.training for module in model.policy.modules()]
        generators = np.random.get_state()[1].copy(), np.random.get_state()[2], th.get_rng_state(), random.getstate()[1]
        data = model.policy.parameters_to_vector(), model.env.obs_rms.mean.copy(), everything(model.replay_buffer)
        return modes, generators, data, copy.deepcopy(model.replay_buffer).sample(8)

    before = state()
    estimate = estimate_return(model, model.replay_buffer, seed=1)
    assert_same(state(), before)
    assert estimate.value == pytest.approx(actions.mean(), abs=0.05)
    assert estimate.agreement == np.mean(actions == log["actions"])
    assert estimate.gamma == model.gamma
    assert not capsys.readouterr().err

    with th.inference_mode():
        assert estimate_return(loaded, log, seed=1, progress_bar=True) == estimate
    assert "100%" in capsys.readouterr().err


@pytest.mark.slow
def test_a_stock_model_with_continuous_actions_and_a_stock_buffer():
    model = model_for(SAC, spaces.Box(-1, 1, (2,)), spaces.Box(100, 300, (1,)))
    buffer = ReplayBuffer(300, model.observation_space, model.action_space, "cpu")
    rng = np.random.default_rng(0)
    for obs, scaled in zip(rng.uniform(-1, 1, (300, 2)), rng.uniform(-1, 1, (300, 1)), strict=True):
        buffer.add(obs, obs, scaled, 200 + 100 * scaled, np.ones(1), [{}])
    actions, _ = model.predict(buffer.observations[:, 0], deterministic=True)
    assert estimate_return(model, buffer, seed=0).value == pytest.approx(actions.mean(), abs=3)


@pytest.mark.slow
def test_single_frames_are_stacked_for_a_model_without_a_buffer():
    model = model_for(PPO, spaces.Box(-1, 1, (2,)), wrap=lambda env: VecFrameStack(env, 3))
    log = price_log()
    log["observations"] = (log["observations"] - 1_000) / 100
    actions, _ = model.predict(np.pad(log["observations"], [(0, 0), (4, 0)]), deterministic=True)
    assert estimate_return(model, log, seed=0).agreement == np.mean(actions == log["actions"])


@pytest.mark.slow
@pytest.mark.parametrize("space", [spaces.MultiDiscrete([3, 2], start=[5, -1]), spaces.MultiBinary(2)], ids=str)
def test_several_decisions_and_dict_observations(space):
    parts = spaces.Dict(day=spaces.Discrete(3, start=1), level=spaces.Box(-1, 1, (1,)))
    model = model_for(PrioritizedDQN, parts, space, policy="MultiInputPolicy")
    space.seed(0)
    rng = np.random.default_rng(0)
    obs = {"day": rng.integers(1, 4, 400), "level": rng.uniform(-1, 1, (400, 1))}
    logged = np.array([space.sample() for _ in range(400)])
    actions, _ = model.predict(obs, deterministic=True)
    estimate = estimate_return(model, decisions(obs, logged, logged @ [1, -2] + obs["day"]), seed=0)
    assert estimate.value == pytest.approx(np.mean(actions @ [1, -2] + obs["day"]), abs=0.1)


def masked_model():
    """It prefers action 2 to 1, and 1 to 0."""
    model = model_for(PrioritizedDQN, spaces.Discrete(2), action_masking=True, gamma=0.5)
    *_, weight, bias = model.q_net.parameters()
    weight.data.zero_()
    bias.data.copy_(th.arange(3.0))
    return model


@pytest.mark.parametrize("source", ["mapping", pytest.param("buffer", marks=pytest.mark.slow)])
def test_a_forbidden_action_is_not_credited(source):
    # The two states take turns. State 0 forbids action 2. The reward is the action's number.
    states = np.arange(800) % 2
    actions = np.random.default_rng(0).integers(2 + states)
    masks = np.array([[1, 1, 0], [1, 1, 1]], bool)
    log = decisions(states, actions, actions, next_observations=1 - states, action_mask=masks[states])
    log |= {"terminals": np.zeros(800, bool), "timeouts": np.arange(800) % 4 == 3}
    log["next_action_mask"] = masks[1 - states]
    model = masked_model()
    if source == "buffer":  # which keeps only the next masks
        model.replay_buffer.add_from(log)
        log = model.replay_buffer
    assert estimate_return(model, log, seed=0).value == pytest.approx((1 + 0.5 * 2) / (1 - 0.25), rel=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*NaN or an infinity")
def test_a_rule_that_draws_at_random_and_expects_gaps():
    log = price_log()
    log["observations"][::3, 0] = np.nan
    rule = Rule(lambda obs: np.where(np.isnan(obs[:, 0]), 2, np.random.randint(2, size=len(obs))))
    estimate = estimate_return(rule, log, gamma=0.9, seed=0)
    assert estimate.value == pytest.approx(2 / 3 + 1 / 3, abs=0.1)
    np.random.seed(1)
    assert estimate_return(rule, log, gamma=0.9, seed=0) == estimate


@pytest.mark.slow
def test_untried_actions_widen_the_interval_of_a_table():
    # Below a price of 0.3 nobody has tried to buy, and buying there would be a disaster.
    rng = np.random.default_rng(0)
    prices = rng.random(4_000)
    bought = rng.integers(2, size=4_000) * (prices > 0.3)
    table = {"price": prices, "buy": bought, "profit": bought * 1.0}
    log = read_log(table, observations="price", actions="buy", rewards="profit", terminated=True)
    estimate = estimate_return(always(1), log, gamma=0.9, seed=0)
    assert estimate.gain_high - estimate.gain_low > 0.3
    assert holds(estimate, 0.7 - 0.35)


@pytest.mark.slow
def test_rows_with_one_label_are_resampled_together():
    rng = np.random.default_rng(0)
    customers = np.repeat(np.arange(12), 40)
    effects = rng.normal(size=12)
    offered = rng.integers(2, size=480)
    table = {"customer": customers, "x": rng.random(480), "profit": offered * effects[customers]}
    table["offer"] = np.array(["no", "yes"])[offered]
    log = read_log(table, observations="x", actions="offer", rewards="profit", episode="customer", terminated=True)
    estimate = estimate_return(always("Yes"), log, gamma=0.9, seed=0)
    assert estimate.agreement == offered.mean()
    standard_error = np.std(effects / 2, ddof=1) / 12**0.5
    assert estimate.gain_high - estimate.gain_low > 3 * standard_error


@pytest.mark.slow
@pytest.mark.parametrize("source", ["rounded next observations", "our full buffer", "a full stock buffer"])
def test_only_the_starts_of_episodes_are_first_states(source):
    log = ring_log(24)
    if source == "rounded next observations":
        log["observations"] = log["observations"].astype(float)
        log["next_observations"] = log["next_observations"] + 1e-3 * (np.arange(240) % 4 == 0)
    else:
        cls = SumTreeReplayBuffer if source == "our full buffer" else ReplayBuffer
        buffer = cls(12 * 14, spaces.Discrete(N_STATES), spaces.Discrete(2), "cpu", n_envs=12)
        names = ("observations", "next_observations", "actions", "rewards", "timeouts")
        for *step, ends in zip(*(log[name].reshape(12, 20).T for name in names), strict=True):
            buffer.add(*step, ends, [{"TimeLimit.truncated": end} for end in ends])
        log = buffer
    assert estimate_return(always(1), log, gamma=0.5, seed=0).value == pytest.approx(ring_value(1, 0.5), rel=0.05)


@pytest.mark.filterwarnings("ignore:.*do not continue the row before")
def test_what_could_be_misread_is_refused():
    order = np.random.default_rng(0).permutation(200)
    with pytest.raises(ValueError, match="first states of its episodes are unknown"):
        estimate_return(always(1), {name: column[order] for name, column in ring_log().items()}, gamma=0.9)
    table = {"stock": np.arange(9), "order": [1, 2, 3] * 3, "profit": np.ones(9)}
    log = read_log(table, observations="stock", actions="order", rewards="profit", terminated=True)
    with pytest.raises(ValueError, match="could mean either"):
        estimate_return(always(1), log, gamma=0.9)


def test_a_log_that_cannot_judge_the_policy_is_refused():
    with pytest.raises(ValueError, match="the action 2, which the log never has"):
        estimate_return(always(2), price_log(n_actions=2), gamma=0.9)
    with pytest.raises(ValueError, match=r"in 100% of the steps .* a guess"):
        estimate_return(always(5.0), price_log() | {"actions": np.random.rand(300)}, gamma=0.9)
    log = price_log(3_000)
    log["actions"] = (log["observations"][:, 0] > 1_000).astype(int)
    with pytest.raises(ValueError, match="hardly ever does in such a state"):
        estimate_return(Rule(lambda obs: obs[:, 0] < 1_000), log, gamma=0.9, seed=0)
    with pytest.raises(ValueError, match=r"at least 5 episodes .* has 4"):
        estimate_return(always(1), ring_log(4), gamma=0.9)
    with pytest.raises(ValueError, match="finite only if episodes terminate"):
        estimate_return(always(1), ring_log(), gamma=1)
    with pytest.raises(ValueError, match="does not say which actions were allowed"):
        estimate_return(masked_model(), ring_log() | dict.fromkeys(("observations", "next_observations"), [0] * 200))


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (price_log() | {"rewards": np.full(300, np.nan)}, "rewards must be finite"),
        (price_log() | {"observations": np.zeros((300, 5))}, r"must have shape \(300, 2\)"),
        ({"observations": np.zeros((300, 2))}, "needs the key 'actions'"),
        (SumTreeReplayBuffer(10, PRICES, spaces.Discrete(3), "cpu", seed=0), "has no steps"),
        ("log.csv", "a mapping of arrays"),
    ],
)
def test_a_bad_log_is_refused_as_by_a_buffer(log, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimate_return(model_for(DQN), log)


def test_a_policy_that_cannot_be_judged_is_refused():
    log = price_log()
    for cls in (PrioritizedDQN, RecurrentPPO):
        with pytest.raises(ValueError, match="with a memory"):
            estimate_return(model_for(cls, policy="MlpLstmPolicy"), log)
    with pytest.raises(ValueError, match="images"):
        estimate_return(always(0), log | {"observations": np.zeros((300, 8, 8, 3), np.uint8)}, gamma=0.9)
    with pytest.raises(ValueError, match="at most 4,096 numbers or categories"):
        estimate_return(model_for(DQN, spaces.Discrete(5_000)), log)
    with pytest.raises(ValueError, match="has no gamma"):
        estimate_return(always(0), log)
    with pytest.raises(TypeError, match="policy must be a model"):
        estimate_return(gym.Env(), log)
    with pytest.raises(ValueError, match=r"one action .* for each observation"):
        estimate_return(Rule(lambda obs: 0), log, gamma=0.9)
    with pytest.raises(ValueError, match="NaN or infinity"):
        estimate_return(always(np.nan), log, gamma=0.9)
    with pytest.raises(ValueError, match="VecNormalize outermost"):
        estimate_return(model_for(PPO, wrap=lambda env: VecFrameStack(VecNormalize(env), 2)), log)


def test_a_stock_model_that_has_lost_its_statistics_is_refused(tmp_path):
    model = model_for(DQN, wrap=VecNormalize, replay_buffer_class=SumTreeReplayBuffer)
    model.replay_buffer.add_from(price_log())
    learn_offline(model, 1).save(tmp_path / "model")
    for env in (None, model_for(DQN, wrap=VecNormalize).env):
        with pytest.raises(ValueError, match=r"VecNormalize\.load"):
            estimate_return(DQN.load(tmp_path / "model", env, device="cpu"), price_log())


def test_the_result_prints_as_sentences_with_the_digits_that_count():
    assert str(ReturnEstimate(1258.43, 1251.12, 4.13, 10.49, 0.431, 0.9)).splitlines() == [
        "The policy is probably better than what was logged.",
        "Its estimated return is 1,258.4, against 1,251.1 for the logged actions, with a discount of 0.9.",
        "The 95% interval for its gain is from 4.1 to 10.5.",
        "It does about what was logged in 43% of the steps.",
    ]
    assert "probably worse" in str(ReturnEstimate(1, 3, -3, -1, 0.5, 0.9))
    assert "does not show whether" in str(ReturnEstimate(1, 1, 0, 0, 0.5, 0.9))
