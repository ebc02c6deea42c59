"""SIGTERM and Ctrl-C: the run is saved, and the signal then takes its usual effect.

The signal may have killed the env's workers too, so a save cannot wait for the next callback. It is made at once if the
loop's phase allows that, and otherwise when the loop next announces one, which it does before each step of the env.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from sb3_per._util.warn import warn

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class SignalGuard:
    """Handles the two signals for the length of a ``with`` block.

    :param try_to_save: saves the run, within ``holding_signals``, if its phase allows that
    """

    def __init__(self, try_to_save: Callable[[], None]) -> None:
        self._try_to_save = try_to_save
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}
        self._pending: int | None = None
        self._is_active = False
        self._is_held = False

    def __enter__(self) -> SignalGuard:
        self._is_active = True
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                previous = signal.getsignal(number)
                if previous not in (signal.SIG_IGN, None):
                    self._previous[number] = previous
                    signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.poll()
            if self._pending is not None:
                with self.holding_signals():
                    warn("Training failed before it could be saved whole, so the previous checkpoint stands.")
        finally:
            self._is_active = False
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, previous)

    def poll(self) -> None:
        """Save, if a signal is waiting for that."""
        if self._pending is not None and not self._is_held:
            self._try_to_save()

    @contextlib.contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Around each save. A signal that is waiting, or that comes meanwhile, takes effect after it."""
        self._is_held = True
        try:
            yield
        except Exception as error:
            if self._pending is not None:  # the signal is about to end the process, and the exception with it
                warn(f"The run could not be saved, so the previous checkpoint stands: {error!r}")
            raise
        finally:
            self._is_held = False
            if self._pending is not None:
                self._pass_on(self._pending)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        insists = number == signal.SIGINT == self._pending  # a second Ctrl-C does not wait
        if insists or not self._is_active or os.getpid() != self._pid:
            self._pass_on(number, frame)
        elif self._pending is None:
            self._pending = number
            self.poll()

    def _pass_on(self, number: int, frame: FrameType | None = None) -> None:
        """A handler of the user's may let training go on."""
        self._pending = None
        previous = self._previous[number]
        if callable(previous):
            previous(number, frame)
        else:
            signal.signal(number, previous)
            signal.raise_signal(number)
