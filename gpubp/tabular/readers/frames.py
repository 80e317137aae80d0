"""Data frames: pandas, Polars, Arrow, or a dict of columns. None of those libraries is imported."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from gpubp.tabular.columns.table import EXACT_BELOW, Cells, Table
from gpubp_kernels.backend import HostArray

_DURATION, _SECOND = (timedelta, np.timedelta64), np.timedelta64(1, "s")


def is_frame(data: object) -> bool:
    return isinstance(data, Mapping) or hasattr(data, "columns")


def named_columns(frame: Any) -> list[tuple[object, Any]]:
    if hasattr(type(frame), "column_names"):  # Arrow
        return list(zip(frame.column_names, frame.columns, strict=True))
    if hasattr(type(frame), "items"):  # pandas or a dict
        return list(frame.items())
    return [(name, frame[name]) for name in frame.columns]


def name_of(column: Any) -> str:
    """The name of a series, or of a frame's only column; otherwise ""."""
    names = [name for name, _ in named_columns(column)] if hasattr(column, "columns") else [getattr(column, "name", "")]
    return names[0].strip() if len(names) == 1 and isinstance(names[0], str) else ""


def from_frame(frame: Any, durations_as_text: bool = False) -> Table:
    """Durations become seconds. With `durations_as_text`, those that are Python objects become text instead."""
    named = named_columns(frame)
    columns = [column_cells(name, _spelled(column) if durations_as_text else column) for name, column in named]
    if not columns:
        raise ValueError("the table has no columns")
    if len(lengths := {len(cells) for cells in columns}) > 1:
        raise ValueError(f"the columns must have one length, not from {min(lengths):,} to {max(lengths):,}")
    return Table.of([str(name) for name, _ in named], columns, typed=True)


def is_categorical(column: Any) -> bool:
    """Whether its type is pandas' category, Polars' Categorical or Enum, or Arrow's dictionary."""
    kind = getattr(column, "dtype", getattr(column, "type", ""))
    return str(kind).lower().startswith(("categor", "enum", "dictionary"))


def column_cells(name: object, column: Any) -> Cells:
    if not is_categorical(column):
        return _cells(name, column)
    if hasattr(column, "factorize"):  # pandas, which names each value once
        places, distinct = column.factorize(use_na_sentinel=False)
        return replace(_cells(name, list(distinct)).take(places), declared="category")
    return replace(_cells(name, _as_list(column)), declared="category")


def _spelled(column: Any) -> Any:
    if isinstance(column, list | tuple) or str(getattr(column, "dtype", "")) == "object":
        return [str(item) if isinstance(item, _DURATION) else item for item in column]
    return column


def _as_list(column: Any) -> list[Any]:
    return list(column.to_pylist() if hasattr(column, "to_pylist") else column)


def _cells(name: object, column: Any) -> Cells:
    stamps = hasattr(getattr(column, "dtype", None), "tz")  # pandas gives these in UTC, if asked for no objects
    values = np.asarray(column, dtype="M8[us]" if stamps else object if isinstance(column, list | tuple) else None)
    if values.ndim != 1:
        raise ValueError(f"column {name!r} must be a list of cells, not of shape {values.shape}")
    if values.dtype.kind == "m":
        return replace(Cells.of_numbers(values / _SECOND), declared="number")
    if values.dtype.kind == "b":
        return _of_objects(np.array([False, True])).take(values.astype(np.intp))
    if values.dtype.kind == "M":
        distinct, places = np.unique(values.astype("M8[us]"), return_inverse=True)
        return _of_objects(np.where(np.isnat(distinct), "", np.datetime_as_string(distinct)).astype(object)).take(
            places
        )
    if values.dtype.kind == "f" and values is not column and (np.abs(values) >= np.float64(EXACT_BELOW)).any():
        values = np.array(_as_list(column), object)  # NumPy rounds a column of integers that has a gap
    if values.dtype.kind in "fiu":
        return replace(Cells.of_numbers(values), originals=values)
    return _of_objects(values)


def _of_objects(values: HostArray) -> Cells:
    items = values.tolist()
    kinds = set(map(type, items))
    if kinds == {str}:
        return replace(Cells.of_words(np.full(len(items), np.nan), np.arange(len(items)), items), originals=values)
    if any(issubclass(kind, _DURATION) for kind in kinds):
        seconds = [np.timedelta64(item) / _SECOND if isinstance(item, _DURATION) else item for item in items]
        return replace(_of_objects(np.array(seconds, object)), declared="number")
    numeric = {kind for kind in kinds if issubclass(kind, int | float | Decimal | np.number) and kind is not bool}
    numbers = np.array([item if type(item) in numeric else np.nan for item in items], np.float64)
    rows = np.flatnonzero(~np.isfinite(numbers))
    numbers[rows] = np.nan
    words = [_text(items[row]) for row in rows.tolist()]
    return replace(Cells.of_words(numbers, rows, words), originals=values)


def _text(item: object) -> str:
    """`str(item)`, or the empty string for a missing value such as None or NaN."""
    text = str(item)
    return "" if not isinstance(item, str) and text in ("None", "nan", "NaN", "<NA>", "NaT") else text
