"""One column of a table, and its cells as numbers, flags or labels."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_per._store.labels import folded

_LARGEST_EXACT_FLOAT = 2**53
_TRUTHS = {"true": 1.0, "false": 0.0}  # pandas keeps a column of booleans as objects once it has an empty row
_FLAGS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}
_NUMBER_WITH_COMMA = re.compile(r"[+-]?[\d.,]*\d,\d[\d.]*(e[+-]?\d+)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class RowNames:
    """What the user calls each of some rows: its label in a DataFrame's index, or else its position."""

    index: Any  # a pandas Index, or None
    positions: np.ndarray | range

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, row: int) -> str:
        position = int(self.positions[row])
        if self.index is None:
            return str(position)
        if not self.index.is_unique:
            return f"{position} (by position, from 0)"
        (label,) = self.index[position : position + 1].tolist()
        return repr(label) if isinstance(label, str) else str(label)

    def take(self, rows: np.ndarray) -> RowNames:
        if isinstance(self.positions, range):
            return RowNames(self.index, rows)
        return RowNames(self.index, self.positions[rows])


class Ranked(NamedTuple):
    """A column's distinct values in ascending order, and each row's place among them."""

    distinct: np.ndarray
    ranks: np.ndarray


@dataclasses.dataclass(frozen=True)
class Column:
    """A column's cells, with the names that a message needs.

    :param cells: numbers or dates, with a row for each of the table's. For text, they are places in ``texts``.
    :param texts: the distinct texts, without surrounding spaces, so that each is only parsed once
    """

    name: Hashable
    rows: RowNames
    cells: np.ndarray
    texts: list[str] | None = None

    def take(self, rows: np.ndarray) -> Column:
        cells = self.cells[rows]
        if self.texts is None:
            return Column(self.name, self.rows.take(rows), cells)
        used = ranked(cells)
        return Column(self.name, self.rows.take(rows), used.ranks, [self.texts[place] for place in used.distinct])

    def error(self, is_bad: np.ndarray, problem: str) -> ValueError:
        """Build the error for the first bad cell. ``problem`` goes on from the cell's value."""
        place = np.unravel_index(is_bad.argmax(), is_bad.shape)
        cell = self.cells[place]
        value = str(cell) if self.texts is None else f"{self.texts[cell]!r:.60}"
        return ValueError(f"in row {self.rows[int(place[0])]}, the column {self.name!r} has {value}, {problem}")

    def text_error(self, is_bad_text: Sequence[bool] | np.ndarray, problem: str) -> ValueError:
        """Build the error for the first cell that has one of the bad texts."""
        return self.error(np.asarray(is_bad_text)[self.cells], problem)

    def single(self) -> Column:
        """Return the column with one value in each row, or refuse cells that hold several."""
        if self.cells.size != len(self.cells):
            shape = self.cells.shape[1:]
            raise ValueError(f"the column {self.name!r} must have one value in each row, got arrays of shape {shape}")
        return dataclasses.replace(self, cells=self.cells.reshape(-1))

    def is_mostly_numbers(self) -> bool:
        """Tell whether any text in the column is a slip among numbers, rather than a label."""
        if self.texts is None:
            return self.cells.dtype.kind in "biuf"
        is_number = [_number(text) is not None or bool(_NUMBER_WITH_COMMA.fullmatch(text)) for text in self.texts]
        return any(is_number) and bool(np.array(is_number)[self.cells].mean() >= 0.5)

    def numbers(self) -> np.ndarray:
        """Return the cells as finite numbers. Whole numbers stay exact, however large they are."""
        if self.texts is not None:
            return self._parsed(self.texts)[self.cells]
        if self.cells.dtype.kind not in "biuf":
            raise self.error(
                np.ones(len(self.cells), bool), "which is not a real number. Convert the column to numbers"
            )
        if self.cells.dtype.kind == "f" and not np.isfinite(self.cells).all():
            raise self.error(~np.isfinite(self.cells), "which is not finite. Correct the cell")
        return self.cells

    def _parsed(self, texts: list[str]) -> np.ndarray:
        numbers = [_number(text) for text in texts]
        if None in numbers:
            has_comma = [bool(_NUMBER_WITH_COMMA.fullmatch(text)) for text in texts]
            if any(has_comma):
                raise self.text_error(
                    has_comma,
                    'which is text. For decimal commas, pass decimal="," to pd.read_csv. For commas between thousands, '
                    'pass thousands=","',
                )
            remedy = "Correct the cell"
            if not self.is_mostly_numbers():
                remedy = "Convert the column to numbers, as pd.get_dummies does for categories"
            raise self.text_error([number is None for number in numbers], f"which is not a number. {remedy}")
        has_huge = int in map(type, numbers)
        parsed = np.array(numbers, object if has_huge else np.float64)
        is_finite = np.isfinite(parsed.astype(np.float64))
        if not is_finite.all():
            raise self.text_error(~is_finite, "which is not finite. Correct the cell")
        return parsed

    def floats(self) -> np.ndarray:
        """Return the cells as float32, which networks and buffers use."""
        numbers = self.numbers()
        try:
            with np.errstate(over="raise"):
                return numbers.astype(np.float32, copy=False)
        except FloatingPointError:
            is_too_large = abs(numbers) > float(np.finfo(np.float32).max)
            raise self.error(is_too_large, "which float32 cannot hold. Correct the cell, or scale the column") from None

    def flags(self) -> np.ndarray:
        """Return the cells as booleans."""
        values = self.cells
        if self.texts is not None:
            meanings = [_FLAGS.get(text.casefold(), _number(text)) for text in self.texts]
            values = np.array(meanings, np.float64)[self.cells]
        is_true = values == 1
        is_other = ~is_true & (values != 0)
        if is_other.any():
            raise self.error(is_other, "which is not a flag. Use true and false, yes and no, or 1 and 0")
        return is_true

    def labels(self) -> Ranked:
        """Rank a column of single values.

        Texts that differ only in letter case or Unicode form are one label, in its commonest spelling.
        """
        if self.texts is None:
            return ranked(self.cells)
        counts = np.bincount(self.cells, minlength=len(self.texts)).tolist()
        plain = [folded(text) for text in self.texts]
        spellings = {key: text for _, text, key in sorted(zip(counts, self.texts, plain, strict=True))}
        keys = sorted(spellings)
        rank_of = {key: rank for rank, key in enumerate(keys)}
        distinct = np.array([spellings[key] for key in keys], object)
        return Ranked(distinct, np.array([rank_of[key] for key in plain])[self.cells])


def _number(text: str) -> float | None:
    """Parse a number. A whole one that a float would round becomes an ``int``."""
    try:
        number = float(text)
    except ValueError:
        return _TRUTHS.get(text.casefold())
    if _LARGEST_EXACT_FLOAT <= abs(number) < np.inf and text.lstrip("+-").isdecimal():
        return int(text)
    return number


def are_whole(numbers: np.ndarray) -> bool:
    if numbers.dtype == object:
        numbers = numbers.astype(np.float64)
    return numbers.dtype.kind in "biu" or bool((numbers == np.trunc(numbers)).all())


def ranked(values: np.ndarray) -> Ranked:
    """Do what ``np.unique`` does. Whole numbers in a narrow range are counted, which is far faster than sorting."""
    if values.dtype.kind in "biuf" and are_whole(values):
        low = values.min().item()
        high = values.max().item()
        if high - low < 4 * len(values) and max(-low, high) < _LARGEST_EXACT_FLOAT:
            offsets = values.astype(np.int64)
            offsets -= int(low)
            is_present = np.bincount(offsets) > 0
            distinct = (np.flatnonzero(is_present) + int(low)).astype(values.dtype)
            if is_present.all():
                return Ranked(distinct, offsets)
            return Ranked(distinct, (is_present.cumsum() - 1)[offsets])
    return Ranked(*np.unique(values, return_inverse=True))
