"""Taking the named columns out of a DataFrame or a mapping, whatever types they are kept in."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_per._datasets.cells import Column, RowNames
from sb3_per._datasets.headers import Table, check_not_repeated, find_column
from sb3_per._util import checks

_ARRAYS = (np.ndarray, list, tuple)


class _Read(NamedTuple):
    """A column's cells and texts, as ``Column`` holds them, and which of its rows are empty."""

    cells: np.ndarray
    is_empty: np.ndarray
    texts: list[str] | None = None


def read_columns(table: Table, names: Sequence[Hashable]) -> dict[Hashable, Column]:
    """Read each named column once. Rows that are empty in all of them are left out, and other gaps are refused."""
    is_data_frame = hasattr(table, "iloc") and hasattr(table, "columns")
    if not (is_data_frame or isinstance(table, Mapping)):
        raise TypeError(
            f"table must be a pandas DataFrame or a mapping of arrays, got {type(table).__name__}. read_log opens no "
            "files: use pd.read_csv, pd.read_parquet or h5py.File for that"
        )
    found = {name: find_column(table, name) for name in dict.fromkeys(names)}
    index = None
    if not isinstance(table, Mapping):
        check_not_repeated(table, names)
        index = table.index
    count = _common_length(found)
    rows = RowNames(index, range(count))
    read = {name: _read(name, values, rows) for name, values in found.items()}
    columns = {name: Column(name, rows, one.cells, one.texts) for name, one in read.items()}
    if not any(one.is_empty.any() for one in read.values()):
        return columns

    is_filled = ~np.logical_and.reduce([one.is_empty for one in read.values()])
    if not is_filled.any():
        raise ValueError("the table has only empty rows")
    for name, one in read.items():
        is_gap = one.is_empty & is_filled
        if is_gap.any():
            raise ValueError(
                f"in row {rows[int(is_gap.argmax())]}, the column {name!r} is empty. Fill the cell, or leave its "
                "episode out. If the file has a word such as None or NA there, pass keep_default_na=False to "
                "pd.read_csv"
            )
    filled_rows = np.flatnonzero(is_filled)
    return {name: column.take(filled_rows) for name, column in columns.items()}


def _common_length(found: Mapping[Hashable, Any]) -> int:
    lengths = {}
    for name, values in found.items():
        if isinstance(values, (str, bytes)) or not hasattr(values, "__len__") or getattr(values, "shape", None) == ():
            raise ValueError(f"the column {name!r} must have a cell for each row, got {values!r:.60}")
        lengths[name] = len(values)
    first, count = next(iter(lengths.items()))
    for name, length in lengths.items():
        if length != count:
            raise ValueError(
                f"the column {name!r} has {length:,} rows, but {first!r} has {count:,}. Give each a cell for each step"
            )
    if count == 0:
        raise ValueError("the table has no rows")
    return count


def _read(name: Hashable, values: Any, rows: RowNames) -> _Read:
    if hasattr(values, "factorize"):
        return _read_pandas(name, values, rows)
    if hasattr(values, "detach"):
        values = checks.numeric_array(str(name), values)
    elif isinstance(values, (list, tuple)):
        values = np.fromiter(values, object, len(values))
    elif np.ma.is_masked(values):
        values = np.where(values.mask, None, values.data)
    return _read_array(name, np.asarray(values), rows)


def _read_pandas(name: Hashable, series: Any, rows: RowNames) -> _Read:
    """Read a Series or an Index, whose own types have no NumPy equivalent if they have gaps, zones or text."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return _read_array(name, series.to_numpy(), rows)
    if dtype.kind in "biuf":
        is_empty = np.asarray(series.isna())
        cells = series.to_numpy(getattr(dtype, "numpy_dtype", None), na_value=False if dtype.kind == "b" else 0)
        return _Read(cells, is_empty)
    if dtype.kind in "mM":
        # Dates with a zone come out in UTC, which keeps their order when the clocks go back.
        unit = getattr(dtype, "unit", "ns")
        gap = np.array("NaT", f"{dtype.kind}8[{unit}]")
        return _read_array(name, series.to_numpy(gap.dtype, na_value=gap), rows)
    if dtype.name.startswith("period"):
        return _read_array(name, series.array.to_timestamp().to_numpy(), rows)
    first_filled = next((cell for cell in series.array[:100] if _text_of(cell)), None)
    if isinstance(first_filled, str) or not isinstance(dtype, np.dtype):
        try:
            places, distinct = series.factorize()
        except (TypeError, NotImplementedError):  # Some cells are arrays.
            pass
        else:
            return _read_texts(distinct.to_numpy(object).tolist(), places)
    return _read_array(name, series.to_numpy(object), rows)


def _read_array(name: Hashable, array: np.ndarray, rows: RowNames) -> _Read:
    if array.dtype.kind in "OSUT":
        return _read_objects(name, array.tolist(), rows)
    is_empty = np.zeros(len(array), bool)
    if array.dtype.kind in "fmM":
        is_gap = np.isnan(array)
        if is_gap.any():
            is_empty = is_gap.reshape(len(array), -1).all(axis=1)
    return _Read(array, is_empty)


def _read_objects(name: Hashable, cells: list[Any], rows: RowNames) -> _Read:
    types = set(map(type, cells))
    if any(issubclass(one, _ARRAYS) or hasattr(one, "detach") for one in types):
        return _read_nested(name, cells, rows)
    if any(issubclass(one, Mapping) for one in types):
        raise ValueError(
            f"the column {name!r} holds dicts. Give each of their parts a column, and decode any images to arrays"
        )
    is_float = [issubclass(one, (float, np.floating)) for one in types]
    is_integer = [issubclass(one, (numbers.Integral, np.bool_)) for one in types]
    if all(is_float) or all(is_integer):
        array = np.array(cells)
        if array.dtype.kind in ("f" if all(is_float) else "biu"):  # Other types would round huge integers.
            return _read_array(name, array, rows)
    if types != {str}:
        cells = [_text_of(cell) for cell in cells]
    place_of = {cell: place for place, cell in enumerate(dict.fromkeys(cells))}
    return _read_texts(list(place_of), np.fromiter(map(place_of.__getitem__, cells), np.int64, len(cells)))


def _read_texts(distinct: list[Any], places: np.ndarray) -> _Read:
    """Read cells that are given as places in ``distinct``. pandas gives an empty cell the place -1."""
    texts = [cell.strip() if type(cell) is str else _text_of(cell) for cell in distinct]
    is_empty = places < 0
    if "" in texts:
        is_empty |= np.array([not text for text in texts])[places]
    return _Read(places, is_empty, texts)


def _text_of(cell: Any) -> str:
    """Spell a cell out, so that it can be parsed back. Every kind of missing value gives an empty text."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, bytes):  # HDF5's text
        return cell.decode(errors="backslashreplace").strip()
    text = str(cell)
    return "" if text in ("None", "nan", "NaN", "NaT", "<NA>") else text


def _read_nested(name: Hashable, cells: list[Any], rows: RowNames) -> _Read:
    """Read cells that hold arrays."""
    try:
        array = np.array(cells)
        if array.dtype.kind in "biuf":
            return _read_array(name, array, rows)
    except (TypeError, ValueError, RuntimeError):
        pass  # Reading them one by one shows which is at fault.
    arrays: dict[int, np.ndarray] = {}
    for row, cell in enumerate(cells):
        if not isinstance(cell, _ARRAYS) and not _text_of(cell):
            continue
        label = f"in row {rows[row]}, the column {name!r}"
        arrays[row] = checks.numeric_array(label, _as_lists(cell))
        first_row = next(iter(arrays))
        if arrays[row].shape != arrays[first_row].shape:
            raise ValueError(
                f"{label} has an array of shape {arrays[row].shape}, but row {rows[first_row]} has one of shape "
                f"{arrays[first_row].shape}. Give them all one shape"
            )
    filled = np.stack(list(arrays.values()))
    array = np.zeros((len(cells), *filled.shape[1:]), filled.dtype)
    array[list(arrays)] = filled
    is_empty = np.ones(len(cells), bool)
    is_empty[list(arrays)] = False
    return _Read(array, is_empty)


def _as_lists(cell: Any) -> Any:
    """Unpack arrays of arrays, in which pandas gives a Parquet file's matrices."""
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        return [_as_lists(part) for part in cell]
    return cell
