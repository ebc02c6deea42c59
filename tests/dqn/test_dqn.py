import copy
import functools
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from helpers import (
    IN_PROCESSES,
    Noise,
    assert_same,
    atari,
    everything,
    flat,
    fused_only,
    record_batches,
    set_home,
    stuck,
)
from models import SPACES, build, priorities
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage
from stable_baselines3.dqn.policies import DQNPolicy

import sb3_per
from sb3_per import PrioritizedDQN, PrioritizedReplayBuffer
from sb3_per._buffers.buffer import store_of

PICTURE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
POLICIES = SPACES | {"CnnPolicy": PICTURE}  # channel-last


def model_of(env="CartPole-v1", policy=None, cls=PrioritizedDQN, **settings):
    return build(env, cls, policy, **{"learning_starts": 50} | settings)


def gradients(model):
    return th.cat([parameter.grad.flatten() for parameter in model.q_net.parameters()])


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_uniform_step_matches_stock_dqn(policy, n_steps):
    settings = {"policy": policy, "max_grad_norm": 0.1, "learning_starts": 999, "learning_rate": 1e-3}
    ours = model_of(
        Noise(POLICIES[policy]), replay={"prioritization": "uniform"}, double_q=False, n_steps=n_steps, **settings
    )
    stock = model_of(Noise(POLICIES[policy]), cls=DQN, **settings)
    for model in (ours, stock):
        model.learn(100)
    stock.replay_buffer = copy.deepcopy(ours.replay_buffer)
    before = ours.policy.parameters_to_vector()
    for model in (ours, stock):
        model.train(1, 32)
    th.testing.assert_close(gradients(ours), gradients(stock), rtol=1e-3, atol=1e-7)
    steps = [model.policy.parameters_to_vector() - before for model in (ours, stock)]
    assert np.abs(steps[0] - steps[1]).mean() < 1e-3 * np.abs(steps[1]).mean()
    assert ours.logger.name_to_value["train/loss"] == pytest.approx(stock.logger.name_to_value["train/loss"])


@pytest.mark.parametrize(
    ("double_q", "signal", "replay"),
    [
        (True, "td", {}),
        (False, "td", {}),
        (True, "reducible", {}),
        (True, "td", {"prioritization": "lap", "epsilon": 0.3}),
    ],
)
def test_loss_and_priorities_against_a_calculation_by_hand(double_q, signal, replay):
    settings = {
        "double_q": double_q,
        "priority_signal": signal,
        "n_steps": 2,
        "learning_rate": 1e-2,
        "max_grad_norm": 1e9,
    }
    model = model_of(Noise(POLICIES["MlpPolicy"]), replay=replay, **settings).learn(300)
    online, target, batches = copy.deepcopy(model.q_net), model.q_net_target, record_batches(model.replay_buffer)
    online.zero_grad()
    model.train(1, 16)

    (batch,), threshold, losses, priorities = batches, replay.get("epsilon", 1), [], []

    def huber(error):
        return error**2 / 2 if abs(error) < threshold else threshold * (abs(error) - threshold / 2)

    for obs, action, next_obs, done, reward, discount, weight in zip(*batch[:7], strict=True):
        best = (online if double_q else target)(next_obs[None]).argmax()
        goal = (reward + (1 - done) * discount * target(next_obs[None])[0, best]).item()
        error = goal - online(obs[None])[0, action.item()]
        losses.append(weight * huber(error))
        reducible = (huber(error) - huber(goal - target(obs[None])[0, action.item()])).item()
        size = abs(error.item())
        priorities.append(
            max(reducible, 0) + 0.01 if signal == "reducible" else max(size, 0.3) if replay else size + 1e-6
        )
    (sum(losses) / 16).backward()
    assert (batch.weights.min() == 1) == bool(replay)
    th.testing.assert_close(gradients(model), th.cat([p.grad.flatten() for p in online.parameters()]))
    assert model.replay_buffer.get_priorities(batch.indices) == pytest.approx(priorities, abs=1e-5)


def test_overridden_hooks_are_weighted_per_row():
    class Fixed(PrioritizedDQN):
        def compute_loss(self, batch, q_values, targets):
            return q_values[:, 0] * 0 + th.where(th.as_tensor(batch.indices) == 0, 1.0, 3.0)  # (B,), not (B, 1)

        def compute_priority(self, batch, q_values, targets):
            return th.full((len(targets), 1), 3.0)

    model = model_of(cls=Fixed, replay={"alpha": 1, "beta": 1, "epsilon": 0}, train_freq=2).learn(2)
    model.replay_buffer.update_priorities([0, 1], [1, 2])
    model.train(1, 3)
    assert model.logger.name_to_value["train/loss"] == pytest.approx((1 * 1 + 2 * 3 * 0.5) / 3)
    assert model.replay_buffer.get_priorities([0, 1]).tolist() == [3, 3]


def test_weights_follow_each_transitions_last_error_while_the_buffer_wraps():
    last_errors, checked = {}, []

    class Audited(PrioritizedDQN):
        def compute_priority(self, batch, q_values, targets):
            errors = super().compute_priority(batch, q_values, targets)
            keys = [row.tobytes() for row in batch.observations.numpy()]
            if seen := [row for row, key in enumerate(keys) if key in last_errors]:
                products = batch.weights.numpy()[seen, 0] * [last_errors[keys[row]] ** 0.3 for row in seen]
                assert products == pytest.approx(products[0], rel=1e-4)
                checked.append(len(seen))
            last_errors.update(zip(keys, errors.abs().flatten().tolist(), strict=True))
            return errors

    model_of("Acrobot-v1", cls=Audited, replay={"alpha": 0.6, "beta": 0.5, "epsilon": 0}, buffer_size=100).learn(600)
    assert sum(checked) > 3000


@pytest.mark.slow
def test_it_learns_a_sparse_task():
    env = gym.make("FrozenLake-v1", is_slippery=False)
    settings = {"learning_rate": 2e-3, "gamma": 0.9, "target_update_interval": 50, "train_freq": 1}
    model = model_of(env, buffer_size=5000, learning_starts=2000, exploration_final_eps=1, **settings).learn(3000)
    obs, _ = env.reset()
    for _ in range(6):  # the shortest way
        obs, reward, *_ = env.step(model.predict(obs, deterministic=True)[0].item())
    assert reward == 1


def test_schedules_logs_and_repeatability(tmp_path):
    make_model = functools.partial(model_of, n_steps=3, gamma=0.9, replay={"alpha": lambda left: left})
    first = make_model()
    first.set_logger(configure(str(tmp_path), ["csv", "log", "tensorboard"]))
    buffer = first.learn(400).replay_buffer
    assert (buffer.gamma, buffer.n_steps, buffer.alpha, buffer.beta) == (0.9, 3, 0, 1)
    columns = (tmp_path / "progress.csv").read_text().splitlines()[0].split(",")
    assert {"replay/beta", "replay/weight_min", "replay/sampled_age"} <= set(columns)
    assert_same(first.policy.parameters_to_vector(), make_model().learn(400).policy.parameters_to_vector())


def test_a_falling_learning_rate_stops_at_zero_when_the_last_rollout_passes_the_end():
    model = model_of(learning_rate=lambda left: 1e-3 * left, train_freq=64).learn(100)
    assert (model.num_timesteps, model.policy.optimizer.param_groups[0]["lr"]) == (128, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replay": {"gamma": 0.5}}, "gamma"),
        ({"replay": {"n_steps": 2}, "n_steps": 3}, "n_steps"),
        ({"priority_signal": "relo"}, "priority_signal"),
        ({"replay_buffer_class": "nope"}, "prioritized"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        model_of(**settings)


def test_one_step_on_the_model_defers_to_the_buffer():
    assert model_of(replay_buffer_class="multi-step").learn(60).replay_buffer.n_steps == 3


def test_a_diverged_network_stops_training_before_it_spreads():
    model = model_of().learn(60)
    before = model.q_net.parameters_to_vector()
    next(model.q_net_target.parameters()).data.fill_(np.nan)
    with pytest.raises(ValueError, match="finite"):
        model.train(1, 8)
    assert_same(model.q_net.parameters_to_vector(), before)


@pytest.mark.parametrize(
    ("make_env", "depth"),
    [
        (lambda: VecFrameStack(make_vec_env("CartPole-v1", 2), 3), 3),
        (lambda: VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 2), 5)), 5),
        (lambda: FrameStackObservation(gym.make("CartPole-v1"), 2), 2),
        (lambda: make_vec_env("CartPole-v1", 2, **IN_PROCESSES), 1),
    ],
)
def test_it_finds_the_stack_depth(make_env, depth):
    model = model_of(make_env()).learn(200)
    model.env.close()
    assert store_of(model.replay_buffer).options.frame_stack == depth


def test_real_training_stores_what_sb3s_buffer_stores():
    """VecNormalize distorts each terminal stack, and SubprocVecEnv casts nothing."""
    env = make_vec_env("CartPole-v1", 2, **IN_PROCESSES)
    stock = ReplayBuffer(
        100, (env := VecNormalize(VecFrameStack(env, 4))).observation_space, env.action_space, "cpu", 2
    )

    class Both(PrioritizedReplayBuffer):
        def add(self, *step):
            stock.add(*step)
            super().add(*step)

    buffer = model_of(env, buffer_size=100, replay_buffer_class=Both).learn(360).replay_buffer
    env.close()
    assert stock.dones.any()
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        assert_same(getattr(buffer, name)[:], getattr(stock, name))


def test_vec_normalize_inside_the_stack_is_named_as_the_cause():
    with pytest.raises(ValueError, match="VecNormalize inside VecFrameStack"):
        model_of(VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 4)).learn(10)


def test_real_atari():
    model = model_of(atari(), "CnnPolicy", n_steps=3, batch_size=4, replay={"compress": True}).learn(300)
    assert model.replay_buffer.nbytes < 300 * 1000
    assert len(set(model.replay_buffer.get_priorities(model.replay_buffer.stored_indices()))) > 20


@pytest.mark.parametrize("how", ["learn", "set_env", "reload", "optimize_memory_usage", "going on"])
def test_episodes_do_not_join_on_resume(how, tmp_path):
    model = model_of(stuck(), n_steps=3, gamma=0.5, optimize_memory_usage=how == "optimize_memory_usage").learn(4)
    if how == "set_env":
        model.set_env(stuck())
    elif how == "reload":
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        model = PrioritizedDQN.load(tmp_path / "model", stuck())
        model.load_replay_buffer(tmp_path / "buffer")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The last trajectory")
        model.learn(4, reset_num_timesteps=how in ("learn", "optimize_memory_usage"))
    batch = model.replay_buffer.get([1, 2, 3])
    assert flat(batch.discounts) == ([0.125] * 3 if how == "going on" else [0.125, 0.25, 0.5])
    assert not batch.dones.any()


@pytest.mark.parametrize("policy", POLICIES)
def test_dueling_heads(policy, tmp_path):
    model = model_of(Noise(POLICIES[policy]), policy, policy_kwargs={"dueling": True}).learn(80)
    obs, network = model.replay_buffer.sample(5).observations, model.q_net
    features = network.extract_features(obs, network.features_extractor)
    th.testing.assert_close(network(obs).mean(dim=1, keepdim=True), network.q_net.value(features))
    assert network.q_net.value[-1].weight.grad.any()
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    assert_same(PrioritizedDQN.load(tmp_path / "model", device="cpu").q_net(obs), network(obs))
    network.save(tmp_path / "network")
    assert_same(type(network).load(tmp_path / "network", "cpu")(obs), network(obs))
    assert_same(pickle.loads(pickle.dumps(model.policy)).q_net(obs), network(obs))
    assert_same(getattr(sb3_per, f"Dueling{policy}").load(tmp_path / "policy", "cpu").q_net(obs), network(obs))


class OwnPolicy(DQNPolicy):
    pass


@pytest.mark.parametrize("cls", [OwnPolicy, sb3_per.DuelingMlpPolicy])
@pytest.mark.parametrize("dueling", [True, False])
def test_the_dueling_option_on_a_policy_class(cls, dueling, tmp_path):
    policy = model_of(policy=cls, policy_kwargs={"dueling": dueling}).policy
    policy.save(tmp_path / "policy")
    for loaded in (pickle.loads(pickle.dumps(policy)), type(policy).load(tmp_path / "policy", "cpu")):
        assert (isinstance(loaded, cls), hasattr(loaded.q_net.q_net, "value")) == (True, dueling)
        assert_same(loaded.q_net(th.eye(4)), policy.q_net(th.eye(4)))


@fused_only
def test_a_chosen_optimizer_is_left_alone():
    assert model_of().policy.optimizer.param_groups[0]["fused"]
    assert not model_of(policy_kwargs={"optimizer_kwargs": {"eps": 1e-4}}).policy.optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize("cls", [ReplayBuffer, HerReplayBuffer])
def test_a_foreign_buffer_trains_and_says_so_once(cls):
    env, policy = (BitFlippingEnv(3), "MultiInputPolicy") if cls is HerReplayBuffer else ("CartPole-v1", "MlpPolicy")
    with pytest.warns(UserWarning, match="without priorities") as caught:
        model = model_of(env, policy, replay_buffer_class=cls).learn(100).learn(100)
    assert (len(caught), model._n_updates > 0) == (1, True)


@pytest.mark.parametrize("name", ["prioritized", "multi-step", "frame-stack", "reward-balanced", "multi-stream"])
def test_stock_dqn_works_with_each_class(name):
    env, cls = VecFrameStack(make_vec_env("CartPole-v1", 2), 4), sb3_per.get_buffer_class(name)
    model = model_of(env, cls=DQN, replay_buffer_class=cls, gradient_steps=8).learn(300)
    assert model.replay_buffer.n_transitions == 304
    assert (len(set(priorities(model))) > 100) == (name in ("prioritized", "multi-stream"))


def test_saving_and_resuming(tmp_path):
    replay = {"beta": (0.2, 0.8), "alpha": lambda left: left, "streams": {"a": {"size": 50}, "b": {}}}
    model = model_of(make_vec_env("CartPole-v1", 2), n_steps=3, double_q=False, replay=replay)
    model.learn(200, CheckpointCallback(100, tmp_path, save_replay_buffer=True))
    resumed = PrioritizedDQN.load(tmp_path / "rl_model_200_steps", make_vec_env("CartPole-v1", 4))
    assert (resumed.double_q, resumed.replay_buffer.nbytes < 50_000) == (False, True)
    resumed.load_replay_buffer(tmp_path / "rl_model_replay_buffer_200_steps")
    buffer = resumed.learn(208, reset_num_timesteps=False).replay_buffer
    assert (buffer.n_transitions, buffer.n_envs, buffer.alpha, buffer.beta) == (198 + 208, 4, 0, 0.8)


def test_a_model_with_streams_by_env_loads_to_play(tmp_path):
    model_of(make_vec_env("CartPole-v1", 2), replay={"streams": {"a": {"envs": [0]}, "b": {"envs": [1]}}}).save(
        tmp_path / "m"
    )
    assert PrioritizedDQN.load(tmp_path / "m", gym.make("CartPole-v1")).replay_buffer.n_envs == 1


def test_a_failed_load_or_save_loses_nothing(tmp_path):
    model = model_of().learn(60)
    buffer = model.replay_buffer
    model_of("Acrobot-v1").save_replay_buffer(tmp_path / "other")
    (tmp_path / "cut.pkl").write_bytes((tmp_path / "other.pkl").read_bytes()[:-9])
    for name, message in (("other", "observation_space"), ("cut", "cut short")):
        with pytest.raises(ValueError, match=message):
            model.load_replay_buffer(tmp_path / name)
    assert model.replay_buffer is buffer
    before, buffer.note = (tmp_path / "other.pkl").read_bytes(), (x for x in ())
    with pytest.raises(TypeError, match="pickle"):
        model.save_replay_buffer(tmp_path / "other")
    assert (tmp_path / "other.pkl").read_bytes() == before


@pytest.mark.parametrize(("policy", "n_steps"), [("MlpPolicy", 1), ("MlpPolicy", 3), ("MultiInputPolicy", 1)])
def test_moving_over_from_stock_dqn(policy, n_steps, tmp_path):
    make_env = functools.partial(make_vec_env, lambda: Noise(POLICIES[policy]))
    stock = model_of(make_env(2), policy, cls=DQN, n_steps=n_steps).learn(200)
    stock.save(tmp_path / "model")
    stock.save_replay_buffer(tmp_path / "buffer")
    with pytest.warns(UserWarning, match="PrioritizedReplayBuffer replaces"):
        model = PrioritizedDQN.load(tmp_path / "model", make_env(1), gamma=0.9)
    model.load_replay_buffer(tmp_path / "buffer")
    buffer = model.replay_buffer
    assert (type(buffer), buffer.n_steps, buffer.gamma, model.replay_buffer_kwargs) == (
        PrioritizedReplayBuffer,
        n_steps,
        0.9,
        {},
    )
    assert_same(model.policy.parameters_to_vector(), stock.policy.parameters_to_vector())
    buffer.n_steps = 1
    assert sorted(flat(everything(buffer).rewards)) == sorted(flat(stock.replay_buffer.rewards[:100]))
    model.learn(40, reset_num_timesteps=False)
    assert len(set(buffer.get_priorities(np.arange(200)))) > 50


def test_loading_a_stock_dqn_keeps_her(tmp_path):
    model_of(BitFlippingEnv(3), "MultiInputPolicy", cls=DQN, replay_buffer_class=HerReplayBuffer).save(
        tmp_path / "model"
    )
    with pytest.warns(UserWarning, match="without priorities"):
        assert type(PrioritizedDQN.load(tmp_path / "model", BitFlippingEnv(3)).replay_buffer) is HerReplayBuffer


class Forbidding(DQNPolicy):
    """Fills the value of the last action with minus infinity."""

    def make_q_net(self):
        network = super().make_q_net()
        network.register_forward_hook(lambda _, __, values: values.masked_fill(th.arange(3) == 2, -th.inf))
        return network


@pytest.mark.parametrize(
    ("cls", "settings", "floor"),
    [
        (PrioritizedDQN, {}, 1e-6),
        (PrioritizedDQN, {"priority_signal": "reducible"}, 0.01),
        (DQN, {"replay_buffer_class": PrioritizedReplayBuffer}, 1e-6),
    ],
)
def test_forbidden_actions_at_minus_infinity_train_and_get_the_least_priority(cls, settings, floor):
    model = model_of(Noise(POLICIES["MlpPolicy"]), Forbidding, cls, **settings)
    buffer = model.learn(200).replay_buffer
    is_forbidden = everything(buffer).actions[:50, 0].numpy() == 2
    assert set(buffer.get_priorities(np.arange(50))[is_forbidden]) == {floor}
    assert np.isfinite(model.policy.parameters_to_vector()).all()


class Plain(PrioritizedReplayBuffer):
    def sample(self, *args, **kwargs):
        return ReplayBufferSamples(*super().sample(*args, **kwargs)[:5])


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
def test_a_subclass_that_returns_sb3s_tuple_is_told_what_to_return(cls):
    with pytest.raises(TypeError, match=r"Plain.sample.*batch\._replace"):
        model_of(cls=cls, replay_buffer_class=Plain).learn(60)


def test_vec_normalize_over_channel_last_images_is_told_where_the_transposing_goes():
    def make_env():
        return make_vec_env(lambda: Noise(PICTURE))

    with pytest.raises(ValueError, match=r"VecNormalize\(VecTransposeImage\(env\)\)"):
        model_of(VecNormalize(make_env(), norm_obs=False), "CnnPolicy").learn(4)
    assert (
        model_of(VecNormalize(VecTransposeImage(make_env()), norm_obs=False), "CnnPolicy").learn(4).num_timesteps == 4
    )


def test_a_streams_name_stays_one_column(tmp_path):
    names = ["maze(5,5)", 'say "a"', "two\nlines"]
    model = model_of(replay={"streams": {names[0]: {}, **{name: {"size": 1} for name in names[1:]}}})
    model.set_logger(configure(str(tmp_path), ["csv", "json"]))
    model.learn(300, log_interval=1)
    for log in (pd.read_csv(tmp_path / "progress.csv"), pd.read_json(tmp_path / "progress.json", lines=True)):
        assert (log["replay/stored/maze(5,5)"] - log["time/total_timesteps"]).abs().max() < 100
        assert {column for column in log if "stored/" in column} == {
            f"replay/stored/{name}" for name in (*names[:2], r"two\nlines")
        }


@pytest.mark.filterwarnings("ignore:Loading a stock DQN")
@fused_only
def test_fused_adam_is_decided_after_loading(tmp_path, monkeypatch):
    model_of(cls=DQN).learn(60).save(tmp_path / "stock")
    model = PrioritizedDQN.load(tmp_path / "stock", gym.make("CartPole-v1"), "cpu").learn(60)
    assert model.policy.optimizer.param_groups[0]["fused"]
    model.save(tmp_path / "ours")
    monkeypatch.setattr(th, "__version__", type(th.__version__)("2.3.1"))
    model = PrioritizedDQN.load(tmp_path / "ours", gym.make("CartPole-v1"), "cpu").learn(60)
    assert not model.policy.optimizer.param_groups[0]["fused"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    set_home(monkeypatch, tmp_path)
    model = model_of().learn(4, sb3_per.AtomicCheckpointCallback(9, "~/checkpoints"))
    model.save("~/model")
    model.save_replay_buffer("~/buffer")
    PrioritizedDQN.load("~/model").load_replay_buffer("~/buffer")
    assert sb3_per.load_checkpoint("~/checkpoints", gym.make("CartPole-v1")).num_timesteps == 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["buffer.pkl", "checkpoints", "model.zip"]


class Boosting(sb3_per.SumTreeReplayBuffer):
    def __init__(self, *args, boost=1, **kwargs):
        super().__init__(*args, **kwargs)
        self.boost, self.n_updates = boost, 0

    def update_priorities(self, indices, errors):
        self.n_updates += 1


def test_an_override_of_update_priorities_is_called_under_uniform_replay():
    model = build(replay_buffer_class=Boosting).learn(40)
    assert model.replay_buffer.n_updates == model._n_updates > 0
