import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import LINE, Noise, add, assert_same, everything, flat, frequencies, make, play, rollout
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import MultiStepReplayBuffer


def test_envs_are_drawn_equally_and_never_mix():
    buffer = make(30, n_envs=3, n_steps=2, gamma=0.5)
    for t in range(2):
        add(buffer, t, [1, 10, 100])
    assert flat(everything(buffer).rewards) == [1.5, 15, 150, 1, 10, 100]
    assert frequencies(buffer) == pytest.approx([1 / 6] * 6, abs=1e-3)


def test_a_window_stops_at_the_write_head():
    buffer = make(4, n_steps=3, gamma=1)
    for t in range(1, 7):
        add(buffer, t, t)
    assert flat(everything(buffer).rewards) == [12, 15, 11, 6]


@pytest.mark.parametrize(
    ("ending", "handle", "done"), [("timeout", True, 0), ("timeout", False, 1), ("done", True, 1), ("cut", False, 0)]
)
def test_a_short_window_gets_its_own_discount(ending, handle, done):
    buffer = make(n_steps=3, gamma=0.5, handle_timeout_termination=handle)
    add(buffer, 0, 1)
    add(buffer, 1, 1, done=ending == "done", timeout=ending == "timeout")
    if ending == "cut":
        buffer.end_episodes()
    add(buffer, 2, 100)
    batch = buffer.get([0, 1])
    assert (flat(batch.discounts), flat(batch.rewards)) == ([0.25, 0.5], [1.5, 1])
    assert (flat(batch.dones), flat(batch.next_observations)) == ([done, done], [2, 2])


def test_an_unannounced_reset_ends_the_episode():
    buffer = make(n_steps=3, gamma=1)
    for t in (0, 1, 7, 8):
        add(buffer, t, 1)
    assert (flat(everything(buffer).rewards), flat(everything(buffer).dones)) == ([2, 1, 2, 1], [0] * 4)


def test_without_gamma_it_warns_once():
    buffer = make(cls=MultiStepReplayBuffer)
    add(buffer, 0)
    with pytest.warns(UserWarning, match="gamma=0.99") as caught:
        discounts = [buffer.sample(1).discounts.item() for _ in range(3)]
    assert (len(caught), discounts) == (1, pytest.approx([0.99] * 3))


@pytest.mark.parametrize("normalize", [False, True])
def test_matches_sb3s_n_step_buffer(normalize):
    env = make_vec_env(lambda: Noise(spaces.Box(-5, 5, (3,))), seed=0)
    stock = NStepReplayBuffer(50, env.observation_space, env.action_space, "cpu", n_steps=4, gamma=0.9)
    buffer = make(50, space=env.observation_space, n_steps=4, gamma=0.9, one_step=True)
    play(env, [stock, buffer], 130)
    normalizer = VecNormalize(env, clip_reward=0.3)  # clipping tells each reward's normalisation from the sum's
    play(normalizer, [], 50)
    normalizer = normalizer if normalize else None
    indices = buffer.stored_indices()
    batch = buffer.get(indices, normalizer)
    expected = stock._get_samples(indices % 50, normalizer)
    assert_same(batch[:4], expected[:4])
    np.testing.assert_allclose(batch.rewards, expected.rewards, atol=1e-6)
    np.testing.assert_allclose(batch.discounts, expected.discounts, rtol=1e-6)
    stock.n_steps = 1
    expected = stock._get_samples(indices % 50, normalizer)
    assert_same(batch.one_step[:3], (expected.rewards, expected.next_observations, expected.dones))


def test_sampling_changes_nothing_stored():
    normalizer = VecNormalize(make_vec_env(lambda: Noise(LINE), seed=0))
    play(normalizer, [], 20)
    buffer = make(n_steps=2, gamma=1)
    buffer.add_rollout(*rollout(5, rewards=3))
    before = everything(buffer)
    for batch in (buffer.sample(9, normalizer), buffer.sample(9), buffer.sample_sequences(9, 2)):
        for tensor in batch[:5]:
            tensor.fill_(-1)
    assert_same(everything(buffer), before)
    assert flat(before.observations) == [0, 1, 2, 3, 4]


def test_missing_steps_stay_zero_under_vec_normalize():
    normalizer = VecNormalize(make_vec_env(lambda: Noise(spaces.Box(5, 9, (1,))), seed=0))
    play(normalizer, [], 20)
    buffer = make()
    add(buffer, 3, 2)
    batch = buffer.sample_sequences(1, 3, env=normalizer)
    single = buffer.get([0], normalizer)
    assert flat(batch.mask) == [False, False, True]
    assert flat(batch.observations) == [0, 0, single.observations.item()]
    assert flat(batch.rewards) == [0, 0, single.rewards.item()]


def test_exact_sequences_without_a_full_window():
    buffer = make()
    untouched = make()
    for one in (buffer, untouched):
        for t in range(20):
            add(one, t, done=t % 2 == 1)
    with pytest.raises(ValueError, match="length=3"):
        buffer.sample_sequences(4, 3, exact=True)
    assert_same(buffer.sample(8), untouched.sample(8))


def test_exact_sequences_find_rare_windows_by_priority():
    buffer = make(5000, prioritization="proportional", alpha=1, epsilon=0)
    *arrays, terminated, truncated = rollout(5000)
    terminated[4:] = True
    buffer.add_rollout(*arrays, terminated, truncated, errors=np.where(np.arange(5000) == 4, 3, 1))
    batch = buffer.sample_sequences(2000, 4, exact=True)
    assert set(batch.indices) == {3, 4}
    assert (batch.indices == 4).mean() == pytest.approx(0.75, abs=0.04)


def test_exact_sequences_keep_the_reward_balance():
    buffer = make(200, rewarded_share=0.5)
    for t in range(200):
        add(buffer, t, reward=t % 5 == 0 or t == 104, done=t % 5 == 4)  # one rewarded step has a history
    assert (buffer.sample_sequences(100, 3, exact=True).indices == 104).sum() == 50


def test_one_transition_is_drawn_at_once():
    buffer = make(1, n_steps=5, gamma=1, rewarded_share=1.0)
    add(buffer, 0)
    assert buffer.sample(3).indices.tolist() == [0] * 3


def test_gymnasiums_autoreset_rows_are_not_stored():
    envs = gym.vector.SyncVectorEnv([lambda: Noise(spaces.Box(-1, 1, (2,)))] * 3)
    extras = {"next_mask": spaces.MultiBinary(3)}
    buffer = make(999, 3, envs.single_observation_space, extras=extras)
    (obs, _) = envs.reset(seed=0)
    resets = np.zeros(3, bool)
    expected = []
    for _ in range(60):
        next_obs, reward, terminated, truncated, infos = envs.step(np.zeros(3, int))
        buffer.add(obs, next_obs, [0] * 3, reward, terminated, infos, truncated=truncated, mask=~resets)
        expected += [(np.float32(reward[i]), terminated[i], infos["mask"][i].tolist()) for i in np.flatnonzero(~resets)]
        obs = next_obs
        resets = terminated | truncated
    batch = everything(buffer)
    assert (
        list(zip(flat(batch.rewards), flat(batch.dones), batch.extras["next_mask"].tolist(), strict=True)) == expected
    )
    assert 100 < len(expected) < 180
    assert (batch.rewards != 0).all()


def test_an_envs_done_ends_its_episode_in_every_stream():
    buffer = make(streams=["a", "b"], n_steps=3, gamma=1)
    for obs, next_obs, reward, done, stream in ((1, 0, 0, 0, "a"), (0, 8, 0, 1, "b"), (0, 2, 100, 0, "a")):
        buffer.add(obs, next_obs, 0, reward, done, stream=stream)
    assert (flat(everything(buffer, "a").rewards), flat(everything(buffer, "a").dones)) == ([0, 100], [0, 0])


def test_agents_that_take_turns_keep_their_own_windows():
    buffer = make(streams=["a", "b"], n_steps=3, gamma=1)
    for t in range(6):
        buffer.add(t, t + 2, 0, 1 + t % 2, False, stream="ab"[t % 2])
    assert flat(everything(buffer).rewards) == [3, 2, 1, 6, 4, 2]


@pytest.mark.parametrize("loaded", [False, True])
def test_a_timeout_without_done_stops_the_window_as_in_sb3(loaded):
    stock = NStepReplayBuffer(9, LINE, spaces.Discrete(4), "cpu", n_steps=3, gamma=1)
    buffer = make(9, n_steps=3, gamma=1)
    for t in range(4):
        for one in [stock] if loaded else [stock, buffer]:
            one.add(np.array([[t]]), np.array([[t + 1]]), np.zeros(1), 1, False, [{"TimeLimit.truncated": t == 1}])
    if loaded:
        buffer.add_from(stock)
    assert_same(everything(buffer)[:5], tuple(stock._get_samples(np.arange(4)))[:5])


class Counter(gym.Env):
    observation_space = spaces.Dict(t=spaces.Discrete(9))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"t": 0}, {"x": 0}

    def step(self, action):
        self.t += 1
        return {"t": self.t}, 1.0, False, self.t == 3, {"x": self.t, "replay_stream": "b"}


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_each_of_gymnasiums_ways_to_reset(mode, as_list):
    envs = gym.vector.SyncVectorEnv([Counter] * 2, autoreset_mode=mode)
    envs = gym.wrappers.vector.DictInfoToList(envs) if as_list else envs
    buffer = make(99, 2, Counter.observation_space, streams=["a", "b"], extras={"next_x": spaces.Discrete(9)})
    obs = envs.reset()[0]
    resets = np.zeros(2, bool)
    while buffer.n_transitions < 8:
        next_obs, reward, terminated, truncated, infos = envs.step([0, 0])
        given = next_obs["t"].tolist()
        buffer.add(obs, next_obs, [0, 0], reward, terminated, infos, truncated=truncated, mask=~resets)
        assert next_obs["t"].tolist() == given
        obs = next_obs
        resets = truncated & (mode.name == "NEXT_STEP")
        if mode.name == "DISABLED" and truncated.any():
            obs, _ = envs.reset(options={"reset_mask": truncated})
    batch = everything(buffer, "b")
    assert flat(batch.observations["t"][::2]) == [0, 1, 2, 0]
    assert flat(batch.next_observations["t"][::2]) == flat(batch.extras["next_x"][::2]) == [1, 2, 3, 1]


@pytest.mark.parametrize("as_list", [False, True])
def test_ale_pys_final_obs_counts_only_where_an_episode_ended(as_list):
    vector_env = pytest.importorskip("ale_py.vector_env", reason="needs ale-py 0.11")
    envs = vector_env.AtariVectorEnv("breakout", 3, autoreset_mode="SameStep", episodic_life=True, num_threads=1)
    buffer = make(999, 3, envs.single_observation_space, frame_stack=4, extras={"next_lives": spaces.Discrete(6)})
    rng = np.random.default_rng(0)
    obs = envs.reset(seed=0)[0]
    expected = []
    mixed = 0
    for _ in range(60):
        action = rng.integers(4, size=3)
        next_obs, reward, terminated, truncated, infos = envs.step(action)
        given = [{key: values[env] for key, values in infos.items()} for env in range(3)] if as_list else infos
        buffer.add(obs, next_obs, action, reward, terminated, given, truncated=truncated)
        expected += [(infos["final_obs"] if terminated[env] else next_obs)[env] for env in range(3)]
        obs = next_obs
        mixed = mixed + (0 < terminated.sum() < 3)
    assert mixed
    assert_same(everything(buffer).next_observations, np.array(expected))


def test_a_dict_of_final_observations_without_a_mask():
    buffer = make(9, 2, Counter.observation_space)
    obs = {"t": np.array([1, 2])}
    buffer.add(obs, obs, [0, 0], 0, False, {"final_obs": {"t": np.array([3, 0])}}, truncated=[True, False])
    assert flat(everything(buffer).next_observations["t"]) == [3, 2]


def test_gymnasiums_final_obs_shows_a_truncation_that_the_caller_left_out():
    envs = gym.vector.SyncVectorEnv([Counter], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    buffer = make(9, 1, Counter.observation_space, streams=["b"])
    obs = envs.reset()[0]
    for _ in range(4):
        next_obs, reward, terminated, _, infos = envs.step([0])
        buffer.add(obs, next_obs, [0], reward, terminated, infos)
        obs = next_obs
    assert [episode.observations["t"].tolist() for episode in buffer.episodes()] == [[0, 1, 2, 3], [0, 1]]


def test_exact_sequences_among_many_streams_without_a_window():
    buffer = make(5000, streams=list(map(str, range(1600))))
    for name in buffer.stream_names:
        buffer.add_rollout(*rollout(3 if name in ("7", "900") else 2), stream=name)
    assert np.bincount(buffer.sample_sequences(32, 3, exact=True).streams)[[7, 900]].tolist() == [16, 16]
