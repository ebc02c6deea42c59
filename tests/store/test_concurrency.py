import _thread
import io
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces
from helpers import WINDOWS, everything, make

from sb3_per._buffers.buffer import store_of

SPACE = spaces.Box(0, np.inf, (300,))
OPTIONS = {"prioritization": "proportional", "beta": 1, "n_steps": 2, "gamma": 1, "compress": True}


def add_next(buffer):
    """Each transition's observations, and its reward, tell its index."""
    t = buffer.stored_indices()[-1] + 1 if buffer.n_transitions else 0
    obs = np.repeat(np.float32([[t // 2], [t // 2]]), 300, axis=1)
    buffer.add(obs, obs + 1, [0, 0], [t, t + 1], [False, False])


def assert_consistent(batch):
    indices = batch.indices
    is_long = batch.next_observations[:, 0] - batch.observations[:, 0] == 2
    assert (batch.observations.numpy() == indices[:, None] // 2).all()
    assert (batch.rewards[:, 0].numpy() == np.where(is_long, 2 * indices + 2, indices)).all()


@pytest.mark.parametrize("storage", ["disk", "compressed", "raw"])
def test_a_collector_and_a_learner_share_a_buffer(storage, tmp_path):
    options = {**OPTIONS, "compress": storage != "raw", "directory": tmp_path if storage == "disk" else None}
    buffer = make(200, 2, SPACE, **options)
    add_next(buffer)
    interval = sys.getswitchinterval()
    batches = 0
    sys.setswitchinterval(1e-5)

    def collect():
        """The lock is not fair, so it goes on until the learner has had its turns."""
        for step in range(100_000):
            add_next(buffer)
            if step >= 1500 and batches > 1:
                break

    try:
        with ThreadPoolExecutor(1) as pool:
            collector = pool.submit(collect)
            while not collector.done():
                batch = buffer.sample(128)
                assert_consistent(batch)  # large enough to be read without the GIL
                buffer.update_priorities(batch.indices, batch.rewards)
                buffer.save(io.BytesIO())
                batches += 1
            collector.result()
    finally:
        sys.setswitchinterval(interval)
    assert batches > 1
    assert_consistent(everything(buffer))


def test_other_threads_run_while_a_large_batch_is_read():
    buffer = make(200, 2, SPACE, **OPTIONS)
    started = []
    add_next(buffer)
    interval = sys.getswitchinterval()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        sys.setswitchinterval(1_000)  # the GIL now changes hands only where it is released
        try:
            pool.submit(started.append, True)
            for _ in range(2_000):
                if not started:
                    store_of(buffer).sample(1_000, None, False, None)
            assert started
        finally:
            sys.setswitchinterval(interval)


def interrupt_after(seconds):
    if WINDOWS:  # which has no alarm. Thread.start() would wait, and might be what is interrupted
        _thread.start_new_thread(lambda: time.sleep(seconds) or signal.raise_signal(signal.SIGINT), ())
    else:
        signal.setitimer(signal.ITIMER_REAL, seconds)


@pytest.mark.timeout(method="thread")  # the test takes the alarm for itself
@pytest.mark.parametrize("on_disk", [False, True])
def test_ctrl_c_at_any_moment_of_add(on_disk, tmp_path):
    buffer = make(200, 2, SPACE, directory=tmp_path if on_disk else None, **OPTIONS)
    add_next(buffer)
    number = signal.SIGINT if WINDOWS else signal.SIGALRM
    previous = signal.signal(number, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 200):
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                interrupt_after(delay)
                for _ in range(100_000):
                    add_next(buffer)
            assert buffer.n_transitions % 2 == 0
            assert_consistent(everything(buffer))
    finally:
        signal.signal(number, previous)
    buffer.save(tmp_path / "saved")
    assert_consistent(everything(buffer.load(tmp_path / "saved")))
