"""Parquet as DuckDB gives it, which is how models of format version 1 expect their columns.

A duration is its raw ticks, a saved index is a column, and of the names `a` and `A` the second is `A_1`.
"""

import re
from typing import IO, Any

import numpy as np

from gpubp.tabular.columns.table import EXACT_BELOW, Cells, Table, check_size, unique_names
from gpubp.tabular.readers import query
from gpubp.tabular.readers.hints import Hints

_NUMERIC = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")
_FILE = "read_parquet(getvariable('path'), hive_partitioning = false)"


def read(file: IO[bytes], hints: Hints) -> Table:
    import duckdb

    blocks = iter(lambda: file.read(1 << 20), b"")
    try:
        with query.temporary_file(blocks) as path, query.connected(path) as database:
            return _table(database, hints)
    except duckdb.Error as error:
        raise ValueError(f"it is damaged, or is not a Parquet file: {error}") from None


def _table(database: Any, hints: Hints) -> Table:
    written, kinds, *_ = zip(*database.execute(f"DESCRIBE FROM {_FILE}").fetchall(), strict=True)
    check_size(database.execute(f"SELECT count(*) FROM {_FILE}").fetchone()[0], len(kinds))
    verbatim = hints.verbatim_among(names := unique_names(written))
    plain = [j for j, kind in enumerate(kinds) if _NUMERIC.fullmatch(kind) and j not in verbatim]
    values = query.select(database, [f"coalesce(#{j + 1}::DOUBLE, 'nan')" for j in plain], _FILE)
    columns = {
        j: Cells.of_numbers(numbers)
        for j, numbers in zip(plain, values, strict=True)
        if kinds[j] in ("FLOAT", "DOUBLE") or not (np.abs(numbers) >= EXACT_BELOW).any()
    }
    if others := [j for j in range(len(names)) if j not in columns]:
        source = f"(SELECT {', '.join(f'#{j + 1}::VARCHAR AS c{k}' for k, j in enumerate(others))} FROM {_FILE})"
        columns |= zip(others, query.fetch(database, source, [None] * len(others), range(len(others))), strict=True)
    return Table({name: columns[j] for j, name in enumerate(names)})
