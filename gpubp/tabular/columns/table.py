"""A table as every reader gives it: named columns of cells, whose types are not yet inferred."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpubp.tabular.advice import option
from gpubp_kernels.backend import HostArray

MAX_COLUMNS = 50_000
MAX_CELLS = 1 << 32
EXACT_BELOW = 2.0**53  # from here, float64 merges neighbouring integers

# "None" and "-" mean an empty cell among numbers and dates, but they can be a category.
_MISSING = frozenset({"", "?", "na", "n/a", "nan", "nat", "<na>", "null", "\\n", "#n/a"})
_NO_VALUE = _MISSING | {"none", "nil", "missing", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"}


def clean(text: str) -> str:
    """Normalise to NFKC, and collapse white space."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def is_missing(text: str) -> bool:
    return text.strip().lower() in _MISSING


def is_no_value(text: str) -> bool:
    return text.strip().lower() in _NO_VALUE


def name_key(name: str) -> str:
    """Column names with the same key match: `Body Mass`, `body_mass` and `bodyMass`."""
    return re.sub(r"[\s_-]", "", clean(name).casefold())


def name_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", clean(name)).lower())


def number_text(value: float) -> str:
    return repr(float(value) + 0.0).removesuffix(".0")


def quoted(text: object) -> str:
    """A user's text for a message: short, and without control characters."""
    if isinstance(text, int | float):
        return str(text)
    text = str(text)
    return repr(text if len(text) <= 40 else text[:37] + "...")


def listed(items: Sequence[object], most: int = 8) -> str:
    return ", ".join(map(quoted, items[:most])) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_size(rows: int, columns: int, most_cells: int = MAX_CELLS) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"it has {columns:,} columns, and the limit is {MAX_COLUMNS:,}; save it as .npz or libsvm")
    if rows * columns > most_cells:
        raise ValueError(
            f"it has {rows:,} rows of {columns:,} columns, and the limit for it is {most_cells:,} cells; "
            "save it as .npy, or as libsvm if it is sparse"
        )


def unique_names(names: Iterable[str]) -> list[str]:
    """Blank names become `column3`, and repeats `name_2`."""
    taken: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for position, given in enumerate(names):
        name = base = " ".join(given.split()) or f"column{position}"
        while name in taken:
            repeats[base] += 1
            name = f"{base}_{repeats[base] + 1}"
        taken[name] = None
    return list(taken)


def factorize(texts: Sequence[str]) -> tuple[list[str], HostArray]:
    """The distinct texts, and each text's index among them."""
    index: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    places = np.fromiter(map(index.__getitem__, texts), np.int32, len(texts))
    return list(index), places


@dataclass(frozen=True)
class Cells:
    """One column. A cell is a plain finite number, or else a word, or else empty."""

    numbers: HostArray  # (rows,) float64; NaN where the cell is not one
    codes: HostArray  # (rows,) int32 indices into `words`; -1 where the cell is not one
    words: list[str]  # distinct, and as they were written
    decimal: str | None = None  # the decimal mark, where the file shows it or the user gave it
    dates: str | None = None  # the order of day and month, where the user gave it
    originals: HostArray | None = None  # each cell as the user wrote or passed it; kept where it may be a code
    declared: str | None = None  # "category" or "number", if the column's type says which it is

    @staticmethod
    def of_numbers(values: HostArray) -> Cells:
        numbers = np.asarray(values, np.float64)
        if not (infinite := np.isinf(numbers)).any():
            integers = values if values.dtype.kind in "iu" else None
            return Cells(numbers, np.broadcast_to(np.int32(-1), len(numbers)), [], originals=integers)
        return Cells(np.where(infinite, np.nan, numbers), infinite.astype(np.int32) - 1, ["infinity"])

    @staticmethod
    def of_words(numbers: HostArray, rows: HostArray, texts: Sequence[str]) -> Cells:
        """`texts` are the cells in `rows`."""
        codes = np.full(len(numbers), -1, np.int32)
        words, codes[rows] = factorize(texts)
        return Cells(numbers, codes, words)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: HostArray) -> Cells:
        """Those rows, with only the words that they use."""
        codes, words = self.codes[rows], self.words
        if len(words) > 8 * len(codes):
            used, renumbered = np.unique(np.append(codes, -1), return_inverse=True)
            codes, words = (renumbered[:-1] - 1).astype(np.int32), [words[code] for code in used[1:].tolist()]
        elif words:
            used = np.flatnonzero(np.bincount(codes + 1, minlength=len(words) + 1)[1:])
            renumber = np.full(len(words) + 1, -1, np.int32)
            renumber[used] = np.arange(len(used))
            codes, words = renumber[codes], [words[code] for code in used.tolist()]
        originals = None if self.originals is None else self.originals[rows]
        return replace(self, numbers=self.numbers[rows], codes=codes, words=words, originals=originals)

    def spread(self, per_word: Sequence[float] | HostArray, otherwise: Any = np.nan) -> HostArray:
        """Each row's entry of `per_word`, and `otherwise` where its cell is not a word."""
        return np.where(self.codes < 0, otherwise, np.append(per_word, 0)[self.codes])

    def all_words(self) -> Cells:
        """The same cells with the plain numbers turned into words, in their original spelling if that is known."""
        plain = ~np.isnan(self.numbers)
        values = (self.numbers if self.originals is None else self.originals)[plain]
        if values.dtype.kind in "fiu":
            distinct = np.unique(values)
            texts = list(map(number_text if values.dtype.kind == "f" else str, distinct.tolist()))
            places = np.searchsorted(distinct, values)
        else:
            texts, places = factorize(list(map(str, values.tolist())))
        codes = self.codes.copy()
        codes[plain] = places + len(self.words)
        words = [*self.words, *(text.replace(",", ".") for text in texts)]
        return replace(self, numbers=np.broadcast_to(np.nan, len(self)), codes=codes, words=words)

    def counts(self) -> HostArray:
        """How often each word occurs."""
        return np.bincount(self.codes + 1, minlength=len(self.words) + 1)[1:]

    def word_counts(self) -> dict[str, int]:
        """The words that do not stand for an empty cell, with how often each occurs."""
        return {word: n for word, n in zip(self.words, self.counts().tolist(), strict=True) if not is_no_value(word)}

    def text(self, row: int) -> str:
        if self.codes[row] >= 0:
            return self.words[int(self.codes[row])]
        if np.isnan(self.numbers[row]):
            return ""
        return number_text(self.numbers[row]) if self.originals is None else str(self.originals[row])


@dataclass(kw_only=True)
class Data:
    """What a `Table` and `Arrays` have in common."""

    y: Cells | HostArray | None = None  # targets that come apart from the inputs: one per row, or (rows, outputs)
    labelled: bool = False  # whole numbers in `y` are classes, as far as the format says
    typed: bool = False  # the source tells the text "3" from a number, and "NA" from an empty cell
    notes: list[str] = field(default_factory=list)  # what the reader skipped or assumed


@dataclass
class Table(Data):
    columns: dict[str, Cells]
    has_header: bool = True  # if not, the names are column0, column1, ...
    written: dict[str, str] = field(default_factory=dict)  # each column's name before `unique_names`
    y_name: str | None = None  # set if the table is the X of a pair (X, y)

    @staticmethod
    def of(names: Sequence[str], columns: Sequence[Cells], **others: Any) -> Table:
        """`names` may be blank or repeat."""
        unique = unique_names(names)
        written = {name: " ".join(given.split()) or name for name, given in zip(unique, names, strict=True)}
        return Table(dict(zip(unique, columns, strict=True)), written=written, **others)

    def namesakes(self, name: str) -> list[str]:
        """The other columns that were written with this one's name."""
        return [other for other, given in self.written.items() if given == self.written.get(name) and other != name]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def select(self, names: Sequence[str]) -> dict[str, Cells]:
        if missing := [name for name in names if name not in self.columns]:
            cause = "" if self.has_header else ": it has no header"
            raise ValueError(f"the table lacks the column{'s' * (len(missing) > 1)} {listed(missing)}{cause}")
        return {name: self.columns[name] for name in names}

    def column_name(self, wanted: str | int) -> str:
        names = list(self.columns)
        if (position := find_column(names, wanted)) is not None:
            return names[position]
        if not self.has_header:
            raise ValueError(
                f"there is no column {quoted(wanted)}: the table seems to have no header, so give a position from 0 "
                f"to {len(names) - 1}, or use {option('header=True', '--header yes')}"
            )
        raise ValueError(f"there is no column {quoted(wanted)}; the columns are {listed(names, 20)}")


def find_column(names: Sequence[str], wanted: str | int) -> int | None:
    """A column's index, found by exact name, else by `name_key`, else by position, where -1 is the last."""
    if str(wanted) in names:
        return names.index(str(wanted))
    if isinstance(wanted, str):
        if re.fullmatch(r"-?[0-9]{1,9}", wanted):
            return find_column(names, int(wanted))
        key = name_key(wanted)
        alike = [position for position, name in enumerate(names) if name_key(name) == key]
        return alike[0] if len(alike) == 1 else None
    return wanted % len(names) if -len(names) <= wanted < len(names) else None
