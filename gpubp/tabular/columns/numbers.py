"""Numbers as people write them: `1.234,5`, `1 234`, `(12)`, `12-`, `$3.50`, `45%`, `12 kg`."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gpubp.tabular.advice import option
from gpubp.tabular.columns.table import Cells, clean, factorize, is_no_value, quoted
from gpubp_kernels.backend import HostArray

_SPELLING = re.compile(
    r"(?P<open>\()?(?P<sign>[-+]?)(?P<currency>(?:[A-Z]{0,2}\$|[€£¥₹₩₽]) ?)?(?P<late_sign>[-+]?)"
    r"(?P<digits>[0-9](?:[0-9.,' ]*[0-9])?\.?|[.,][0-9]+)(?P<exponent>[eE][-+]?[0-9]+)?"
    r"(?P<minus>-)? ?(?P<suffix>[%$€£¥₹₩₽]|°?[^\W\d_]{1,7}(?:/[^\W\d_]{1,3})?)?(?(open)\))"
)
_LONGEST = 64
TRUTH = {"false": 0, "true": 1}


def _grammar(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+|[1-9][0-9]?(?:[{group}][0-9]{{2}})+[{group}][0-9]{{3}}"
    return re.compile(rf"(?:[0-9]*|{grouped})(?:[{decimal}][0-9]*)?")


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TO_PLAIN = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
_TO_SHAPE = str.maketrans("23456789", "11111111")


class Spelled(NamedTuple):
    by_mark: dict[str, float]  # the value under each decimal mark that can read it
    unit: str
    sign: int
    digits: slice  # where they and any exponent lie in the tidied text


def _tidied(text: str) -> str:
    return text.strip() if text.isascii() else clean(text).replace("\N{MINUS SIGN}", "-")


def spelled(text: str) -> Spelled | None:
    match = _SPELLING.fullmatch(_tidied(text)) if len(text) <= _LONGEST else None
    if not match:
        return None
    bracket, early_sign, currency, late_sign, digits, exponent, minus, suffix = match.groups("")
    sign = -1 if bracket or minus or "-" in (early_sign, late_sign) else 1
    by_mark = {
        mark: value
        for mark, grammar in _GRAMMARS.items()
        if grammar.fullmatch(digits)
        and math.isfinite(value := sign * float(digits.translate(_TO_PLAIN[mark]) + exponent))
    }
    place = slice(match.start("digits"), match.end("digits") + len(exponent))
    return Spelled(by_mark, currency.strip() + suffix, sign, place) if by_mark else None


def shown_mark(numbers: Iterable[Spelled | None]) -> str | None:
    """The most common decimal mark among the unambiguous numbers: `1,5` counts, and `1,500` does not."""
    votes = Counter(next(iter(number.by_mark)) for number in numbers if number and len(number.by_mark) == 1)
    return votes.most_common(1)[0][0] if votes else None


class Reading(NamedTuple):
    values: HostArray  # (rows,) float64; NaN where the cell is empty or stray
    strays: HostArray  # the rows whose cells are filled, but cannot be read
    style: str  # the unit of numbers, or the order of dates
    decimal: str | None = None
    first_year: int | None = None  # two-digit years fall in the 100 years from this one


def read_numbers(name: str, cells: Cells, unit: str | None = None, decimal: str | None = None) -> Reading:
    """A cell in another unit than `unit` is a stray. `unit` defaults to the column's most common one.

    `decimal` is the mark to assume if neither the column nor its file shows one.
    """
    if not cells.words:
        return Reading(cells.numbers, np.empty(0, np.int64), unit or "", cells.decimal or decimal)
    # $2,345.67 is spelled like $1,111.11, and a column has few such shapes: each is parsed once.
    words = list(map(_tidied, cells.words))
    shapes, which = factorize([word.translate(_TO_SHAPE) for word in words])
    numbers = list(map(spelled, shapes))
    mark = cells.decimal or shown_mark(map(numbers.__getitem__, which.tolist())) or decimal
    if unit is None:
        unit = usual_unit(cells, zip(numbers, np.bincount(which, cells.counts()).tolist(), strict=True))
    readers: dict[int, Callable[[str], float]] = {}
    per_word = []
    for word, shape in zip(words, which.tolist(), strict=True):
        if shape not in readers:
            readers[shape] = _reader(name, word, unit, mark)
        per_word.append(readers[shape](word))
    return with_strays(cells.spread(per_word, cells.numbers), unit, mark)


def usual_unit(cells: Cells, counts: Iterable[tuple[Spelled | None, int]]) -> str:
    """The unit of most numbers among `cells`. `counts` says how often each of their words occurs."""
    units = Counter({"": int(np.isfinite(cells.numbers).sum())})
    for number, count in counts:
        if number:
            units[number.unit] += count
    return units.most_common(1)[0][0]


def _reader(name: str, word: str, unit: str, mark: str | None) -> Callable[[str], float]:
    """A parser for words with the same shape as `word`. It gives NaN for an empty cell, and infinity for a stray."""
    if (truth := TRUTH.get(word.lower())) is not None:
        return lambda word: truth
    number = spelled(word)
    if not number or number.unit not in ("", unit):
        return lambda word: math.nan if is_no_value(word) else math.inf
    if mark is None or mark not in number.by_mark:
        if len(number.by_mark) > 1 and "," in word:
            raise ValueError(f"in column {quoted(name)}, {ambiguity(word, number)}")
        mark = next(iter(number.by_mark))
    sign, digits, table = number.sign, number.digits, _TO_PLAIN[mark]
    return lambda word: sign * float(word[digits].translate(table))


def ambiguity(word: str, number: Spelled) -> str:
    choices = " or ".join(option(f"decimal={mark!r}", f"--decimal {mark}") for mark in ".,")
    values = " or ".join(f"{number.by_mark[mark]:g}" for mark in ".,")
    return f"{quoted(word)} could be {values}: give the decimal mark with {choices}"


def with_strays(values: HostArray, style: str, decimal: str | None = None) -> Reading:
    """`values` is infinite where a cell could not be read."""
    strays = np.flatnonzero(np.isinf(values))
    values[strays] = np.nan
    return Reading(values, strays, style, decimal)


def report_strays(expected: str, cells: Cells, reading: Reading, tolerated: int = 0) -> None:
    """Warn that the strays are read as empty. More than `tolerated` are an error if no cell could be read."""
    problem = f"{expected}, but has {describe_strays(cells, reading.strays)}"
    if len(reading.strays) > tolerated and np.isnan(reading.values).all():
        raise ValueError(problem)
    warnings.warn(f"{problem}: read as empty", stacklevel=3)


def describe_strays(cells: Cells, strays: HostArray) -> str:
    """Such as "'abc' in row 7 and 2 more". Rows count from 1, below the header."""
    shown = [f"{quoted(cells.text(row))} in row {row + 1:,}" for row in strays[:3]]
    return ", ".join(shown) + (f" and {len(strays) - 3:,} more" if len(strays) > 3 else "")
