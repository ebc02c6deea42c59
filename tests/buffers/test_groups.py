"""Reward balance and streams."""

import numpy as np
import pytest
from helpers import EXACT, add, assert_drawn_with, everything, flat, frequencies, make, rollout

from sb3_per import MultiStreamReplayBuffer, RewardBalancedReplayBuffer


def test_a_rare_reward_of_either_sign_gets_its_share():
    buffer = make(100_000, cls=RewardBalancedReplayBuffer)
    rewards = np.full(100_000, 0.1)  # not above, in float32
    rewards[[5, 70_000]] = 0.11, -1
    buffer.add_rollout(*rollout(100_000, rewards=rewards))
    batch = buffer.sample(32)
    assert ((batch.indices == 5).sum(), (batch.indices == 70_000).sum()) == (8, 8)
    assert (batch.weights == 1).all()
    assert not {5, 70_000} & set(buffer.sample(32, uniform=True).indices)


def test_beta_one_undoes_the_balance():
    buffer = make(rewarded_share=0.5, beta=1, normalize_weights=None)
    buffer.add_rollout(*rollout(100, rewards=np.arange(100) < 4))
    batch = buffer.sample(64)
    assert (batch.weights * batch.rewards).mean().item() == pytest.approx(0.04)


def test_streams_balance_and_priorities_together():
    streams = {"a": {}, "b": {"share": 0.25, "size": 3}, "empty": {"share": 0.5, "size": 1}}
    buffer = make(
        **EXACT | {"alpha": 0.5, "beta": 0.5}, streams=streams, rewarded_share=0.4, normalize_weights="buffer"
    )
    buffer.add_rollout(*rollout(4, rewards=[0, 1, 0, -1]), errors=[1, 4, 9, 16], stream="a")
    buffer.add_rollout(*rollout(3), errors=[4, 0, 36], stream="b")
    within = np.array([0.6 * 1 / 4, 0.4 * 2 / 6, 0.6 * 3 / 4, 0.4 * 4 / 6, 2 / 8, 0, 6 / 8])
    assert_drawn_with(buffer, within / 2)
    densities = dict(zip(buffer.stored_indices(), within * [4, 4, 4, 4, 3, 3, 3], strict=True))
    for batch in (buffer.sample(50), buffer.sample(5, stream="b")):
        assert flat(batch.weights) == pytest.approx([(4 * 0.4 / 3 / densities[i]) ** 0.5 for i in batch.indices])
    assert set(batch.streams) == {1}


def test_routing_order():
    buffer = make(n_envs=3, streams={"rest": {}, "listed": {"envs": [1], "size": 9}, "named": {"size": 9}})
    step = np.zeros((3, 1)), np.ones((3, 1)), [0] * 3, [1, 2, 3], [False] * 3
    buffer.add(*step)
    buffer.add(*step, [{}, {"replay_stream": "named"}, {}])
    buffer.add(*step, [{"replay_stream": "rest"}] * 3, stream="listed")
    rewards = [flat(everything(buffer, name).rewards) for name in buffer.stream_names]
    assert rewards == [[1, 3, 1, 3], [2, 1, 2, 3], [2]]


def test_a_step_without_a_stream_names_the_ways():
    buffer = make(streams=["a", "b"])
    with pytest.raises(ValueError, match=r"stream=.*replay_stream.*envs.*size"):
        add(buffer, 0)
    with pytest.raises(ValueError, match="stream="):
        buffer.add_rollout(*rollout(2))
    with pytest.raises(ValueError, match="Did you mean 'a'"):
        add(buffer, 0, stream="aa")
    add(buffer, 0, stream="a")
    with pytest.raises(ValueError, match="no transitions"):
        buffer.sample(1, stream="b")


def test_a_quiet_stream_is_never_evicted():
    buffer = make(10, streams={"online": {}, "demos": {"size": 5}})
    buffer.add_rollout(*rollout(5, 500), stream="demos")
    for t in range(203):
        add(buffer, t)
    assert flat(everything(buffer).observations) == [*range(193, 203), *range(500, 505)]
    assert (buffer.size(), buffer.full) == (15, True)


def test_a_stream_without_a_share_is_drawn_only_as_a_last_resort():
    buffer = make(streams={"main": {"share": 1}, "held out": {}})
    add(buffer, 0, stream="held out")
    assert set(buffer.sample(5).streams) == {1}
    add(buffer, 0, stream="main")
    assert set(buffer.sample(500).streams) == {0}


def test_hundreds_of_streams():
    buffer = make(900, 300, cls=MultiStreamReplayBuffer)
    for t in range(5):
        add(buffer, t)
    batch = buffer.sample(600)
    assert buffer.stream_names[299] == "env299"
    assert (np.bincount(batch.streams) == 2).all()
    assert (batch.observations[:, 0].numpy() // 1000 == batch.streams).all()
    buffer.update_priorities(buffer.stored_indices(), np.tile([0, 0, 1], 300))
    assert frequencies(buffer, 3000)[2::3].sum() > 0.99


def test_stats():
    buffer = make(**EXACT, streams={"a": {"share": 0.75}, "b": {}})
    assert buffer.stats() == {"alpha": 1, "beta": 1, "n_transitions": 0, "nbytes": buffer.nbytes}
    buffer.add_rollout(*rollout(3, rewards=[0, 0, 1]), errors=[1, 1, 4], stream="a")
    buffer.add_rollout(*rollout(1), errors=[2], stream="b")
    buffer.sample(8).weights.zero_()
    assert buffer.stats() == pytest.approx(
        {
            **{"alpha": 1, "beta": 1, "n_transitions": 4, "nbytes": buffer.nbytes, "stored/a": 3, "stored/b": 1},
            **{"priority_max": 4, "priority_mean": 2, "priority_p10": 1, "priority_p50": 2, "priority_p90": 4},
            "sampled_priority_mean": 2.75,
            "effective_sample_size": 1 / (2 * (1 / 8) ** 2 + (1 / 2) ** 2 + (1 / 4) ** 2),
            **{"stored_rewarded_share": 1 / 4, "sampled_rewarded_share": 1 / 2, "sampled_age": 3 / 8},
            **{"weight_mean": 1 / 2, "weight_min": 1 / 4, "sampled_share/a": 3 / 4, "sampled_share/b": 1 / 4},
        }
    )
