"""A store's methods that change its settings while it is in use."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from sb3_per._store import keeping, routing
from sb3_per._store.base import StoreBase
from sb3_per._store.exponents import SCHEDULED
from sb3_per._store.goals import ASSIGNABLE, FUNCTIONS
from sb3_per._store.options import parse_option
from sb3_per._util import checks


class Assigning(StoreBase):
    """The settings that may change: the streams' shares, the schedules, n-step returns and the user's functions."""

    def assign(self, name: str, value: object) -> None:
        """Change ``alpha``, ``beta``, ``n_steps``, ``gamma``, ``keep``, or a setting of hindsight."""
        with self.lock:
            if name == "keep":
                self.options.streams = keeping.with_functions(self.options.streams, value)
            elif self.blueprint.goals is not None and name in ASSIGNABLE:
                self.blueprint.goals.assign(name, value)
            else:
                parsed = parse_option(name, value)
                if name in SCHEDULED:
                    self._exponents.follow(self._core, parsed)
                setattr(self.options, name, parsed)

    def functions(self) -> dict[str, Any]:
        """Return the settings that a file cannot hold, as the keywords of ``load`` that give them back."""
        settings = {name: getattr(self.options, name).setting for name in SCHEDULED}
        if self.blueprint.goals is not None:
            settings |= {name: getattr(self.blueprint.goals, name) for name in FUNCTIONS}
        functions = _only_functions(settings)
        keep = _only_functions(keeping.scored_by_function(self.options.streams))
        if keep:
            functions["keep"] = keep
        return functions

    # Schedules

    def set_progress(self, progress_remaining: object) -> None:
        """Move the schedules. SB3's progress may end a little below 0, so it is clipped."""
        if type(progress_remaining) is not float or not 0 <= progress_remaining <= 1:
            number = checks.number("progress_remaining", progress_remaining, -math.inf)
            progress_remaining = min(max(number, 0.0), 1.0)
        with self.lock:
            self._exponents.move(self._core, progress_remaining)
            self._advice.awaits_progress = False

    @property
    def progress_remaining(self) -> float:
        return self._exponents.progress_remaining

    @property
    def alpha(self) -> float:
        return self._core.rules.alpha

    @property
    def beta(self) -> float:
        return self._exponents.beta

    # Shares

    @property
    def shares(self) -> dict[str, float]:
        """Each stream's share of a batch, by its name."""
        return dict(zip(self.router.names, routing.shares(self.options.streams), strict=True))

    def assign_shares(self, shares: object) -> None:
        """Replace all shares. The streams that are left out split the rest."""
        if not isinstance(shares, Mapping):
            raise TypeError(f"shares must be a dict from the names of streams to numbers, got {shares!r}")
        for name in shares:
            self.router.number(name, "a key of shares")
        with self.lock:
            self._set_shares({name: shares.get(name) for name in self.router.names})
            self.blueprint.has_assigned_shares = True

    def set_share(self, name: str, share: float) -> None:
        """Set one stream's share. Other shares that were declared stay, and assigned ones make way in proportion."""
        with self.lock:
            changes: dict[str, float | None] = {name: share}
            if self.blueprint.has_assigned_shares:
                others = {other: old for other, old in self.shares.items() if other != name}
                total = sum(others.values())
                for other, old in others.items():
                    changes[other] = old / total * (1 - share) if total else None
            self._set_shares(changes)

    def _set_shares(self, changes: Mapping[str, float | None]) -> None:
        """Check the changed shares together with the others, and hand all to the core. None unsets a share."""
        streams = dict(self.options.streams)
        for name, share in changes.items():
            streams[name] = streams[name] | {"share": share}
        self.options.streams = routing.parse_streams(streams, checks.MAX_ENVS)
        for stream, share in zip(self._core.streams, self.shares.values(), strict=True):
            stream.set_share(share)


def _only_functions(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: setting for name, setting in settings.items() if callable(setting)}
