"""Nothing hangs, and processes do not harm each other."""

import io
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from gymnasium import spaces
from helpers import KILLED, PROCESSES, add, everything, fork_only, make, python, succeeds


@fork_only
def test_a_child_killed_inside_a_progress_bar_does_not_hang_its_parent():
    program = f"""
        import io, os, signal
        from helpers import make
        from tqdm import tqdm

        class Deadly(set):
            def add(self, bar):  # tqdm calls this while it holds its lock
                os.kill(os.getpid(), {signal.SIGKILL})

        buffer = make()
        tqdm(disable=True)  # as a user's own bar does, this makes the lock that processes share
        buffer.save(io.BytesIO())
        if os.fork() == 0:
            tqdm._instances = Deadly()
            buffer.save(io.BytesIO())
            os._exit(0)
        signal.alarm(20)
        print(os.wait()[1])
        buffer.save(io.BytesIO())
    """
    assert succeeds(python(program)) == f"{signal.SIGKILL}\n"


def in_a_child(function):
    child = os.fork()
    if child == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            os._exit(int(not function()))
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def fill(buffer, value, count):
    frames = np.full((count, 1000), value, np.uint8)
    buffer.add_rollout(frames, frames, *np.zeros((4, count)))
    return everything(buffer).observations


@fork_only
def test_a_forked_child_works_on_files_of_its_own(tmp_path):
    buffer = make(1000, space=spaces.Box(0, 255, (1000,), np.uint8), directory=tmp_path)
    fill(buffer, 1, 1000)
    assert in_a_child(lambda: fill(buffer, 99, 600)[:, 0].tolist() == [1] * 400 + [99] * 600)
    assert (everything(buffer).observations == 1).all()
    assert fill(buffer, 2, 300)[:, 0].tolist() == [1] * 700 + [2] * 300


@fork_only
def test_forking_while_another_thread_saves():
    buffer = make()
    has_begun = threading.Event()
    may_go_on = threading.Event()
    add(buffer, 0)

    class Slow(io.BytesIO):
        def writelines(self, lines):
            has_begun.set()
            may_go_on.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(buffer.save, Slow())
        has_begun.wait()
        works = in_a_child(lambda: add(buffer, 1) or buffer.save(io.BytesIO()) or buffer.n_transitions == 2)
        may_go_on.set()
    assert works


def die_with_a_buffer(directory):
    _buffer = make(directory=directory)
    psutil.Process().kill()


def test_the_working_folder_of_a_killed_process_goes_and_a_living_one_stays(tmp_path):
    (tmp_path / "sb3-per-abcd1234").mkdir()  # not named as ours are, so it stays
    living = make(directory=tmp_path)
    before = set(os.listdir(tmp_path))
    child = PROCESSES.Process(target=die_with_a_buffer, args=[tmp_path])
    child.start()
    child.join()
    assert child.exitcode == KILLED
    assert len(os.listdir(tmp_path)) == 3
    make(directory=tmp_path)
    assert set(os.listdir(tmp_path)) == before
    assert living.stats()["disk_bytes"] == 0
