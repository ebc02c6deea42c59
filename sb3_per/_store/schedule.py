"""How a setting such as ``alpha`` or ``beta`` moves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from sb3_per._util import checks

ScheduleLike = float | Sequence[float] | Callable[[float], float]


class Schedule:
    """A constant, a line over training, a line over sampling calls, or a function of the progress remaining."""

    def __init__(self, name: str, setting: Any) -> None:
        self.name = name
        self.calls = 0
        self.function: Callable[[float], float] | None = setting if callable(setting) else None
        self.n_calls: int | None = None
        self.start = self.end = 0.0
        if isinstance(setting, (tuple, list)):
            if len(setting) not in (2, 3):
                raise ValueError(f"{name} as a sequence must be (start, end) or (start, end, n), got {setting!r}")
            self.start, self.end = self.checked(setting[0]), self.checked(setting[1])
            if len(setting) == 3:
                self.n_calls = checks.size(f"n in {name}=(start, end, n)", setting[2], 2**62)
        elif self.function is None:
            self.start = self.end = self.checked(setting)

    def checked(self, value: Any) -> float:
        return checks.number(self.name, value, 0.0, 1.0 if self.name == "beta" else math.inf)

    @property
    def setting(self) -> ScheduleLike:
        """What would build this schedule again."""
        if self.function is not None:
            return self.function
        if self.n_calls is not None:
            return [self.start, self.end, self.n_calls]
        return self.start if self.start == self.end else [self.start, self.end]

    @property
    def follows_progress(self) -> bool:
        return self.function is not None or (self.n_calls is None and self.start != self.end)

    def value(self, progress_remaining: float) -> float:
        if self.function is not None:
            return self.checked(self.function(progress_remaining))
        done = self.fraction_done(progress_remaining)
        return self.end if done == 1 else self.start + (self.end - self.start) * done

    def fraction_done(self, progress_remaining: float) -> float:
        return 1 - progress_remaining if self.n_calls is None else min(self.calls / self.n_calls, 1.0)
