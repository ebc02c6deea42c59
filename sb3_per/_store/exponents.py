"""The ``alpha`` and ``beta`` in force, as their schedules move."""

from __future__ import annotations

from typing import Any

from sb3_per._core import Core
from sb3_per._store.options import Options
from sb3_per._store.schedule import Schedule
from sb3_per._util import checks

SCHEDULED = ("alpha", "beta")
_ALPHA_STEP = 0.01  # a new alpha rewrites the whole tree


class Exponents:
    """The core holds ``alpha``, since its trees depend on it, so whatever can change that takes the core."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.progress_remaining = 1.0
        self.beta = options.beta.value(1.0)

    def move(self, core: Core, progress_remaining: float) -> None:
        schedule = self._options.alpha
        alpha, beta = schedule.value(progress_remaining), self._options.beta.value(progress_remaining)
        change = abs(alpha - core.rules.alpha)
        if change > _ALPHA_STEP * 0.999 or (change and schedule.fraction_done(progress_remaining) in (0, 1)):
            core.set_alpha(alpha)
        self.beta, self.progress_remaining = beta, progress_remaining

    def count_draw(self, core: Core) -> None:
        self._options.alpha.calls += 1
        self._options.beta.calls += 1
        self.move(core, self.progress_remaining)

    def follow(self, core: Core, schedule: Schedule) -> None:
        """Take up a new schedule from where training stands."""
        self._set(core, schedule.name, schedule.value(self.progress_remaining))

    def _set(self, core: Core, name: str, value: float) -> None:
        if name == "alpha":
            core.set_alpha(value)
        else:
            self.beta = value

    def _values(self, core: Core) -> dict[str, float]:
        return {"alpha": core.rules.alpha, "beta": self.beta}

    def state(self, core: Core) -> dict[str, Any]:
        values = self._values(core)
        schedules = {name: {"value": values[name], "calls": getattr(self._options, name).calls} for name in SCHEDULED}
        return {"progress_remaining": self.progress_remaining, "schedules": schedules}

    def restore(self, core: Core, state: dict[str, Any]) -> None:
        values = self._values(core)
        self.progress_remaining = checks.number("progress_remaining", state["progress_remaining"], 0, 1)
        for name in SCHEDULED:
            schedule, saved = getattr(self._options, name), state["schedules"][name]
            schedule.calls = checks.integer("a count of calls", saved["calls"], 0, 2**62)
            if (value := schedule.checked(saved["value"])) != values[name]:
                self._set(core, name, value)
