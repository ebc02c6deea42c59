"""Recurrent agents, against networks that are run one step at a time."""

import collections
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noise, assert_same, everything
from models import PICTURE, SPACES, build
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

import sb3_per
from sb3_per import DQfD, HindsightReplayBuffer, PrioritizedDQN, PrioritizedReplayBuffer, Rainbow
from sb3_per._dqn.update import sequences
from sb3_per._store.inputs import sequence_errors

pytestmark = pytest.mark.filterwarnings("ignore:.*targets lie outside", "ignore:DQfD is learning without")
VECTOR = SPACES["MlpPolicy"]
HIDDEN = 6
GAMMA = 0.9


def recurrent(env=None, cls=PrioritizedDQN, policy="MlpLstmPolicy", **settings):
    network = {"lstm_hidden_size": HIDDEN, "net_arch": [5], **settings.pop("policy_kwargs", {})}
    defaults = {"policy_kwargs": network, "gamma": GAMMA, "sequence_length": 4, "burn_in": 2, "batch_size": 4}
    return build(env or Noise(VECTOR), cls, policy, **defaults | settings)


def stepped(network, obs, state):
    """One observation's values and the next state, with the LSTM's equations written out."""
    weights = network.lstm
    h, c = state
    gates = weights.weight_ih_l0 @ obs + weights.bias_ih_l0 + weights.weight_hh_l0 @ h + weights.bias_hh_l0
    write, forget, new, read = gates.chunk(4)
    c = forget.sigmoid() * c + write.sigmoid() * new.tanh()
    h = read.sigmoid() * c.tanh()
    return network.q_net(h[None])[0], th.stack((h, c))


class Spy:
    def compute_loss(self, batch, q_values, targets):
        self.seen = batch, q_values, targets
        return super().compute_loss(batch, q_values, targets)


@pytest.mark.parametrize(
    ("cls", "n_steps", "burn_in", "size", "is_normalized"),
    [(PrioritizedDQN, 1, 0, 999, False), (PrioritizedDQN, 3, 2, 70, True), (DQfD, 4, 3, 999, False)],
)
def test_a_gradient_step_is_that_of_single_steps(cls, n_steps, burn_in, size, is_normalized, monkeypatch):
    env = make_vec_env(lambda: Noise(VECTOR), 2)
    if is_normalized:
        env = VecNormalize(env)
    replay = {"epsilon": 0, "beta": 1}
    settings = {"n_steps": n_steps, "burn_in": burn_in, "buffer_size": size, "replay": replay, "max_grad_norm": 1e9}
    if cls is DQfD:
        settings["l2_weight"] = 0
    model = recurrent(env, type("Spied", (Spy, cls), {}), learning_rate=0.02, **settings).learn(104)
    buffer = model.replay_buffer
    model.lr_schedule = lambda _: 0.0
    updates = []
    monkeypatch.setattr(
        sequences, "sequence_errors", lambda *given: updates.append(given[::2]) or sequence_errors(*given)
    )
    before = dict(zip(buffer.stored_indices(), buffer.get_priorities(buffer.stored_indices()), strict=True))
    model.train(1, 24)

    batch, q_values, targets = model.seen
    ((drawn, is_row),) = updates
    loss = 0
    expected_priorities = {}
    places = {index: (one, t) for one in buffer.episodes() for t, index in enumerate(one.indices)}
    for index, rows in zip(drawn, np.split(np.arange(is_row.sum()), is_row.sum(axis=1).cumsum()[:-1]), strict=True):
        episode, first = places[batch.indices[rows[0]]]
        assert batch.indices[rows].tolist() == episode.indices[first : first + len(rows)].tolist()
        assert index in batch.indices[rows]
        assert len(rows) == 4 or first == 0 or batch.indices[rows[-1]] == episode.indices[-1]
        assert batch.weights[rows, 0].tolist() == pytest.approx(
            [(min(map(before.get, drawn)) / before[index]) ** buffer.alpha] * len(rows)
        )
        obs = episode.observations
        rewards = episode.rewards
        if is_normalized:
            obs = env.normalize_obs(obs)
            rewards = env.normalize_reward(rewards)
        values = collections.defaultdict(dict)
        start = max(first - burn_in, 0)
        errors = []
        for name in ("q_net", "q_net_target"):
            state = th.tensor(episode.extras["lstm_state"][start]).float()
            for t in range(start, len(obs)):
                values[name][t], state = stepped(
                    getattr(model, name), th.tensor(obs[t]), state.detach() if t == first else state
                )
        for t, row in enumerate(rows, start=first):
            th.testing.assert_close(q_values[row], values["q_net"][t])
            assert_same(batch.observations[row], obs[t])
            for column, n in enumerate((1, n_steps) if cls is DQfD else (n_steps,)):
                end = min(t + n, len(rewards))
                target = sum(GAMMA**k * reward for k, reward in enumerate(rewards[t:end]))
                if not episode.terminations[end - 1]:
                    best = values["q_net"][end].argmax()
                    target += GAMMA ** (end - t) * values["q_net_target"][end][best].item()
                assert targets[row, column].item() == pytest.approx(target, abs=1e-5)
                value = values["q_net"][t][episode.actions[t]]
                loss += batch.weights[row, 0] * th.nn.functional.huber_loss(value, targets[row, column]) / len(targets)
                if column == 0:
                    errors.append(abs(target - value.item()))
            assert_same(batch.next_observations[row], obs[end])
        expected_priorities[index] = 0.9 * max(errors) + 0.1 * np.mean(errors)
    assert buffer.get_priorities(list(expected_priorities)) == pytest.approx(
        list(expected_priorities.values()), abs=1e-5
    )
    parameters = list(model.q_net.parameters())
    th.testing.assert_close([one.grad for one in parameters], list(th.autograd.grad(loss, parameters)))


@pytest.mark.parametrize("learning_starts", [0, 99])
def test_the_state_before_each_step_is_stored_even_if_its_action_is_random(learning_starts):
    env = make_vec_env(lambda: Noise(VECTOR), 2)
    model = recurrent(env, learning_starts=learning_starts, gradient_steps=0, exploration_final_eps=0.5)
    model.learn(24).learn(16, reset_num_timesteps=False).learn(16)
    episodes = list(model.replay_buffer.episodes())
    assert len(episodes) > 6
    for episode in episodes:
        state = th.zeros(2, HIDDEN)
        for obs, stored in zip(episode.observations, episode.extras["lstm_state"], strict=False):
            np.testing.assert_allclose(stored, state.detach(), atol=1e-3)
            state = stepped(model.q_net, th.tensor(obs), state)[1]


@pytest.mark.parametrize("length", [5, 20])
def test_the_ends_of_an_episode_are_learned_from_half_as_often_as_its_middle(length):
    model = recurrent(sequence_length=length, replay={"prioritization": "uniform"})
    obs = np.random.uniform(-1, 1, (61, 3))
    ends = np.arange(60) == 59
    model.replay_buffer.add_rollout(obs[:-1], obs[1:], np.zeros(60), np.zeros(60), ends, np.zeros(60))
    counts = np.bincount(model._make_memory().sample(30_000).indices) / (30_000 * length / 60)
    assert counts[[0, 30, 59]] == pytest.approx([(length + 1) / 2 / length, 1, (length + 1) / 2 / length], abs=0.05)


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow, DQfD])
@pytest.mark.parametrize("name", SPACES)
def test_each_policy_learns_plays_with_its_state_and_reloads(cls, name, tmp_path):
    env = make_vec_env(lambda: Noise(SPACES[name]), 2)
    model = recurrent(env, cls, name.replace("Policy", "LstmPolicy"), batch_size=2).learn(24)
    assert model._n_updates > 0
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    obs = env.reset()
    state = tuple(np.random.normal(size=(2, 1, 2, HIDDEN)).astype(np.float32))
    actions, after = model.predict(obs, state, np.array([True, False]), deterministic=True)
    fresh = model.predict(obs, deterministic=True)[1]
    assert [one.shape for one in after] == [(1, 2, HIDDEN)] * 2
    assert [np.array_equal(after[1][0, i], fresh[1][0, i]) for i in range(2)] == [True, False]
    policy = getattr(sb3_per, type(model.policy).__name__).load(tmp_path / "policy")
    for player in (cls.load(tmp_path / "model"), policy, pickle.loads(pickle.dumps(policy))):
        assert_same(player.predict(obs, state, np.array([True, False]), deterministic=True), (actions, after))
    assert np.isfinite(evaluate_policy(model, env, 2)[0])


def test_the_state_moves_on_with_a_random_action_and_q_net_starts_from_zeros():
    model = recurrent()
    obs = np.float32([0.5, -1, 0.2])
    model.exploration_rate = 1
    action, state = model.predict(obs)
    values, expected = stepped(model.q_net, th.tensor(obs), th.zeros(2, HIDDEN))
    assert action.shape == ()
    np.testing.assert_allclose(np.squeeze(state), expected.detach(), atol=1e-6)
    th.testing.assert_close(model.q_net(th.tensor(obs)[None])[0], values)
    with pytest.raises(ValueError, match="the pair of"):
        model.predict(np.stack([obs, obs]), state)


def test_an_override_of_the_target_gets_the_networks_values_with_their_past():
    class ByHand(PrioritizedDQN):
        def compute_target(self, batch):
            best = self.q_net_target(batch.next_observations).amax(dim=1, keepdim=True)
            return batch.rewards + batch.discounts * (1 - batch.dones) * best

    class WithOtherObservations(PrioritizedDQN):
        def compute_target(self, batch):
            return self.q_net_target(batch.next_observations + 1).amax(dim=1, keepdim=True)

    weights = (
        recurrent(cls=cls, double_q=False, n_steps=2).learn(60).q_net.parameters_to_vector()
        for cls in (ByHand, PrioritizedDQN)
    )
    np.testing.assert_allclose(*weights, atol=1e-6)
    with pytest.raises(ValueError, match="knows the past of no others"):
        recurrent(cls=WithOtherObservations).learn(30)


def test_the_lstm_sees_whole_sequences():
    model = recurrent(sequence_length=30, burn_in=30).learn(20)
    calls = []
    for network in (model.q_net, model.q_net_target):
        network.lstm.register_forward_hook(lambda *_: calls.append(1))
    model.train(1, 64)
    assert len(calls) <= 4


@pytest.mark.parametrize("settings", [{"augment_images": True}, {"replay": {"random_shift": 4}}])
def test_all_of_a_sequence_is_augmented_alike(settings):
    model = recurrent(Noise(PICTURE), policy="CnnLstmPolicy", n_steps=2, **settings)
    picture = PICTURE.sample()
    model.replay_buffer.add_rollout(*[[picture] * 30] * 2, *np.zeros((4, 30)))
    memory = model._make_memory()
    memory.sample(1)
    assert len(memory._states) > len(memory._states.flatten(1).unique(dim=0)) == 1
    memory.sample(9)
    assert 4 < len(memory._states.flatten(1).unique(dim=0)) <= 9


def test_data_without_states_starts_from_zeros(tmp_path):
    build(Noise(VECTOR)).learn(20).save_replay_buffer(tmp_path / "buffer")
    model = recurrent()
    model.load_replay_buffer(tmp_path / "buffer")
    assert_same(everything(model.replay_buffer).extras["lstm_state"], np.zeros((20, 2, HIDDEN), np.float16))
    assert sb3_per.learn_offline(model, 2)._n_updates == 2


def test_a_subclass_may_have_its_own_size():
    class Small(sb3_per.MlpLstmPolicy):
        def __init__(self, *args, lstm_hidden_size=3, **kwargs):
            super().__init__(*args, lstm_hidden_size=lstm_hidden_size, **kwargs)

    assert everything(build(policy=Small).learn(24).replay_buffer).extras["lstm_state"].shape == (24, 2, 3)


class Shaping(PrioritizedReplayBuffer):
    def sample(self, *args, **kwargs):
        batch = super().sample(*args, **kwargs)
        return batch._replace(rewards=batch.rewards + 1)


class OwnSequences(PrioritizedReplayBuffer):
    def sample_sequences(self, *args, **kwargs):
        return super().sample_sequences(*args, **kwargs)


class Choosy(PrioritizedReplayBuffer):
    def sample(self, batch_size, env=None):
        batch = self.get(self.stored_indices()[[3, -1]], env)
        return batch._replace(weights=batch.weights.new_tensor([[0.25], [0.5]]))


def test_a_subclass_chooses_the_steps_of_sequences_and_their_weights():
    env = VecNormalize(make_vec_env(lambda: Noise(VECTOR)))
    model = recurrent(env, type("Spied", (Spy, PrioritizedDQN), {}), replay_buffer_class=Choosy, n_steps=2).learn(20)
    buffer = model.replay_buffer
    stored = model.replay_buffer.stored_indices()
    for _ in range(5):
        model.train(1, 2)
        batch = model.seen[0]
        for index, weight in ((stored[3], 0.25), (stored[-1], 0.5)):
            rows = batch.indices[batch.weights[:, 0] == weight]
            assert index in rows
            assert abs(rows - index).max() < 4
        assert set(batch.weights[:, 0].tolist()) == {0.25, 0.5}
    assert np.flatnonzero(buffer.get_priorities(stored) != 1).tolist() == [3, 19]


def test_a_subclass_that_changes_the_data_of_its_batch_is_refused():
    with pytest.raises(TypeError, match=r"Shaping's override .* changes the batch's rewards"):
        recurrent(replay_buffer_class=Shaping).learn(24)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"env": BitFlippingEnv(), "policy": "MultiInputLstmPolicy", "replay_buffer_class": HindsightReplayBuffer},
            "LSTM.*hindsight",
        ),
        ({"replay_buffer_class": OwnSequences}, "OwnSequences's override of sample_sequences"),
        ({"env": BitFlippingEnv()}, "MultiInputLstmPolicy"),
        ({"sequence_length": 0}, "sequence_length"),
        ({"burn_in": -1}, "burn_in"),
        ({"policy_kwargs": {"lstm_hidden_size": 0}}, "lstm_hidden_size"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        recurrent(**settings)


def test_sequence_settings_without_an_lstm_warn():
    with pytest.warns(UserWarning, match="no effect without a recurrent policy"):
        build(burn_in=3)


def test_states_of_another_size_are_left_behind_and_any_model_can_use_the_buffer(tmp_path):
    recurrent().learn(20).save_replay_buffer(tmp_path / "buffer")
    for model in (recurrent(policy_kwargs={"lstm_hidden_size": 3}), build(Noise(VECTOR))):
        model.load_replay_buffer(tmp_path / "buffer")
        assert model.learn(24).replay_buffer.n_transitions == 44


def test_observations_may_be_multi_discrete():
    assert recurrent(Noise(spaces.MultiDiscrete([3, 4]))).learn(24)._n_updates == 1


def test_the_burn_in_leaves_batch_statistics_alone():
    class Normalizing(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)
            self.layer = th.nn.BatchNorm1d(3)

        def forward(self, obs):
            return self.layer(obs)

    model = recurrent(burn_in=1, batch_size=1, policy_kwargs={"features_extractor_class": Normalizing}).learn(60)
    assert model.q_net.features_extractor.layer.num_batches_tracked == model._n_updates == 10


def test_a_hook_on_a_network_sees_real_observations():
    model = recurrent().learn(20)
    shapes = []
    model.q_net_target.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[1:]))
    model.train(1, 4)
    assert shapes == [VECTOR.shape]


def test_a_caller_that_never_passes_the_state_gets_the_one_that_was_last_returned():
    model = recurrent()
    observations = np.random.normal(size=(4, 1, 3))
    starts = np.array([[True], [False], [True], [False]])
    with pytest.raises(ValueError, match="pass the state"):
        model.predict(observations[0], None, starts[1])
    forgetful = [model.predict(obs, None, start, True)[1] for obs, start in zip(observations, starts, strict=True)]
    state = None
    for obs, start, found in zip(observations, starts, forgetful, strict=True):
        state = model.predict(obs, state, start, True)[1]
        assert_same(found, state)
    with pytest.raises(ValueError, match="pass the state"):  # that one belongs to the caller who passed it
        model.predict(observations[0], None, starts[1])
