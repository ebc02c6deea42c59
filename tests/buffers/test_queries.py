"""`newest`, `neighbours`, `probabilities` and `shares`, beyond the small buffers of the state machine."""

import runpy

import numpy as np
import pytest
from helpers import EXACT, ROOT, add, assert_same, make, rollout, with_priorities


@pytest.mark.parametrize("balance", [None, 0.3])
@pytest.mark.parametrize("newest", [1, 8, 63, 64, 700, 1_233, 1_234, 1_235, 4_999])
def test_newest_is_as_if_nothing_older_were_held(newest, balance):
    """The ring has wrapped 1,234 steps ago, and older priorities would swallow the newer in any sum."""
    rng = np.random.default_rng(newest)
    count = 6_234
    errors = rng.uniform(1, 2, count)
    rewards = 1.0 * (rng.random(count) < 0.1)
    errors[:-newest] *= 1e30
    options = {**EXACT, "epsilon": 1e-9, "rewarded_share": balance, "normalize_weights": "buffer"}
    whole = make(5_000, **options)
    untouched = make(5_000, **options)
    small = make(newest, **options)
    for buffer in (whole, untouched, small):
        with pytest.warns(UserWarning, match="only the newest"):
            buffer.add_rollout(*rollout(count, rewards=rewards), errors=errors)
    batch = whole.sample(20_000, newest=newest)
    held = small.stored_indices()
    assert_same(whole.stored_indices(newest=newest), held)
    expected = small.probabilities(held)
    assert np.abs(np.bincount(batch.indices - held[0], minlength=newest) - 20_000 * expected).max() < 3
    np.testing.assert_allclose(batch.weights[:, 0], expected.min() / small.probabilities(batch.indices), rtol=1e-5)
    untouched.sample(20_000)
    assert_same(whole.sample(64), untouched.sample(64))


def test_a_window_that_holds_everything_changes_no_draw():
    assert_same(with_priorities([1, 2, 3]).sample(9, newest=3), with_priorities([1, 2, 3]).sample(9))


def test_a_refused_draw_leaves_the_priorities_whole():
    buffer = with_priorities([1, 2, 3, 4])
    with pytest.raises(ValueError, match="one of the newest 2 steps"):
        buffer.sample_sequences(1, 5, exact=True, newest=2)
    assert buffer.probabilities(range(4)).tolist() == [0.1, 0.2, 0.3, 0.4]


def test_probabilities_follow_the_only_stream_that_is_drawn_from():
    buffer = make(streams={"a": {"share": 0}, "b": {}}, **EXACT)
    for name in "ab":
        buffer.add_rollout(*rollout(2), errors=[1, 3], stream=name)
    buffer._store.only_stream = "a"  # as in learn_offline(stream="a")
    assert buffer.probabilities(buffer.stored_indices()).tolist() == [0.25, 0.75, 0, 0]


def test_newest_is_refused_with_rank():
    with pytest.raises(ValueError, match=r"newest .* prioritization='rank'"):
        with_priorities([1, 2], prioritization="rank").sample(1, newest=5)


def test_neighbours_take_any_offset():
    buffer = make(n_envs=2)
    for t in range(4):
        add(buffer, t, done=t == 2)
    assert buffer.neighbours([0, 1, 2, 6], np.int64(2)).tolist() == [4, 5, -1, -1]
    assert buffer.neighbours([4], -(2**62)).tolist() == [-1]
    assert buffer.neighbours([], 1).tolist() == buffer.probabilities([]).tolist() == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda buffer: buffer.sample(1, newest=0), "newest must be between 1"),
        (lambda buffer: buffer.stored_indices(newest=0.5), "newest must be an integer"),
        (lambda buffer: buffer.neighbours([0], 1.0), "offset must be an integer"),
        (lambda buffer: buffer.neighbours([0], 2**63), "offset must be between"),
        (lambda buffer: buffer.neighbours([-2], 1), "never issued -2"),
        (lambda buffer: buffer.probabilities([1]), "never issued 1"),
        (lambda buffer: setattr(buffer, "shares", [0.5, 0.5]), "must be a dict"),
        (lambda buffer: setattr(buffer, "shares", {"c": 0.5}), "names no stream: 'c'"),
        (lambda buffer: setattr(buffer, "shares", {"a": 0.5, "b": 0.4}), "add up to 1"),
        (lambda buffer: buffer.shares.update(a=1), "no attribute"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    buffer = make(streams={"a": {"share": 0.25}, "b": {}})
    add(buffer, 0, stream="a")
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        call(buffer)
    assert buffer.shares == {"a": 0.25, "b": 0.75}


IDEAS = runpy.run_path(str(ROOT / "examples" / "replay_ideas.py"))


def test_the_examples_ideas_follow_their_rules():
    combined, recent, sequence, laber = buffers = [
        make(20_000, cls=IDEAS[name]) for name in ("CombinedReplay", "RecentExperience", "SequencePriorities", "LaBER")
    ]
    for buffer in buffers:
        buffer.add_rollout(*rollout(20_000), errors=np.zeros(20_000))
    assert 19_999 in combined.sample(2).indices
    oldest = [recent.sample(500).indices.min() for _ in range(129)]
    assert oldest[0] < 1_000 < oldest[10] < 15_000 <= oldest[127]
    assert oldest[128] < 1_000
    sequence.update_priorities([1, 8, 7], [1, 100, 10])
    expected = [0.4, 1, 0.1024, 1.024, 2.56, 6.4, 16, 40, 100, 0]
    assert sequence.get_priorities(range(10)) == pytest.approx(expected, abs=1e-4)
    laber.errors_of = lambda batch: 1 / 3 - 50.0 * (batch.observations >= 10_000)  # slopes of 1/3 and 1
    batch = laber.sample(4_000)
    assert (batch.indices >= 10_000).mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_allclose(batch.weights, 2 / 3 / laber.errors_of(batch).abs().clamp(max=1), rtol=1e-3)
