"""``add_from`` of a buffer that has a keeping stream."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import LINE, add, assert_same, everything, flat, make, rollout

from sb3_per import HindsightReplayBuffer


def total(episode):
    return episode.rewards.sum()


def keeping(recent=10, size=20, keep="best", **options):
    return make(recent, streams={"recent": {}, "kept": {"size": size, "keep": keep}}, **options)


def play(buffer, scores):
    """Episodes of four steps, each with a quarter of its score."""
    for score in scores:
        for t in range(4):
            add(buffer, t, reward=score / 4 + 100 * np.arange(buffer.n_envs), done=t == 3)
    return buffer


def returns(buffer, stream=None):
    return [total(episode) for episode in buffer.episodes(stream)]


@pytest.mark.parametrize("recent", [30, 999])
@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("keep", ["best", "reservoir", total])
def test_a_buffer_that_keeps_alike_gets_the_same_episodes(keep, n_envs, recent):
    source = play(keeping(30, 28, keep, n_envs=n_envs), np.random.default_rng(0).permutation(40))
    target = keeping(recent, 28, keep, compress=True)
    target.add_from(source)
    assert set(returns(source, "kept")) - set(returns(source, "recent"))
    assert_same(everything(target, "kept")[:5], everything(source, "kept")[:5])
    assert returns(target, "recent") == returns(source, "recent")


def test_a_larger_keeping_stream_is_offered_each_episode_once():
    source = play(keeping(14, size=16), [90, 80, 1, 70, 2, 2, 3])
    assert (returns(source, "kept"), returns(source, "recent")) == ([90, 80, 70], [35, 2, 2, 3])
    target = keeping(14, size=99)
    target.add_from(source)
    assert returns(target, "kept") == [90, 80, 70, 2, 2, 3]


def test_repeated_episodes_count_but_those_of_two_keeping_streams_do_not():
    kept = {"size": 99, "keep": "best"}
    source = play(make(4, streams={"recent": {}, "one": kept, "other": kept}), [5, 5, 5])
    target = keeping()
    target.add_from(source)
    assert returns(target, "kept") == [5, 5, 5]


def test_offers_take_no_room_beside_loaded_steps():
    source = play(keeping(4), [9, 1])
    target = keeping(7)
    target.add_from({"observations": [0] * 3, "actions": [0] * 3, "rewards": [1] * 3, "terminals": [0, 0, 1]})
    target.add_from(source)
    assert (returns(target, "recent"), returns(target, "kept")) == ([3, 1], [3, 9, 1])


@pytest.mark.parametrize("stream", [None, "recent"])
def test_kept_episodes_become_ordinary_ones_without_duplicates(stream):
    source = play(keeping(10, size=12), [90, 70, 80, 1])
    target = make() if stream is None else keeping(99)
    target.add_from(source, stream=stream)
    assert returns(target, stream) == [90, 70, 80, 1]


def test_an_episode_of_several_blocks_keeps_its_stacks_and_gets_the_targets_extras(monkeypatch):
    monkeypatch.setattr("sb3_per._datasets.buffers.steps_per_block", lambda layout: 3)
    space = spaces.Box(0, 99, (2,))
    source = keeping(8, space=space, frame_stack=2, extras={"a": LINE, "b": LINE})
    for start in (1, 50):
        steps = *rollout(8, start)[:4], np.arange(8) == 7, np.zeros(8)
        source.add_rollout(*steps, extras={"a": np.zeros(8), "b": np.arange(8) + start})
    target = keeping(8, space=space, extras={"b": LINE})
    target.add_from(source)
    assert_same(everything(target, "kept")[:5], everything(source, "kept")[:5])
    assert flat(everything(target, "kept").extras["b"]) == [*range(1, 9), *range(50, 58)]


def test_a_kept_episode_keeps_its_infos():
    def compute_reward(achieved, desired, infos):
        return [info["t"] for info in infos]

    space = spaces.Dict(achieved_goal=LINE, desired_goal=LINE)
    options = {"n_sampled_goal": np.inf, "copy_info_dict": True, "compute_reward": compute_reward}
    options["streams"] = {"recent": {}, "kept": {"size": 20, "keep": "best"}}
    source, target = (HindsightReplayBuffer(2, space, spaces.Discrete(2), seed=0, **options) for _ in range(2))
    for t in range(6):
        source.add(dict.fromkeys(space, (t,)), dict.fromkeys(space, (t + 1,)), 0, 0, t % 2, [{"t": t}])
    target.add_from(source)
    batch = target.sample(60, stream="kept")
    assert flat(batch.rewards) == flat(batch.observations["achieved_goal"])
    assert set(flat(batch.rewards)) == set(range(6))
