"""SIGTERM, which stops training as Ctrl-C does."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from typing import Any


class Termination:
    """Raises ``KeyboardInterrupt`` on SIGTERM, and lets the signal take its usual effect when the block ends."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._previous: Any = None
        self._has_come = False
        self._may_interrupt = True

    def __enter__(self) -> Termination:
        return self

    def listen(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) not in (signal.SIG_IGN, None):
            self._previous = signal.signal(signal.SIGTERM, self._handle)

    def wait_for_the_end(self) -> None:
        """Training is over, and nothing should cut its save short."""
        self._may_interrupt = False

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # a forked worker has nothing to save
            signal.signal(number, self._previous)
            signal.raise_signal(number)
            return
        self._has_come = True
        if self._may_interrupt:
            self._may_interrupt = False  # schedulers often send the signal twice
            raise KeyboardInterrupt

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._previous is None:
            return
        signal.signal(signal.SIGTERM, self._previous)
        if self._has_come and not isinstance(error, Exception):  # a save that failed must still be reported
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            signal.raise_signal(signal.SIGTERM)
