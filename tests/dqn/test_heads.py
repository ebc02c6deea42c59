"""Each head, target rule and loss term against a closed form, row by row, over one decision or several."""

import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noise, assert_same, everything
from models import build, priorities
from scipy.optimize import brentq
from scipy.special import log_softmax, logsumexp, softmax
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import sb3_per
from sb3_per import DQfD, FlattenNesting, PlaceholderEnv, PrioritizedDQN, Rainbow, learn_offline
from sb3_per._networks.backup import rescaled, unscaled

pytestmark = pytest.mark.filterwarnings("ignore:.*targets lie outside", "ignore:DQfD is learning without")
VECTOR, GAMMA, N_ATOMS = spaces.Box(-1, 1, (3,)), 0.9, 5
ACTIONS = {
    "one": (spaces.Discrete(4, start=-1), [4]),
    "uneven": (spaces.MultiDiscrete([3, 2, 4, 2], start=[1, 0, -2, 0]), [3, 2, 4, 2]),
    "bits": (spaces.MultiBinary((3,)), [2, 2, 2]),
}
ATOMS = np.linspace(-10, 10, N_ATOMS)


class Deciding(Noise):
    """It allows some choices of each decision, and checks each action."""

    def __init__(self, kind, is_masked=True):
        super().__init__(VECTOR, ACTIONS[kind][0])
        self.sizes, self.is_masked = ACTIONS[kind][1], is_masked

    def _with_mask(self, result):
        parts = [self.np_random.integers(1, 2**size) >> np.arange(size) & 1 for size in self.sizes]
        self.mask = np.concatenate(parts) | (not self.is_masked)
        return *result[:-1], {"action_mask": self.mask}

    def reset(self, **options):
        return self._with_mask(super().reset(**options))

    def step(self, action):
        assert np.asarray(action) in self.action_space
        choices = np.ravel(action) - getattr(self.action_space, "start", 0)
        assert self.mask[np.cumsum([0, *self.sizes[:-1]]) + choices].all()
        return self._with_mask(super().step(action))


def h(x):
    return np.sign(x) * (np.sqrt(np.abs(x) + 1) - 1) + 0.001 * x


h_inverse = np.vectorize(lambda y: brentq(lambda x: h(x) - y, -1e9, 1e9, xtol=1e-14))


def test_rescaling_and_its_inverse_are_exact_near_zero_and_far_from_it():
    x = np.concatenate([sign * 10.0 ** np.arange(-6, 8) for sign in (-1, 0, 1)])
    np.testing.assert_allclose(rescaled(th.tensor(x).float()), h(x), rtol=1e-6)
    np.testing.assert_allclose(unscaled(th.tensor(h(x)).float()), x, rtol=2e-6)


class Spy:
    def compute_loss(self, batch, q_values, targets):
        losses = super().compute_loss(batch, q_values, targets)
        self.seen = batch, q_values.detach().double().numpy(), targets.numpy(), losses.detach().numpy()
        return losses


def one_step_taken(cls, kind, is_masked, **settings):
    """With a learning rate of 0, so the networks are still those that the step saw."""
    settings = {"gamma": GAMMA, "learning_rate": 0.0, "learning_starts": 99, "action_masking": is_masked} | settings
    model = build(Deciding(kind, is_masked), type("Spied", (Spy, cls), {}), replay={"epsilon": 0}, **settings).learn(40)
    with th.no_grad():
        for parameter in model.policy.parameters():
            parameter.add_(0.2 * th.randn_like(parameter))
    if cls is DQfD:
        model.replay_buffer.add_from(
            build(Deciding(kind), action_masking=True).learn(20).replay_buffer, stream="demonstrations"
        )
    model.replay_buffer.update_priorities(indices := model.replay_buffer.stored_indices(), 1 + np.arange(len(indices)))
    model.train(1, 6)
    return model


def outputs_of(network, obs, fractions=None):
    """``(B, n_actions, size)``: probabilities of atoms, quantiles, or one value."""
    with th.no_grad():
        if not hasattr(network, "last_layer") or network.n_atoms == 1:
            return network(obs).double().numpy()[..., None]
        outputs = network.last_layer(obs, fractions).reshape(len(obs), -1, N_ATOMS).double().numpy()
    return softmax(outputs, axis=2) if network.parts["distribution"] == "categorical" else outputs


def expected_target(model, head, batch, row, branches):
    squash, stretch = (h, h_inverse) if model.value_rescaling else (np.asarray, np.asarray)
    following = outputs_of(model.q_net_target, batch.next_observations, batch.extras.get("next_quantile_fractions"))[
        row
    ]
    values = following @ ATOMS if head == "categorical" else following.mean(axis=1)
    reward, discount = batch.rewards[row].item(), GAMMA * (1 - batch.dones[row].item())

    def allowed(scores, name):
        return np.where(batch.extras[name][row].numpy(), scores, -np.inf) if model.action_masking else scores

    choices = []  # each with its probability and its bonus
    for branch, action in zip(branches, batch.actions[row].tolist(), strict=True):
        if model.munchausen_weight:
            tau, now = (
                model.munchausen_temperature,
                model.q_net_target(batch.observations)[row].detach().double().numpy(),
            )
            log_now = log_softmax(allowed(stretch(now), "current_action_mask")[branch] / tau)[action]
            reward += model.munchausen_weight * np.clip(tau * log_now, -1, 0) / len(branches)
            logs = log_softmax(allowed(stretch(values), "next_action_mask")[branch] / tau)
            choices += [(one, np.exp(log), -tau * log) for one, log in zip(branch, logs, strict=True) if log > -np.inf]
        else:
            scores = model.q_net(batch.next_observations)[row].detach().numpy() if model.double_q else values
            choices.append((branch[allowed(scores, "next_action_mask")[branch].argmax()], 1, 0))
    if head != "categorical":
        mean = sum(weight * (stretch(following[one]) + bonus) for one, weight, bonus in choices) / len(branches)
        return squash(reward + discount * mean)
    target = np.zeros(N_ATOMS)
    for one, weight, bonus in choices:
        for probability, value in zip(
            following[one], squash(reward + discount * (stretch(ATOMS) + bonus)), strict=True
        ):
            target += weight * probability * np.maximum(1 - abs(ATOMS - np.clip(value, -10, 10)) / 5, 0) / len(branches)
    return target


def huber(error):
    return np.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5)


def expected_loss_and_error(head, prediction, target, fractions):
    if head == "scalar":
        return huber(target[0] - prediction), abs(target[0] - prediction)
    if head == "categorical":
        return -target @ prediction, sum(
            p * (math.log(p) - q) for p, q in zip(target, prediction, strict=True) if p > 0
        )
    errors = target[None] - prediction[:, None]
    return (abs(fractions[:, None] - (errors < 0)) * huber(errors)).mean(axis=1).sum(), abs(errors).mean()


RULES = {"max": {"double_q": False}, "double": {}, "soft": {"munchausen_weight": 0.9, "munchausen_temperature": 0.4}}


@pytest.mark.parametrize("is_rescaled", [False, True])
@pytest.mark.parametrize(("kind", "is_masked"), [("one", False), ("uneven", True), ("bits", False)])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("head", ["scalar", "categorical", "quantile", "implicit"])
def test_targets_losses_and_priorities_have_their_closed_forms(head, rule, kind, is_masked, is_rescaled):
    own = {} if head == "scalar" else {"distribution": head, "n_atoms": N_ATOMS, "noisy": False, "n_steps": 1}
    cls, settings = PrioritizedDQN if head == "scalar" else Rainbow, RULES[rule] | own
    model = one_step_taken(cls, kind, is_masked, value_rescaling=is_rescaled, conservative_weight=0.3, **settings)
    (batch, predictions, targets, losses), sizes = model.seen, ACTIONS[kind][1]
    branches, drawn = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1])), batch.extras.get("quantile_fractions")
    outputs = outputs_of(model.q_net, batch.observations, drawn)
    assert (drawn is not None) == (head == "implicit")
    assert predictions.shape == (6, sum(sizes), *[N_ATOMS] * (head != "scalar"))
    np.testing.assert_allclose(
        np.exp(predictions) if head == "categorical" else predictions, outputs.squeeze(), atol=1e-5
    )
    total, errors = 0, {}
    for row, actions in enumerate(batch.actions.tolist()):
        np.testing.assert_allclose(targets[row], expected_target(model, head, batch, row, branches), atol=2e-4)
        fractions = (np.arange(N_ATOMS) + 0.5) / N_ATOMS if drawn is None else drawn[row].numpy()
        taken = [branch[action] for branch, action in zip(branches, actions, strict=True)]
        pairs = [expected_loss_and_error(head, predictions[row, one], targets[row], fractions) for one in taken]
        loss, errors[batch.indices[row]] = np.mean(pairs, axis=0)
        assert losses[row] == pytest.approx(loss, rel=1e-4)
        values = outputs[row] @ ATOMS if head == "categorical" else outputs[row].mean(axis=1)
        values = np.where(batch.extras["current_action_mask"][row], values, -np.inf) if is_masked else values
        conservative = np.mean(
            [logsumexp(values[branch]) - values[one] for branch, one in zip(branches, taken, strict=True)]
        )
        total += batch.weights[row].item() * (loss + 0.3 * conservative) / 6
    assert model.logger.name_to_value["train/loss"] == pytest.approx(total, rel=1e-4)
    assert model.replay_buffer.get_priorities(list(errors)) == pytest.approx(list(errors.values()), rel=1e-4, abs=1e-6)


def test_the_quantile_loss_has_the_gradient_of_its_plain_form():
    model = one_step_taken(Rainbow, "uneven", False, distribution="implicit", n_atoms=N_ATOMS, noisy=False)
    batch, targets = model.seen[0], th.tensor(model.seen[2])
    quantiles = th.randn(6, 11, N_ATOMS, requires_grad=True)
    errors = (
        targets[:, None, None] - quantiles[th.arange(6)[:, None], batch.actions + th.tensor([0, 3, 5, 9])][..., None]
    )
    weights = (batch.extras["quantile_fractions"][:, None, :, None] - (errors < 0).float()).abs()
    plain = (
        (weights * th.nn.functional.huber_loss(errors, 0 * errors.detach(), reduction="none")).mean(3).sum(2).mean(1)
    )
    gradients = (
        th.autograd.grad(one.sum(), quantiles) for one in (plain, model.compute_loss(batch, quantiles, targets))
    )
    th.testing.assert_close(*gradients)


@pytest.mark.parametrize("distribution", ["quantile", "implicit"])
def test_quantiles_find_those_of_a_known_reward(distribution):
    count, env = 2_000, PlaceholderEnv(VECTOR, spaces.Discrete(1))
    settings = {
        "distribution": distribution,
        "n_atoms": 4,
        "noisy": False,
        "policy_kwargs": {"net_arch": [16], "dueling": False},
    }
    model = build(
        env,
        Rainbow,
        replay={"prioritization": "uniform"},
        buffer_size=count,
        batch_size=128,
        learning_rate=lambda left: 0.1 * left,
        **settings,
    )
    rewards, obs = np.linspace(0, 40, count), np.ones((count, 3))
    model.replay_buffer.add_rollout(obs, obs, np.zeros(count), rewards, np.ones(count), np.zeros(count))
    learn_offline(model, 400)
    assert model.q_net.quantiles(th.ones(1, 3)).flatten().tolist() == pytest.approx([5, 15, 25, 35], abs=2)
    assert model.q_net(th.ones(1, 3)).item() == pytest.approx(20, abs=1.5)


def test_dqfds_margin_is_a_mean_over_branches_and_its_conservative_term_counts_once():
    model = one_step_taken(DQfD, "uneven", True, n_steps=1, demo_share=0.5, l2_weight=0, conservative_weight=2.0)
    (batch, values, targets, losses), total = model.seen, 0
    for row, actions in enumerate(batch.actions.tolist()):
        parts, masks = (np.split(one[row], [3, 5, 9]) for one in (values, batch.extras["current_action_mask"].numpy()))
        terms = [
            (
                huber(targets[row] - part[action]).sum()
                + batch.streams[row] * (max(part + 0.8 * (np.arange(len(part)) != action)) - part[action]),
                logsumexp(part[mask == 1]) - part[action],
            )
            for part, mask, action in zip(parts, masks, actions, strict=True)
        ]
        assert losses[row] == pytest.approx(np.mean(terms, axis=0)[0], rel=1e-4)
        total += batch.weights[row].item() * (np.mean(terms, axis=0) @ [1, 2]) / 6
    assert model.logger.name_to_value["train/loss"] == pytest.approx(total, rel=1e-4)


@pytest.mark.parametrize("source", ["stored", "the step before", "the observation"])
def test_the_current_mask_is_the_acting_states(source):
    env, seen = Deciding("uneven"), []
    if source == "the observation":
        space = spaces.Dict(vector=VECTOR, action_mask=spaces.MultiBinary(11))
        env = gym.wrappers.TransformObservation(
            env, lambda obs: {"vector": obs, "action_mask": env.unwrapped.mask}, space
        )
    played = gym.wrappers.TransformAction(
        env, lambda action: seen.append(env.unwrapped.mask) or action, env.action_space
    )
    model = build(played, action_masking=True, learning_starts=99, conservative_weight=float(source == "stored")).learn(
        40
    )
    model.conservative_weight = 1.0
    batch = model._make_memory().for_hooks(everything(model.replay_buffer))
    if source == "the step before":
        for episode in model.replay_buffer.episodes():
            seen[episode.indices[0]] = np.ones(11)
    assert batch.extras["current_action_mask"].tolist() == np.array(seen).tolist()


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    ("cls", "settings"),
    [(PrioritizedDQN, {}), (PrioritizedDQN, {"policy_kwargs": {"dueling": True}}), (Rainbow, {"n_atoms": 3})],
)
def test_one_branch_or_another_start_gives_the_numbers_of_discrete(cls, settings, is_masked):
    found = []
    for space in (spaces.Discrete(3), spaces.MultiDiscrete([3]), spaces.Discrete(3, start=7)):
        env = Noise(VECTOR, space)
        env.action_masks = lambda: [True, False, True]
        model = build(env, cls, action_masking=is_masked, exploration_final_eps=0.5, **settings).learn(60)
        actions = everything(model.replay_buffer).actions - int(np.sum(space.start))
        found.append((model.policy.parameters_to_vector(), priorities(model), actions))
    assert_same(found[0], found[1])
    assert_same(found[0], found[2])


@pytest.mark.parametrize("kind", ACTIONS)
@pytest.mark.parametrize(
    ("cls", "policy"), [(PrioritizedDQN, "MlpPolicy"), (Rainbow, "MlpPolicy"), (Rainbow, "MlpLstmPolicy")]
)
def test_predictions_are_the_best_of_each_branch_in_the_envs_values(cls, policy, kind, tmp_path):
    (space, sizes), obs = ACTIONS[kind], np.random.uniform(-1, 1, (5, 3)).astype(np.float32)
    model = build(Deciding(kind, is_masked=False), cls, policy).learn(30)
    parts = model.q_net(th.tensor(obs)).split(sizes, dim=1)
    best = (th.stack([part.argmax(1) for part in parts], 1).numpy() + getattr(space, "start", 0)).reshape(
        5, *space.shape
    )
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    policy_class = getattr(sb3_per, type(model.policy).__name__)
    for player in (model, model.policy, cls.load(tmp_path / "model"), policy_class.load(tmp_path / "policy")):
        assert_same(player.predict(obs, deterministic=True)[0], best.astype(space.dtype))
        assert player.predict(obs[0])[0] in space
    assert np.isfinite(evaluate_policy(model, Monitor(Deciding(kind, is_masked=False)), 2)[0])


def test_each_decision_explores_by_itself_among_its_allowed_choices():
    model, obs = build(Noise(VECTOR, spaces.MultiDiscrete([4, 3]))), np.zeros((20_000, 3), np.float32)
    model.exploration_rate, allowed = 0.6, np.tile([1, 1, 0, 1, 1, 0, 1], (20_000, 1))
    best, actions = (model.predict(obs, deterministic=one, action_masks=allowed)[0] for one in (True, False))
    for first, second in itertools.product(range(4), range(3)):
        chance = (0.4 * (first == best[0, 0]) + 0.2 * (first != 2)) * (
            0.4 * (second == best[0, 1]) + 0.3 * (second != 1)
        )
        assert (actions == (first, second)).all(axis=1).mean() == pytest.approx(chance, abs=0.012 * (chance > 0))
    with pytest.raises(ValueError, match="allows nothing for decision 1"):
        model.predict(obs[0], action_masks=[1, 1, 1, 1, 0, 0, 0])


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow])
def test_dueling_shares_one_value_and_centres_each_branch(cls):
    own = {"distribution": "quantile", "n_atoms": 3} if cls is Rainbow else {}
    network, obs = build(Deciding("uneven"), cls, policy_kwargs={"dueling": True}, **own).q_net, th.randn(5, 3)
    for part in network(obs).split(ACTIONS["uneven"][1], dim=1):
        th.testing.assert_close(part.mean(dim=1), network.q_net.value(obs).mean(dim=1))


@pytest.mark.parametrize("distribution", ["quantile", "implicit"])
def test_other_classes_load_a_file_with_quantiles(distribution, tmp_path):
    (model := build(cls=Rainbow, distribution=distribution, n_atoms=4, n_steps=1).learn(30)).save(tmp_path / "model")
    for cls in (Rainbow, PrioritizedDQN, DQN):
        assert_same(cls.load(tmp_path / "model").q_net(th.eye(4)), model.q_net(th.eye(4)))
    th.testing.assert_close(
        th.compile(model.q_net, backend="eager")(th.eye(4)), model.q_net.quantiles(th.eye(4)).mean(2)
    )
    with pytest.raises(TypeError, match="quantiles"):
        model.q_net.distribution(th.eye(4))


@pytest.mark.parametrize(("saved", "other"), [("categorical", "quantile"), ("quantile", "categorical")])
def test_a_file_does_not_load_as_another_distribution(saved, other, tmp_path):
    build(cls=Rainbow, distribution=saved, n_atoms=4).save(tmp_path / "model")
    for way in ({"distribution": other}, {"custom_objects": {"distribution": other}}):
        with pytest.raises(ValueError, match=f"trained with distribution='{saved}'"):
            Rainbow.load(tmp_path / "model", **way)
    assert Rainbow.load(tmp_path / "model", distribution=saved).distribution == saved


@pytest.mark.filterwarnings("ignore:ReplayBuffer is not one of")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distribution": "quantiles"}, "Did you mean 'quantile'"),
        ({"distribution": "quantile", "v_max": 100}, "v_max do not go with distribution='quantile'"),
        ({"distribution": "implicit", "replay_buffer_class": ReplayBuffer, "n_steps": 1}, "one of sb3-per's buffers"),
        ({"munchausen_temperature": 0}, "munchausen_temperature"),
        ({"munchausen_weight": -1}, "munchausen_weight"),
        ({"conservative_weight": "1"}, "conservative_weight"),
        ({"value_rescaling": 1}, "value_rescaling"),
        ({"env": Noise(VECTOR, spaces.MultiDiscrete([[2, 2], [2, 2]]))}, "one axis"),
        (
            {
                "env": Noise(spaces.Box(0, 255, (1, 36, 36), np.uint8)),
                "augment_images": True,
                "replay": {"random_shift": 2},
            },
            "augment_images.*random_shift",
        ),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(cls=Rainbow, **settings)


def test_nested_observations_become_one_dict():
    camera = spaces.Box(0, 255, (36, 36, 3), np.uint8)
    space = spaces.Dict(arm=spaces.Dict(joints=VECTOR, grip=spaces.Discrete(2)), cameras=spaces.Tuple([camera, camera]))
    env, (nested, _) = FlattenNesting(Noise(space)), Noise(space).reset(seed=0)
    expected = {"arm__grip": spaces.Discrete(2), "arm__joints": VECTOR, "cameras__0": camera, "cameras__1": camera}
    assert env.observation_space == spaces.Dict(expected)
    assert_same(env.reset(seed=0)[0]["cameras__1"], nested["cameras"][1])
    assert build(env).learn(24)._n_updates == 1
    assert list(FlattenNesting(Noise(spaces.Tuple([VECTOR, VECTOR]))).observation_space) == ["0", "1"]
    assert FlattenNesting(Noise(VECTOR)).reset()[0] in VECTOR
    with pytest.raises(ValueError, match="both be 'a__b'"):
        FlattenNesting(Noise(spaces.Dict(a=spaces.Dict(b=VECTOR), a__b=VECTOR)))
    for nest in (space, spaces.Tuple([VECTOR])):
        with pytest.raises((NotImplementedError, TypeError), match="FlattenNesting"):
            build(Noise(nest))
        with pytest.raises(TypeError, match="FlattenNesting"):
            sb3_per.PrioritizedReplayBuffer(10, nest, spaces.Discrete(2))
