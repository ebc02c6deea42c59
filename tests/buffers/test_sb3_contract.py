"""What SB3 and its users' scripts expect of any ReplayBuffer."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import LINE, add, assert_same, everything, flat, make
from stable_baselines3.common.buffers import ReplayBuffer

import sb3_per

ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
KEYS = [
    *(0, -1, (2, 1), slice(1, None), (slice(None, None, -2), 0), ..., (..., 0), (1, ...), (None, 1)),
    *(([3, 0, 3], [1, 0, 0]), (np.array([[1], [2]]), [0, 1]), np.array([True, False, True, False]), []),
    np.arange(8).reshape(4, 2) % 3 == 0,
]


@pytest.mark.parametrize("steps", [0, 3, 4, 9])
def test_attributes_equal_the_stock_buffers(steps):
    stock = ReplayBuffer(9, LINE, spaces.Discrete(4), "cpu", 2)
    buffer = make(9, 2)
    for t in range(steps):
        for one in (stock, buffer):
            add(one, t, [t, -t], done=t % 3 == 1, timeout=t % 3 == 2)
    for name in ("pos", "full", "buffer_size", "n_envs", "obs_shape", "action_dim", "handle_timeout_termination"):
        assert getattr(buffer, name) == getattr(stock, name)
    assert buffer.size() == stock.size()
    for name in ARRAYS:
        view = getattr(buffer, name)
        array = getattr(stock, name)
        assert (view.shape, view.dtype, len(view), view.sum()) == (array.shape, array.dtype, 4, array.sum())
        assert np.allclose(view, array)
        assert (view == array).all()
        for key in KEYS:
            assert_same(view[key], array[key])
        with pytest.raises(IndexError):
            view[4]


@pytest.mark.filterwarnings("ignore:When full")
def test_a_lookup_in_a_huge_buffer_builds_no_array():
    buffer = make(10**7, space=spaces.Box(0, 255, (4, 84, 84), np.uint8), frame_stack=4, compress=True)
    buffer.add(*np.ones((2, 1, 4, 84, 84), np.uint8), 0, 0, False)
    assert (buffer.observations[0, 0].min(), buffer.observations[-1].max()) == (1, 0)


def test_several_streams_have_no_rows_but_take_sb3s_own_write():
    buffer = make(n_steps=3, gamma=1, streams={"a": {}, "b": {"size": 1}})
    add(buffer, 0, 1)
    add(buffer, 1, 1)
    for name, key in (("dones", 0), ("rewards", 1), ("dones", slice(None))):
        with pytest.raises(ValueError, match=r"one stream: use get\(\) and edit\(\)"):
            getattr(buffer, name)[key] = True
    with pytest.raises(ValueError, match="one stream"):
        buffer.rewards[0]
    with pytest.raises(AttributeError, match="reset"):
        buffer.pos = 0
    buffer.dones[(buffer.pos - 1) % buffer.buffer_size] = True
    add(buffer, 2, 1)
    assert (flat(everything(buffer).rewards), flat(everything(buffer).dones)) == ([2, 1, 1], [0, 0, 0])


@pytest.mark.parametrize(
    "actions",
    [spaces.Discrete(3), spaces.Box(-1, 1, (2, 3), np.float64), spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(3)],
    ids=str,
)
def test_shapes_dtypes_and_casts_are_sb3s(actions):
    stock = ReplayBuffer(1, LINE, actions, "cpu")
    buffer = make(1, actions=actions)
    step = np.array([[0.1]]), np.array([[0.2]]), np.array([actions.sample()]), np.array([3]), np.array([1]), [{}]
    for one in (stock, buffer):
        one.extend(*([part] * 2 for part in step))
    batch = buffer.sample(5)
    assert_same(batch[:6], tuple(stock.sample(5)))
    assert (batch.weights.shape, batch.weights.dtype, batch.indices.dtype) == ((5, 1), th.float32, np.int64)
    assert (batch.indices.tolist(), batch.extras, batch.one_step) == ([1] * 5, {}, None)


def test_batches_follow_the_device(device):
    buffer = make(space=spaces.Box(0, 255, (1,), np.uint8), n_steps=2, gamma=1, one_step=True, extras={"x": LINE})
    add(buffer, 0, extras={"x": [[1]]})
    buffer.device = th.device(device)
    batch = buffer.sample(2)
    tensors = (*batch[:7], batch.extras["x"], *batch.one_step[:3], buffer.sample_sequences(2, 2).mask)
    assert {tensor.device.type for tensor in tensors} == {device}
    assert batch.observations.dtype == th.uint8


def test_a_subclass_may_override_to_torch():
    class Doubles(sb3_per.SumTreeReplayBuffer):
        def to_torch(self, array, copy=True):
            return super().to_torch(array, copy).double()

    buffer = make(cls=Doubles)
    add(buffer, 0)
    assert buffer.sample(1).rewards.dtype == th.float64
