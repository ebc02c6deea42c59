"""Nothing hangs, and processes do not harm each other."""

import signal

from helpers import posix_only, python, succeeds

pytestmark = posix_only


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
