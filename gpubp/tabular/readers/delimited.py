"""CSV, TSV and their kin, as people save them.

DuckDB reads a clean file directly, and any other strict CSV from a decoded copy. What it rejects is repaired row by
row, in `_tidy_rows`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import mode

import numpy as np

from gpubp.tabular.advice import option
from gpubp.tabular.columns.numbers import ambiguity, read_numbers, shown_mark, spelled
from gpubp.tabular.columns.table import Cells, Table, counted, is_no_value, name_key, quoted, unique_names
from gpubp.tabular.readers import layout, query
from gpubp.tabular.readers.hints import Hints
from gpubp_kernels.backend import HostArray

_WIDE = 1000  # columns
_BLOCK = 1 << 20  # characters
_QUANTITY = re.compile(r"[-+]?(0|[1-9][0-9]{0,14})?([.,][0-9]*)?([eE][-+][0-9]+)?")
_PLAIN_NAME = re.compile(r'[^"]*|"[^"]*"')
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum|summe|gesamt|totale|average|mean)\s*:?\s*", re.IGNORECASE)


def read_delimited(text: str, hints: Hints, file: Path | None) -> Table:
    """`file` is given if its bytes are exactly `text` in UTF-8."""
    length, text = len(text), text.replace("\0", "")
    separator = hints.separator
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's
        separator, text = separator or declared[1], text[declared.end() - 1 :]
    found = layout.find_layout(text, separator, hints.header, hints.names)
    header = found.header or [""] * found.width
    marks, verbatim = _decimal_marks(found, hints), hints.verbatim_among(unique_names(header)) | _code_columns(found)
    columns = _read_cells(text, file if len(text) == length else None, found, marks, verbatim)
    if found.header:
        columns = _without_headers(columns, found.header, found.units, found.notes)
    columns = _without_filler(columns, found.notes, hints.every_row)
    while len(columns) > max(1, hints.width) and not header[len(columns) - 1].strip() and _blank(columns[-1]).all():
        columns.pop()
    if found.header is None and hints.header is None and not hints.width:
        remedy = option("header=True", "--header yes")
        found.notes.append(f"found no header, so the columns are column0, column1 and so on ({remedy} overrides)")
    return Table.of(header[: len(columns)], columns, has_header=found.header is not None, notes=found.notes)


def _sample(found: layout.TableLayout) -> list[list[str]]:
    return found.sample[: max(20, 20_000 // found.width)]


def _code_columns(found: layout.TableLayout) -> set[int]:
    """The columns where a number's spelling may matter: those with text, leading zeros, or too many digits."""
    return {
        j
        for cells in _sample(found)
        for j, cell in enumerate(cells)
        if not _QUANTITY.fullmatch(cell.strip()) and not is_no_value(cell)
    }


def _decimal_marks(found: layout.TableLayout, hints: Hints) -> list[str | None]:
    """Each column's decimal mark: the one that its own numbers show, or else the file's."""
    if hints.decimal:
        return [hints.decimal] * found.width
    sample = _sample(found)
    numbers = [[spelled(cells[j]) for cells in sample] for j in range(found.width)]
    # Lists such as 1,2 among other text tell nothing.
    own = [
        shown_mark(column) if 2 * sum(map(bool, column)) >= sum(bool(cells[j]) for cells in sample) else None
        for j, column in enumerate(numbers)
    ]
    shown = set(own) - {None}
    overall = next(iter(shown)) if len(shown) == 1 else "." if found.separator == "," else None
    if overall is None and (shown or found.separator == ";"):
        for cell in (cell for cells in sample for cell, mark in zip(cells, own, strict=True) if not mark):
            if (number := spelled(cell)) and len(set(number.by_mark.values())) > 1:
                raise ValueError(ambiguity(cell, number))
    return [mark or overall for mark in own]


def _read_cells(
    text: str, file: Path | None, found: layout.TableLayout, marks: Sequence[str | None], verbatim: set[int]
) -> list[Cells]:
    """The rows below the header. Runs of spaces are one separator, which DuckDB cannot be told."""
    start, end = 0, len(text)
    for _ in range(found.skip):
        start = text.find("\n", start) + 1 or end
    while text.endswith("\n", start, end):
        end -= 1
    if found.width > _WIDE:
        return _read_wide(_tidy_rows(text[start:], found), marks, verbatim)
    if found.separator != " ":
        with suppress(query.NotStrictError):
            if file and query.is_literal(file) and _is_clean(text, start, found):
                return query.read_csv(file, found.separator, marks, verbatim, found.skip)
            blocks = (text[first : min(first + _BLOCK, end)] for first in range(start, end, _BLOCK))
            return _read_copy(blocks, found.separator, marks, verbatim)
    return _read_copy((_line(row, ",") for row in _tidy_rows(text[start:], found)), ",", marks, verbatim)


def _is_clean(text: str, start: int, found: layout.TableLayout) -> bool:
    """Whether DuckDB can skip the text before `start`, and finds no blank line at the end.

    It would miscount the lines to skip after a stray quote, and lose rows without an error.
    """
    names = text[:start].removesuffix("\n").split(found.separator)
    return found.skip <= 1 and all(map(_PLAIN_NAME.fullmatch, names)) and not text.endswith("\n\n")


def _read_copy(pieces: Iterable[str], separator: str, marks: Sequence[str | None], verbatim: set[int]) -> list[Cells]:
    with query.temporary_file(map(str.encode, pieces)) as path:
        return query.read_csv(path, separator, marks, verbatim)


def _line(cells: list[str], separator: str) -> str:
    """Strict CSV, with every cell quoted. No cell holds a NUL."""
    return '"' + "\0".join(cells).replace('"', '""').replace("\0", f'"{separator}"') + '"\n'


def _read_wide(rows: Iterable[list[str]], marks: Sequence[str | None], verbatim: set[int]) -> list[Cells]:
    """DuckDB gets the cells as one long column, since its time to plan a query grows faster than the width."""
    originals: dict[int, list[str]] = {j: [] for j in verbatim}

    def lines(row: list[str]) -> str:
        for j, kept in originals.items():
            kept.append(row[j])
        return _line(row, "\n")

    (cells,) = _read_copy(map(lines, rows), ",", [mode(marks)], set())
    columns = [cells.take(np.arange(j, len(cells), len(marks))) for j in range(len(marks))]
    for j, kept in originals.items():
        columns[j] = replace(columns[j], originals=np.array(kept, object))
    return columns


def _tidy_rows(body: str, found: layout.TableLayout) -> Iterator[list[str]]:
    """Rows of the table's width, without blank lines, comments or a footer. Names the line that cannot be a row."""
    width, footer = found.width, None
    for row in layout.rows_of(body, found.separator):
        cells, line = row.cells, layout.checked_start(row, found.separator, found.skip)
        if len(cells) == width and not footer:
            yield cells
            continue
        if len(cells) != width and cells[0].startswith("#"):
            continue
        shown = quoted(found.separator.join(cells))
        problem = f"line {line:,} has {counted(len(cells), 'cell')}, where other rows have {width:,}: {shown}"
        if len(cells) == 1 and width > 1 and "\n" not in cells[0]:
            footer = footer or problem
            continue
        short = len(cells) < width and found.separator != "\t"  # editors trim the tabs at a line's end
        if footer or short or "".join(cells[width:]).strip():
            raise ValueError(f"{footer or problem}. Mend it, or give the separator with {option('separator')}")
        yield [*cells, *[""] * width][:width]
    if footer:
        found.notes.append(f"skipped the end of the file, as {footer}")


def _blank(cells: Cells) -> HostArray:
    return cells.spread([not word.strip() for word in cells.words], np.isnan(cells.numbers)).astype(bool)


def _without_headers(columns: list[Cells], header: list[str], units: list[str], notes: list[str]) -> list[Cells]:
    """Drop the rows that repeat the header and its `units`, as those of joined files do."""
    names, only_names = list(map(name_key, header)), np.ones(len(columns[0]), bool)
    keys, numbers = set(names), [min(number.by_mark.values()) for name in header if (number := spelled(name))]
    counts = []
    for cells in sorted(columns, key=lambda cells: len(cells.words)):
        empty = np.isnan(cells.numbers) & ("" in keys)
        named = cells.spread([name_key(word) in keys for word in cells.words], empty | np.isin(cells.numbers, numbers))
        only_names &= named.astype(bool)
        if not only_names.any():
            return columns
        counts.append(named[cells.codes >= 0].sum())
    rows = np.flatnonzero(only_names)
    if len(rows) not in counts:  # in every column, the names are numbers or are values of other rows too
        return columns
    copies = []
    for row in rows.tolist():
        if (written := [name_key(cells.text(row)) for cells in columns]) == names:
            copies.append(row)
        elif sorted(written) == sorted(names):
            raise ValueError(f"row {row + 1:,} is the header again, in another order: give joined files one order")
    if copies:
        notes.append(f"skipped {counted(len(copies), 'row')} with the header again, from row {copies[0] + 1:,}")
    for row in [row + 1 for row in copies if units and row + 1 < len(only_names)]:
        if [name_key(cells.text(row)) for cells in columns] == list(map(name_key, units)):
            copies.append(row)
    kept = np.delete(np.arange(len(only_names)), copies)
    return [cells.take(kept) for cells in columns]


def _sums_up(columns: list[Cells], rows: HostArray) -> bool:
    """Whether most numbers in the last of `rows` are the sum or the mean of those above, give or take rounding."""
    matches = []
    for cells in columns:
        values = read_numbers("", cells, decimal=".").values[rows]
        above = values[:-1][~np.isnan(values[:-1])]
        if not np.isnan(values[-1]) and (above != values[-1]).any():
            matches.append(np.isclose(values[-1], [above.sum(), above.mean()], rtol=0.02, atol=0).any())
    return bool(2 * sum(matches) > len(matches))


def _without_filler(columns: list[Cells], notes: list[str], keep_totals: bool) -> list[Cells]:
    """Drop rows of bare separators, and a last row of totals. In a single column, a blank row is an empty cell."""
    empty = np.full(len(columns[0]), len(columns) > 1)
    for cells in sorted(columns, key=lambda cells: len(cells.words)):
        if empty.any():
            empty &= _blank(cells)
    keep = np.flatnonzero(~empty)
    if len(keep) and (within := np.flatnonzero(empty[: keep[-1]])).size:
        notes.append(f"skipped {counted(len(within), 'row')} in which every cell is empty, from row {within[0] + 1:,}")
    for cells in columns[:2] if len(keep) > 2 and not keep_totals else ():
        code = cells.codes[keep[-1]]
        if code >= 0 and _TOTAL.fullmatch(cells.words[code]) and cells.counts()[code] == 1:
            if np.isfinite(cells.numbers[keep[:-1]]).all() or _sums_up(columns, keep):
                notes.append(f"skipped the last row, which reads as totals: {quoted(cells.words[code])}")
                keep = keep[:-1]
            else:
                notes.append(f"kept the last row: it has {quoted(cells.words[code])}, but does not sum up the others")
    if len(keep) == len(empty):
        return columns
    return [cells.take(keep) for cells in columns]
