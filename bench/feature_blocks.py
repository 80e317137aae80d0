"""The records of the benchmarks of single features, as blocks of Markdown."""

import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

from bench import cells, runs
from bench.blocks import Line, table
from bench.race import Row
from bench.record import Record
from gpubp.benchmark import machine
from gpubp.benchmark.timing import amount, duration

Blocks = dict[str, str]


def _having(key: str, record: Record) -> list[Row]:
    return [row for row in record.rows if key in row]


def _measured_on(record: Record) -> str:
    return f"Measured on {machine.summary(record.contents['machine'])}."


def _host(record: Record) -> Blocks:
    lines = [
        [row["name"], f"each {row['of'][:-1]}", duration(row["idle"]) if row["idle"] else "0", f"{row['share']:.0%}"]
        for row in record.rows
    ]
    return {"host": table(["Data and settings", "In", "Idle, median", "Share of the time"], lines)}


def _dropout(record: Record) -> Blocks:
    lines = [
        [row["name"], *(duration(step["median"]) for step in row["step"].values()), f"{row['added']:+.0%}"]
        for row in _having("added", record)
    ]
    return {"dropout": table(["Setting and workload", "A step without", "With", "Change"], lines)}


def _fit_lines(folder: Path) -> Iterator[Line]:
    races = [(title, own) for race in runs.side_by_side(runs.load(folder), "estimators") for title, own in race.items()]
    races += [("", runs.Series([runs.condensed(row)])) for row in _having("scores", Record(folder / "estimators.json"))]
    for title, own in races:
        names = ("gpubp", "sklearn")
        scores = (statistics.mean(score for row in own.rows for score in row["scores"][name]) for name in names)
        times = (cells.library_time(own, name) for name in names)
        what = ", ".join(filter(None, (own.last["workload"], title)))
        yield what, own.last["epochs"], *times, cells.speedup(own), *(f"{score:.3f}" for score in scores)


def _tables(record: Record) -> Blocks:
    header = ["Table", "Rows", "Score", "gpubp (worst seed)", "MLP", "Boosting", "gpubp's time", "MLP's", "Boosting's"]
    lines = []
    for row in _having("scores", record):
        ours, *theirs = row["scores"].values()
        scores = [f"{statistics.mean(ours):.3f} ({min(ours):.3f})", *(f"{statistics.mean(s):.3f}" for s in theirs)]
        lines.append([row["name"], f"{row['rows']:,}", row["metric"], *scores, *map(duration, row["seconds"].values())])
    reading = [
        f"A CSV of {row['rows']:,} rows and {row['columns']} columns ({amount(row['bytes'])}) is read and "
        f"preprocessed in {cells.ranged(row['reading'], duration)}."
        for row in _having("reading", record)
    ]
    return {"tables": f"{table(header, lines)}\n\n{_measured_on(record)}", "reading": "\n".join(reading)}


def _large_data(record: Record) -> Blocks:
    maps = [
        [row["name"], *(duration(row["epoch"][kind]["median"]) for kind in ("map", "memory")), f"{row['added']:+z.0%}"]
        for row in _having("added", record)
    ]
    capped = [
        [row["name"], amount(row["bytes"]), amount(row["cap"]), duration(row["seconds"])]
        for row in _having("cap", record)
    ]
    return {
        "maps": f"{table(['Data and workload', 'An epoch', 'In memory', 'Change'], maps)}\n\n{_measured_on(record)}",
        "capped": table(["Data", "Size", "The process's limit", "An epoch, and scoring"], capped),
    }


def _ranks(record: Record) -> Blocks:
    def one(row: Row) -> str:
        gains = {name: f"{gain:.2f}x as fast" for name, gain in row["gains"].items()}
        lines = [[name, duration(step["median"]), gains.get(name, "")] for name, step in row["step"].items()]
        return table([row["name"], "A step", "gpubp on all ranks is"], lines)

    return {"ranks": "\n\n".join([*map(one, record.rows), _measured_on(record)])}


_BY_FILE: dict[str, Callable[[Record], Blocks]] = {
    "host.json": _host,
    "estimators.json": _dropout,
    "tables.json": _tables,
    "large-data.json": _large_data,
    "ranks.json": _ranks,
}


def feature_blocks(folder: Path) -> Blocks:
    header = ["Data", "Epochs", "gpubp, an epoch", "scikit-learn", "Speed-up", "Score", "scikit-learn's"]
    blocks = {"estimators": table(header, list(_fit_lines(folder)))}
    for name, make in _BY_FILE.items():
        if (record := Record(folder / name)).rows:
            blocks |= make(record)
    return blocks
