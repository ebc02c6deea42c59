"""Finding a column by its name, and saying why a table lacks it."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

from sb3_per._store.labels import folded
from sb3_per._util import checks

_SEPARATORS = {";": '";"', "\t": r'"\t"', "|": '"|"', ",": '","', " ": r'r"\s+"'}  # with their spelling in Python
_MOST_TITLE_ROWS = 50


class DataFrame(Protocol):
    """The parts of pandas' DataFrame that we use. pandas is an extra, so nothing here imports it."""

    @property
    def columns(self) -> Any: ...

    @property
    def index(self) -> Any: ...

    @property
    def iloc(self) -> Any: ...


Table = DataFrame | Mapping[Any, Any]


def find_column(table: Table, name: Hashable) -> Any:
    """Return a column or a level of the index of a DataFrame, or an array of a mapping."""
    if isinstance(table, Mapping):
        return _find_array(table, name)
    headers = table.columns.tolist()
    place = _place_of(name, headers)
    if place is not None:
        return table.iloc[:, place]
    level = _place_of(name, table.index.names)
    if level is not None:
        return table.index.get_level_values(table.index.names[level])
    cause = _misreading(table, name) or checks.suggestion(name, map(str, headers))
    raise ValueError(f"the table has no column {name!r}.{cause}")


def check_not_repeated(table: DataFrame, names: Sequence[Hashable]) -> None:
    """Refuse a name that a file's header had twice. pandas calls the second ``name.1``, which hides the clash."""
    wanted = set(map(_plain, names))
    for header in table.columns:
        name = _plain(header).removesuffix(".1").strip()
        if name in wanted and _plain(header) not in wanted:
            raise ValueError(
                f"the table has the columns {name!r} and {header!r}, as pandas calls two with one name. Drop or rename "
                "the one that you do not mean"
            )


def _plain(name: object) -> str:
    """Take away what does not matter in a name: case, surrounding spaces, and a file's byte order mark."""
    return folded(str(name).lstrip("\ufeff"))


def _place_of(name: Hashable, headers: Sequence[Hashable]) -> int | None:
    """Find a name among headers. Its exact spelling comes first, so ``x`` and ``X`` can be two columns."""
    places = [place for place, header in enumerate(headers) if header == name]
    if not places:
        places = [
            place for place, header in enumerate(headers) if header is not None and _plain(header) == _plain(name)
        ]
    if len(places) > 1:
        twins = " and ".join(repr(headers[place]) for place in places[:2])
        raise ValueError(f"{name!r} could mean several columns, {twins}. Drop or rename those that you do not mean")
    return places[0] if places else None


def _find_array(table: Mapping[Any, Any], name: Hashable) -> Any:
    """Follow a path such as ``obs/camera`` through nested mappings, as HDF5 does."""
    group = table
    rest = name
    while True:
        keys = list(group)
        place = _place_of(rest, keys)
        if place is not None:
            found = group[keys[place]]
            if isinstance(found, Mapping):
                paths = ", ".join(repr(f"{name}/{key}") for key in found)
                raise ValueError(f"{name!r} is a group, not a column. Name its arrays: {paths:.400}")
            return found
        head, _, tail = str(rest).lstrip("/").partition("/")
        place = _place_of(head, keys)
        if place is None or not isinstance(group[keys[place]], Mapping):
            raise ValueError(f"the table has no column {name!r}.{checks.suggestion(rest, map(str, keys))}")
        group = group[keys[place]]
        rest = tail


def _misreading(table: DataFrame, name: Hashable) -> str:
    """Look for the name where a wrongly read CSV file has it, and return the sentences that mend the reading."""
    top = table.iloc[:_MOST_TITLE_ROWS]
    lines = [table.columns.tolist()]
    for labels, cells in zip(top.index, top.to_numpy(object).tolist(), strict=True):
        # pandas makes an index of the cells that a line has beyond those of the first line.
        lines.append([*labels, *cells] if isinstance(labels, tuple) else [labels, *cells])
    is_narrow = len(table.columns) == 1
    has_unnamed = any(re.fullmatch(r"Unnamed: [1-9]\d*", str(header)) for header in table.columns)
    for number, line in enumerate(lines):
        texts = [cell for cell in line if isinstance(cell, str)]
        if number > 0 and _plain(name) in map(_plain, texts):
            return _title_advice(number)
        for separator, spelling in _SEPARATORS.items():
            if separator == " " and (number > 0 or not is_narrow):
                continue
            parts = [
                _plain(part.strip("\"' ")) for text in texts if separator in text for part in text.split(separator)
            ]
            if _plain(name) in parts and not (separator == " " and _has_header_below(lines, name)):
                advice = f" The file was read with the wrong separator: pass sep={spelling} to pd.read_csv."
                return advice + (_title_advice(number) if number > 0 else "")
    if is_narrow or has_unnamed:
        return (
            f" Its header is {lines[0]!r:.200}. If the file has another separator, pass sep= to pd.read_csv. If it has "
            "a title above its header, pass skiprows= with the number of those lines."
        )
    return ""


def _has_header_below(lines: list[list[Any]], name: Hashable) -> bool:
    """Tell whether a later line has the name too, so that the first is a title which only mentions it."""
    return any(_plain(name) in _plain(cell) for line in lines[1:] for cell in line if isinstance(cell, str))


def _title_advice(n_lines: int) -> str:
    # Unlike skiprows=, header= does not count blank lines, which the table no longer shows.
    return (
        f" The file has a title or other lines above its header: pass header={n_lines} to pd.read_csv, or skiprows= "
        "with the number of those lines."
    )
