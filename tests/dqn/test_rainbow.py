import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import FUSES, Noise, assert_same, record_batches
from models import PICTURE, SPACES, build
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.dqn.policies import DQNPolicy

import sb3_per
from sb3_per import AtomicCheckpointCallback, DQfD, PrioritizedDQN, Rainbow, load_checkpoint

OFF = {
    "atoms": {"n_atoms": 1},
    "noise": {"noisy": False},
    "double": {"double_q": False},
    "n-step": {"n_steps": 1},
    "dueling": {"policy_kwargs": {"dueling": False}},
    "priorities": {"replay_buffer_kwargs": {"prioritization": "uniform"}},
}


def model_of(policy="MlpPolicy", cls=Rainbow, env=None, **settings):
    return build(env or Noise(SPACES[policy]), cls, policy, **{"learning_starts": 40, "batch_size": 8} | settings)


def naive_projection(reward, discount, chances, atoms):
    projected = np.zeros(len(atoms))
    for atom, chance in zip(atoms, chances, strict=True):
        value = min(max(reward + discount * atom, atoms[0]), atoms[-1])
        for place, other in enumerate(atoms):
            projected[place] += chance * max(1 - abs(value - other) / (atoms[1] - atoms[0]), 0)
    return projected


@pytest.mark.parametrize("double_q", [True, False])
def test_target_loss_and_priority_against_naive_loops(double_q):
    model = model_of(n_atoms=5, v_min=-2, v_max=2, double_q=double_q, learning_rate=0.05).learn(60)
    # On an atom, at both ends, outside, terminal, and between atoms, each with a discount of its own
    rows = [(1, 1, 0), (0, 1, 0), (2, 0.5, 1), (-2, 0.5, 1), (9, 0.9, 0), (-9, 0.9, 1), (0.3, 0.81, 0), (-0.7, 0.9, 1)]
    rewards, discounts, dones = th.tensor(rows).T[..., None]
    batch = model.replay_buffer.sample(8)._replace(rewards=rewards, discounts=discounts, dones=dones)
    with th.no_grad():
        targets, chances = model.compute_target(batch), model.q_net.distribution(batch.observations)
        following = model.q_net_target.distribution(batch.next_observations)
        best = (model.q_net if double_q else model.q_net_target)(batch.next_observations).argmax(1)
    for row, (reward, discount, done) in enumerate(rows):
        expected = naive_projection(reward, discount * (1 - done), following[row, best[row]].numpy(), np.arange(-2, 3))
        assert targets[row].numpy() == pytest.approx(expected, abs=1e-6)
        pairs = [
            (one, other.item()) for one, other in zip(expected, chances[row, batch.actions[row, 0]], strict=True) if one
        ]
        found = (
            hook(batch, chances.log(), targets)[row].item() for hook in (model.compute_loss, model.compute_priority)
        )
        by_hand = sum(-p * np.log(q) for p, q in pairs), sum(p * np.log(p / q) for p, q in pairs)
        assert tuple(found) == pytest.approx(by_hand, abs=1e-5)
    th.testing.assert_close(model.q_net(batch.observations), chances @ model.q_net.support)


@pytest.mark.parametrize("policy", SPACES)
def test_with_all_six_parts_off_a_step_is_stock_dqns(policy):
    shared = {"learning_rate": 1e-3, "learning_starts": 999, "policy_kwargs": {"optimizer_kwargs": {"eps": 1.5e-4}}}
    off = {name: value for part in OFF.values() for name, value in part.items()}
    ours, stock = model_of(policy, **shared | off).learn(60), model_of(policy, DQN, **shared).learn(60)
    stock.policy.load_state_dict(ours.policy.state_dict())
    stock.replay_buffer, before = copy.deepcopy(ours.replay_buffer), ours.policy.parameters_to_vector()
    for model in (ours, stock):
        model.train(1, 32)
    steps = [model.policy.parameters_to_vector() - before for model in (ours, stock)]
    assert np.abs(steps[0] - steps[1]).max() < 1e-2 * np.abs(steps[1]).max()


@pytest.mark.parametrize("part", OFF)
def test_each_part_turns_off_alone(part):
    model = model_of(**OFF[part]).learn(80)
    batch = model.replay_buffer.sample(50)
    names = " ".join(model.q_net.state_dict())
    targets = model.compute_target(batch)
    for weight in model.q_net.parameters():
        weight.data.normal_()  # only Double Q-learning's targets depend on the online network
    is_on = {
        "atoms": targets.shape == (50, 51),
        "noise": "weight_std" in names and model.exploration_rate == 0,
        "double": not th.equal(model.compute_target(batch), targets),
        "n-step": batch.discounts is not None,
        "dueling": "advantage" in names,
        "priorities": batch.weights.min() < 1,
    }
    assert [name for name in OFF if not is_on[name]] == [part]


def test_the_papers_defaults_yield_to_the_users():
    model = Rainbow("CnnPolicy", Noise(PICTURE))
    group, buffer = model.policy.optimizer.param_groups[0], model.replay_buffer
    assert (group["lr"], group["eps"], buffer.alpha, buffer.n_steps) == (6.25e-5, 1.5e-4, 0.5, 3)
    assert bool(group["fused"]) == FUSES
    model = Rainbow("MlpPolicy", "CartPole-v1", 1e-3, replay_buffer_kwargs={"n_steps": 5, "alpha": 0.7})
    assert (model.learning_rate, model.replay_buffer.alpha, model.replay_buffer.n_steps) == (1e-3, 0.7, 5)


@pytest.mark.parametrize("policy", SPACES)
def test_noise_is_fresh_in_steps_and_exploration_and_absent_otherwise(policy):
    model = model_of(policy, noise_std=5).learn(44)
    obs, outputs = model.replay_buffer.sample(1).observations, []
    assert_same(model.q_net(obs), model.q_net(obs))
    one = model.observation_space.sample()
    assert len({model.predict(one, deterministic=True)[0].item() for _ in range(30)}) == 1
    assert len({model.predict(one)[0].item() for _ in range(30)}) > 1
    assert all(parameter.grad.any() for name, parameter in model.q_net.named_parameters() if "_std" in name)

    def target(batch):
        outputs.append(model.q_net_target(obs))
        return Rainbow.compute_target(model, batch)

    model.compute_target = target
    model.train(2, 8)
    assert len({values.detach().numpy().tobytes() for values in (*outputs, model.q_net_target(obs))}) == 3


@pytest.mark.parametrize("shape", [(1, 3), (63, 3), (64, 3), (8, 16, 3)])
def test_noise_is_factorised(shape):
    layer = model_of().q_net.noisy_layers[0]
    layer.noise = outputs, inputs = th.randn(64), th.randn(3)
    weight, bias = layer.weight + layer.weight_std * outputs.outer(inputs), layer.bias + layer.bias_std * outputs
    rows = th.rand(shape, requires_grad=True)
    got, wanted = (
        [result, *th.autograd.grad(result.square().mean(), [rows, *layer.parameters()])]
        for result in (layer(rows), rows @ weight.T + bias)
    )
    th.testing.assert_close(got, wanted)
    assert layer.weight_std.unique().tolist() == pytest.approx([0.5 / 3**0.5])


@pytest.mark.parametrize("policy", SPACES)
def test_every_way_to_save_it(policy, tmp_path):
    def env():
        return make_vec_env(lambda: Noise(SPACES[policy]))

    model = model_of(policy, env=env(), n_atoms=7, v_max=4)
    evaluation = EvalCallback(env(), eval_freq=48, best_model_save_path=tmp_path, verbose=0)
    model.learn(48, [AtomicCheckpointCallback(99, tmp_path), evaluation]).policy.save(tmp_path / "policy")
    model.q_net.save(tmp_path / "network")
    networks = [
        getattr(sb3_per, f"Rainbow{policy}").load(tmp_path / "policy", "cpu").q_net,
        type(model.q_net).load(tmp_path / "network", "cpu"),
        pickle.loads(pickle.dumps(model.policy)).q_net,
        (resumed := load_checkpoint(tmp_path, env(), "cpu")).q_net,
    ]
    obs = model.replay_buffer.sample(3).observations
    for network in networks:
        assert_same(network(obs), model.q_net(obs))
    assert Rainbow.load(tmp_path / "best_model").q_net.support.tolist()[-1] == 4
    assert resumed.learn(8, reset_num_timesteps=False)._n_updates == model._n_updates + 2


@pytest.mark.parametrize("prioritization", ["rank", "lap"])
@pytest.mark.parametrize("signal", ["td", "reducible"])
def test_it_combines_with_the_buffers_options(prioritization, signal, tmp_path):
    replay = {"prioritization": prioritization, "compress": True, "directory": tmp_path, "rewarded_share": 0.5}
    replay |= {"compute_terminated": "success", "priority_cap": 9, "epsilon": 1e-3}
    settings = {"replay_buffer_class": "hindsight", "replay_buffer_kwargs": replay, "priority_signal": signal}
    model = model_of("MultiInputPolicy", env=BitFlippingEnv(4), learning_rate=1e-2, **settings).learn(100)
    assert len(set(model.replay_buffer.get_priorities(np.arange(100)))) > 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"v_min": 10}, "v_min must be less"),
        ({"v_max": np.inf}, "v_max"),
        ({"n_atoms": 0}, "n_atoms"),
        ({"noise_std": -1}, "noise_std"),
        ({"noisy": "no"}, "noisy"),
        ({"policy_kwargs": {"n_atoms": 3}}, "to Rainbow itself"),
        ({"augment_images": True}, "needs images"),
        ({"policy": DQNPolicy, "env": "CartPole-v1"}, "RainbowMlpPolicy"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model_of(**settings)


def test_targets_outside_a_given_range_get_one_warning():
    with pytest.warns(UserWarning, match=r"outside \[v_min, v_max\] = \[-1, 1\]") as caught:
        model = model_of(env="CartPole-v1", v_min=-1, v_max=1, batch_size=64).learn(200)
    assert (len(caught), model.q_net.support.max()) == (1, 1)


def test_a_run_that_ends_before_learning_starts_gets_one_warning():
    with pytest.warns(UserWarning, match="before Rainbow starts to learn") as caught:
        Rainbow("CnnPolicy", Noise(PICTURE)).learn(4).learn(4)
    assert len(caught) == 1
    assert Rainbow("CnnPolicy", Noise(PICTURE), learning_starts=20_000).learn(4).num_timesteps == 4


@pytest.mark.filterwarnings("ignore:DQfD is learning without")
@pytest.mark.parametrize(("cls", "policy"), [(Rainbow, "CnnPolicy"), (DQfD, "MultiInputPolicy")])
def test_augmentation_shifts_each_stack_as_one(cls, policy):
    seen = []

    class Watching(cls):
        def compute_loss(self, batch, q_values, targets):
            seen.append(batch)
            return super().compute_loss(batch, q_values, targets)

    model = model_of(policy, Watching, augment_images=True).learn(44)
    drawn = record_batches(model.replay_buffer)
    model.train(1, 200)

    def changes(raw, changed):
        if policy == "MultiInputPolicy":
            assert_same(raw["b"], changed["b"])
            raw, changed = raw["a"], changed["a"]
        padded, found = np.pad(raw.numpy(), [(0, 0), (0, 0), (4, 4), (4, 4)], "edge"), []
        for image, result in zip(padded, changed.numpy(), strict=True):
            crops = {(y, x): image[:, y : y + 36, x : x + 36] for y in range(9) for x in range(9)}
            scales = {shift: result.sum() / crop.sum() for shift, crop in crops.items()}
            (shift,) = [one for one, crop in crops.items() if np.abs(crop * scales[one] - result).max() < 0.01]
            found.append((*shift, scales[shift]))
        return np.array(found)

    now, following = (changes(drawn[0][field], seen[-1][field]) for field in (0, 2))
    assert set(now[:, 0]) == set(now[:, 1]) == set(range(9))
    assert (now[:, :2] == following[:, :2]).all(axis=1).mean() < 0.1
    assert (np.abs(now[:, 2] - 1).max(), now[:, 2].std()) == pytest.approx((0.1, 0.048), abs=0.01)
    if cls is DQfD:
        assert changes(drawn[0].one_step.next_observations, seen[-1].one_step.next_observations)[:, 0].std() > 2


def test_predict_never_augments():
    model, inputs = model_of("CnnPolicy", PrioritizedDQN, augment_images=True).learn(44), []
    model.q_net.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    model.predict(obs := PICTURE.sample(), deterministic=True)
    assert_same(inputs[0][0], obs)


@pytest.mark.slow
def test_it_learns_a_sparse_task():
    env = gym.make("FrozenLake-v1", is_slippery=False)
    settings = {"learning_rate": 3e-3, "gamma": 0.9, "target_update_interval": 50, "train_freq": 1, "batch_size": 32}
    model = model_of(env=env, buffer_size=5000, learning_starts=2000, v_min=0, v_max=1, n_atoms=11, **settings)
    model.learn(2600)
    obs, is_over = env.reset()[0], False
    while not is_over:
        obs, reward, terminated, truncated, _ = env.step(model.predict(obs, deterministic=True)[0].item())
        is_over = terminated or truncated
    assert reward == 1


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQfD, DQN])
def test_another_class_reads_the_same_values_from_its_file(cls, tmp_path):
    model = model_of(n_atoms=9, v_min=0, v_max=100, noisy=False)
    model.save(tmp_path / "model")
    assert_same(cls.load(tmp_path / "model", device="cpu").q_net(th.eye(3)), model.q_net(th.eye(3)))
    assert model.policy_class is Rainbow.load(tmp_path / "model").policy_class is sb3_per.RainbowMlpPolicy


@pytest.mark.parametrize(
    ("network", "epsilon"),
    [
        ({"optimizer_kwargs": {"weight_decay": 0.1}}, 1.5e-4),
        ({"optimizer_class": th.optim.AdamW, "optimizer_kwargs": None}, 1.5e-4),
        ({"optimizer_kwargs": {"eps": 1e-8}}, 1e-8),
        ({"optimizer_class": th.optim.SGD}, None),
    ],
)
def test_adams_epsilon_stays_unless_it_is_given(network, epsilon):
    model = model_of(policy_kwargs=(given := copy.deepcopy(network)))
    assert (model.policy.optimizer.param_groups[0].get("eps"), given) == (epsilon, network)


def test_a_file_keeps_the_epsilon_that_it_was_trained_with(tmp_path):
    model = model_of(policy_kwargs={"optimizer_kwargs": {"weight_decay": 0.1}})
    model.policy.optimizer.param_groups[0]["eps"] = 1e-8  # as a release left it
    model.save(tmp_path / "model")
    assert Rainbow.load(tmp_path / "model").policy.optimizer.param_groups[0]["eps"] == 1e-8


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bool, np.int16])
@pytest.mark.parametrize(
    ("shape", "axis"), [((12, 14, 3), 2), ((10, 10, 17), 2), ((3, 12, 14), 0), ((17, 10, 10), 0), ((4, 4, 12), 0)]
)
def test_augmentation_never_shifts_across_channels(shape, axis, dtype):
    seen, planes = [], np.indices(shape)[axis] % 2
    env = gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda _: planes.astype(dtype), spaces.Box(0, 1, shape, dtype)
    )
    model = model_of(env=env, v_max=99, augment_images=True, policy_kwargs={"normalize_images": False})
    model.q_net_target.features_extractor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.learn(44)
    assert ((seen[0] > 0).numpy() == planes).all()
