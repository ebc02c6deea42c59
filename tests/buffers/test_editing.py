"""Code written for SB3's buffer works on ours, or gets a remedy that works."""

import io
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import EXACT, LINE, add, assert_same, everything, flat, frequencies, make, rollout
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per import SumTreeReplayBuffer

PAIR = spaces.Box(-9, 9, (2,))


def test_returns_and_reward_groups_follow_an_edit_and_priorities_stay():
    buffer = make(n_steps=2, gamma=1, rewarded_share=0.5, extras={"x": LINE, "y": LINE}, **EXACT)
    buffer.add_rollout(*rollout(4, rewards=[1, 0, 0, 0]), errors=[1, 2, 3, 4], extras=dict.fromkeys("xy", np.zeros(4)))
    buffer.edit([0, 2, 2], rewards=[0, 9, 5], actions=[1, 2, 3], extras={"y": [6, 7, 8]})
    batch = everything(buffer)
    assert (flat(batch.rewards), flat(batch.actions)) == ([0, 5, 5, 0], [1, 0, 3, 0])
    assert (flat(batch.extras["x"]), flat(batch.extras["y"])) == ([0] * 4, [6, 0, 8, 0])
    assert frequencies(buffer) == pytest.approx([1 / 14, 2 / 14, 0.5, 4 / 14], abs=1e-3)
    buffer.edit([0, 1], rewards=2)
    assert buffer.stats()["stored_rewarded_share"] == 0.75


@pytest.mark.parametrize(
    ("indices", "changes", "error"),
    [
        ([2, 0], {}, IndexError),
        ([2, 9], {}, IndexError),
        ([2, 3], {"rewards": [1, np.nan]}, ValueError),
        ([2, 3], {"rewards": 1e39}, ValueError),
        ([2, 3], {"rewards": [1]}, ValueError),
        ([2, 3], {"actions": [1, 2, 3]}, ValueError),
        ([2, 3], {"extras": {"x": [1, 2]}}, ValueError),
        ([2.5, 3], {}, TypeError),
    ],
)
def test_a_bad_edit_changes_nothing(indices, changes, error):
    buffer = make(3)
    for t in range(4):
        add(buffer, t)
    before = everything(buffer)
    with pytest.raises(error):
        buffer.edit(indices, **{"rewards": [5, 5], "actions": [1, 1], **changes})
    assert_same(everything(buffer), before)


@pytest.mark.parametrize(
    ("space", "values"),
    [
        (spaces.Discrete(4), [np.nan, np.inf, 1.5, -1, 4]),
        (spaces.Discrete(4, start=-3), [-4, 1]),
        (spaces.MultiDiscrete([9, 2]), [np.nan, 0.5, -1, 2]),
        (spaces.MultiBinary(2), [np.nan, 0.5, 2, 257]),
        (spaces.Box(0, 9, (2,), np.uint8), [np.nan, 0.5, -1, 256]),
        (PAIR, [np.nan, -np.inf, 1e39]),
    ],
    ids=str,
)
def test_no_way_in_takes_an_action_that_the_space_lacks(space, values):
    buffer = make(actions=space)
    steps = list(rollout(1))
    buffer.add([0], [0], np.zeros(space.shape), 0, False)
    before = everything(buffer)
    for value in values:
        steps[2] = np.full((1, *space.shape), value)
        with pytest.raises(ValueError, match="actions"):
            buffer.edit([0], actions=steps[2], rewards=5)
        with pytest.raises(ValueError, match="actions"):
            buffer.actions[0] = value
        with pytest.raises(ValueError, match="actions"):
            buffer.actions[0][0] = value
        with pytest.raises(ValueError, match="actions"):
            buffer.add_rollout(*steps, scale_actions=False)
    assert_same(everything(buffer), before)
    buffer.edit([0], actions=np.zeros((1, *space.shape)))


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30, 0.5])
@pytest.mark.parametrize("name", ["obs", "next_obs", "action", "extras"])
def test_a_cast_makes_up_no_integer_but_a_skipped_env_may_have_any_value(name, value):
    buffer = make(9, 2, spaces.Discrete(3), extras={"x": spaces.Box(0, 9, (), np.uint8)})
    step = {"obs": [1, 1], "next_obs": [1, 1], "action": [1, 1], "reward": 0, "done": False, "extras": {"x": [1, 1]}}
    step[name] = {"x": [1, value]} if name == "extras" else [1, value]
    for mask in (None, [False, True]):
        with pytest.raises(ValueError, match=f"{name}.*cannot hold"):
            buffer.add(**step, mask=mask)
    buffer.add(**step, mask=[True, False])
    with pytest.raises(ValueError, match="cannot hold"):
        buffer.edit([0], extras={"x": [value]})
    batch = everything(buffer)
    assert [flat(array) for array in (*batch[:3], batch.extras["x"])] == [[1]] * 4


def test_a_box_of_integers_cuts_fractions_off_as_in_sb3_but_does_not_wrap():
    box = spaces.Box(0, 255, (1,), np.uint8)
    buffer = make(space=box, actions=box)
    buffer.add([254.7], [0], [-0.5], 0, False)
    with pytest.raises(ValueError, match="300"):
        buffer.add([300], [0], [0], 0, False)
    assert (flat(everything(buffer).observations), flat(everything(buffer).actions)) == ([254], [0])


def pair(steps):
    buffers = ReplayBuffer(12, LINE, PAIR, "cpu", 2), make(12, 2, actions=PAIR)
    for buffer in buffers:
        for t in range(steps):
            obs = np.float32([[t], [100 + t]])
            buffer.add(obs, obs + 1, np.float32([[t, 1], [2, -t]]), np.array(t), np.array(False), [{}, {}])
    return buffers


@pytest.mark.parametrize("steps", [4, 10])
@pytest.mark.parametrize(
    "statement",
    [
        "b.rewards[b.pos - 4 : b.pos] = 7",
        "b.rewards[:] = [1, 2]",
        "b.rewards[-1, 0] = 3",
        "b.rewards[2][1] = 7",
        "b.rewards[1:][::2][0] += 3",
        "b.rewards[[0, 0, 3], [1, 1, 0]] += 5",
        "b.rewards[b.rewards > 1] *= 2",
        "b.rewards *= 2",
        "b.rewards = b.rewards + 1",
        "b.rewards.fill(4)",
        "b.rewards[1:3].fill(4)",
        "b.rewards[3:3] = 1",
        "part = b.rewards[1:3]; b.rewards[1] = 50; part += 1; part[1, 0] = part[0, 0]",
        "for row in b.rewards: row += 1",
        "np.clip(b.rewards, 1, 2, out=b.rewards)",
        "np.add.at(b.rewards, ([1, 1], [0, 0]), 1)",
        "b.rewards[2] = th.tensor([5.0, 6.0])",
        "b.actions[1, :, 0] = [8, 9]",
        "b.actions[..., 1] -= 1",
        "b.actions[b.actions < 0] = 0",
        "b.actions[3][0][1] = 5",
        "np.array(b.rewards)[:] = 9; b.rewards[1:3].copy()[:] = 9; b.rewards[[1, 2]][:] = 9",
    ],
)
def test_writes_have_the_effect_that_they_have_in_sb3(statement, steps):
    stock, buffer = pair(steps)
    for one in (stock, buffer):
        exec(statement, {"b": one, "np": np, "th": th})
    for name in ("rewards", "actions"):
        assert_same(getattr(buffer, name)[:steps], getattr(stock, name)[:steps])
        assert not getattr(buffer, name)[steps:].any()


@pytest.mark.parametrize(
    ("statement", "remedy"),
    [
        ("b.observations['a'] = 1", "add_rollout"),
        ("b.next_observations.update(a=1)", "add_rollout"),
        ("b.observations['a'][0] = 1", "add_rollout"),
        ("b.observations['a'][0][0] = 1", "add_rollout"),
        ("b.next_observations['a'][0] += 1", "add_rollout"),
        ("b.observations = {}", "add_rollout"),
        ("b.dones[0, 0] = 0.5", "only booleans"),
        ("np.ravel(b.rewards)[0] = 7", "read-only"),
        ("np.asarray(b.rewards)[0] = 7", "read-only"),
        ("np.atleast_2d(b.actions)[0] = 1", "read-only"),
        ("np.moveaxis(b.rewards, 0, 1)[0] = 7", "read-only"),
        ("np.split(b.rewards, 2)[0][0] = 7", "read-only"),
        ("np.ascontiguousarray(b.observations['a'])[0] = 7", "read-only"),
        ("b.timeouts[0] = True", "end_episodes"),
        ("b.rewards.reshape(-1)[0] = 1", "edit"),
        ("b.rewards[0] = np.nan", "finite"),
        ("np.copyto(b.rewards[:1], 1)", "read-only"),
        ("b.rewards[:2].sort()", "read-only"),
        ("b.rewards.flat[0] = 1", "read-only"),
        ("b.rewards.flat = 1", "set"),
    ],
)
def test_no_other_write_passes_in_silence(statement, remedy):
    buffer = make(space=spaces.Dict(a=LINE))
    buffer.add({"a": [[0]]}, {"a": [[0]]}, 0, 0, False)
    before = everything(buffer)
    with pytest.raises((ValueError, AttributeError), match=remedy):
        exec(statement, {"b": buffer, "np": np})
    assert_same(everything(buffer), before)


def test_setting_dones_ends_episodes_at_just_those_steps():
    buffer = make(20, 2, n_steps=9, gamma=1)
    for t in range(4):
        add(buffer, t, 1, done=t == 0)
    buffer.dones[[0, 1, 3, 7], [0, 0, 1, 0]] = True
    add(buffer, 4, 1)
    file = io.BytesIO()
    buffer.save(file)
    for one in (buffer, buffer.load(io.BytesIO(file.getvalue()), "cpu")):
        assert everything(one).rewards.reshape(5, 2).T.tolist() == [[1, 1, 3, 2, 1], [1, 3, 2, 1, 1]]
        assert everything(one).dones.reshape(5, 2).T.tolist() == [[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]]


@pytest.mark.parametrize(
    "statement",
    [
        "b.dones[2] = True",
        "b.dones[1][0] = 1",
        "b.dones[:] = True",
        "np.flip(b.dones)[-1] = 1",
        "b.dones[b.rewards > 3] = True",
        "b.dones[:] = np.maximum(b.dones, b.rewards == 2)",
        "b.dones[1:3] += 1",
        "b.dones[2] = True; b.timeouts[2, 1] = True",
        "b.dones[2] = b.timeouts[2] = True; b.dones[2] = True",
        "b.dones[2] = b.timeouts[2] = True; b.timeouts[:] = 0",
    ],
)
def test_flags_that_are_written_give_sb3s_dones(statement):
    stock, buffer = pair(6)
    for one in (stock, buffer):
        exec(statement, {"b": one, "np": np})
    assert_same((buffer.dones[:], buffer.timeouts[:]), (stock.dones, stock.timeouts))
    assert flat(everything(buffer).dones) == flat(stock.dones * (1 - stock.timeouts))


def test_the_newest_row_of_dones_truncates_as_sb3_needs_and_no_end_is_undone():
    _, buffer = pair(4)
    buffer.dones[3] = True
    assert (flat(buffer.timeouts[3]), flat(everything(buffer).dones)) == ([1, 1], [0] * 8)
    with pytest.raises(ValueError, match="add_rollout"):
        buffer.dones[2:4] = [[1], [0]]
    assert flat(buffer.dones[2:4]) == [0, 0, 1, 1]


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")  # torch 2.3 says so of any sequence
def test_conversions_give_copies_and_fetch_once(monkeypatch):
    stock, buffer = pair(9)
    fetches = []
    fetch = type(buffer.rewards).read_slots
    monkeypatch.setattr(type(buffer.rewards), "read_slots", lambda *args: fetches.append(1) or fetch(*args))
    for convert in (np.array, np.copy, th.as_tensor, th.tensor):
        converted = convert(buffer.rewards)
        assert_same(converted, stock.rewards)
        converted[:] = 0
    assert len(fetches) == 4 or th.__version__ < "2.4"  # which goes row by row
    assert b"sb3_per" not in pickle.dumps((buffer.rewards[:2], buffer.rewards[:2].copy(), buffer.rewards * 2))


@pytest.mark.skipif(np.__version__ < "2.1", reason="an older NumPy does not pass copy=False on")
def test_a_conversion_that_promises_no_copy_takes_no_write():
    stock, buffer = pair(9)
    for name in ("rewards", "actions", "dones", "observations"):
        shared = np.asarray(getattr(buffer, name), copy=False)
        assert_same(shared, getattr(stock, name))
        with pytest.raises(ValueError, match="read-only"):
            shared[0] = 7
    with pytest.raises(ValueError, match="read-only"):
        np.nan_to_num(buffer.rewards, copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(buffer.rewards, copy=False)


class Bonus(SumTreeReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        self.rows = batch_inds
        batch = super()._get_samples(batch_inds, env)
        return batch._replace(rewards=batch.rewards + 100)


def test_sample_goes_through_an_override_with_the_drawn_rows():
    plain, buffer = (make(8, 2, cls=cls, **EXACT) for cls in (SumTreeReplayBuffer, Bonus))
    for one in (plain, buffer):
        for t in range(7):
            add(one, t, 1, errors=[1, 1 + t])
    expected = plain.sample(50)
    batch = buffer.sample(50)
    assert_same(batch, expected._replace(rewards=th.full((50, 1), 101.0)))
    assert_same(buffer.observations[buffer.rows, batch.indices % 2], batch.observations)
    with pytest.raises(TypeError, match="override sample"):
        make(cls=Bonus, streams=["a", "b"])


@pytest.mark.parametrize(
    ("change", "ours", "drawn"),
    [
        (lambda rows: np.r_[-1, rows[1:]], slice(1, None), slice(1, None)),
        (lambda rows: np.r_[rows, -1], slice(-1), slice(None)),
        (lambda rows: np.r_[-1, rows], slice(1, None), slice(None)),
        (lambda rows: rows[:20], slice(None), slice(20)),
        (np.sort, slice(None), slice(None)),
    ],
    ids=["replaced", "appended", "shifted", "shortened", "sorted"],
)
def test_rows_that_an_override_keeps_have_their_transition_and_weight(change, ours, drawn):
    class Changing(SumTreeReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            return super()._get_samples(change(batch_inds), env)

    plain, buffer = (make(16, 2, cls=cls, **EXACT) for cls in (SumTreeReplayBuffer, Changing))
    for one in (plain, buffer):
        for t in range(8):
            add(one, t, errors=[1 + t, 9 + t] if t < 7 else [0, 0])  # so the last row is never drawn
    expected = plain.sample(50)
    batch = buffer.sample(50)

    def rows(batch, part):
        return sorted(zip(batch.indices[part], flat(batch.weights[part]), flat(batch.observations[part]), strict=True))

    assert rows(batch, ours) == rows(expected, drawn)
    assert flat(batch.weights[batch.indices >= 14]) == [1] * (len(batch.indices) - len(batch.indices[ours]))


def test_get_samples_takes_a_random_env_of_each_row():
    buffer = make(8, 2)
    for t in range(3):
        add(buffer, t)
    assert set(flat(buffer._get_samples(np.repeat([0, 2], 30)).observations)) == {0, 2, 1000, 1002}
    with pytest.raises(IndexError, match="stored rows"):
        buffer._get_samples(np.array([3]))
