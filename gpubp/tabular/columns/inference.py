"""What each column is: a number, a date, a category, or something to leave out. Only training rows decide."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpubp.tabular.columns import categories
from gpubp.tabular.columns.dates import is_date, read_dates
from gpubp.tabular.columns.features import Category, Feature, Quantity
from gpubp.tabular.columns.numbers import Reading, describe_strays, read_numbers, spelled, usual_unit
from gpubp.tabular.columns.table import (
    EXACT_BELOW,
    Cells,
    counted,
    is_no_value,
    listed,
    name_words,
    number_text,
    quoted,
)
from gpubp_kernels.backend import HostArray

MAX_LEVELS = 1000
_FEW_LEVELS = 32  # with more than this, a level needs _COMMON rows
_COMMON = 5
_FEW_QUANTITIES, _FEW_UNITS, _FEW_LABELS = 20, 5, 12
_DURATION = re.compile(r"[0-9]+(:[0-5][0-9]){1,2}([.,][0-9]+)?")
_LABEL = re.compile(r"\s*[0-9]+[^\W\d_]+\s*")
_SAMPLE_ROWS = 20_000
_TOO_MANY_RANKS = 1000  # in a shorter table, the numbers 1 to n in any order may be a ranking
_ID_WORDS = {"id", "uid", "uuid", "guid", "key", "idx", "rownames", "rowid"}
_SERIAL_WORDS = {"no", "nr", "num", "number", "index", "unnamed", "row", "serial"}
_CODE_WORDS = {"zip", "zipcode", "postcode", "code"}
_MEASURE_WORDS = {"year", "age", "time", "day", "days", "week", "month", "hour", "step", "t", "x", "n", "size"}


class Column(NamedTuple):
    """What was done with a column."""

    name: str
    use: str  # "number", "date", "category" or "left out"
    detail: str
    feature: Feature | None = None
    values: HostArray | None = None  # what `feature.read` gives for all rows
    warning: str | None = None


def infer(name: str, cells: Cells, rows: HostArray, forced: str | None, ramps: int, straight: bool) -> Column:
    """`rows` are the training rows, in order. `forced` is a use that the user asked for.

    `ramps` and `straight` shape a number's inputs; see `Quantity`.
    """
    if forced == "left out":
        return Column(name, "left out", "as asked")
    sample = cells.take(_sample(rows))
    kind = forced or cells.declared or _kind(sample)
    if kind == "category":
        return _category(name, cells, rows, sample, bool(forced or cells.declared))
    reading = read_dates(name, cells) if kind == "date" else read_numbers(name, cells)
    values = reading.values[rows]
    if (empty := np.isnan(values)).all():
        return Column(name, "left out", "no numbers" if len(reading.strays) else "empty")
    named_as_code = not cells.declared and bool(set(name_words(name)[-1:]) & (_ID_WORDS | _CODE_WORDS))
    if not forced and np.nanmax(np.abs(values)) >= EXACT_BELOW and (named_as_code or not _varies(values)):
        return _category(name, cells, rows, sample, False)  # float64 would merge these long integers
    if not _varies(values) and not empty.any():
        return Column(name, "left out", "constant")
    some = _sample(values)
    some = some if _varies(some) and np.isnan(some).any() == empty.any() else values
    if kind == "number" and not forced and not reading.style and not (some % 1 > 0).any():
        if _is_identifier(name, values[~empty]):
            return Column(name, "left out", "identifier")
        if named_as_code and len(np.unique(some)) > 2:
            return _category(name, cells, rows, sample, True)
    return _quantity(
        Quantity.fitted(name, kind, reading, some, ramps).spanning(values, straight), cells, reading, values
    )


def _sample(values: HostArray) -> HostArray:
    """All values, or a random sample of `_SAMPLE_ROWS` of them, in their original order."""
    if len(values) <= _SAMPLE_ROWS:
        return values
    return values[np.sort(np.random.default_rng(0).choice(len(values), _SAMPLE_ROWS, replace=False))]


def _varies(values: HostArray) -> bool:
    return bool(np.fmin.reduce(values) < np.fmax.reduce(values))


def are_labels(counts: Mapping[str, int], plain: int) -> bool:
    """Whether a few words such as `4G` or `2nd` recur in most cells. `plain` counts the numeric cells.

    An amount has a space before its unit, a fraction, a sign such as `$` or `%`, or many values.
    """
    if not 0 < len(counts) <= _FEW_LABELS or sum(counts.values()) < max(plain, 3 * len(counts)):
        return False
    return all(_LABEL.fullmatch(word) or not spelled(word) for word in counts) and any(map(spelled, counts))


def _kind(sample: Cells) -> str:
    plain = sample.numbers[~np.isnan(sample.numbers)]
    counts = sample.word_counts()
    filled = len(plain) + sum(counts.values())
    if not counts:
        return "number" if filled else "category"
    if are_labels(counts, len(plain)):
        return "category"
    numbers = {word: number for word in counts if (number := spelled(word))}
    unit = usual_unit(sample, ((number, counts[word]) for word, number in numbers.items()))
    strays = {word: n for word, n in counts.items() if word not in numbers or numbers[word].unit not in ("", unit)}
    unread, distinct = sum(strays.values()), len(np.unique(plain)) + len(counts) - len(strays)
    if 2 * unread <= filled and (unread <= max(1, filled / 20) or (len(strays) <= 5 and distinct > 20)):
        return "number"
    probes = list(counts)[:: len(counts) // 100 + 1]
    dated = sum(counts[word] for word in probes if is_date(word)) / sum(counts[word] for word in probes)
    return "date" if dated * (filled - len(plain)) >= min(0.9 * filled, max(filled - 1, 0.6 * filled)) else "category"


def _is_identifier(name: str, values: HostArray) -> bool:
    """Whole numbers that count the rows, or that are named as identifiers and seldom repeat."""
    words, first = name_words(name), values[:_SAMPLE_ROWS]
    if len(values) < 10 or set(words) & _MEASURE_WORDS or np.abs(values).max() > 2.0**64:
        return False
    steps, distinct = np.diff(first), len(np.unique(first))
    counts_up = np.mean((steps >= 1) & (steps <= 3)) >= 0.95 and np.median(steps) == 1
    if counts_up and distinct >= min(len(first), 32):  # a short cycle, such as the days of the month, is no identifier
        return True
    if words and words[-1] in _ID_WORDS:
        return 2 * distinct > len(first)
    shuffled_count = len(values) >= _TOO_MANY_RANKS and np.ptp(values) < 2 * len(values)
    return distinct == len(first) and bool(shuffled_count or set(words) & _SERIAL_WORDS)


def _quantity(feature: Quantity, cells: Cells, reading: Reading, values: HostArray) -> Column:
    if feature.kind == "date":
        first, last = (np.datetime64(int(np.floor(day)), "D") for day in (np.nanmin(values), np.nanmax(values)))
        parts, median = [f"{first} to {last}"], "the median"
        if cycles := [{1: "day", 7: "week"}.get(int(cycle), "year") for cycle in feature.cycles]:
            parts.append(f"with the time of {', '.join(cycles)}")
    else:
        unit = f" in {quoted(feature.style)}" if feature.style else ""
        parts = [f"{_short(np.nanmin(values))} to {_short(np.nanmax(values))}{unit}"]
        median = f"the median, {_short(feature.centre)}"
    if empty := int(np.isnan(reading.values).sum()):
        parts.append(f"{counted(empty, 'empty cell')} set to {median}")
    warning = None
    if len(reading.strays):
        parts.append(f"read as empty: {describe_strays(cells, reading.strays)}")
        warning = f"in column {quoted(feature.name)}, {parts[-1]}"
    return Column(feature.name, feature.kind, "; ".join(parts), feature, reading.values, warning)


def _short(value: float) -> str:
    return number_text(float(f"{value:.6g}"))


def _unreadable(levels: list[str]) -> str | None:
    """Why text that has many values, and that looks like quantities, was not read as such."""
    if len(levels) < _FEW_QUANTITIES:
        return None
    probes = levels[:: len(levels) // 1000 + 1]
    durations = [level for level in probes if _DURATION.fullmatch(level)]
    if len(durations) >= 0.9 * len(probes):
        return f"durations, such as {quoted(durations[-1])}"
    numbers = {level: number for level in probes if (number := spelled(level))}
    examples = {number.unit: level for level, number in numbers.items()}
    if len(numbers) >= 0.9 * len(probes) and 1 < len(examples) <= _FEW_UNITS:
        return f"mixed units, such as {listed(list(examples.values()))}"
    return None


def _category(name: str, cells: Cells, rows: HostArray, sample: Cells, forced: bool) -> Column:
    seen = {level: count for level, count in categories.value_counts(sample).items() if level != categories.MISSING}
    filled, once, warning = sum(seen.values()), sum(count == 1 for count in seen.values()), None
    if not forced and filled > np.isfinite(sample.numbers).sum() > filled / 2:
        strays = np.flatnonzero(cells.spread([not is_no_value(word) for word in cells.words], False))
        warning = (
            f"column {quoted(name)} is mostly numbers, but is read as text because of {describe_strays(cells, strays)}"
        )
    if cause := None if forced else _unreadable(list(seen)):
        warning = f"column {quoted(name)} is not read as numbers, since it has {cause}; convert it to one unit"
    if not forced and len(seen) >= 5:
        if sum(len(level.split()) for level in seen) >= 4 * len(seen) and 3 * once >= len(seen):
            return Column(name, "left out", "free text", warning=warning)
        if 2 * len(seen) > filled and (filled >= 30 or once == filled):
            return Column(name, "left out", cause or "identifier", warning=warning)
    counts = categories.value_counts(sample if len(sample) == len(rows) else cells.take(rows))
    if len(counts) < 2:
        return Column(name, "left out", "empty" if categories.MISSING in counts else "constant")
    common = [level for level, count in counts.items() if count >= (_COMMON if len(counts) > _FEW_LEVELS else 1)]
    kept = set(sorted(common, key=lambda level: -counts[level])[:MAX_LEVELS])
    if not kept - {categories.MISSING}:
        return Column(name, "left out", cause or f"no value is in {_COMMON} rows", warning=warning)
    levels = tuple(level for level in counts if level in kept)
    named = [level for level in levels if level != categories.MISSING]
    parts = [listed(named, 4)]
    if len(named) < len(levels):
        parts.append(f"{counted(counts[categories.MISSING], 'empty training cell')} as one more")
    if len(levels) < len(counts):
        parts.append(f"{counted(len(counts) - len(levels), 'rare value')} as one more")
    feature = Category(name, "category", levels, len(levels) == len(counts))
    return Column(name, "category", "; ".join(parts), feature, categories.indices(cells, levels), warning)
