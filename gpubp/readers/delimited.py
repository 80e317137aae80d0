"""CSV, TSV and their kin, as people save them."""

import csv
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpubp.readers import layout, query
from gpubp.readers.hints import Hints
from gpubp.tables.numbers import ambiguity, shown_mark, spelled
from gpubp.tables.table import Cells, Table, counted, quoted, unique_names
from gpubp_kernels.backend import HostArray

_BLOCK = 1 << 20  # characters
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum|summe|gesamt|totale|average|mean)\s*:?\s*", re.IGNORECASE)


def read_delimited(text: str, source: object, hints: Hints) -> Table:
    try:
        return _read(text.replace("\0", ""), hints)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read {source} as a table: {error}") from None


def _read(text: str, hints: Hints) -> Table:
    import duckdb

    separator = hints.separator
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's
        separator, text = separator or declared[1], text[declared.end() - 1 :]
    found = layout.find_layout(text, separator, hints.header, hints.names)
    if not found.sample:
        raise ValueError("it has no rows of data")
    names = unique_names(found.header or [""] * found.width)
    start = 0
    for _ in range(found.skip):
        start = text.index("\n", start) + 1
    marks, verbatim = _decimal_marks(found, hints), query.positions(names, hints.verbatim)
    with tempfile.TemporaryDirectory(prefix="gpubp-") as folder:
        copy = Path(folder, "table.csv")
        try:
            if found.separator == " ":  # runs of spaces are one separator, which DuckDB cannot be told
                _write_tidy(text[start:], found, copy)
            else:
                _write_plain(text, start, copy)
            columns = _scan(copy, found.separator, marks, verbatim)
        except duckdb.InvalidInputException:
            _write_tidy(text[start:], found, copy)
            columns = _scan(copy, found.separator, marks, verbatim)
    columns = _without_filler(columns, found.notes)
    unnamed = [not name.strip() for name in found.header or [""] * found.width]
    while len(columns) > max(1, hints.width) and unnamed[len(columns) - 1] and _blank(columns[-1]).all():
        columns.pop()
    if found.header is None and hints.header is None:
        found.notes.append("found no header, so the columns are column0, column1 and so on (--header yes overrides)")
    named = {name: replace(cells, decimal=mark) for name, cells, mark in zip(names, columns, marks, strict=False)}
    return Table(named, found.header is not None, found.notes)


def _decimal_marks(found: layout.Layout, hints: Hints) -> list[str | None]:
    """Each column's own mark, or else its file's."""
    if hints.decimal:
        return [hints.decimal] * found.width
    sample = found.sample[: max(20, 20_000 // found.width)]
    numbers = [[spelled(cells[j]) for cells in sample] for j in range(found.width)]
    # Lists such as 1,2 among other text tell nothing.
    own = [
        shown_mark(column) if 2 * sum(map(bool, column)) >= sum(bool(cells[j]) for cells in sample) else None
        for j, column in enumerate(numbers)
    ]
    overall = max((".", ","), key=own.count) if any(own) else "." if found.separator == "," else None
    if overall is None and found.separator == ";":
        for cell in (cell for cells in sample for cell in cells):
            if (number := spelled(cell)) and len(set(number.by_mark.values())) > 1:
                raise ValueError(ambiguity(cell, number))
    return [mark or overall for mark in own]


def _scan(path: Path, separator: str, marks: Sequence[str | None], verbatim: set[int]) -> list[Cells]:
    columns = ", ".join(f"c{j}: 'VARCHAR'" for j in range(len(marks)))
    source = (
        f"read_csv(getvariable('path'), columns = {{{columns}}}, delim = chr({ord(separator)}), quote = '\"', "
        "escape = '\"', header = false, auto_detect = false, hive_partitioning = false)"
    )
    numbers = [query.number_in(f"c{j}", mark) for j, mark in enumerate(marks)]
    with query.connected(path) as database:
        return query.fetch(database, source, numbers, verbatim)


def _write_plain(text: str, start: int, path: Path) -> None:
    """From `start` to the last line that is not empty, with no second copy in memory."""
    end = len(text)
    while text.endswith("\n", start, end):
        end -= 1
    with path.open("wb") as file:
        for first in range(start, end, _BLOCK):
            file.write(text[first : min(first + _BLOCK, end)].encode())


def _write_tidy(body: str, found: layout.Layout, path: Path) -> None:
    """Write strict CSV, without blank lines, comments or a footer, or name the line that cannot be a row."""
    width, footer, last = found.width, None, 0
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=found.separator, lineterminator="\n")
        try:
            for cells, end in layout.rows_of(body, found.separator):
                last = end
                if len(cells) == width and not footer:
                    writer.writerow(cells)
                    continue
                line = found.skip + end - "".join(cells).count("\n")
                if len(cells) != width and cells[0].startswith("#"):
                    continue
                shown = quoted(found.separator.join(cells))
                problem = f"line {line:,} has {counted(len(cells), 'cell')}, where other rows have {width}: {shown}"
                if len(cells) == 1 and width > 1 and "\n" not in cells[0]:
                    footer = footer or problem
                    continue
                short = len(cells) < width and found.separator != "\t"  # editors trim the tabs at a line's end
                if footer or short or "".join(cells[width:]).strip():
                    raise ValueError(f"{footer or problem}. Mend it, or give the separator with --separator")
                writer.writerow([*cells, *[""] * width][:width])
        except csv.Error:
            raise ValueError(f"a cell after line {found.skip + last} never ends; look for an unclosed quote") from None
    if footer:
        found.notes.append(f"skipped the end of the file, as {footer}")


def _blank(cells: Cells) -> HostArray:
    return cells.spread([not word.strip() for word in cells.words], np.isnan(cells.numbers)).astype(bool)


def _without_filler(columns: list[Cells], notes: list[str]) -> list[Cells]:
    """Drop rows of bare separators, and a last row of totals. In a single column, a blank row is an empty cell."""
    empty = np.full(len(columns[0]), len(columns) > 1)
    for cells in sorted(columns, key=lambda cells: len(cells.words)):
        if empty.any():
            empty &= _blank(cells)
    keep = np.flatnonzero(~empty)
    for cells in columns[:2] if len(keep) > 2 else ():
        code = cells.codes[keep[-1]]
        if code >= 0 and _TOTAL.fullmatch(cells.words[code]) and cells.counts()[code] == 1:
            notes.append(f"skipped the last row, which reads as totals: {quoted(cells.words[code])}")
            keep = keep[:-1]
    if len(keep) == len(empty):
        return columns
    return [
        replace(cells.take(keep), originals=None if cells.originals is None else np.asarray(cells.originals)[keep])
        for cells in columns
    ]
