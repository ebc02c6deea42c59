"""How a setting such as ``alpha`` or ``beta`` moves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from sb3_per._util import checks

ScheduleLike = float | Sequence[float] | Callable[[float], float]


class Schedule:
    """A constant, a line over training, a line over sampling calls, or a function of the progress remaining.

    Their settings are a number, ``(start, end)``, ``(start, end, n_calls)`` and the function.
    """

    def __init__(self, name: str, setting: object) -> None:
        self.name = name
        self.calls = 0  # the sampling calls so far
        self.function: Callable[[float], float] | None = None
        self.n_calls: int | None = None
        self.start = 0.0
        self.end = 0.0
        if callable(setting):
            self.function = setting
        elif isinstance(setting, (tuple, list)):
            if len(setting) not in (2, 3):
                raise ValueError(f"{name} as a sequence must be (start, end) or (start, end, n), got {setting!r}")
            self.start = self.checked(setting[0])
            self.end = self.checked(setting[1])
            if len(setting) == 3:
                self.n_calls = checks.size(f"n in {name}=(start, end, n)", setting[2], checks.MAX_COUNT)
        else:
            self.start = self.checked(setting)
            self.end = self.start

    def checked(self, value: object) -> float:
        """Check a value of this setting. It cannot be negative, and only ``beta`` has an upper limit."""
        highest = 1.0 if self.name == "beta" else math.inf
        return checks.number(self.name, value, 0.0, highest)

    @property
    def setting(self) -> ScheduleLike:
        """The setting that would build this schedule again."""
        if self.function is not None:
            return self.function
        if self.n_calls is not None:
            return [self.start, self.end, self.n_calls]
        return self.start if self.start == self.end else [self.start, self.end]

    @property
    def follows_progress(self) -> bool:
        """Whether the value moves only if someone calls ``set_progress``."""
        return self.function is not None or (self.n_calls is None and self.start != self.end)

    def value(self, progress_remaining: float) -> float:
        """Return the value at this progress, which goes from 1 to 0 as in SB3."""
        if self.function is not None:
            return self.checked(self.function(progress_remaining))
        done = self.fraction_done(progress_remaining)
        if done == 1:  # exactly, which the sum below need not give
            return self.end
        return self.start + (self.end - self.start) * done

    def fraction_done(self, progress_remaining: float) -> float:
        """Return how far along its line the schedule is, from 0 to 1."""
        if self.n_calls is None:
            return 1 - progress_remaining
        return min(self.calls / self.n_calls, 1.0)
