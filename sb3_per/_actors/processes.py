"""Actors as processes of this machine."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection, wait

from sb3_per._actors.actor import Actor
from sb3_per._actors.lifetime import start_own_group, start_watchdog

_CONTEXT = multiprocessing.get_context("spawn")
_SECONDS_AFTER_SIGTERM = 1.0


def _serve(pipe: Connection, stop_pipe: Connection) -> None:
    """Run an actor in this process until the learner writes to ``stop_pipe``, or is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the learner's, which saves first
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the env is closed
    start_own_group()
    actor = Actor(is_told_to_stop=stop_pipe.poll)
    with contextlib.closing(actor), contextlib.suppress(EOFError, ConnectionError):
        while stop_pipe not in wait([pipe, stop_pipe]):
            messages = pipe.recv()
            pipe.send_bytes(actor.play(*messages))


class ProcessActor:
    """The ``ActorHandle`` of an actor in a process of its own."""

    placement = None  # it waits for no node

    def __init__(self) -> None:
        self._pipe, actors_pipe = _CONTEXT.Pipe()
        actors_stop_pipe, self._stop_pipe = _CONTEXT.Pipe(duplex=False)
        # It is no daemon, since a daemon could not start an env's workers.
        self._process = _CONTEXT.Process(target=_serve, args=(actors_pipe, actors_stop_pipe))
        self._process.start()
        actors_pipe.close()
        actors_stop_pipe.close()
        assert self._process.pid is not None
        self._pid = self._process.pid
        self._watchdog = start_watchdog(self._pid)

    @staticmethod
    def share(data: bytes) -> bytes:
        return data

    def play(self, *messages: object) -> Future[bytes]:
        future: Future[bytes] = Future()

        def exchange() -> None:
            try:
                self._pipe.send(messages)
                future.set_result(self._pipe.recv_bytes())
            except Exception as error:
                future.set_exception(error)

        # On a thread, so that an actor that stops reading or writing holds up nothing else.
        threading.Thread(target=exchange, daemon=True).start()
        return future

    def has_died(self) -> bool:
        return not self._process.is_alive()  # its env's workers may be keeping its pipe open

    def cause_of_death(self, error: BaseException | None) -> str:
        code = self._process.exitcode
        if code == 1:
            return (
                "Its output may say why. A script must call learn_with_actors under if __name__ == '__main__', since "
                "each process imports it."
            )
        if code == -9:
            return "Its exit code was -9. The system may have run out of memory."
        return f"Its exit code was {code}."

    def ask_to_stop(self) -> None:
        # By a message, since terminate() would not let an actor on Windows close its env.
        with contextlib.suppress(OSError):
            self._stop_pipe.send_bytes(b"stop")

    def stop(self, patience: float) -> None:
        self._process.join(patience)
        self._process.terminate()  # interrupts an env's step, except on Windows
        self._process.join(_SECONDS_AFTER_SIGTERM)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
        self._process.kill()  # it may not have made its group yet
        self._process.join()
        with self._watchdog:
            self._watchdog.kill()
