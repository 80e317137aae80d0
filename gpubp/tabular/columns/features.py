"""How one column becomes inputs. A feature is plain data, fitted on the training rows and stored in the model file."""

from __future__ import annotations

import math
import sys
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpubp.arguments import non_negative, whole
from gpubp.tabular.columns import categories
from gpubp.tabular.columns.dates import read_dates
from gpubp.tabular.columns.numbers import Reading, read_numbers, report_strays
from gpubp.tabular.columns.table import Cells, counted, listed, quoted
from gpubp_kernels.backend import HostArray

CLIP = 3.0  # scaled values approach this smoothly, as in RealMLP, so that an outlier cannot swamp a row
FAR = 1e6  # scaled values are cut here first, which keeps their squares finite
_LONG_TAIL = 6.0  # only a column that reaches beyond this gets a tail input; a short tail would be overfitted
GAIN = 2.0  # of the linear input. With less, weight decay favours the ramps, which level off at a column's ends
_RISE = 1 / 3  # the height of a ramp; with more, small tables are overfitted
_CYCLES = (1.0, 7.0, 365.2425)  # days


@dataclass(frozen=True)
class Quantity:
    """A column of numbers, or of dates as days since 1970. An empty cell becomes the median, `centre`.

    With s = (value - centre) / scale, the inputs are:
    - GAIN * clip(s, -limit, limit); or without a `limit`, s / sqrt(1 + (s / CLIP)^2)
    - a ramp between each two `knots` of s (a piecewise-linear encoding)
    - the sine and cosine of each of `cycles`
    - if `flag`, 1 for empty
    - for a `tail` (low, high, slope), what lies beyond CLIP: (clip(s, low, high) - clip(s, -CLIP, CLIP)) * slope
    """

    name: str
    kind: str  # "number" or "date"
    style: str  # the unit of numbers, or the order of dates
    decimal: str | None
    centre: float
    scale: float
    knots: tuple[float, ...]
    cycles: tuple[float, ...]
    flag: bool
    first_year: int | None  # two-digit years fall in the 100 years from this one
    tail: tuple[float, ...] = ()
    limit: float | None = None

    @staticmethod
    def fitted(name: str, kind: str, reading: Reading, values: HostArray, ramps: int) -> Quantity:
        """`values` are those of some training rows; at least two differ, or one is empty."""
        present = np.sort(values[~np.isnan(values)])
        # The quartiles of the halves, whose differences cannot overflow.
        low, first, middle, third, high = np.quantile(present / 2, [0, 0.25, 0.5, 0.75, 1]).tolist()
        centre, scale = 2 * middle, min(2 * (third - first) or high - low or 1.0, sys.float_info.max)
        quantiles = present[np.linspace(0, len(present) - 1, ramps + 1).astype(int)]
        knots = np.unique(_scaled(quantiles, centre, scale).round(6))
        cycles = [
            cycle
            for cycle in (_CYCLES if kind == "date" else ())
            if present[-1] - present[0] >= 0.9 * cycle and len(np.unique((present % cycle).round(3))) > 2
        ]
        kept = tuple(knots.tolist()) if len(knots) > 2 else ()
        flag = len(present) < len(values)
        return Quantity(
            name, kind, reading.style, reading.decimal, centre, scale, kept, tuple(cycles), flag, reading.first_year
        )

    def spanning(self, values: HostArray, straight: bool) -> Quantity:
        """Set `limit` and `tail` so that the inputs resolve the training range, extended by its width on each side.

        Regression needs a `straight` (linear) input: a target proportional to the column cannot be learned from one
        that saturates.
        """
        s = _scaled(values[~np.isnan(values)], self.centre, self.scale)
        least, most = float(s.min()), float(s.max())
        low, high = 2 * least - most, 2 * most - least
        if max(-least, most) <= _LONG_TAIL:
            return replace(self, limit=max(-low, high) if straight else None)
        return replace(self, limit=CLIP if straight else None, tail=(low, high, 1 / math.sqrt(np.mean(s * s))))

    @property
    def width(self) -> int:
        return max(1, len(self.knots)) + 2 * len(self.cycles) + self.flag + bool(self.tail)

    def read(self, cells: Cells) -> HostArray:
        if self.kind == "date":
            reading = read_dates(self.name, cells, self.style, self.first_year)
        else:
            reading = read_numbers(self.name, cells, self.style, self.decimal)
        if len(reading.strays):
            unit = f" in {quoted(self.style)}" if self.style and self.kind == "number" else ""
            report_strays(f"column {quoted(self.name)} should hold {self.kind}s{unit}", cells, reading, tolerated=1)
        return reading.values

    @np.errstate(over="ignore")
    def cells(self, values: HostArray) -> HostArray:
        """The scaled values. A float32 and a float64 number agree, if float32 resolves 1/1000 of the column's scale."""
        if self.kind == "number" and max(abs(self.centre) * 2**-14, 1e-30) < self.scale < 1e30:
            values = values.astype(np.float32).astype(np.float64)
        return np.where(np.isnan(values), np.nan, _scaled(values, self.centre, self.scale)).astype(np.float32)

    def expand(self, values: HostArray, out: HostArray) -> None:
        """Fill `out`, which is (width, rows)."""
        empty = np.isnan(values)
        values = np.where(empty, self.centre, values)
        s = _scaled(values, self.centre, self.scale).astype(np.float32)
        out[0] = s / np.sqrt(1 + s * s / CLIP**2) if self.limit is None else GAIN * s.clip(-self.limit, self.limit)
        if self.knots:
            ramps, (low, high, zero, slope) = out[1 : len(self.knots)], self.ramps[:, :, None]
            np.minimum(np.maximum(s, low, out=ramps), high, out=ramps)
            ramps -= zero
            ramps *= slope
        for index, cycle in enumerate(self.cycles):
            angle, row = (values % cycle * (2 * np.pi / cycle)).astype(np.float32), max(1, len(self.knots)) + 2 * index
            out[row], out[row + 1] = np.sin(angle), np.cos(angle)
        if self.flag:
            out[-1 - bool(self.tail)] = empty
        if self.tail:
            low, high, slope = self.tail
            out[-1] = (s.clip(low, high) - s.clip(-CLIP, CLIP)) * slope

    @cached_property
    def ramps(self) -> HostArray:
        """Rows (low, high, zero, slope): a ramp is (clip(s, low, high) - zero) * slope, and is 0 at the median."""
        low, high = np.array(self.knots[:-1]), np.array(self.knots[1:])
        return np.stack([low, high, np.clip(0, low, high), _RISE / (high - low)]).astype(np.float32)


@np.errstate(over="ignore")
def _scaled(values: HostArray, centre: float, scale: float) -> HostArray:
    return np.clip((values - centre) / scale, -FAR, FAR)


@dataclass(frozen=True)
class Category:
    """One input for each level. A rare or new category has them all 0."""

    name: str
    kind: str  # "category"
    levels: tuple[str, ...]
    complete: bool  # every category of the training rows has its level

    @property
    def width(self) -> int:
        return len(self.levels)

    def read(self, cells: Cells) -> HostArray:
        places = categories.indices(cells, self.levels)
        if self.complete and len(rows := np.flatnonzero(places == categories.UNKNOWN)):
            new = [level for level in categories.value_counts(cells.take(rows)) if level != categories.MISSING]
            if new:
                warnings.warn(
                    f"column {quoted(self.name)} has {counted(len(new), 'new value')}: {listed(new, 3)}",
                    stacklevel=2,
                )
        return places

    def cells(self, places: HostArray) -> HostArray:
        return places

    def expand(self, places: HostArray, out: HostArray) -> None:
        out[:] = 0
        rows = np.flatnonzero(places != categories.UNKNOWN)
        out[places[rows], rows] = 1


Feature = Quantity | Category


def restore(description: dict[str, Any]) -> Feature:
    """Raises ValueError, TypeError or LookupError for what `dataclasses.asdict` could not have given."""
    name, kind = str(description["name"]), description["kind"]
    if kind == "category":
        return Category(name, kind, tuple(map(str, description["levels"])), bool(description["complete"]))
    centre, scale = float(description["centre"]), float(description["scale"])
    knots, cycles = (tuple(map(float, description[key])) for key in ("knots", "cycles"))
    tail = tuple(map(float, description.get("tail", ())))
    limit = None if description.get("limit") is None else non_negative("a limit", description["limit"])
    valid = all(map(math.isfinite, (centre, scale, *knots, *cycles, *tail))) and len(tail) in (0, 3)
    if kind not in ("number", "date") or not valid or min((scale, *cycles, *np.diff(knots))) <= 0:
        raise ValueError(f"its record of column {quoted(name)} is impossible")
    style, decimal = str(description["style"]), description["decimal"]
    first_year = None if description["first_year"] is None else whole("first_year", description["first_year"])
    return Quantity(
        name, kind, style, decimal, centre, scale, knots, cycles, bool(description["flag"]), first_year, tail, limit
    )
