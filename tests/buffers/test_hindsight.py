import copy
import enum
import io
import pickle
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import LINE, assert_same, everything, flat
from scipy.stats import chisquare
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer

from sb3_per import HindsightReplayBuffer, SumTreeReplayBuffer

KEYS = ("observation", "achieved_goal", "desired_goal")
SPACE = spaces.Dict(dict.fromkeys(KEYS, LINE))


def sparse(achieved, desired, infos):
    return -(achieved != desired).any(axis=1).astype(np.float32)


def never(achieved, desired, infos):
    return np.zeros(len(achieved))


class Goals(gym.Env):
    observation_space = SPACE
    action_space = spaces.Discrete(2)
    calls = 0

    def compute_reward(self, *arguments):
        self.calls += 1
        return sparse(*arguments)


def make(size=100, n_envs=1, space=SPACE, cls=HindsightReplayBuffer, **options):
    defaults = {"n_sampled_goal": np.inf, "seed": 0} | ({} if "env" in options else {"compute_reward": sparse})
    return cls(size, space, spaces.Discrete(2), device="cpu", n_envs=n_envs, **defaults | options)


def walk(buffer, t, goal=-5, done=False, infos=None):
    """Step `t` of every env achieves t + 1, plus 1000 times the env's number."""
    here = (t + 1000 * np.arange(buffer.n_envs))[:, None]
    obs, next_obs = (dict(zip(KEYS, (at, at, at * 0 + goal), strict=True)) for at in (here, here + 1))
    buffer.add(obs, next_obs, [0] * buffer.n_envs, -1.0 * (t + 1 != goal), done, infos)


def reloaded(buffer, **options):
    file = io.BytesIO()
    buffer.save(file)
    return SumTreeReplayBuffer.load(io.BytesIO(file.getvalue()), "cpu", **options)


@pytest.mark.parametrize("sampled_meanwhile", [False, True])
@pytest.mark.parametrize("strategy", ["future", "FINAL", GoalSelectionStrategy.EPISODE])
def test_goals_follow_their_closed_form_across_eviction_with_interleaved_envs(strategy, sampled_meanwhile):
    buffer = make(3 * 11, 3, goal_selection_strategy=strategy)
    lengths = np.array([4, 7, 999])
    for t in range(30):
        walk(buffer, t, done=(t + 1) % lengths == 0)
        if sampled_meanwhile:
            buffer.sample(1)
    chances = {}
    for env, t in ((env, t) for env in range(3) for t in range(19, 30)):
        start = t - t % lengths[env]
        first = max(start, 19)
        past = min(start + lengths[env], 30)
        steps = {"FUTURE": range(t, past), "FINAL": [past - 1], "EPISODE": range(first, past)}
        steps = steps[buffer.goal_selection_strategy.name]
        chances |= {(1000 * env + t, 1000 * env + step + 1): 1 / 33 / len(steps) for step in steps}
    obs = buffer.sample(66_000).observations
    counts = Counter(zip(flat(obs["observation"]), flat(obs["desired_goal"]), strict=True))
    assert counts.keys() == chances.keys()
    assert chisquare([counts[pair] for pair in chances], 66_000 * np.array([*chances.values()])).pvalue > 1e-3


def test_the_share_is_exact_on_average_and_falls_on_any_row():
    buffer = make(n_sampled_goal=4)
    walk(buffer, 0)
    marks = np.array([buffer.sample(3).extras["is_relabelled"].numpy() for _ in range(3000)])
    assert marks.mean(axis=0) == pytest.approx([0.8] * 3, abs=0.03)
    buffer.her_ratio = 0
    assert_same(buffer.sample(1)[:6], everything(buffer)[:6])


@pytest.mark.parametrize(
    ("rule", "old_goal", "expected"),
    [
        (None, 9, {(0, 1): 0, (0, 2): 0, (1, 1): 1, (1, 2): 1}),  # nothing shows what the env does at its goal
        (None, 2, {(0, 1): 1, (0, 2): 0, (1, 1): 0, (1, 2): 1}),
        (never, 2, {(0, 1): 0, (0, 2): 0, (1, 1): 1, (1, 2): 1}),
        ("success", 2, {(0, 1): 1, (0, 2): 0, (1, 1): 0, (1, 2): 1}),
        ("success", 9, {(0, 1): 1, (0, 2): 0, (1, 1): 1, (1, 2): 1}),  # a crash
    ],
)
def test_dones(rule, old_goal, expected):
    env = Goals()
    buffer = make(env=env, goal_selection_strategy="episode", compute_terminated=rule)
    for t in range(2):
        walk(buffer, t, old_goal, done=t == 1)
    buffer.sample(1)
    env.calls = 0
    batch = buffer.sample(99)
    pairs = zip(flat(batch.observations["observation"]), flat(batch.next_observations["desired_goal"]), strict=True)
    assert set(zip(pairs, flat(batch.dones), strict=True)) == set(expected.items())
    assert env.calls == 1


def ends_at_new_goals(buffer):
    batch = buffer.sample(200)
    return bool(batch.dones[batch.rewards == 0].all())


def test_what_the_episodes_have_shown_outlasts_them_and_a_file_until_the_env_goes_on_at_its_goal():
    buffer = make(4, env=Goals())
    walk(buffer, 0, goal=2)
    assert not ends_at_new_goals(buffer)
    walk(buffer, 1, goal=2, done=True)
    assert ends_at_new_goals(reloaded(buffer, env=Goals()))
    assert ends_at_new_goals(buffer)
    for t in range(10, 20):
        walk(buffer, t)
    loaded = reloaded(buffer, env=Goals())
    assert_same(loaded.sample(50), buffer.sample(50))
    assert ends_at_new_goals(loaded)
    walk(loaded, 20, goal=21)
    walk(loaded, 21, goal=21, done=True)
    assert not ends_at_new_goals(loaded)


@pytest.mark.parametrize("handles_timeouts", [True, False])
def test_an_env_that_stays_at_its_goal_gets_no_terminal_rows(handles_timeouts):
    env = Goals()
    buffer = make(env=env, handle_timeout_termination=handles_timeouts)
    for t in range(3):
        walk(buffer, t, goal=t + 1, done=t == 2, infos=[{"TimeLimit.truncated": t == 2}])
    batch = buffer.sample(99)
    assert flat(batch.dones) == flat(buffer.get(batch.indices).dones)
    assert env.calls == (1 if handles_timeouts else 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": LINE}, "keys 'observation', 'achieved_goal' and 'desired_goal'"),
        ({"space": spaces.Dict(observation=LINE, desired_goal=LINE)}, "keys"),
        ({"space": spaces.Dict({**SPACE, "desired_goal": spaces.Box(0, 1, (2,))})}, "shape of desired_goal"),
        ({"goal_selection_strategy": "futur"}, "Did you mean 'future'"),
        ({"n_sampled_goal": -1}, "n_sampled_goal"),
        ({"n_sampled_goal": np.nan}, "n_sampled_goal"),
        ({"env": gym.make("CartPole-v1")}, "no method compute_reward"),
        ({"env": "cpu"}, "device="),
        ({"compute_reward": "sparse"}, "must be a function"),
        ({"compute_terminated": True}, "'success'"),
        ({"extras": {"is_relabelled": LINE}}, "another name"),
        ({"cls": type("Mine", (HindsightReplayBuffer,), {"_sample_goals": print})}, "overrides _sample_goals"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(**options)


@pytest.mark.parametrize("name", ["compute_reward", "compute_terminated"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda achieved, desired, infos: np.linalg.norm(achieved - desired), "one value for each"),
        (lambda achieved, desired, infos: np.zeros((len(achieved), 2)), "one value for each"),
        (lambda achieved, desired, infos: achieved[:, 0] * np.nan, "finite"),
        (lambda achieved, desired, infos: None, "real numbers"),
        (lambda achieved, desired, infos: int("mine"), "mine"),
    ],
)
def test_a_bad_function_leaves_the_buffer_as_it_was(name, function, message):
    buffer, untouched = (make(prioritization="proportional", alpha=(1, 0, 3), beta=(0, 1, 3)) for _ in range(2))
    for t in range(9):
        walk(buffer, t)
        walk(untouched, t)
    setattr(buffer, name, function)
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.sample(8)
    setattr(buffer, name, getattr(untouched, name))
    assert buffer.stats() | {"nbytes": 0} == untouched.stats() | {"nbytes": 0}
    assert_same(buffer.sample(8), untouched.sample(8))


def test_a_function_may_change_its_arguments():
    def spoiling(achieved, desired, infos):
        rewards = sparse(achieved, desired, infos)
        achieved[:] = desired[:] = -77
        infos[0]["list"].clear()
        return rewards

    buffers = [make(compute_reward=one, compute_terminated=sparse, copy_info_dict=True) for one in (spoiling, sparse)]
    for buffer in buffers:
        walk(buffer, 0, infos=[{"list": [1]}])
    assert_same(*(buffer.sample(2) for buffer in buffers))


def test_files_record_that_a_function_was_given():
    buffer = make(n_sampled_goal=2, goal_selection_strategy="final", compute_terminated=sparse)
    walk(buffer, 0)
    loaded = reloaded(buffer, env=Goals())
    assert (loaded.n_sampled_goal, loaded.goal_selection_strategy) == (2, GoalSelectionStrategy.FINAL)
    for name in ("compute_reward", "compute_terminated"):
        with pytest.raises(ValueError, match=f"function as {name}.*set_env"):
            reloaded(loaded).sample(1) if name == "compute_reward" else loaded.sample(1)
        setattr(loaded, name, sparse)
    expected = copy.deepcopy(buffer).sample(9)
    assert_same(reloaded(buffer, **buffer._store.functions()).sample(9), expected)


def test_files_hold_no_env():
    buffer = make(env=Goals())
    walk(buffer, 0)
    assert b"Goals" not in pickle.dumps(buffer)
    with pytest.raises(ValueError, match="set_env"):
        reloaded(buffer).sample(1)
    assert flat(reloaded(buffer, env=Goals()).sample(1).rewards) == [0]


def test_files_keep_the_plain_values_of_infos():
    seen = []
    kept = {"a": np.float32(2), "b": np.eye(2), "c": "text", "d": {"e": (1, [None, np.nan])}, 7: True}
    kept |= {"f": {1, (2, 3)}, "g": frozenset("a"), "h": b"\0", "i": 1j}
    buffer = make(3, copy_info_dict=True, compute_reward=lambda *given: seen.append(given[2]) or sparse(*given))
    for t in range(5):
        walk(buffer, t, infos=[{**kept, "t": t}])
    batch = reloaded(buffer, compute_reward=buffer.compute_reward).sample(3)
    assert repr(list(seen[0])) == repr([{**kept, "t": index} for index in batch.indices.tolist()])


class Mode(enum.IntEnum):
    HARD = 1


@pytest.mark.parametrize(
    "is_hard",
    [
        lambda info: info["mode"] is Mode.HARD,
        lambda info: info.get("mode") is Mode.HARD,
        lambda info: dict(info).get("mode") is Mode.HARD,
        lambda info: any(value is Mode.HARD for value in info.values()),
        lambda info: Mode.HARD in info,
    ],
)
def test_an_object_in_an_info_comes_back_only_by_unpickling_and_is_never_missed_in_silence(is_hard):
    def reward(achieved, desired, infos):
        return [-10 if is_hard(info) else -2 for info in infos]

    buffer = make(copy_info_dict=True, compute_reward=reward)
    walk(buffer, 0, infos=[{"mode": Mode.HARD, Mode.HARD: 0, "cost": 3}])
    loaded = reloaded(buffer, compute_reward=reward)
    saved_again = reloaded(loaded, compute_reward=reward)
    saved_again._store.unpickle_infos()  # a stranger's pickle must not become one of ours
    target = make(copy_info_dict=True, compute_reward=reward)
    target.add_from(loaded)
    for one in (loaded, saved_again, target):
        with pytest.raises(ValueError, match=r"could not keep the infos' .*[mM]ode.*checkpoint"):
            one.sample(1)
    target.compute_reward = lambda achieved, desired, infos: [info["cost"] for info in infos]
    assert flat(target.sample(1).rewards) == [3]
    loaded._store.unpickle_infos()
    assert flat(loaded.sample(1).rewards) == [-10]


def test_gymnasiums_infos_are_kept_for_each_env():
    buffer = make(9, 2, copy_info_dict=True, compute_reward=lambda _, __, infos: [one.get("cost", -1) for one in infos])
    walk(buffer, 0, infos={"cost": np.array([3, 0]), "_cost": np.array([True, False])})
    batch = buffer.sample(2)
    assert dict(zip(batch.indices, flat(batch.rewards), strict=True)) == {0: 3, 1: -1}


def test_an_override_of_get_samples_sees_the_relabelled_batch():
    class Bonus(HindsightReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            batch = super()._get_samples(batch_inds, env)
            return batch._replace(rewards=batch.rewards + 100)

    buffer = make(cls=Bonus)
    walk(buffer, 0)
    assert flat(buffer.sample(2).rewards) == [100, 100]


def test_the_index_of_an_endless_episode_stays_small():
    buffer = make(50)
    sizes = []
    for t in range(3000):
        walk(buffer, t)
        assert buffer.sample(1).observations["desired_goal"] > t - 49
        sizes.append(buffer.nbytes)
    assert max(sizes[1500:]) <= max(sizes[:1500])


@pytest.mark.parametrize("others", [(), ("joints", "speeds")])
def test_only_the_two_goals_need_their_names(others):
    buffer = make(space=spaces.Dict(dict.fromkeys((*others, *KEYS[1:]), LINE)))
    obs = {key: [[1]] for key in buffer.observation_space}
    buffer.add(obs, obs | {"achieved_goal": [[7]]}, 0, -1, False)
    batch = reloaded(buffer, compute_reward=sparse).sample(1)
    assert {key: flat(array) for key, array in batch.observations.items()} == {key: [1] for key in obs} | {KEYS[2]: [7]}


@pytest.mark.parametrize("size", [20, 99])
@pytest.mark.parametrize("is_stock", [True, False])
def test_add_from_keeps_each_steps_info(monkeypatch, is_stock, size):
    monkeypatch.setattr("sb3_per._datasets.buffers.steps_per_block", lambda layout: 9)
    source = make(20, 2, copy_info_dict=True)
    if is_stock:
        source = HerReplayBuffer(20, SPACE, spaces.Discrete(2), None, "cpu", 2, copy_info_dict=True)
    for t in range(13):
        obs = dict.fromkeys(KEYS, np.array([[t], [1000 + t]]))
        infos = [{"at": [t]}, {"at": [1000 + t]}]
        source.add(obs, {key: obs[key] + 1 for key in KEYS}, np.zeros(2), np.zeros(2), [t % 4 == 3, False], infos)
    buffer = make(size, copy_info_dict=True, compute_reward=lambda _, __, infos: [info["at"][0] for info in infos])
    buffer.add_from(source)
    infos[0]["at"][0] = infos[1]["at"][0] = -1
    batch = buffer.sample(200)
    assert flat(batch.rewards) == flat(batch.observations["observation"])
    assert len(set(batch.indices)) == 20
    make().add_from(source)
