"""Reading columns through DuckDB. Users' text never enters a query: columns go by position, and paths as parameters."""

import glob
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpubp.tabular.columns.table import Cells
from gpubp_kernels.backend import HostArray

MAX_ROW_BYTES = 16 << 20
_MANY_WORDS = 50_000  # with fewer, queries for each column would take longer than Python does
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    "disabled_optimizers": "common_subexpressions",  # it takes seconds over a thousand columns
}


class NotStrictError(ValueError):
    """A file has a row of another width than the rest, or a stray quote."""


def read_csv(
    path: Path, separator: str, marks: Sequence[str | None], verbatim: Collection[int], skip: int = 0
) -> list[Cells]:
    """A UTF-8 file after its first `skip` lines. Its columns have these decimal `marks`."""
    import duckdb

    columns = ", ".join(f"c{j}: 'VARCHAR'" for j in range(len(marks)))
    source = (
        f"read_csv(getvariable('path'), columns = {{{columns}}}, delim = chr({ord(separator)}), quote = '\"', "
        "escape = '\"', header = false, auto_detect = false, hive_partitioning = false, "
        f"skip = {skip}, compression = 'none', max_line_size = {MAX_ROW_BYTES}, buffer_size = {2 * MAX_ROW_BYTES})"
    )
    try:
        with connected(path) as database:
            return fetch(database, source, marks, verbatim)
    except duckdb.InvalidInputException as error:
        raise NotStrictError(f"{error!s:.150}") from None


@contextmanager
def temporary_file(blocks: Iterable[bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gpubp-") as folder:
        with (path := Path(folder, "table")).open("wb") as file:
            file.writelines(blocks)
        yield path


def is_literal(path: Path) -> bool:
    """Whether the path has no wildcards. Escaping them fails in a name that also has a backslash."""
    return glob.escape(name := str(path.absolute())) == name


@contextmanager
def connected(path: Path) -> Iterator[Any]:
    """A database in memory, in which `getvariable('path')` is that one file."""
    import duckdb

    with duckdb.connect(config=_SETTINGS) as database:
        database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        database.execute("SET VARIABLE path = ?", [glob.escape(str(path.absolute()))])
        try:
            yield database
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB's word for Ctrl-C
                raise KeyboardInterrupt from None
            raise


def _number_in(text: str, decimal: str | None) -> str:
    """An expression for the plain number in the column `text`. Failed casts are slow, so words are not tried.

    A cast would read 1_2 as 12; and where commas are decimal, a point may group thousands.
    """
    if decimal == ",":
        text = f"replace(replace({text}, '.', '_'), ',', '.')"
    return f"if({text} < ':' AND NOT contains({text}, '_'), try_cast({text} AS DOUBLE), NULL)"


def fetch(database: Any, source: str, marks: Sequence[str | None], verbatim: Collection[int]) -> list[Cells]:
    """The cells of `source`, whose columns are c0, c1, ..., with these decimal `marks`.

    One scan sorts each cell into a number n or a word w. A `verbatim` column keeps the text of its numbers too.
    """
    width = range(len(marks))
    read = ", ".join(_number_in(f"c{j}", mark) + f" AS n{j}" for j, mark in enumerate(marks))
    sorted_out = ", ".join(
        f"if(isfinite(n{j}), n{j}, 'nan') AS n{j}, if(isfinite(n{j}) AND {j not in verbatim}, NULL, c{j}) AS w{j}"
        for j in width
    )
    database.execute(f"CREATE TABLE cells AS SELECT {sorted_out} FROM (SELECT *, {read} FROM {source})")
    (filled,) = database.execute(f"SELECT [{', '.join(f'count(w{j})' for j in width)}] FROM cells").fetchone()
    coded = {j for j in width if filled[j] > _MANY_WORDS and _repeats(database, j, filled[j])}
    plain = [j for j in width if filled[j] and j not in coded]
    texts = dict(zip(plain, select(database, [f"w{j}" for j in plain]), strict=True))
    columns = []
    for j, values in enumerate(select(database, [f"n{j}" for j in width])):
        if j in coded:
            cells = _coded(database, j, values)
        elif j in texts:
            rows = np.flatnonzero(~np.ma.getmaskarray(text := texts.pop(j)))
            if j in verbatim:
                rows = rows[np.isnan(values[rows])]
            cells = Cells.of_words(values, rows, np.ma.getdata(text)[rows].tolist())
            cells = replace(cells, originals=np.ma.filled(text, "")) if j in verbatim else cells
        else:
            cells = Cells.of_numbers(values)
        columns.append(replace(cells, decimal=marks[j]))
    return columns


def _repeats(database: Any, j: int, filled: int) -> bool:
    (distinct,) = database.execute(f"SELECT approx_count_distinct(w{j}) FROM cells").fetchone()
    return bool(8 * distinct < filled)


def _coded(database: Any, j: int, numbers: HostArray) -> Cells:
    """DuckDB numbers the words, so that a word that fills many cells becomes one Python string."""
    database.execute(f"CREATE TYPE words{j} AS ENUM (SELECT DISTINCT w{j} FROM cells WHERE w{j} NOT NULL ORDER BY 1)")
    (words,) = database.execute(f"SELECT enum_range(NULL::words{j})").fetchone()
    (codes,) = select(database, [f"coalesce(enum_code(w{j}::words{j})::INTEGER, -1)"])
    if np.isnan(numbers[codes >= 0]).all():
        return Cells(numbers, codes, words)
    cells = Cells(numbers, np.where(np.isnan(numbers), codes, np.int32(-1)), words).take(np.arange(len(codes)))
    return replace(cells, originals=np.array([*words, ""], object)[codes])


def select(database: Any, expressions: Sequence[str], source: str = "cells") -> list[Any]:
    if not expressions:
        return []
    return list(database.execute(f"SELECT {', '.join(expressions)} FROM {source}").fetchnumpy().values())
