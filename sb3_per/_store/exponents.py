"""The ``alpha`` and ``beta`` in force, as their schedules move."""

from __future__ import annotations

from sb3_per._core import Core
from sb3_per._store.hints import Json
from sb3_per._store.options import Options
from sb3_per._store.schedule import Schedule
from sb3_per._util import checks

SCHEDULED = ("alpha", "beta")
# A new alpha rewrites the whole tree, so alpha moves in steps of 0.01. The margin is for rounding.
_SMALLEST_ALPHA_CHANGE = 0.01 * 0.999


class Exponents:
    """Follows the two schedules. The core holds ``alpha``, since its trees depend on that, so each method takes it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.progress_remaining = 1.0
        self.beta = options.beta.value(1.0)

    def move(self, core: Core, progress_remaining: float) -> None:
        """Put in force what the schedules give at this progress."""
        schedule = self._options.alpha
        alpha = schedule.value(progress_remaining)
        beta = self._options.beta.value(progress_remaining)
        change = abs(alpha - core.rules.alpha)
        # At either end of its schedule, alpha is exact.
        if change > _SMALLEST_ALPHA_CHANGE or (change and schedule.fraction_done(progress_remaining) in (0, 1)):
            core.set_alpha(alpha)
        self.beta = beta
        self.progress_remaining = progress_remaining

    def count_draw(self, core: Core) -> None:
        """Move the schedules that count sampling calls."""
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

    def state(self, core: Core) -> Json:
        """Return where the schedules stand, as a file's header has it."""
        return {
            "progress_remaining": self.progress_remaining,
            "schedules": {
                "alpha": {"value": core.rules.alpha, "calls": self._options.alpha.calls},
                "beta": {"value": self.beta, "calls": self._options.beta.calls},
            },
        }

    def restore(self, core: Core, state: Json) -> None:
        """Go back to what ``state`` returned, which is checked, since it may come from a file."""
        self.progress_remaining = checks.number("progress_remaining", state["progress_remaining"], 0, 1)
        for schedule, in_force in ((self._options.alpha, core.rules.alpha), (self._options.beta, self.beta)):
            saved = state["schedules"][schedule.name]
            schedule.calls = checks.integer("a count of calls", saved["calls"], 0, checks.MAX_COUNT)
            value = schedule.checked(saved["value"])
            if value != in_force:
                self._set(core, schedule.name, value)
