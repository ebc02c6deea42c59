"""SIGTERM for ``train`` without ``--run-dir``: it stops training as Ctrl-C does, so that the Zoo saves the final model.

This file saves nothing itself, and serves every algorithm, on-policy ones too. Saving a *checkpoint* at a signal is the
job of ``sb3_per/_checkpoints/signals.py``. A run with ``--run-dir`` has only that handler. A run with ``--save-freq``
and one of our buffers has both: that handler saves the checkpoint, and then passes the signal on to this one.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType


class Termination:
    """Raises ``KeyboardInterrupt`` on SIGTERM, and lets the signal take its usual effect when the block ends."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._previous_handler: Callable[[int, FrameType | None], object] | int | None = None  # None until it listens
        self._has_had_signal = False
        self._may_interrupt = True

    def __enter__(self) -> Termination:
        return self

    def listen(self) -> None:
        """Handle SIGTERM from now on, unless the signal is ignored or this is not the main thread."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) not in (signal.SIG_IGN, None):
            self._previous_handler = signal.signal(signal.SIGTERM, self._handle)

    def stop_interrupting(self) -> None:
        """Have a signal wait for the end of the block. Training is over, and nothing should cut its save short."""
        self._may_interrupt = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker has nothing to save
            signal.signal(number, self._previous_handler)
            signal.raise_signal(number)
            return
        self._has_had_signal = True
        if self._may_interrupt:
            self._may_interrupt = False  # schedulers often send the signal twice
            raise KeyboardInterrupt

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._previous_handler is None:
            return
        signal.signal(signal.SIGTERM, self._previous_handler)
        if self._has_had_signal and not isinstance(error, Exception):  # a save that failed must still be reported
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            signal.raise_signal(signal.SIGTERM)
