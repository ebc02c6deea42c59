"""The order in time of a column of numbers, dates, or ISO dates as text."""

from __future__ import annotations

import re

import numpy as np

from sb3_per._datasets.cells import Column, ranked

_ISO_DATE = re.compile(
    r"""(?P<local>\d{4}-\d\d(?:-\d\d(?:[T ]\d\d(?::\d\d(?::\d\d(?:\.\d{1,9})?)?)?)?)?)
        (?:(?<=.{13})[ ]?(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?))?""",
    re.VERBOSE | re.ASCII,
)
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
        matches = list(map(_ISO_DATE.fullmatch, column.texts))
        if any(matches) or not column.is_mostly_numbers():
            return ranked(_instants(column, matches)).ranks[column.cells]
    return ranked(column.numbers()).ranks


def _instants(column: Column, matches: list[re.Match[str] | None]) -> np.ndarray:
    """Return the instant of each of the column's texts. Text would sort wrongly across zones and precisions."""
    dates = [match for match in matches if match]
    if len(dates) < len(matches):
        raise column.text_error([match is None for match in matches], _NOT_A_TIME)
    local_times = [date["local"] for date in dates]
    try:
        instants = np.array(local_times, "datetime64")
    except ValueError:
        raise column.text_error([not _exists(text) for text in local_times], _NOT_A_TIME) from None
    zones = [date["zone"] for date in dates]
    if any(zones):
        if not all(zones):
            problem = "which has no time zone, while other rows have one. Give all of them a zone, or none"
            raise column.text_error([zone is None for zone in zones], problem)
        offsets = {zone: _minutes_ahead(zone) for zone in set(zones)}
        instants = instants - np.array([offsets[zone] for zone in zones]).astype("timedelta64[m]")
    return instants.astype(np.int64)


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
