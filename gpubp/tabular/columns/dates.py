"""Dates and times, as days since 1970. A time with an offset becomes UTC; the local zone plays no part.

A column has far fewer distinct days and times of day than timestamps, so the two parts are parsed separately, each
distinct one once. dateutil is slower at both, and takes text such as `May` or `1 2` for a date in the current year.
"""

import math
import re
from datetime import date, datetime

import numpy as np

from gpubp.tabular.advice import option
from gpubp.tabular.columns.numbers import Reading, with_strays
from gpubp.tabular.columns.table import Cells, clean, factorize, is_no_value, quoted

ORDERS = ("day-first", "month-first")

_EPOCH = date(1970, 1, 1)
_CLOCK_START = re.compile(r"(?:^|[\sT])(?=\d\d?:)")
_CLOCK = re.compile(
    r"(?P<hour>[01]?[0-9]|2[0-4]):(?P<minute>[0-5][0-9])(?::(?P<second>[0-6][0-9](?:\.[0-9]+)?))?"
    r" ?(?P<half>[AP]M)? ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<hours>[0-9]{2}):?(?P<minutes>[0-9]{2})?)?",
    re.IGNORECASE,
)
_PLAIN_FORMATS = ("%Y %m %d", "%Y %m", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%b %Y", "%B %Y")
_FORMATS = {"day-first": ("%d %m %Y", "%d %m %y"), "month-first": ("%m %d %Y", "%m %d %y")}
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", re.IGNORECASE)
_SHORT_YEAR = re.compile(r"(?!.*[0-9]{4}).{3,32}[-/., ]([0-9]{2})[,\s]*")
_LONGEST = 32
_FIRST_YEAR, _LAST_YEAR, _CLEAR_YEARS = 1936, 2050, 10


def is_date(text: str) -> bool:
    day, clock = _split(text)
    return not math.isnan(_seconds(clock)) and any(not math.isnan(_days(day, order)) for order in ORDERS)


def read_dates(name: str, cells: Cells, order: str | None = None, first_year: int | None = None) -> Reading:
    """`order` is the one to assume if the user gave none and the dates show none. The style is "" if none is needed.

    Two-digit years fall in the 100 years from `first_year`, which by default is chosen from the column.
    """
    stamps, order = list(map(_split, cells.words)), cells.dates or order
    days, which_day = factorize([day for day, _ in stamps])
    clocks, which_clock = factorize([clock for _, clock in stamps])
    first_year = first_year or _first_year(days)
    by_day, by_month = (np.array([_days(day, way, first_year) for day in days]) for way in ORDERS)
    unread = [int(np.isnan(values).sum()) for values in (by_day, by_month)]
    if unread[0] != unread[1]:
        order = ORDERS[unread[1] < unread[0]]
    elif not order and (differ := np.flatnonzero((by_day != by_month) & ~np.isnan(by_day))).size:
        choices = " or ".join(option(f"dates={way!r}", f"--dates {way}") for way in ORDERS)
        raise ValueError(
            f"in column {quoted(name)}, {quoted(days[differ[0]])} could have the day or the month first: "
            f"say which with {choices}"
        )
    seconds = np.array(list(map(_seconds, clocks)))
    per_word = (by_month if order == ORDERS[1] else by_day)[which_day] + seconds[which_clock] / 86400
    for code in np.flatnonzero(np.isnan(per_word)).tolist():
        per_word[code] = math.nan if is_no_value(cells.words[code]) else math.inf
    values = cells.spread(per_word, np.where(np.isnan(cells.numbers), np.nan, np.inf))
    return with_strays(values, order or "")._replace(first_year=first_year)


def _first_year(days: list[str]) -> int:
    """The first of the 100 years in which two-digit years fall, chosen so that no run of years is split.

    It lies midway through a gap in the column's years: the gap at _FIRST_YEAR or, if that is narrow, the widest.
    """
    years = np.unique([(int(match[1]) - _FIRST_YEAR) % 100 for day in days if (match := _SHORT_YEAR.fullmatch(day))])
    if not len(years):
        return _FIRST_YEAR
    gaps = np.diff(years, prepend=years[-1] - 100)
    widest = 0 if gaps[0] > _CLEAR_YEARS else gaps.argmax()
    earliest, gap = _FIRST_YEAR + int(years[widest]), int(gaps[widest])
    latest = earliest + 100 - gap
    return earliest - gap // 2 - 100 * (latest > _LAST_YEAR)


def _split(text: str) -> tuple[str, str]:
    """Split into the day and the time of day. These default to 1970-01-01 and midnight."""
    start = _CLOCK_START.search(text)
    return (text[: start.start()] or "1970-01-01", text[start.end() :]) if start else (text, "0:00")


def _seconds(clock: str) -> float:
    """Seconds after midnight in UTC, or NaN if the text is not a time."""
    match = _CLOCK.fullmatch(clean(clock))
    if not match:
        return math.nan
    hour, minute, second, half, sign, hours, minutes = match.groups("0")
    of_24 = int(hour) if half == "0" else int(hour) % 12 + 12 * (half.upper() == "PM")
    offset = (int(hours) * 60 + int(minutes)) * (-1 if sign == "-" else 1)
    return (of_24 * 60 + int(minute) - offset) * 60 + float(second)


def _days(text: str, order: str, first_year: int = _FIRST_YEAR) -> float:
    """Days since 1970, or NaN if the text is not a date."""
    text = _WEEKDAY.sub("", clean(text)).removesuffix(",")
    if re.fullmatch(r"[0-9]{1,2}\.[0-9]{1,2}\.[0-9]{2,4}", text):  # nobody puts the month first between dots
        order = "day-first"
    elif len(text) > _LONGEST or not re.search("[0-9]{2}", text) or re.fullmatch(r"[0-9]+[., ][0-9]+", text):
        return math.nan
    fields = " ".join(re.split(r"[-/., ]+", text))
    for form in (*_PLAIN_FORMATS, *_FORMATS[order]):
        try:
            day = datetime.strptime(fields, form).date()
            if "%y" in form:
                day = day.replace(year=first_year + (day.year - first_year) % 100)
            return (day - _EPOCH).days
        except ValueError:
            pass
    return math.nan
