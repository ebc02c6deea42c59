"""Reporting a log's faults by row. A few doubtful values get a warning, and many show a mistake."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from sb3_per._store.layout import RowError
from sb3_per._util.warn import warn


class RowLabels(Protocol):
    """What a message calls each row: a range, an array of numbers, or a table's own names."""

    def __getitem__(self, row: int, /) -> object: ...

    def __len__(self) -> int: ...


@contextlib.contextmanager
def naming_rows(rows: RowLabels) -> Iterator[None]:
    """Turn a ``RowError`` in the block into a ``ValueError`` that names its row."""
    try:
        yield
    except RowError as error:
        place = f"in row {rows[error.row]}, " if len(rows) else ""
        raise ValueError(f"{place}{error}") from None


class Kind(NamedTuple):
    """A kind of doubt. A load is refused if more than ``share`` of its steps, and at least ``fewest``, raise it."""

    remedy: str
    share: float = 1.0
    fewest: int = 1


class Doubts:
    """The doubts about a whole load. They are counted together, since one short episode says little."""

    def __init__(self, n_steps: int = 0) -> None:
        self.n_steps = n_steps
        self.episode: int | None = None  # the one that is being checked, in a source that numbers them
        self._counts: dict[Kind, int] = {}
        self._first_cases: dict[Kind, str] = {}

    def note(self, kind: Kind, first_case: str, count: int = 0) -> None:
        """Record a doubt.

        :param first_case: a sentence that names a row
        :param count: how many rows raise it, which matters only for a kind that can be refused
        """
        if self.episode is not None:
            first_case = f"Episode {self.episode}: {first_case}"
        self._first_cases.setdefault(kind, first_case)
        self._counts[kind] = self._counts.get(kind, 0) + count

    def refuse_if_many(self) -> None:
        for kind, count in self._counts.items():
            if count >= kind.fewest and count > kind.share * self.n_steps:
                extent = f"That is so in {count:,} of {self.n_steps:,} rows, so nothing was stored."
                raise ValueError(f"{self._first_cases[kind]} {extent} {kind.remedy}")

    def settle(self) -> None:
        """Refuse the load, or else warn once about each kind."""
        self.refuse_if_many()
        for kind, first_case in self._first_cases.items():
            warn(f"{first_case} {kind.remedy}")
