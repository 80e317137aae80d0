"""Where the table lies in a delimited file: its separator, its header, and the lines that are not data."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from gpubp.tables.numbers import spelled
from gpubp.tables.table import MAX_COLUMNS, find_column, is_no_value, name_key, quoted

SEPARATORS = ("\t", ";", ",", "|", " ")  # of two that fit equally well, the first wins: the other is within cells
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 400, 1 << 20
_HEADER_WITHIN = 100  # rows


class Row(NamedTuple):
    cells: list[str]
    end: int  # the number of its last line, counting from 1


class Layout(NamedTuple):
    separator: str
    width: int
    header: list[str] | None
    skip: int  # lines before the first row of data
    sample: list[list[str]]  # the first rows of data
    notes: list[str]


def rows_of(text: str, separator: str, strict: bool = False) -> Iterator[Row]:
    """The rows that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    for cells in reader:
        if "".join(cells).strip():
            yield Row(cells[:-1] if separator == " " and not cells[-1] else cells, reader.line_num)


def find_layout(text: str, separator: str | None, header: bool | None, known: Sequence[str]) -> Layout:
    """`known` are names that the header should hold."""
    head = text[: text.find("\n", max(_SAMPLE_CHARACTERS, 8 * text.find("\n"))) + 1 or None]
    separator, width = _separator(head, separator)
    if width > MAX_COLUMNS:
        raise ValueError(f"it has {width:,} columns, and the limit is {MAX_COLUMNS:,}; save it as .npz")
    rows = list(islice(rows_of(head, separator), _SAMPLE_ROWS))
    body = [row.cells for row in rows[len(rows) // 2 :] if len(row.cells) == width][:50]
    numeric = [_is_numeric([cells[j] for cells in body]) for j in range(width)]
    top = None if header is False else _named_row(rows, width, known)
    if top is None:
        top = _first_full_row(rows, width, numeric)
        header = _is_header(rows[top:], width, numeric) if header is None else header
    else:
        header = True
    start = top + bool(header)
    notes = [f"skipped the lines above the table, such as {_shown(rows[0], separator)}"] if top else []
    if header and len(rows) > start + 1 and _is_units(rows[start:], width, numeric):
        notes.append(f"skipped line {rows[start].end}, which reads as units: {_shown(rows[start], separator)}")
        start += 1
    sample = [row.cells for row in rows[start:] if len(row.cells) == width]
    names = rows[top].cells if header else None
    if names is not None and len(names) == width - 1:  # R leaves its row names unnamed; else rows end in a separator
        names = ["", *names] if any(cells[-1].strip() for cells in sample) else [*names, ""]
    elif names is not None and (len(names) < width or "".join(names[width:]).strip()):
        raise ValueError(
            f"its header, in line {rows[top].end}, has {len(names)} names, but most rows have {width} cells"
        )
    return Layout(separator, width, names and names[:width], rows[start - 1].end if start else 0, sample, notes)


def _shown(row: Row, separator: str) -> str:
    return quoted(separator.join(row.cells).strip(separator))


def _separator(head: str, given: str | None) -> tuple[str, int]:
    """The one that splits most rows alike, and the width that it gives."""
    fits = []
    for separator in [given] if given else SEPARATORS:
        try:
            widths = [len(row.cells) for row in islice(rows_of(head, separator), _SAMPLE_ROWS)]
        except csv.Error:
            continue
        if widths:
            width = Counter(reversed(widths[len(widths) // 2 :])).most_common(1)[0][0]
            share = widths.count(width) / len(widths) - 0.5 * (separator == " ")
            fits.append((share if width > 1 else 0.05, separator, width))
    if not fits:
        raise ValueError("it has a cell that never ends; look for an unclosed quote" if head.strip() else "it is empty")
    return max(fits, key=lambda fit: fit[0])[1:]


def _is_numeric(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if not is_no_value(cell)]
    return 2 * sum(bool(spelled(cell)) for cell in filled) > len(filled)


def _kinds(cells: Sequence[str], numeric: Sequence[bool]) -> tuple[int, int]:
    """How many numbers and how many words a row has in the columns of numbers."""
    filled = [cell for cell, is_numeric in zip(cells, numeric, strict=False) if is_numeric and not is_no_value(cell)]
    numbers = sum(bool(spelled(cell)) for cell in filled)
    return numbers, len(filled) - numbers


def _recurs(rows: Sequence[Row], column: int) -> bool:
    """Whether the first row's cell comes again in its column."""
    cell = rows[0].cells[column].strip()
    return any(row.cells[column : column + 1] and row.cells[column].strip() == cell for row in rows[1:])


def _named_row(rows: Sequence[Row], width: int, known: Sequence[str]) -> int | None:
    """The row that holds most of the known names. A number that could be a position is no name."""
    keys = {name_key(name) for name in known if find_column([""] * width, name) is None}
    best, most = None, (0, 0)
    for index, row in enumerate(rows[:_HEADER_WITHIN] if keys else ()):
        if len(row.cells) >= width - 1:
            found = [j for j, cell in enumerate(row.cells) if name_key(cell) in keys]
            score = (len(found), len(set(filter(None, row.cells))))
            if found and score > most and (len(found) > 1 or not _recurs(rows[index:], found[0])):
                best, most = index, score
        if best is not None and index > best:
            break
    return best


def _first_full_row(rows: Sequence[Row], width: int, numeric: Sequence[bool]) -> int:
    """Titles, comments and the names of groups of columns are shorter or emptier than the header below them."""
    top = next(index for index, row in enumerate(rows) if len(row.cells) >= max(width - 1, min(width, 2)))
    fullest = 0
    for index, row in enumerate(rows[top:_HEADER_WITHIN], top):
        filled = [cell for cell in row.cells if cell.strip()]
        numbers, words = _kinds(row.cells, numeric)
        if len(filled) > min(2, width - 1) and (numbers > words or not any(numeric)):
            return index if _is_title(rows[top].cells, width, numeric) else top
        if len(set(filled)) > fullest and len(row.cells) >= width - 1 and (words > numbers or not any(numeric)):
            top, fullest = index, len(set(filled))
    return top


def _is_title(cells: Sequence[str], width: int, numeric: Sequence[bool]) -> bool:
    """A word or two in a row that is otherwise empty."""
    filled = sum(bool(cell.strip()) for cell in cells)
    return filled <= 2 and (2 * filled < width or not any(numeric)) and not _kinds(cells, numeric)[0]


def _is_header(rows: Sequence[Row], width: int, numeric: Sequence[bool]) -> bool:
    first = [cell.strip() for cell in rows[0].cells]
    numbers, words = _kinds(first, numeric)
    if len(first) != width or words > numbers or (width > 2 and first == [str(j) for j in range(width)]):
        return True
    texts = [j for j in range(width) if not numeric[j] and not is_no_value(first[j])]
    recurring = sum(_recurs(rows, j) for j in texts)
    if not numbers:
        return 2 * recurring <= len(texts)
    below = [row.cells for row in rows[1:] if len(row.cells) == width]
    categories = [j for j in texts if 10 * len({cells[j] for cells in below}) < len(below)]
    if not recurring and (words or categories):
        raise ValueError(
            f"line {rows[0].end}, which starts {quoted(', '.join(first))}, could be a header or a row of data: "
            "name the target column, or say which with --header yes or --header no"
        )
    return False


def _is_units(rows: Sequence[Row], width: int, numeric: Sequence[bool]) -> bool:
    """Words in most columns of numbers, and nothing that the rest of its column has."""
    cells = rows[0].cells
    numbers, words = _kinds(cells, numeric)
    filled = [j for j, cell in enumerate(cells) if not is_no_value(cell)]
    as_units = words > numbers and 2 * words > len(filled) and (words > 1 or sum(numeric) > 1)
    return as_units and len(cells) == width and not any(_recurs(rows, j) for j in filled)
