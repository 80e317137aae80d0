"""Columns out of DuckDB. Users' text never enters a query: columns go by position, and paths as parameters."""

import glob
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpubp.tables.table import MAX_COLUMNS, Cells, Table, find_column, unique_names

MAX_CELLS = 1 << 32
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}


@contextmanager
def connected(path: Path) -> Iterator[Any]:
    """A database in memory, in which `getvariable('path')` is that one file."""
    import duckdb

    with duckdb.connect(config=_SETTINGS) as database:
        database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        database.execute("SET VARIABLE path = ?", [glob.escape(str(path.absolute()))])
        yield database


def fetch(database: Any, source: str, numbers: Sequence[str], verbatim: Collection[int]) -> list[Cells]:
    """The cells of `source`, whose columns are c0, c1, ...; `numbers` are the expressions that read them as numbers.

    Numbers come in one scan. A second brings text, only where a cell is no number or its column is `verbatim`.
    """
    values = [np.ma.filled(column, np.nan) for column in _select(database, source, numbers)]
    wanted = {
        j: f"c{j}::VARCHAR" if j in verbatim else f"CASE WHEN isfinite({numbers[j]}) THEN NULL ELSE c{j}::VARCHAR END"
        for j, column in enumerate(values)
        if j in verbatim or not np.isfinite(column).all()
    }
    texts = dict(zip(wanted, _select(database, source, list(wanted.values())), strict=True))
    columns = []
    for j, column in enumerate(values):
        if j not in texts:
            columns.append(Cells(column, np.broadcast_to(np.int32(-1), len(column)), []))
            continue
        text, other = texts.pop(j), ~np.isfinite(column)
        rows = np.flatnonzero(other & ~np.ma.getmaskarray(text))
        cells = Cells.of_words(np.where(other, np.nan, column), rows, np.ma.getdata(text)[rows].tolist())
        columns.append(replace(cells, originals=np.ma.filled(text, "")) if j in verbatim else cells)
    return columns


def _select(database: Any, source: str, expressions: Sequence[str]) -> list[Any]:
    if not expressions:
        return []
    selected = ", ".join(f"{expression} AS r{j}" for j, expression in enumerate(expressions))
    return list(database.execute(f"SELECT {selected} FROM {source}").fetchnumpy().values())


def positions(names: Sequence[str], wanted: Sequence[str | int]) -> set[int]:
    return {position for column in wanted if (position := find_column(names, column)) is not None}


def read_parquet(path: Path, verbatim: Sequence[str | int]) -> Table:
    import duckdb

    reader = "read_parquet(getvariable('path'), hive_partitioning = false)"
    try:
        with connected(path) as database:
            schema = database.execute(f"DESCRIBE FROM {reader}").fetchall()
            (rows,) = database.execute(f"SELECT count(*) FROM {reader}").fetchone()
            if len(schema) > MAX_COLUMNS or rows * len(schema) > MAX_CELLS:
                raise ValueError(
                    f"{path} has {rows:,} rows of {len(schema):,} columns; the limits are {MAX_COLUMNS:,} columns "
                    f"and {MAX_CELLS:,} cells"
                )
            names = unique_names(column[0] for column in schema)
            numbers = [
                "NULL::DOUBLE" if column[1] == "BOOLEAN" else f"try_cast(c{j} AS DOUBLE)"
                for j, column in enumerate(schema)
            ]
            source = f"{reader} AS t({', '.join(f'c{j}' for j in range(len(names)))})"
            return Table(dict(zip(names, fetch(database, source, numbers, positions(names, verbatim)), strict=True)))
    except duckdb.Error as error:
        raise ValueError(f"{path} is damaged, or is not a Parquet file: {error!s:.150}") from None
