"""Warnings about ways of using a buffer that would otherwise fail without a sign."""

from __future__ import annotations

import numpy as np

from sb3_per._store.options import Options
from sb3_per._util import checks
from sb3_per._util.warn import warn

FALLBACK_GAMMA = 0.99
_CALLS_BEFORE_WARNING = 100
_ERRORS_TO_JUDGE_BY = 500
_NEARLY_ALL = 0.99


class Advice:
    """Gives each warning once. The store calls these methods to tell it what has happened."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._given: set[str] = set()
        self._draws = 0
        self._updates = 0
        self._n_errors = 0
        self._n_at_floor = 0
        self.awaits_update = options.prioritization != "uniform"  # until update_priorities() is first called
        self.awaits_progress = True  # until set_progress() is first called

    def _warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warn(message)

    def drew_without_update(self) -> None:
        self._draws += 1
        if self._draws == _CALLS_BEFORE_WARNING:
            self._warn(
                "This buffer has priorities, but nothing updates them, so replay is not prioritized by error. "
                "Call update_priorities() with each batch's errors."
            )

    def updated_priorities(self, errors: object) -> None:
        self.awaits_update = False
        self._updates += 1
        if self._updates % _CALLS_BEFORE_WARNING == 0:
            self._look_at_update(errors)

    def _look_at_update(self, errors: object) -> None:
        if self._updates == _CALLS_BEFORE_WARNING and self.awaits_progress:
            self._lacks_progress()
        if self._options.prioritization == "lap":
            self._check_floor(np.abs(checks.column("errors", errors, np.float64)))

    def _check_floor(self, errors: np.ndarray) -> None:
        """Warn if nearly all errors of the updates that were looked at are below LAP's floor."""
        floor = self._options.epsilon
        self._n_errors += len(errors)
        self._n_at_floor += int(np.count_nonzero(errors <= floor))
        if self._n_errors < _ERRORS_TO_JUDGE_BY:
            return
        if self._n_at_floor >= _NEARLY_ALL * self._n_errors:
            self._warn(
                f"Nearly all of LAP's priorities sit at their floor, since the errors are below epsilon={floor:g}, so "
                "replay is in effect uniform. Small or normalised rewards do that: lower the buffer's epsilon to "
                "about the size of an error, or pass prioritization='proportional'."
            )
        self._n_errors = 0
        self._n_at_floor = 0

    def _lacks_progress(self) -> None:
        names = [schedule.name for schedule in (self._options.alpha, self._options.beta) if schedule.follows_progress]
        if names:
            self._warn(
                f"The schedule of {' and '.join(names)} follows training progress, but nothing calls set_progress(), "
                "so it stands still. Call that, or give a constant or (start, end, number of sampling calls)."
            )

    def is_dominated(self) -> None:
        self._warn(
            "A few transitions keep most of this buffer's draws, with errors far beyond any reward, so the rest are "
            "hardly replayed. Do the Q-values of forbidden actions hold a huge number? Use action_masking=True in our "
            "algorithms, limit the priorities with priority_cap, or ignore their scale with prioritization='rank'."
        )

    def evicts_loaded_data(self, name: str, capacity: int) -> None:
        self._warn(
            f"The stream {name!r} holds {capacity:,} transitions, so this load evicts its oldest. To keep them all, "
            "give it a larger size (in DQfD, demo_size)."
        )

    def lacks_gamma(self) -> None:
        self._warn(f"n-step returns use gamma={FALLBACK_GAMMA}, since the buffer got none: pass the model's gamma.")

    def lacks_overlap(self) -> None:
        self._warn(
            f"frame_stack={self._options.frame_stack} is set, but next_obs mostly does not overlap with obs. "
            "Samples stay exact, but no memory is saved. Does the env stack that many frames, and does a later "
            "wrapper change them?"
        )
