"""A buffer refuses what the system has no memory for, before the system would kill the process."""

import io
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, everything, make

from sb3_per import SumTreeReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore:When full")

FRAME = spaces.Box(0, 255, (100_000,), np.uint8)
FRAMES = np.broadcast_to(np.arange(2_001).astype(np.uint8)[:, None], (2_001, 100_000))


@pytest.fixture
def limit(monkeypatch):
    """Makes the machine as small as this, with the buffer as all that takes any of it."""

    def set_limit(nbytes, buffer, swap=0):
        monkeypatch.setattr("sb3_per._store.footprint.available_memory", lambda: max(nbytes - buffer.nbytes, 0))
        monkeypatch.setattr("sb3_per._store.footprint.free_swap", lambda: swap)

    return set_limit


def fill(buffer, count):
    for t in range(count):
        buffer.add(FRAMES[t], FRAMES[t + 1], 0, 0, False)


def test_add_stops_in_time_and_the_buffer_can_be_saved(limit, tmp_path):
    buffer = make(2_000, space=FRAME)
    limit(80e6, buffer)
    with pytest.raises(MemoryError, match=r"adds nothing.*compress=True"):
        fill(buffer, 2_000)
    held = buffer.n_transitions
    assert 50e6 < buffer.nbytes < 70e6
    with pytest.raises(MemoryError):
        fill(buffer, 1)
    with pytest.raises(MemoryError, match=r"save\(path\)"):
        pickle.dumps(buffer)
    buffer.save(tmp_path / "saved")
    with pytest.raises(MemoryError, match="directory="):
        SumTreeReplayBuffer.load(tmp_path / "saved")
    loaded = SumTreeReplayBuffer.load(tmp_path / "saved", "cpu", directory=tmp_path)
    assert_same(everything(loaded).observations, FRAMES[:held])
    limit(80e6, buffer, swap=20e6)
    fill(buffer, 1)
    assert buffer.n_transitions == held + 1


def test_a_load_that_cannot_fit_stores_nothing(limit):
    source = make(500, space=FRAME)
    fill(source, 500)
    buffer = make(2_000, space=FRAME)
    limit(60e6, buffer)
    fill(buffer, 1)
    frames = np.zeros((500, 100_000), np.uint8)
    with pytest.raises(MemoryError):
        buffer.add_rollout(frames, frames, *np.zeros((4, 500)))
    with pytest.raises(MemoryError, match="adds nothing"):
        buffer.add_from(source)
    assert buffer.n_transitions == 1


def test_a_buffer_that_does_not_grow_is_never_refused(limit, tmp_path):
    full = make(200, space=FRAME)
    fill(full, 250)
    limit(0, full)
    for buffer in (full, make(2_000, space=FRAME, compress=True), make(2_000, space=FRAME, directory=tmp_path)):
        fill(buffer, 400)
        assert buffer.n_transitions == min(400, buffer.buffer_size)
    make().save(io.BytesIO())
