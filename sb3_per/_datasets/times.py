"""The order in time of a column of numbers, dates, or ISO dates as text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Hashable, Mapping

import numpy as np

from sb3_per._datasets.cells import Column, RowNames, ranked
from sb3_per._datasets.columns import read_columns
from sb3_per._datasets.headers import Table

_ISO_DATE = re.compile(
    r"""(?P<local>\d{4}-\d\d(?:-\d\d(?:[T ]\d\d(?::\d\d(?::\d\d(?:\.\d{1,9})?)?)?)?)?)
        (?:(?<=.{13})[ ]?(?:Z|UTC|[+-]\d\d(?::?\d\d)?))?""",
    re.VERBOSE | re.ASCII,
)
_CENTURIES = ("19", "20")  # A product's code, such as 4821-03, is no date.
_DIGITS_TO_ZEROS = str.maketrans("123456789", "0" * 9)
_NOT_A_TIME = (
    "which is neither a number nor an ISO date such as '2024-12-31' or '2024-12-31 23:59'. Correct the cell, or "
    "convert the column with pd.to_datetime and its format="
)


def time_ranks(column: Column) -> np.ndarray:
    """Return each row's place among the column's distinct times."""
    column = column.single()
    if column.texts is None and column.cells.dtype.kind in "mM":
        return ranked(column.cells.astype(np.int64)).ranks
    if column.texts is not None:
        # Even a million different dates have few patterns, and only those need be matched.
        patterns = _patterns(column.texts)
        matches = {pattern: _ISO_DATE.fullmatch(pattern) for pattern in set(patterns)}
        local_lengths = {pattern: match.end("local") for pattern, match in matches.items() if match}
        if len(local_lengths) == len(matches):
            return ranked(_instants(column, column.texts, patterns, local_lengths)).ranks[column.cells]
        if local_lengths or not column.is_mostly_numbers():
            raise column.text_error([pattern not in local_lengths for pattern in patterns], _NOT_A_TIME)
    return ranked(column.numbers()).ranks


def dates_in(table: Table, rows: RowNames) -> dict[Hashable, np.ndarray]:
    """Rank ``rows`` by each column of a DataFrame, and each level of its index, that holds dates. A gap gets NaN."""
    if isinstance(table, Mapping):  # Merely to look at an array of an .npz file would unpack it.
        return {}
    first = rows.positions[0]
    labels = [table.index.get_level_values(level)[first] for level in range(table.index.nlevels)]
    first_cells = zip([*table.columns, *table.index.names], [*table.iloc[first], *labels], strict=True)
    dates = {}
    for name, cell in first_cells:
        text = "" if isinstance(cell, np.ndarray) else str(cell).strip()
        if not (text.startswith(_CENTURIES) and _ISO_DATE.fullmatch(text)):
            continue
        with contextlib.suppress(TypeError, ValueError):  # The user has not named this column, so it may hold anything.
            column = read_columns(table, [name])[name]
            ranks = np.full(len(table.index), np.nan)
            ranks[np.asarray(column.rows.positions)] = time_ranks(column)
            dates[name] = ranks[np.asarray(rows.positions)]
    return dates


def _patterns(texts: list[str]) -> list[str]:
    """Replace every digit with 0. One long text is much faster to translate than many short ones."""
    lines = "\n".join([text.replace("\n", "?") for text in texts])
    return lines.translate(_DIGITS_TO_ZEROS).split("\n")


def _instants(column: Column, texts: list[str], patterns: list[str], local_lengths: dict[str, int]) -> np.ndarray:
    """Return the instant of each of the column's texts, which as text would sort wrongly across zones.

    :param local_lengths: for each pattern, the length of the date without its zone
    """
    if all(len(pattern) == length for pattern, length in local_lengths.items()):
        return _parsed(column, texts).astype(np.int64)
    lengths = [local_lengths[pattern] for pattern in patterns]
    zones = [text[length:] for text, length in zip(texts, lengths, strict=True)]
    if "" in zones:
        problem = "which has no time zone, while other rows have one. Give all of them a zone, or none"
        raise column.text_error([not zone for zone in zones], problem)
    local_times = _parsed(column, [text[:length] for text, length in zip(texts, lengths, strict=True)])
    minutes_ahead = {zone: _minutes_ahead(zone.strip()) for zone in set(zones)}
    offsets = np.array([minutes_ahead[zone] for zone in zones]).astype("timedelta64[m]")
    return (local_times - offsets).astype(np.int64)


def _parsed(column: Column, local_times: list[str]) -> np.ndarray:
    try:
        return np.array(local_times, "datetime64")
    except ValueError:
        raise column.text_error([not _exists(text) for text in local_times], _NOT_A_TIME) from None


def _exists(text: str) -> bool:
    try:
        np.datetime64(text)
    except ValueError:
        return False
    return True


def _minutes_ahead(zone: str) -> int:
    if zone in ("Z", "UTC"):
        return 0
    digits = zone[1:].replace(":", "").ljust(4, "0")
    minutes = 60 * int(digits[:2]) + int(digits[2:])
    return -minutes if zone.startswith("-") else minutes
