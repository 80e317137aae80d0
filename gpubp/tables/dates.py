"""Dates and times, as days since 1970. A time with an offset becomes UTC; the local zone plays no part."""

import math
import re
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np

from gpubp.tables.numbers import Reading, with_strays
from gpubp.tables.table import Cells, clean, is_no_value, quoted

ORDERS = ("day-first", "month-first")

_EPOCH, _EPOCH_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_STAMP = re.compile(
    r"(?P<date>.*?)(?:(?:^|,? |T)(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])(?::(?P<second>[0-6][0-9](?:\.[0-9]+)?))?"
    r" ?(?P<half>[AP]M)? ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<hours>[0-9]{2}):?(?P<minutes>[0-9]{2})?)?)?",
    re.IGNORECASE,
)
_PLAIN_FORMATS = ("%Y %m %d", "%Y %m", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%b %Y", "%B %Y")
_FORMATS = {"day-first": ("%d %m %Y", "%d %m %y"), "month-first": ("%m %d %Y", "%m %d %y")}
_LONGEST = 48


def days(text: str, order: str) -> float:
    """NaN for text that is no date."""
    if len(text) > _LONGEST:
        return math.nan
    if _ISO.match(text):
        try:
            moment = datetime.fromisoformat(text)
            return (moment - (_EPOCH_UTC if moment.tzinfo else _EPOCH)).total_seconds() / 86400
        except ValueError:
            pass
    match = _STAMP.fullmatch(clean(text))
    if not match or not (match["date"] or match["hour"]):
        return math.nan
    hour, minute, second, hours, minutes = (
        float(match[part] or 0) for part in ("hour", "minute", "second", "hours", "minutes")
    )
    if match["half"]:
        hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
    offset = (hours * 60 + minutes) * (-1 if match["sign"] == "-" else 1)
    day = _day(match["date"], order) if match["date"] else 0
    return (day * 86400 + (hour * 60 + minute - offset) * 60 + second) / 86400


@lru_cache(maxsize=1 << 16)
def _day(text: str, order: str) -> float:
    if re.fullmatch(r"[0-9]{1,2}\.[0-9]{1,2}\.[0-9]{2,4}", text):  # nobody puts the month first between dots
        order = "day-first"
    elif not re.search("[0-9]{2}", text) or re.fullmatch(r"[0-9]+[., ][0-9]+", text):
        return math.nan
    fields = " ".join(re.split(r"[-/., ]+", text))
    for form in (*_PLAIN_FORMATS, *_FORMATS[order]):
        try:
            return (datetime.strptime(fields, form) - _EPOCH).days
        except ValueError:
            pass
    return math.nan


def is_date(text: str) -> bool:
    return any(not math.isnan(days(text, order)) for order in ORDERS)


def read_dates(name: str, cells: Cells, order: str | None = None) -> Reading:
    """`order` is the one to assume if the dates do not show theirs. The reading's style is "" if none is needed."""
    by_day = np.array([days(word, ORDERS[0]) for word in cells.words])
    by_month = by_day.copy()
    for code, word in enumerate(cells.words):
        if not _ISO.match(word):
            by_month[code] = days(word, ORDERS[1])
    unread = [int(np.isnan(values).sum()) for values in (by_day, by_month)]
    if unread[0] != unread[1]:
        order = ORDERS[unread[1] < unread[0]]
    elif not order and (differ := np.flatnonzero((by_day != by_month) & ~np.isnan(by_day))).size:
        raise ValueError(
            f"in column {quoted(name)}, {quoted(cells.words[differ[0]])} could have the day or the month first: "
            "say which with --dates day-first or --dates month-first"
        )
    per_word = by_month if order == ORDERS[1] else by_day
    for code in np.flatnonzero(np.isnan(per_word)).tolist():
        per_word[code] = math.nan if is_no_value(cells.words[code]) else math.inf
    return with_strays(cells.spread(per_word.tolist(), np.where(np.isnan(cells.numbers), np.nan, np.inf)), order or "")
