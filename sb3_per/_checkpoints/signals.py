"""Handles SIGTERM and Ctrl-C: the run is saved, and the signal then takes its usual effect.

The signal may have killed the env's workers too, so a save cannot wait for the next callback. It is made at once if the
loop's phase allows that, and otherwise when the loop next announces a phase, which it does before each step of the env.

This file serves every run with an ``AtomicCheckpointCallback``, and saves a checkpoint. Saving the command's final
model at SIGTERM, without ``--run-dir``, is the job of ``sb3_per/_cli/zoo/termination.py``. Where a run has both
handlers, this one goes first and then passes the signal on.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from sb3_per._util.warn import warn

_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_Handler = Callable[[int, FrameType | None], object] | int  # the number is signal.SIG_DFL


class SignalGuard:
    """Handles the two signals for the length of a ``with`` block.

    :param try_to_save: saves the run if the loop's phase allows that. It must do so within ``holding_signals``, whose
        end passes the waiting signal on.
    """

    def __init__(self, try_to_save: Callable[[], None]) -> None:
        self._try_to_save = try_to_save
        self._pid = os.getpid()
        self._previous_handlers: dict[int, _Handler] = {}
        self._waiting_signal: int | None = None  # one that has come, and takes effect after the next save
        self._is_active = False
        self._is_saving = False

    def __enter__(self) -> SignalGuard:
        self._is_active = True
        if threading.current_thread() is not threading.main_thread():  # Python lets no other thread handle signals
            return self
        for number in _SIGNALS:
            previous = signal.getsignal(number)
            # An ignored signal stays ignored. None is a handler from outside Python, which could not be put back.
            if previous is not None and previous != signal.SIG_IGN:
                self._previous_handlers[number] = previous
                signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.poll()
            if self._waiting_signal is not None:
                with self.holding_signals():
                    warn("Training failed before it could be saved whole, so the previous checkpoint stands.")
        finally:
            self._is_active = False
            for number, previous in self._previous_handlers.items():
                if signal.getsignal(number) == self._handle:  # a handler that was installed since then stays
                    signal.signal(number, previous)

    def poll(self) -> None:
        """Try to save, if a signal is waiting for that."""
        if self._waiting_signal is not None and not self._is_saving:
            self._try_to_save()

    @contextlib.contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Protect a save. A signal that is waiting, or that comes meanwhile, takes effect at the end of the block."""
        self._is_saving = True
        try:
            yield
        except Exception as error:
            if self._waiting_signal is not None:  # the signal is about to end the process, and would hide the error
                warn(f"The run could not be saved, so the previous checkpoint stands: {error!r}")
            raise
        finally:
            self._is_saving = False
            if self._waiting_signal is not None:
                self._pass_on(self._waiting_signal)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self._waiting_signal == signal.SIGINT
        is_in_forked_child = os.getpid() != self._pid
        if is_second_ctrl_c or is_in_forked_child or not self._is_active:
            self._pass_on(number, frame)
        elif self._waiting_signal is None:
            self._waiting_signal = number
            self.poll()

    def _pass_on(self, number: int, frame: FrameType | None = None) -> None:
        """Give a signal the effect that it had before. If a handler of the user's returns, training goes on."""
        self._waiting_signal = None
        previous = self._previous_handlers[number]
        if callable(previous):
            previous(number, frame)
        else:
            signal.signal(number, previous)
            signal.raise_signal(number)
