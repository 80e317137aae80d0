"""Numbers as people write them: `1.234,5`, `1 234`, `(12)`, `12-`, `$3.50`, `45%`, `12 kg`."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpubp.tables.table import Cells, clean, is_no_value, quoted
from gpubp_kernels.backend import HostArray

_SPELLING = re.compile(
    r"(?P<open>\()?(?P<sign>[-+]?)(?P<currency>(?:[A-Z]{0,2}\$|[€£¥₹₩₽]) ?)?(?P<late_sign>[-+]?)"
    r"(?P<digits>[0-9](?:[0-9.,' ]*[0-9])?\.?|[.,][0-9]+)(?P<exponent>[eE][-+]?[0-9]+)?"
    r"(?P<minus>-)? ?(?P<suffix>[%$€£¥₹₩₽]|°?[^\W\d_]{1,7}(?:/[^\W\d_]{1,3})?)?(?(open)\))"
)
_LONGEST = 64


def _grammar(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+|[1-9][0-9]?(?:[{group}][0-9]{{2}})+[{group}][0-9]{{3}}"
    return re.compile(rf"(?:[0-9]*|{grouped})(?:[{decimal}][0-9]*)?")


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TO_PLAIN = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}


class Spelled(NamedTuple):
    by_mark: dict[str, float]  # the value under each decimal mark that can read it
    unit: str


def spelled(text: str) -> Spelled | None:
    if len(text) > _LONGEST:
        return None
    match = _SPELLING.fullmatch(text.strip() if text.isascii() else clean(text).replace("\N{MINUS SIGN}", "-"))
    if not match:
        return None
    bracket, sign, currency, late_sign, digits, exponent, minus, suffix = match.groups("")
    lead = "-" if bracket or minus or "-" in (sign, late_sign) else ""
    by_mark = {
        mark: value
        for mark, grammar in _GRAMMARS.items()
        if grammar.fullmatch(digits)
        and math.isfinite(value := float(lead + digits.translate(_TO_PLAIN[mark]) + exponent))
    }
    return Spelled(by_mark, currency.strip() + suffix) if by_mark else None


def shown_mark(numbers: Iterable[Spelled | None]) -> str | None:
    """The decimal mark that most of the telling numbers have: `1,5` tells, and `1,500` does not."""
    votes = Counter(next(iter(number.by_mark)) for number in numbers if number and len(number.by_mark) == 1)
    return votes.most_common(1)[0][0] if votes else None


class Reading(NamedTuple):
    values: HostArray  # (rows,) float64; NaN where the cell is empty or stray
    strays: HostArray  # the rows whose cells are filled, but cannot be read
    style: str  # the unit of numbers, or the order of dates
    decimal: str | None = None


def read_numbers(name: str, cells: Cells, unit: str | None = None, decimal: str | None = None) -> Reading:
    """A cell in another unit than `unit` is a stray. `unit` defaults to the column's most common one.

    `decimal` is the mark to assume if neither the column nor its file shows one.
    """
    if not cells.words:
        return Reading(cells.numbers, np.empty(0, np.int64), unit or "", cells.decimal or decimal)
    numbers = [spelled(word) for word in cells.words]
    mark = cells.decimal or shown_mark(numbers) or decimal
    if unit is None:
        units = Counter({"": int((~np.isnan(cells.numbers)).sum())})
        for number, count in zip(numbers, cells.counts().tolist(), strict=True):
            if number:
                units[number.unit] += count
        unit = units.most_common(1)[0][0]
    per_word = []
    for word, number in zip(cells.words, numbers, strict=True):
        if not number or number.unit not in ("", unit):
            per_word.append(math.nan if is_no_value(word) else math.inf)
        elif mark in number.by_mark:
            per_word.append(number.by_mark[mark])
        elif len(set(number.by_mark.values())) == 1 or ("." in word and "," not in word):
            per_word.append(next(iter(number.by_mark.values())))
        else:
            raise ValueError(
                f"in column {quoted(name)}, {quoted(word)} could be {number.by_mark['.']:g} or "
                f"{number.by_mark[',']:g}: give the decimal mark with --decimal . or --decimal ,"
            )
    return with_strays(cells.spread(per_word, cells.numbers), unit, mark)


def with_strays(values: HostArray, style: str, decimal: str | None = None) -> Reading:
    """`values` is infinite where a cell could not be read."""
    strays = np.flatnonzero(np.isinf(values))
    values[strays] = np.nan
    return Reading(values, strays, style, decimal)


def describe_strays(cells: Cells, strays: HostArray) -> str:
    """Such as "'abc' in row 7 and 2 more". Rows count from 1, below the header."""
    shown = [f"{quoted(cells.text(row))} in row {row + 1:,}" for row in strays[:3]]
    return ", ".join(shown) + (f" and {len(strays) - 3:,} more" if len(strays) > 3 else "")
