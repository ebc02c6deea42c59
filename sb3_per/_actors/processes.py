"""Actors as processes of this machine."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from typing import Any

from sb3_per._actors.actor import Actor

_CONTEXT = multiprocessing.get_context("spawn")
_WATCH_SECONDS = 0.2


def _kill_with_its_children(pid: int) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def _end_with_the_learner() -> None:
    learner: Any = multiprocessing.parent_process()
    parent = os.getppid()
    while learner.is_alive() and os.getppid() == parent:  # a process that the learner has forked can fool the first
        time.sleep(_WATCH_SECONDS)
    _kill_with_its_children(os.getpid())


def _serve(pipe: Any) -> None:
    # Ctrl-C is the learner's, which saves first. A group of its own also takes an env's workers down with the actor.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if sys.platform != "win32":
        os.setpgid(0, 0)
    threading.Thread(target=_end_with_the_learner, daemon=True).start()
    with contextlib.closing(Actor()) as actor, contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(actor.play(*pipe.recv()))


class ProcessActor:
    def __init__(self) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs,))  # a daemon could not host a SubprocVecEnv
        self._process.start()
        theirs.close()

    @staticmethod
    def share(weights: bytes) -> bytes:
        return weights

    def play(self, *messages: Any) -> Future[bytes]:
        """On a thread, so that an actor that stops reading or writing holds up nothing else."""
        future: Future[bytes] = Future()

        def exchange() -> None:
            try:
                self._pipe.send(messages)
                future.set_result(self._pipe.recv_bytes())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=exchange, daemon=True).start()
        return future

    def has_died(self) -> bool:
        """Its env's workers may be keeping its pipe open."""
        return not self._process.is_alive()

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def stop(self, patience: float) -> None:
        self._process.join(patience)
        if sys.platform != "win32" and self._process.pid is not None:
            _kill_with_its_children(self._process.pid)
        self._process.kill()  # it may not have made its group yet
        self._process.join()
