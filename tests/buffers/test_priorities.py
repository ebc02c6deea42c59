import warnings

import numpy as np
import pytest
import torch as th
from helpers import EXACT, add, assert_drawn_with, flat, frequencies, make, rollout, with_priorities

from benchmarks.learning.cliffwalk import all_transitions, updates_needed
from sb3_per import PrioritizedReplayBuffer


@pytest.mark.parametrize("prioritization", ["uniform", "proportional", "rank", "lap"])
def test_the_last_slot_is_drawn(prioritization):
    buffer = make(3, prioritization=prioritization, beta=0)
    for t in range(3):
        add(buffer, t)
    assert_drawn_with(buffer, [1 / 3] * 3)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_odd_capacity(batch_size):
    assert_drawn_with(with_priorities([1, 2, 3, 4, 5]), np.arange(1, 6) / 15, batch_size)


def test_draws_are_stratified_and_shuffled():
    batch = with_priorities([1] * 50).sample(50)
    assert sorted(batch.indices) == list(range(50)) != batch.indices.tolist()


def test_empty_slots_are_never_drawn():
    assert set(with_priorities([1e-8, 1, 1e8], size=1000).sample(100_000).indices) <= {0, 1, 2}


def test_sums_do_not_drift():
    buffer = with_priorities([1] * 1000)
    rng = np.random.default_rng(0)
    for _ in range(1000):
        buffer.update_priorities(rng.integers(1000, size=1000), rng.choice([1e12, 1e-6], 1000))
    buffer.update_priorities(np.arange(1000), np.ones(1000))
    batch = buffer.sample(1000)
    assert sorted(batch.indices) == list(range(1000))
    assert (batch.weights == 1).all()


def test_alpha_is_applied_once():
    buffer = with_priorities([4], size=5, alpha=0.5)
    add(buffer, 1)
    assert buffer.get_priorities([0, 1]).tolist() == [4, 4]
    assert frequencies(buffer) == pytest.approx([0.5, 0.5], abs=1e-3)


@pytest.mark.parametrize("how", ["updated", "evicted"])
def test_the_maximum_falls(how):
    buffer = with_priorities([100, 2, 2], size=3 if how == "evicted" else 4)
    if how == "updated":
        buffer.update_priorities([0], [1])
    add(buffer, 3)
    assert buffer.get_priorities([3]) == 2


def test_late_updates_are_dropped():
    buffer = with_priorities([1, 1, 1])
    indices = buffer.sample(3).indices
    buffer.add_rollout(*rollout(3, 3), errors=[2, 3, 4])
    buffer.update_priorities(indices, [9, 9, 9])
    assert buffer.get_priorities(buffer.stored_indices()).tolist() == [2, 3, 4]
    with pytest.raises(IndexError, match="no longer"):
        buffer.get(indices)


@pytest.mark.parametrize(
    ("indices", "errors", "message"),
    [
        ([0, 1], [1, np.nan], "finite"),
        ([0, 1], [1, np.inf], "finite"),
        ([0, 1], [1, 1e300], "at most"),
        ([0, 1], [1], "one value per index"),
        ([0, 1], [[1, 2], [3, 4]], "shape"),
        ([0, 2], [1, 1], "never issued"),
        ([0, -1], [1, 1], "never issued"),
        ([0, 1 << 48], [1, 1], "never issued"),
    ],
)
def test_a_bad_update_changes_nothing(indices, errors, message):
    buffer = with_priorities([5, 6])
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(np.array(indices), np.array(errors, float))
    assert buffer.get_priorities([0, 1]).tolist() == [5, 6]


@pytest.mark.parametrize(
    "errors",
    [
        th.tensor([[-2.0], [1], [3]], requires_grad=True),
        th.tensor([-2, 1, 3], dtype=th.bfloat16),
        np.array([-2, 0, 1, 0, 3], np.float32)[::2],
        [-2, 1, 3],
    ],
)
def test_errors_are_signed_and_the_last_duplicate_wins(errors):
    buffer = with_priorities([1, 1], epsilon=0.5)
    buffer.update_priorities(th.tensor([[0], [1], [1]]), errors)
    assert buffer.get_priorities([0, 1]).tolist() == [2.5, 3.5]


@pytest.mark.parametrize("normalize", ["batch", "buffer", None])
def test_no_mass_left(normalize):
    buffer = with_priorities([0, 0, 0], normalize_weights=normalize)
    assert_drawn_with(buffer, [1 / 3] * 3)
    assert flat(buffer.sample(4).weights) == [1] * 4


def test_alpha_zero_is_uniform():
    assert_drawn_with(with_priorities([0, 1, 5], size=10, alpha=0), [1 / 3] * 3)


def test_stored_priorities_follow_alpha():
    buffer = with_priorities([1, 4])
    buffer.alpha = 0.5
    assert_drawn_with(buffer, [1 / 3, 2 / 3])


def test_an_alpha_that_would_overflow_is_refused():
    buffer = with_priorities([1, 1e40])
    with pytest.raises(ValueError, match="overflow"):
        buffer.alpha = 10
    assert buffer.alpha == 1


def test_reset_leaves_no_mass_and_reuses_no_index():
    buffer = with_priorities([5, 6, 7])
    buffer.reset()
    add(buffer, 9)
    buffer.update_priorities([0], [8])
    assert set(buffer.sample(100).indices) == {3}
    assert (buffer.get_priorities([3]), buffer.pos, buffer.full) == (1, 1, False)


@pytest.mark.parametrize(("normalize", "divisor"), [("batch", 1), ("buffer", 1e6), (None, 1e6 / (4e6 + 1) * 4)])
def test_weights(normalize, divisor):
    batch = with_priorities([0, 1, 1e6, 3e6], normalize_weights=normalize).sample(8)
    expected = np.where(batch.indices == 2, 1, 1 / 3) / divisor
    assert flat(batch.weights) == pytest.approx(expected, rel=1e-5)


def test_lap_clips_from_below_and_has_no_weights():
    buffer = make(3, prioritization="lap")
    buffer.add_rollout(*rollout(3), errors=[0.1, -1, 32])
    assert buffer.get_priorities([0, 1, 2]).tolist() == [1, 1, 32]
    assert_drawn_with(buffer, [1 / 6, 1 / 6, 4 / 6])
    assert (buffer.sample(9).weights == 1).all()


def test_ranks_share_ties():
    p = 1 / np.array([4, 2.5, 1, 2.5])
    assert_drawn_with(with_priorities([0.1, 3, 500, 3], prioritization="rank"), p / p.sum())


@pytest.mark.parametrize("refresh", ["a quarter of writes", "alpha"])
def test_ranks_lag_no_more_than_documented(refresh):
    rng = np.random.default_rng(0)
    priorities = rng.lognormal(0, 8, 2000)
    buffer = with_priorities(priorities, prioritization="rank", normalize_weights=None)
    buffer.sample(1)
    count = 501 if refresh == "a quarter of writes" else 100
    priorities[:count] = rng.lognormal(5, 1, count)
    buffer.update_priorities(np.arange(count), priorities[:count])
    if refresh == "alpha":
        buffer.alpha = 1
    p = 1 / (np.argsort(np.argsort(-priorities)) + 1)
    batch = buffer.sample(500)
    assert flat(batch.weights) == pytest.approx(1 / (2000 * p[batch.indices] / p.sum()), rel=1e-5)


@pytest.mark.parametrize(("progress", "beta"), [(1, 0.4), (0.5, 0.7), (0, 1), (-0.1, 1), (7, 0.4)])
def test_beta_follows_progress_without_overshooting(progress, beta):
    buffer = make(cls=PrioritizedReplayBuffer)
    buffer.set_progress(progress)
    assert buffer.beta == pytest.approx(beta)


def test_kinds_of_schedule():
    buffer = with_priorities([1, 2], alpha=lambda progress: progress / 2, beta=[0, 1, 4])
    seen = []
    for sample in (buffer.sample, lambda size: buffer.sample_sequences(size, 2)) * 3:
        seen.append(buffer.beta)
        sample(1)
    assert seen == [0, 0.25, 0.5, 0.75, 1, 1]
    for progress, alpha in ((0.99, 0.5), (0.5, 0.25), (0.001, 0.0005), (0, 0)):  # steps of 0.01, but exact at the end
        buffer.set_progress(progress)
        assert buffer.alpha == alpha
    buffer.alpha = 0.3
    buffer.set_progress(0.9)
    assert buffer.alpha == 0.3


def test_a_bad_schedule_value_changes_nothing():
    buffer = make(**EXACT | {"alpha": (1, 0), "beta": lambda progress: 0.5 if progress == 1 else np.nan})
    with pytest.raises(ValueError, match="beta"):
        buffer.set_progress(0)
    assert (buffer.alpha, buffer.beta) == (1, 0.5)


def test_warns_once_if_progress_never_moves():
    buffer = with_priorities([1], beta=(0.4, 1))
    with pytest.warns(UserWarning, match="set_progress") as caught:  # noqa: PT031
        for _ in range(500):
            buffer.update_priorities([0], [1])
    assert len(caught) == 1


def test_seeds():
    def draw(seed, global_seed):
        np.random.seed(global_seed)
        buffer = with_priorities(np.arange(50.0), seed=seed)
        state = np.random.get_state()[1].copy()
        indices = buffer.sample(20).indices.tolist()
        assert (np.random.get_state()[1] == state).all()
        return indices

    assert draw(1, 0) == draw(1, 5) != draw(2, 0)
    assert draw(None, 3) == draw(None, 3) != draw(None, 4)


@pytest.mark.filterwarnings("ignore:This buffer has priorities")
def test_blind_cliffwalk():
    assert len(all_transitions(7)) == 2**8 - 2
    uniform, proportional, rank = (
        np.median([updates_needed(7, prioritization, seed) for seed in range(5)])
        for prioritization in ("uniform", "proportional", "rank")
    )
    assert max(proportional, rank) < uniform / 2


@pytest.mark.parametrize("prioritization", ["proportional", "rank", "lap"])
def test_the_cap_holds_for_every_priority(prioritization):
    buffer = make(prioritization=prioritization, epsilon=0.125, priority_cap=0.5, alpha=2)
    add(buffer, 0)
    add(buffer, 1, errors=[1e300])
    add(buffer, 2, errors=[0])
    assert buffer.get_priorities([0, 1, 2]).tolist() == [0.5, 0.5, 0.125]
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priorities([0], [np.inf])


def replay(errors, rewards=0.0, **options):
    buffer = make(len(errors), **{"prioritization": "proportional", "beta": 1, **options})
    buffer.add_rollout(*rollout(len(errors), rewards=rewards), errors=errors)
    for _ in range(1000):
        indices = buffer.sample(32).indices
        buffer.update_priorities(indices, errors[indices])


RARE = np.arange(2000) % 110 == 0


@pytest.mark.parametrize("prioritization", ["proportional", "lap"])
def test_a_few_transitions_that_keep_most_draws_get_one_warning(prioritization):
    with pytest.warns(UserWarning, match="most of this buffer's draws.*action_masking.*priority_cap.*rank") as caught:
        replay(np.where(RARE, 1e8, 1), prioritization=prioritization)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("errors", "options"),
    [
        (np.where(RARE, 1e8, 1), {"priority_cap": 10}),
        (np.where(RARE, 1e8, 1), {"prioritization": "rank"}),
        (RARE * 1.0, {"rewards": RARE}),
        (RARE * 500.0, {"rewards": RARE * 500}),
        (RARE * 1.0, {"rewards": RARE, "rewarded_share": 1}),
        (np.full(2000, 1e8), {}),
    ],
)
def test_remedies_and_rare_rewards_get_none(errors, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        replay(errors, **options)
    assert not caught
