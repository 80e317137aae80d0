"""Data frames: pandas, Polars, Arrow, or a dict of columns. None of those libraries is imported."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpubp.tables.table import EXACT_BELOW, Cells, Table, unique_names


def is_frame(data: object) -> bool:
    return isinstance(data, Mapping) or hasattr(data, "columns")


def from_frame(frame: Any) -> Table:
    names = list(frame) if isinstance(frame, Mapping) else list(getattr(frame, "column_names", frame.columns))
    by_position = hasattr(type(frame), "iloc")  # pandas, where names may repeat
    columns = [column_cells(name, frame.iloc[:, j] if by_position else frame[name]) for j, name in enumerate(names)]
    if not columns:
        raise ValueError("the table has no columns")
    if len(lengths := {len(cells) for cells in columns}) > 1:
        raise ValueError(f"the columns must have one length, not from {min(lengths):,} to {max(lengths):,}")
    return Table(dict(zip(unique_names(map(str, names)), columns, strict=True)))


def column_cells(name: object, column: Any) -> Cells:
    values = np.asarray(column, dtype=object if isinstance(column, list | tuple) else None)
    if values.ndim != 1:
        raise ValueError(f"column {name!r} must be a list of cells, not of shape {values.shape}")
    as_list = getattr(column, "to_pylist", None) or getattr(column, "to_list", None)
    if as_list and values.dtype.kind == "f" and (np.abs(values) >= np.float64(EXACT_BELOW)).any():
        values = np.array(as_list(), object)  # NumPy rounds a column of integers that has a gap
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    if values.dtype.kind in "fiu":
        return replace(Cells.of_numbers(values), originals=values)
    if values.dtype.kind == "M":
        values = np.where(np.isnat(values), "", np.datetime_as_string(values.astype("M8[us]")))
    items = values.tolist()
    kinds = set(map(type, items))
    numeric = {kind for kind in kinds if issubclass(kind, int | float | np.number) and kind is not bool}
    if kinds == {str}:
        return replace(Cells.of_words(np.full(len(items), np.nan), np.arange(len(items)), items), originals=values)
    numbers = np.array([item if type(item) in numeric else np.nan for item in items], np.float64)
    rows = np.flatnonzero(~np.isfinite(numbers))
    numbers[rows] = np.nan
    words = [_text(items[row]) for row in rows.tolist()]
    return replace(Cells.of_words(numbers, rows, words), originals=values)


def _text(item: object) -> str:
    """Nothing for a library's own mark of an empty cell, such as None or NaN."""
    text = str(item)
    return "" if not isinstance(item, str) and text in ("None", "nan", "NaN", "<NA>", "NaT") else text
