"""The CPU benchmark's records: one for each instruction set, holding every run. A figure is the median over them."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench import isa, peers
from bench.race import Row, timing_of
from bench.record import Record

RUNS = 3


def path(folder: Path, instructions: str) -> Path:
    return folder / f"cpu-{instructions}.json"


def load(folder: Path) -> dict[str, Record]:
    """Those that hold results, by the instruction set's title."""
    records = {title: Record(path(folder, name)) for name, title in isa.TITLES.items()}
    return {title: record for title, record in records.items() if record.rows}


def condensed(row: Row) -> Row:
    """A row as it is kept: each contestant's median and spread, the largest gap, and no empty entry."""
    times = row.get("times", {})
    timings = {name: timing_of(figures) for name, figures in times.items()}
    brief = {
        "times": {name: t.median for name, t in timings.items()},
        "spreads": [round(t.spread, 2) for t in timings.values()],
        "compile": {name: round(t.compile, 1) for name, t in timings.items() if name in ("jax", "torch compiled")},
        "gap": max((figures["gap"] for figures in times.values() if "gap" in figures), default=None),
        "unheld": [name for name, figures in times.items() if figures.get("unheld")],
        "density": [round(share, 2) for share in row.get("density", ())],
    }
    return {key: value for key, value in (row | brief).items() if value not in (None, [], {})}


@dataclass(frozen=True)
class Series:
    """The rows of one race, from each run that has it."""

    rows: list[Row]

    @property
    def last(self) -> Row:
        """For the facts that all runs share."""
        return self.rows[-1]

    def values(self, key: str) -> list[float]:
        return [row[key] for row in self.rows if key in row]

    def median(self, figure: Callable[[Row], float]) -> float:
        return statistics.median(map(figure, self.rows))

    @property
    def speedup(self) -> float:
        """0 if no peer ran."""
        return statistics.median(self.values("speedup") or [0])

    def seconds(self, library: str, unheld: bool = False) -> float | None:
        """The time of the library's best form, among those that were held to the instruction set or were not."""
        forms = (
            [t for name, t in row["times"].items()
             if peers.library(name) == library and (name in row.get("unheld", ())) == unheld]
            for row in self.rows
        )  # fmt: skip
        best = [min(times) for times in forms if times]
        return statistics.median(best) if best else None

    @property
    def raced(self) -> "Series":
        """The runs in which a peer took part."""
        return Series([row for row in self.rows if "best_peer" in row])


def series(record: Record, *parts: str) -> dict[tuple[str, str], Series]:
    """By part and workload."""
    found: dict[tuple[str, str], Series] = {}
    for row in record.rows:
        if row["part"] in parts:
            found.setdefault((row["part"], row["workload"]), Series([])).rows.append(row)
    return found


def side_by_side(records: dict[str, Record], *parts: str) -> list[dict[str, Series]]:
    """Each race of these parts, on each instruction set that has it."""
    each = {title: series(record, *parts) for title, record in records.items()}
    keys = sorted(dict.fromkeys(key for own in each.values() for key in own), key=lambda key: parts.index(key[0]))
    return [{title: own[key] for title, own in each.items() if key in own} for key in keys]
