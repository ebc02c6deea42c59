"""Keeping streams: their promises, and what happens when things go wrong. The state machine checks their contents."""

import copy
import errno
import gc
import io
import weakref

import numpy as np
import pytest
from gymnasium import spaces
from helpers import add, assert_same, everything, flat, make, rollout, with_priorities
from scipy.stats import chisquare

from sb3_per import SumTreeReplayBuffer
from sb3_per._store.disk import StreamFiles

FRAME = spaces.Box(0, 255, (1, 32, 32), np.uint8)


def keeping(keep="best", size=20, recent=50, **options):
    return make(recent, streams={"recent": {}, "kept": {"size": size, "keep": keep}}, **options)


def play(buffer, score, length=4):
    """An episode with this return, whose observations are noise that follows from it."""
    obs = np.random.default_rng(abs(int(score))).integers(256, size=(length + 1, *buffer.observation_space.shape))
    is_last = np.arange(length) == length - 1
    buffer.add_rollout(obs[:-1], obs[1:], np.zeros(length, int), is_last * score, is_last, np.zeros(length, bool))


def total(episode):
    return episode.rewards.sum()


def returns(buffer):
    return [total(episode) for episode in buffer.episodes("kept")]


def reloaded(buffer, **options):
    file = io.BytesIO()
    buffer.save(file)
    return SumTreeReplayBuffer.load(io.BytesIO(file.getvalue()), "cpu", **options)


@pytest.mark.parametrize("size", [4, 21, 43])
@pytest.mark.parametrize("trend", [0, 1, -1])
def test_it_holds_the_top_and_is_at_least_half_full(size, trend):
    buffer = keeping(size=size)
    rng = np.random.default_rng(size)
    offered = []
    steps = 0
    for score in rng.permutation(150) + 150 * trend * (np.arange(150) // 5):
        length = rng.integers(1, size // 4 + 1)
        play(buffer, score, length)
        offered = [*offered, score]
        steps = steps + length
        held = returns(buffer)
        assert sorted(held) == sorted(offered)[-len(held) :]
        assert min(steps, size / 2) <= len(buffer.stored_indices("kept")) <= size


def test_a_reservoir_is_uniform_over_all_episodes_and_changes_no_draw():
    counts = np.zeros(40)
    steps = list(rollout(40, rewards=np.arange(40)))
    steps[4] = np.ones(40, bool)
    for seed in range(300):
        buffer = keeping("reservoir", 8, seed=seed)
        buffer.add_rollout(*steps)
        counts[np.int64(flat(everything(buffer, "kept").rewards))] += 1
    assert chisquare(counts).pvalue > 0.001
    plain = make(50, seed=seed)
    plain.add_rollout(*steps)
    assert_same(buffer.sample(9, stream="recent"), plain.sample(9))


def test_a_rollout_larger_than_its_stream_is_offered_whole():
    steps = list(rollout(98, rewards=-abs(np.arange(98) - 9)))
    steps[4] = np.arange(98) % 4 == 3
    buffer = keeping(size=8, recent=5)
    with pytest.warns(UserWarning, match="only the newest"):
        buffer.add_rollout(*steps)
    assert [episode.observations[:, 0].tolist() for episode in buffer.episodes("kept")] == [[8, 9, 10, 11, 12]]


def test_old_indices_are_gone_after_making_room():
    buffer = keeping(size=8, prioritization="proportional", epsilon=0)
    play(buffer, 9)
    play(buffer, 1)
    old = buffer.stored_indices("kept")
    buffer.update_priorities(old, [1, 2, 3, 4, 5, 6, 7, 8])
    buffer.sample(4)
    play(buffer, 2, length=2)
    buffer.update_priorities(old, np.zeros(8))
    assert buffer.get_priorities(buffer.stored_indices("kept")).tolist() == [1, 2, 3, 4, 4, 4]
    assert buffer.stats()["sampled_share/kept"] == 0.5
    with pytest.raises(IndexError, match="no longer"):
        buffer.get(old[:1])


@pytest.mark.parametrize(
    ("keep", "length", "cause"),
    [
        ("best", 21, "longer than the stream's size, 20"),
        (lambda episode: 1 / (int(total(episode)) - 5), 4, "ZeroDivisionError"),
        (lambda episode: np.nan if total(episode) == 5 else 0, 4, "NaN"),
        (lambda episode: None if total(episode) == 5 else 0, 4, "TypeError"),
    ],
)
def test_an_episode_without_a_place_or_a_score_is_passed_over(keep, length, cause):
    buffer = keeping(keep)
    with pytest.warns(UserWarning, match=f"'kept' passed over an episode.*{cause}"):
        play(buffer, 5, length)
    play(buffer, 6)
    assert (returns(buffer), len(buffer.stored_indices("recent"))) == ([6], length + 4)


@pytest.mark.parametrize("method", ["write", "read"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), MemoryError(), KeyboardInterrupt()])
def test_it_is_whole_wherever_making_room_fails(method, error, tmp_path, monkeypatch):
    original = getattr(StreamFiles, method)
    outcomes = set()
    left = [-1]

    def failing(self, *args):
        left[0] -= self is buffer._store._files[1]
        if left[0] == 0:
            left[0] = -1
            raise error
        return original(self, *args)

    monkeypatch.setattr(StreamFiles, method, failing)
    for calls in range(1, 17):
        buffer = keeping(size=16, space=FRAME, directory=tmp_path)
        left[0] = -1
        for score in (3, 1, 4, 2):
            play(buffer, score)
        before = everything(buffer, "kept")
        left[0] = calls
        try:
            play(buffer, 5)  # a warning is an error here
        except (UserWarning, KeyboardInterrupt):
            held = returns(buffer)
            outcomes.add(tuple(held))
            if held == [3, 1, 4, 2]:
                assert_same(everything(buffer, "kept"), before)
        left[0] = -1
        for one in (reloaded(buffer), buffer):
            play(one, 6)
            play(one, 7)
            assert returns(one) in ([4, 6, 7], [5, 6, 7], [3, 4, 6, 7])
    assert (3, 1, 4, 2) in outcomes
    assert outcomes <= {(3, 1, 4, 2), (3, 4, 5)}


def test_an_interrupted_score_loses_no_step_and_only_its_own_episode():
    def interrupted(episode):
        if total(episode) == 1:
            raise KeyboardInterrupt
        return 0

    buffer = keeping(interrupted, recent=4)
    steps = list(rollout(4, rewards=np.arange(4)))
    steps[4] = np.ones(4, bool)
    add(buffer, -1)
    buffer.add_rollout(*rollout(1, start=-1))
    with pytest.raises(KeyboardInterrupt):
        buffer.add_rollout(*steps)
    assert flat(everything(buffer, "recent").rewards) == [0, 1, 2, 3]
    buffer.end_episodes()
    assert returns(buffer) == [0, 2, 3]


def test_a_score_may_use_the_buffer():
    def meddling(episode):
        if total(episode) == 1:
            play(buffer, 2)  # which evicts the episode
        return buffer.get_priorities(buffer.stored_indices()).sum()

    buffer = keeping(meddling, recent=4)
    play(buffer, 1)
    assert returns(buffer) == returns(copy.deepcopy(buffer)) == [2]


@pytest.mark.parametrize("storage", ["raw", "compress", "directory"])
def test_making_room_leaks_nothing(storage, tmp_path):
    options = {"compress": storage == "compress", "directory": tmp_path if storage == "directory" else None}
    buffer = keeping(size=400, recent=20, space=FRAME, **options)
    peak = 0
    for score in range(200):
        play(buffer, score, 20)
        peak = max(peak, buffer.nbytes + sum(path.stat().st_size for path in tmp_path.rglob("*.frames")))
    assert 400 * 1024 < peak < 2 * 420 * 1.1 * 1024


def test_a_dropped_buffer_is_freed_at_once():
    buffer = keeping(total)
    play(buffer, 1)
    gc.disable()
    try:
        store = weakref.ref(buffer._store)
        buffer = None
        assert store() is None
    finally:
        gc.enable()


def test_a_function_is_not_saved_but_its_scores_are():
    buffer = keeping(total, size=8)
    play(buffer, 9)
    play(buffer, 5)
    play(buffer, 3)
    lost = reloaded(buffer)
    for call in (lambda: play(lost, 99), lambda: add(lost, 0), lambda: lost.add_from(with_priorities([1]))):
        with pytest.raises(ValueError, match=r"load\(path, keep=\{'kept'"):
            call()
    assert_same(everything(lost), everything(buffer))
    given = reloaded(lost, keep={"kept": lambda episode: -total(episode)})
    play(given, 4)
    play(given, -6, length=2)
    assert returns(given) == [9, -6]
    with pytest.raises(ValueError, match="keep names 'recent'"):
        reloaded(lost, keep={"recent": total})
    with pytest.raises(TypeError, match="keep must be a dict"):
        reloaded(lost, keep=total)


def test_an_episode_that_ends_while_the_function_is_missing_waits_for_it():
    buffer = keeping(total)
    add(buffer, 0, reward=7)
    lost = reloaded(buffer, n_envs=2)
    lost._store.assign("keep", {"kept": total})
    add(lost, 5)
    assert returns(lost) == [7]


def test_a_function_that_never_works_is_an_error():
    buffer = keeping(lambda episode: episode.reward.sum())
    for score in range(3):
        with pytest.warns(UserWarning, match="passed over"):
            play(buffer, score)
    with pytest.raises(ValueError, match=r"failed for every episode.*AttributeError"):
        play(buffer, 3)
    assert buffer.n_transitions == 12


@pytest.mark.parametrize(
    ("streams", "message"),
    [
        ({"a": {}, "b": {"keep": "best"}}, "needs a 'size'"),
        ({"a": {}, "b": {"keep": "best", "size": 5, "envs": [0]}}, "no steps from 'envs'"),
        ({"a": {}, "b": {"keep": "function", "size": 5}}, "cannot be 'function'"),
        ({"b": {"keep": "best", "size": 5}}, "add a stream without it"),
    ],
)
def test_bad_settings(streams, message):
    with pytest.raises(ValueError, match=message):
        make(streams=streams)


def test_it_takes_no_steps_of_its_own():
    buffer = keeping()
    for call in (
        lambda: add(buffer, 0, stream="kept"),
        lambda: buffer.add([[0]], [[1]], [0], [0], [False], [{"replay_stream": "kept"}]),
        lambda: buffer.add_rollout(*rollout(2), stream="kept"),
        lambda: buffer.add_from(make(), stream="kept"),
    ):
        with pytest.raises(ValueError, match=r"takes no steps of its own.*'recent'"):
            call()
    assert buffer.n_transitions == 0
