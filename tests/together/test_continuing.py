"""A model or buffer that is saved, loaded or continued keeps its meaning."""

import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Every, Noise, assert_same, everything, flat
from models import all_bits, build, priorities
from sb3_contrib import QRDQN
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import (
    AtomicCheckpointCallback,
    DQfD,
    FlattenNesting,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    Rainbow,
    Resumable,
    SumTreeReplayBuffer,
    learn_with_actors,
    load_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore:DQfD is learning without", "ignore:.*targets lie outside")


def cart_poles(n_envs=1):
    return make_vec_env("CartPole-v1", n_envs)


def statistics(model):
    normalizer = model.get_vec_normalize_env()
    return vars(normalizer.obs_rms), vars(normalizer.ret_rms), normalizer.clip_obs


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow, DQfD])
@pytest.mark.parametrize("make_env", [lambda: gym.make("CartPole-v1"), cart_poles, lambda: VecNormalize(cart_poles())])
def test_an_env_without_statistics_gets_the_models(cls, make_env, tmp_path):
    model = build(VecNormalize(cart_poles(), clip_obs=3), cls).learn(40)
    expected = statistics(model)
    model.save(tmp_path / "model")
    assert_same(statistics(cls.load(tmp_path / "model", make_env())), expected)
    cls.load(tmp_path / "model").save(file := io.BytesIO())  # without an env it keeps them too
    file.seek(0)
    for one in (cls.load(file), model):
        one.set_env(make_env())
        assert_same(statistics(one), expected)
    assert DQN.load(tmp_path / "model").num_timesteps == 40


def test_statistics_that_the_user_gives_are_kept(tmp_path):
    build(VecNormalize(cart_poles())).learn(40).save(tmp_path / "model")
    other = build(VecNormalize(cart_poles())).learn(8)
    model = PrioritizedDQN.load(tmp_path / "model", other.env)
    assert (model.env is other.env, model.env.ret_rms.count) == (True, pytest.approx(8, abs=0.01))


def test_a_model_that_has_learned_without_statistics_refuses_them(tmp_path):
    model = build().learn(40)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="not normalised"):
        PrioritizedDQN.load(tmp_path / "model", VecNormalize(cart_poles()))
    with pytest.raises(ValueError, match="not normalised"):
        model.set_env(VecNormalize(cart_poles()))
    model.set_env(VecNormalize(cart_poles(), norm_obs=False))
    build().set_env(VecNormalize(cart_poles()))


def test_a_failed_save_leaves_the_earlier_model_whole(tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    model = build(cls=Rainbow)
    model.save(tmp_path / "model")
    before = (tmp_path / "model.zip").read_bytes()
    monkeypatch.setattr(th, "save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save(tmp_path / "model")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("model.zip", before)]


@pytest.mark.parametrize("way", ["our loop", "SB3's loop", "actors"])
def test_a_loaded_model_first_fills_its_buffer_with_its_own_play(way, tmp_path, monkeypatch, quick_actors):
    monkeypatch.setenv("SB3_PER_SHORTCUTS", "0" if way == "SB3's loop" else "1")
    build(exploration_initial_eps=0, exploration_final_eps=0).learn(40).save(tmp_path / "model")
    model = PrioritizedDQN.load(tmp_path / "model", cart_poles())
    n_updates = model._n_updates

    def learn(steps):
        if way == "actors":
            return learn_with_actors(model, lambda _: cart_poles(), steps, n_actors=1, reset_num_timesteps=False)
        return model.learn(steps, Every(lambda _: model.save(io.BytesIO())), reset_num_timesteps=False)

    assert learn(8)._n_updates == learn(12)._n_updates == n_updates
    batch = everything(model.replay_buffer)
    assert flat(batch.actions) == flat(model.q_net(batch.observations).argmax(1))
    assert learn(8)._n_updates == n_updates + 2


def test_a_run_that_is_stopped_while_it_fills_its_buffer_resumes_exactly(tmp_path):
    def env():
        return make_vec_env("CartPole-v1", wrapper_class=Resumable)

    def run(stop):
        callbacks = [AtomicCheckpointCallback(99, tmp_path / str(stop)), Every(lambda step: step != stop)]
        PrioritizedDQN.load(tmp_path / "model", env()).learn(40, callbacks, reset_num_timesteps=False)
        model = load_checkpoint(tmp_path / str(stop), env())
        return model.learn(80 - model.num_timesteps, reset_num_timesteps=False)

    build(env()).learn(40).save(tmp_path / "model")
    assert_same(all_bits(run(50)), all_bits(run(None)))


def test_a_stock_model_warns_that_it_trains_at_once(tmp_path):
    build(cls=DQN, replay_buffer_class=PrioritizedReplayBuffer).learn(40).save(tmp_path / "model")
    with pytest.warns(UserWarning, match="empty replay buffer"):
        DQN.load(tmp_path / "model", cart_poles()).learn(4, reset_num_timesteps=False)


@pytest.mark.parametrize("resets", [True, False])
def test_a_dqfd_does_not_go_on_without_its_demonstrations(resets, tmp_path):
    model = build(cls=DQfD)
    model.replay_buffer.add_from(build().learn(20).replay_buffer, stream="demonstrations")
    model.pretrain(2).save(tmp_path / "model")
    model = DQfD.load(tmp_path / "model", cart_poles())
    with pytest.raises(ValueError, match=r"load_replay_buffer.*demo_share = 0"):
        model.learn(40, reset_num_timesteps=resets)
    model.demo_share = 0
    assert model.learn(40, reset_num_timesteps=resets)._n_updates > 2


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_loaded_buffer_becomes_what_the_model_asks_for(cls, n_envs, tmp_path):
    replay = {"prioritization": "uniform", "compress": True}
    saver = build(cart_poles(n_envs), buffer_size=100, replay=replay).learn(140)
    saver.replay_buffer.update_priorities(saver.replay_buffer.stored_indices(), np.arange(100) + 1)
    saver.save_replay_buffer(tmp_path / "buffer")
    model = build(cls=cls, buffer_size=10_000, n_steps=3, gamma=0.5, replay_buffer_class=PrioritizedReplayBuffer)
    model.load_replay_buffer(tmp_path / "buffer")
    buffer = model.replay_buffer
    found = type(buffer), buffer.buffer_size, buffer.n_steps, buffer.gamma, buffer.beta, buffer._store.options.compress
    assert found == (PrioritizedReplayBuffer, 10_000, 3, 0.5, 1, True)
    order = priorities(model).argsort()
    assert priorities(model)[order] == pytest.approx(priorities(saver))
    assert_same(everything(buffer).observations[order], everything(saver.replay_buffer).observations)
    assert np.ptp(buffer.probabilities(buffer.stored_indices())) > 0
    assert model.learn(200).replay_buffer.n_transitions == 300

    small = build(cls=cls, buffer_size=50, replay_buffer_class=PrioritizedReplayBuffer).learn(8)
    with pytest.raises(ValueError, match="at least 100"):
        small.load_replay_buffer(tmp_path / "buffer")
    assert small.replay_buffer.n_transitions == 8


def test_a_stock_buffer_fits_although_its_rows_are_rounded(tmp_path):
    build(cls=DQN, buffer_size=20).learn(40).save_replay_buffer(tmp_path / "buffer")
    model = build(cart_poles(3), buffer_size=20)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.n_transitions == 20


def test_a_second_buffer_inside_a_pickled_one_stays_as_it_is(tmp_path):
    model = build(cls=DQN, replay_buffer_class=PrioritizedReplayBuffer)
    model.replay_buffer.second = SumTreeReplayBuffer(5, model.observation_space, model.action_space)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert (type(model.replay_buffer.second), model.replay_buffer.second.buffer_size) == (SumTreeReplayBuffer, 5)


def longest(episode):
    return len(episode.rewards)


@pytest.mark.parametrize("name", ["buffer.pkl", "buffer.sb3per"])
@pytest.mark.parametrize("keep", ["best", longest])
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_a_keeping_stream_comes_along(policy, keep, name, tmp_path):
    replay = {"streams": {"agent": {}, "best": {"size": 200, "keep": keep}}}
    saver = build(buffer_size=40, replay=replay, learning_starts=999).learn(160)
    saver.save_replay_buffer(tmp_path / name)
    model = build(policy=policy, buffer_size=60, replay=replay)
    model.load_replay_buffer(tmp_path / name)
    kept = everything(saver.replay_buffer, "best").observations
    assert len(kept) > 100
    found = everything(model.replay_buffer, "best").observations
    assert_same(found[: len(kept)], kept)
    assert len(found) <= 160  # the rest is the open episode, which ends with the move
    model.learn(8)


def test_a_pickle_keeps_functions():
    replay = {"streams": {"agent": {}, "best": {"size": 200, "keep": lambda episode: 1}}, "beta": lambda left: left / 2}
    buffer = pickle.loads(pickle.dumps(build(replay=replay).replay_buffer))
    buffer.add(np.zeros(4), np.ones(4), [0], 1, True)
    buffer.set_progress(0.5)
    assert (len(buffer.stored_indices("best")), buffer.beta) == (1, 0.25)


class Bonus(PrioritizedReplayBuffer):
    def __init__(self, *args, bonus, **kwargs):
        super().__init__(*args, **kwargs)
        self.bonus = bonus
        self.twice = 2 * bonus
        self.count = 0


@pytest.mark.parametrize("name", ["buffer.pkl", "buffer.sb3per"])
@pytest.mark.parametrize("saved", [None, 1.0, 5.0])
def test_a_subclass_gets_the_models_keywords(saved, name, tmp_path):
    saver = build() if saved is None else build(replay_buffer_class=Bonus, replay={"bonus": saved})
    saver.replay_buffer.count = 7
    saver.learn(8).save_replay_buffer(tmp_path / name)
    model = build(replay_buffer_class=Bonus, replay={"bonus": 5.0})
    model.load_replay_buffer(tmp_path / name)
    buffer = model.replay_buffer
    assert (type(buffer), buffer.bonus, buffer.twice, buffer.n_transitions) == (Bonus, 5, 10, 8)
    assert buffer.count == (7 if (saved, name) == (5, "buffer.pkl") else 0)


def test_a_pickle_named_like_our_format_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    path = tmp_path / "x.SB3PER"
    path.write_bytes(pickle.dumps(Payload()))
    with path.open("rb") as file:
        for source in (path, file):
            with pytest.raises(ValueError, match=r"rename it to \.pkl"):
                build().load_replay_buffer(source)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:.*without priorities")
def test_sb3s_n_step_buffer_gets_the_models_returns(tmp_path):
    model = build(gamma=0.5, n_steps=5, replay_buffer_class=NStepReplayBuffer)
    assert (model.replay_buffer.gamma, model.replay_buffer.n_steps) == (0.5, 5)
    build(cls=DQN, n_steps=2).save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert (model.replay_buffer.gamma, model.replay_buffer.n_steps) == (0.5, 5)


@pytest.mark.parametrize(
    ("cls", "name", "value", "error"),
    [
        (PrioritizedDQN, "conservative_weight", -1, ValueError),
        (PrioritizedDQN, "munchausen_temperature", 0, ValueError),
        (PrioritizedDQN, "priority_signal", "TD", ValueError),
        (PrioritizedDQN, "double_q", "no", TypeError),
        (PrioritizedDQN, "burn_in", -1, ValueError),
        (PrioritizedDQN, "action_masking", True, AttributeError),
        (Rainbow, "n_atoms", 7, AttributeError),
        (Rainbow, "v_max", np.nan, ValueError),
        (DQfD, "margin", -1, ValueError),
    ],
)
def test_an_assignment_is_checked_as_in_the_constructor(cls, name, value, error):
    model = build(cls=cls)
    before = getattr(model, name)
    with pytest.raises(error, match=name):
        setattr(model, name, value)
    assert getattr(model, name) == before


def test_misplaced_keywords_and_other_algorithms_files_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"replay_buffer_kwargs=\{'alpha': 0.5\}"):
        build(cls=Rainbow, alpha=0.5)
    with pytest.raises(TypeError, match="policy_kwargs"):
        build(dueling=True)
    for cls, env, message in ((QRDQN, "CartPole-v1", "QR-DQN"), (SAC, "Pendulum-v1", "another algorithm")):
        build(env, cls).save(tmp_path / "model")
        with pytest.raises(TypeError, match=message):
            PrioritizedDQN.load(tmp_path / "model")


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow])
@pytest.mark.parametrize("policy", [None, "LstmPolicy"])
@pytest.mark.parametrize(
    "make_space",
    [
        lambda start: spaces.Discrete(4, start=start),
        lambda start: spaces.MultiDiscrete([3, 2], start=[start, -start]),
        lambda start: spaces.Dict(a=spaces.Discrete(4, start=start), b=spaces.Box(-1, 1, (2,))),
    ],
)
def test_discrete_observations_may_have_any_start(make_space, policy, cls, tmp_path):
    def trained(start):
        space = make_space(start)
        name = policy and ("MultiInput" if isinstance(space, spaces.Dict) else "Mlp") + policy
        return build(Noise(space), cls, name, policy_kwargs={"net_arch": [4], "dueling": True}).learn(32)

    model = trained(2)
    assert_same(model.policy.parameters_to_vector(), trained(0).policy.parameters_to_vector())


def test_a_plain_network_takes_such_observations_too(tmp_path):
    build(Noise(spaces.Discrete(4, start=2))).learn(32).save(tmp_path / "model")
    assert PrioritizedDQN.load(tmp_path / "model").predict(np.arange(2, 6), deterministic=True)[0].shape == (4,)


def nested(depth):
    space = spaces.Discrete(2)
    for _ in range(depth):
        space = spaces.Tuple([space])
    return Noise(space)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: build(cls=Rainbow, distribution="quantile", n_atoms=10_000), "4,096"),
        (lambda: build(cls=Rainbow, distribution="implicit", n_atoms=2_000, batch_size=512), "1,024"),
        (lambda: build(policy="MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 65_536}), "8,192"),
        (lambda: build(Noise(spaces.Discrete(2), spaces.MultiDiscrete([10**10, 2]))), "4,194,304"),
        (lambda: build(Noise(spaces.Discrete(2), spaces.Discrete(10**6)), Rainbow), "4,194,304"),
        (lambda: build(nested(5_000)), "at most 32"),
        (lambda: FlattenNesting(nested(5_000)), "at most 32"),
    ],
)
def test_what_is_too_large_is_refused_with_the_limit(make, limit):
    with pytest.raises(ValueError, match=limit):
        make()


@pytest.mark.parametrize("name", ["stock.pkl", "ours.sb3per"])
def test_a_stock_model_takes_any_saved_buffer_into_ours(name, tmp_path):
    (build(cls=DQN, buffer_size=30) if name == "stock.pkl" else build()).learn(28).save_replay_buffer(tmp_path / name)
    model = build(cls=DQN, buffer_size=40, n_steps=3, replay_buffer_class=PrioritizedReplayBuffer)
    model.load_replay_buffer(tmp_path / name)
    buffer = model.replay_buffer
    assert (type(buffer), buffer.n_transitions, buffer.n_steps) == (PrioritizedReplayBuffer, 28, 3)
    buffer.add_from(build().learn(20).replay_buffer)  # it may evict them, since they were played
    assert len(set(priorities(model.learn(28)))) > 10


def test_what_a_run_has_changed_in_its_buffer_survives_a_larger_one(tmp_path):
    replay = {"bonus": 5.0, "beta": (0, 1, 10)}
    saver = build(replay_buffer_class=Bonus, replay=replay).learn(40)
    vars(saver.replay_buffer).update(bonus=2.0, count=9)
    saver.save_replay_buffer(tmp_path / "buffer")
    model = build(replay_buffer_class=Bonus, replay=replay, buffer_size=5_000)
    model.load_replay_buffer(tmp_path / "buffer")
    assert (model.replay_buffer.bonus, model.replay_buffer.count, model.replay_buffer.beta) == (2, 9, 0.5)


def test_a_buffer_that_comes_late_ends_the_wait_for_one(tmp_path):
    saver = build().learn(40)
    saver.save(tmp_path / "model")
    saver.save_replay_buffer(tmp_path / "buffer")
    model = PrioritizedDQN.load(tmp_path / "model", cart_poles()).learn(4, reset_num_timesteps=False)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(4, reset_num_timesteps=False)._n_updates == saver._n_updates + 1


def test_sb3s_way_around_the_models_own_env_normalises_once(tmp_path):
    saver = build(VecNormalize(cart_poles())).learn(40)
    saver.save(tmp_path / "model")
    saver.env.save(tmp_path / "statistics")
    model = PrioritizedDQN.load(tmp_path / "model", bare := cart_poles())
    model.set_env(VecNormalize.load(tmp_path / "statistics", model.get_env()))
    assert model.env.venv is bare
    other = build(VecNormalize(cart_poles()))
    other.set_parameters(tmp_path / "model")
    assert_same(statistics(other), statistics(saver))


def test_a_masked_models_buffer_serves_one_without_masks(tmp_path):
    env = ActionMasker(gym.make("CartPole-v1"), lambda _: np.ones(2))
    build(env, action_masking=True, conservative_weight=1).learn(8).save_replay_buffer(tmp_path / "buffer")
    (model := build()).load_replay_buffer(tmp_path / "buffer")
    assert model.learn(28).replay_buffer.n_transitions == 36


@pytest.mark.parametrize("gap", [np.nan, None, "False"])
def test_sparse_flags_could_mark_episodes(gap):
    flags = np.array([gap, {"False": "True"}.get(gap, 1.0 if gap else True)] * 3, float if gap is np.nan else object)
    log = {
        "observations": np.zeros((6, 4)),
        "actions": np.zeros(6, int),
        "rewards": np.ones(6),
        "terminals": np.zeros(6),
    }
    with pytest.raises(ValueError, match="'truncated'"):
        build().replay_buffer.add_from(log | {"truncated": flags})
