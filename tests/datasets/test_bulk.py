import contextlib

import numpy as np
import pytest
from gymnasium import spaces
from helpers import LINE, Noise, add, assert_same, everything, flat, make, play, rollout
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack


def test_pieces_continue_beside_the_envs_steps():
    buffer = make(n_steps=9, gamma=1)
    buffer.add_rollout(*rollout(2, rewards=1))
    add(buffer, 2, 100)
    buffer.add_rollout(*rollout(2, 2, rewards=1))
    buffer.add_rollout(*rollout(0))
    assert flat(everything(buffer).rewards) == [4, 3, 100, 2, 1]


def test_too_much_warns_and_keeps_the_newest():
    buffer = make(3)
    with pytest.warns(UserWarning, match="only the newest"):
        buffer.add_rollout(*rollout(1000))
    assert flat(everything(buffer).observations) == [997, 998, 999]


@pytest.mark.parametrize("position", range(6))
def test_bad_data_anywhere_changes_nothing(position):
    buffer = make(4)
    buffer.add_rollout(*rollout(3))
    before, arrays = everything(buffer), list(rollout(4))
    for bad in (arrays[position][:3], np.array(["x"] * 4), None):
        with pytest.raises((ValueError, TypeError)):
            buffer.add_rollout(*arrays[:position], bad, *arrays[position + 1 :])
    assert_same(everything(buffer), before)


def test_actions_are_scaled_from_asymmetric_bounds():
    buffer, arrays = make(actions=spaces.Box(np.float32([0, -3]), np.float32([10, 1]))), list(rollout(3))
    arrays[2] = [[0, -3], [10, 1], [2.5, 0]]
    with pytest.raises(ValueError, match="scale_actions"):
        buffer.add_rollout(*arrays)
    buffer.add_rollout(*arrays, scale_actions=True)
    buffer.add_rollout(*arrays, scale_actions=False)
    assert everything(buffer).actions.tolist() == [[-1, -1], [1, 1], [-0.5, 0.5], *arrays[2]]


def test_unbounded_actions_cannot_be_scaled():
    with pytest.raises(ValueError, match="finite"):
        make(actions=LINE).add_rollout(*rollout(3), scale_actions=True)


def rows(buffer):
    """Each transition with its n-step window, in an order that does not depend on the buffer's."""
    batch = everything(buffer)
    fields = [x for field in batch[:6] for x in (field.values() if isinstance(field, dict) else [field])]
    return sorted(np.concatenate([field.reshape(len(field), -1) for field in fields], axis=1).tolist())


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("steps", [0, 10, 75])
@pytest.mark.parametrize("kind", ["stock", "dict", "ours"])
def test_add_from_gives_what_add_gives(n_envs, steps, kind):
    frame = spaces.Box(0, 1, (200,))
    env = VecFrameStack(
        make_vec_env(lambda: Noise(spaces.Dict(a=frame, b=LINE) if kind == "dict" else frame), n_envs), 4
    )
    env.seed(0)
    space, options = env.observation_space, {"n_steps": 3, "gamma": 0.5, "frame_stack": 4, "actions": env.action_space}
    direct, loaded = make(60, n_envs, space, **options), make(60, 2, space, **options)
    stock = (DictReplayBuffer if kind == "dict" else ReplayBuffer)(60, space, env.action_space, "cpu", n_envs)
    play(env, [stock, direct], steps)
    loaded.add_from(direct if kind == "ours" else stock)
    assert loaded.n_transitions == direct.n_transitions == min(60, steps * n_envs)
    if steps:
        assert rows(loaded) == rows(direct)
        assert loaded.nbytes < 1.1 * direct.nbytes


def test_add_from_orders_whole_episodes_by_their_start_and_ends_them():
    source, buffer = ReplayBuffer(8, LINE, spaces.Discrete(4), "cpu", 2), make(n_steps=9, gamma=1)
    for t in range(4):
        obs = np.float32([[t], [10 + t]])
        source.add(obs, obs + 1, np.zeros(2), np.ones(2), np.array([t == 2, t == 0]), [{}, {}])
    buffer.add_from(source)
    buffer.add_rollout(*rollout(1, 4, rewards=100))
    batch = everything(buffer)
    assert flat(batch.observations) == [0, 1, 2, 10, 11, 12, 13, 3, 4]
    assert (flat(batch.rewards), flat(batch.dones)) == ([3, 2, 1, 1, 3, 2, 1, 1, 100], [1, 1, 1, 1, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(("steps", "kept"), [(3, [0, 1, 2]), (5, [1, 2, 3, 4]), (7, [3, 4, 5, 6])])
def test_add_from_a_buffer_with_optimize_memory_usage(steps, kept):
    source = ReplayBuffer(5, LINE, spaces.Discrete(4), "cpu", 1, True, False)
    for t in range(steps):
        add(source, t)
    buffer = make()
    buffer.add_from(source)
    assert (flat(everything(buffer).observations), flat(everything(buffer).next_observations - 1)) == (kept, kept)


def test_our_streams_match_by_name_with_extras_but_no_priorities():
    source = make(streams=["a", "b"], extras={"x": LINE, "y": spaces.Discrete(9)})
    add(source, 1, stream="a", errors=[5], extras={"x": [[0]], "y": [7]})
    add(source, 2, stream="b", errors=[5], extras={"x": [[0]], "y": [8]})
    buffer = make(streams=["b", "a"], extras={"y": spaces.Discrete(9)})
    buffer.add_from(source)
    assert everything(buffer).extras["y"].tolist() == [8, 7]
    assert buffer.get_priorities(buffer.stored_indices()).tolist() == [1, 1]
    other = make(streams=["a", "c"])
    with pytest.raises(ValueError, match="'b'"):
        other.add_from(source)
    assert other.n_transitions == 0


def test_bad_sources():
    source = ReplayBuffer(5, LINE, spaces.Discrete(4), "cpu")
    add(source, 0)
    for buffer, bad, message in (
        (make(), [1], "source must be"),
        (make(space=spaces.Box(0, 1, (2,))), source, "observation_space"),
        (make(actions=spaces.Discrete(2)), source, "action_space"),
        (make(extras={"x": LINE}), source, "extra 'x'"),
        (same := make(), same, "itself"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            buffer.add_from(bad)
    add(source, 1, np.nan)
    with pytest.raises(ValueError, match="finite"):
        same.add_from(source)
    assert same.n_transitions == 0


@pytest.mark.parametrize(
    ("offered", "needed", "fits"),
    [
        (spaces.Box(0, 1, (1,)), spaces.Box(0, 255, (1,), np.uint8), False),
        (spaces.Box(0, 255, (1,), np.uint8), spaces.Box(0, 1, (1,)), False),
        (spaces.Box(-5, 999, (1,), np.int32), spaces.Box(0, 255, (1,), np.uint8), False),
        (spaces.Discrete(3, start=1), spaces.Discrete(3), False),
        (spaces.Dict(a=LINE), spaces.Dict(a=spaces.MultiBinary(1)), False),
        (spaces.Box(0, 255, (1,), np.uint8), LINE, True),
        (spaces.Box(0, 1, (1,), np.float64), LINE, True),
    ],
)
def test_a_source_whose_space_means_other_values_is_refused(offered, needed, fits):
    source, buffer = make(space=offered), make(space=needed)
    source.add(offered.sample(), offered.sample(), 0, 0, False)
    with contextlib.nullcontext() if fits else pytest.raises(ValueError, match="convert the data"):
        buffer.add_from(source)
    assert buffer.n_transitions == fits


def test_add_from_passes_over_what_is_evicted_meanwhile(monkeypatch):
    """The observations never change, so only the buffer's own bookkeeping can show the gap."""
    monkeypatch.setattr("sb3_per._datasets.buffers.steps_per_block", lambda layout: 4)
    source, buffer, same = make(12), make(n_steps=99, gamma=1), np.zeros((12, 1))
    source.add_rollout(same, same, np.zeros(12), np.ones(12), np.zeros(12), np.zeros(12))
    store = type(buffer._store).add_consecutive

    def collecting_meanwhile(*arguments):
        store(*arguments)
        for _ in range(9 * (buffer.n_transitions == 4 and source.stored_indices()[0] == 0)):
            add(source, 5)

    monkeypatch.setattr(type(buffer._store), "add_consecutive", collecting_meanwhile)
    buffer.add_from(source)
    assert flat(everything(buffer).rewards) == [4, 3, 2, 1, 3, 2, 1]


def test_loads_that_evict_from_a_stream_with_its_own_size_warn_once():
    buffer = make(streams={"agent": {}, "demonstrations": {"size": 10}})
    buffer.add_rollout(*rollout(10), stream="demonstrations")
    with pytest.warns(UserWarning, match="evicts its oldest.*demo_size") as caught:  # noqa: PT031
        for _ in range(3):
            buffer.add_rollout(*rollout(1), stream="demonstrations")
    assert len(caught) == 1
