"""The CPU benchmark's records as blocks of Markdown, each figure beside its target."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from bench import cells, isa, peers, runs, workloads
from bench.blocks import Line, faults, rows_of, table
from bench.race import Row
from bench.record import Record
from bench.runs import Series
from gpubp.benchmark import machine
from gpubp.benchmark.timing import amount, duration

Records = dict[str, Record]  # by the instruction set's title
Race = dict[str, Series]  # the same

_LATENCY_LIMIT, _CONCURRENT_LIMIT, _SHORT_EPOCH_LIMIT, _SHAPES_TARGET = 10e-6, 1.3, 1.3, 2
_SCALING_LIMIT = 11  # 10, with room for the spread
_ORDER_BYTES = 8
_WORST_SHAPES = 4
_LIBRARIES = ("gpubp", "jax", "torch", "sklearn")


def _about(race: Race) -> Row:
    return next(iter(race.values())).last


def _met(records: Records, race: Race, reached: Callable[[Series], bool]) -> str:
    fewest = min(len(race[title].rows) if title in race else 0 for title in records)
    return cells.met({title: reached(own) for title, own in race.items()}, fewest)


def _figures(own: Series) -> Line:
    return cells.library_time(own, "gpubp"), cells.best_peer(own), cells.speedup(own)


def _across(records: Records, race: Race, figures: Callable[[Series], Line] = _figures) -> list[object]:
    return [cell for title in records for cell in (figures(race[title]) if title in race else ("", "", ""))]


def _columns(records: Records) -> list[str]:
    return [column for title in records for column in (f"{title}: gpubp", "Best peer", "Speed-up")]


def _comparison(records: Records, first: str, lines: Sequence[Line]) -> str:
    return table([first, *_columns(records), "Target", "Met"], lines)


def _race_line(records: Records, what: str, race: Race, limit: float = float("inf")) -> Line:
    target = _about(race)["target"]
    met = _met(
        records, race, lambda own: own.speedup >= target and own.median(lambda row: row["times"]["gpubp"]) < limit
    )
    return what, *_across(records, race), f"{target:g}x" + f", under {duration(limit)}" * (limit < float("inf")), met


def _races(records: Records, *parts: str) -> str:
    records = {title: record for title, record in records.items() if rows_of(record.rows, *parts)}
    lines = [_race_line(records, _about(race)["workload"], race) for race in runs.side_by_side(records, *parts)]
    return _comparison(records, "Workload", lines)


def _limit(record: Record, *parts: str) -> float:
    return max((float(row["ceiling"]) for row in rows_of(record.rows, *parts)), default=0.0)


def _libraries(records: Records) -> str:
    lines = [
        [
            own.last["workload"],
            title,
            *(cells.library_time(own, library) for library in _LIBRARIES),
            f"{own.median(lambda row: row['flop'] / row['times']['gpubp']) / _limit(record, *workloads.CPU):.0%}",
        ]
        for title, record in records.items()
        for own in runs.series(record, *workloads.CPU).values()
    ]
    return table(["Workload", "Vectors", *map(peers.TITLES.get, _LIBRARIES), "gpubp's share of the limit"], lines)


def _headline(records: Records) -> str:
    """The README's table."""
    lines = [
        [
            "{layers}, {activation}".format(**_about(race)),
            _about(race)["batch"],
            *_across(records, race),
        ]
        for race in runs.side_by_side(records, *workloads.CPU)
    ]
    return table(["Network", "Batch", *_columns(records)], lines)


def _workloads(records: Records) -> str:
    header = ["Workload", "Layers", "Batch", "Activation", "Optimizer", "Data", "Non-zeros by layer"]
    keys = ("workload", "layers", "batch", "activation", "optimizer", "data")
    lines = [
        [*(row[key] for key in keys), ", ".join(f"{share:.0%}" for share in row["density"])]
        for row in map(_about, runs.side_by_side(records, *workloads.CPU))
    ]
    return table(header, lines)


def _ranked_shapes(records: Records) -> dict[str, list[Row]]:
    """The shapes of all runs, the worst first."""
    raced = {title: Series(rows_of(record.rows, "shapes")).raced.rows for title, record in records.items()}
    return {title: sorted(rows, key=lambda row: row["speedup"]) for title, rows in raced.items() if rows}


def _worst_shapes(records: Records) -> str:
    header = ["Vectors", "Layers", "Batch", "Activation", "Cost", "Optimizer", "gpubp", "Best peer", "Speed-up"]
    keys = ("layers", "batch", "activation", "objective", "optimizer")
    lines = [
        [title, *(row[key] for key in keys), *_shape_figures(Series([row]))]
        for title, rows in _ranked_shapes(records).items()
        for row in rows[:_WORST_SHAPES]
    ]
    return table(header, lines)


def _shape_figures(shapes: Series) -> Line:
    """Of the first. A shape belongs to one run, so it has no range."""
    worst = Series(shapes.rows[:1])
    return *_figures(worst)[:2], f"{worst.speedup:.2f}x{faults(*shapes.rows)}"


def _shape_lines(records: Records) -> Iterator[Line]:
    if not (race := {title: Series(rows) for title, rows in _ranked_shapes(records).items()}):
        return
    seeds = min(len(set(race[title].values("seed"))) if title in race else 0 for title in records)

    def mean(own: Series) -> float:
        return statistics.geometric_mean(own.values("speedup"))

    def summary(own: Series) -> Line:
        drawn = f"{cells.plural(len(own.rows), 'shape')}, {cells.plural(len(set(own.values('seed'))), 'seed')}"
        return "", "", f"{mean(own):.2f}x ({drawn})"

    met = cells.met({title: mean(own) >= _SHAPES_TARGET for title, own in race.items()}, seeds)
    yield "`fit`, random shapes, geometric mean", *_across(records, race, summary), f"{_SHAPES_TARGET}x", met
    met = cells.met({title: own.rows[0]["speedup"] >= 1 for title, own in race.items()}, seeds)
    yield "`fit`, random shapes, the worst", *_across(records, race, _shape_figures), "1x", met


def _call_lines(records: Records) -> Iterator[Line]:
    yield from _shape_lines(records)
    for race in runs.side_by_side(records, "latency", "bulk", "online", "estimators"):
        row = _about(race)
        first, _, second = row["workload"].partition(", ")
        what = {
            "latency": f"`predict` on 1 row, {first}",
            "bulk": f"`{first}` on {row['rows']:,} rows, {second}",
            "online": f"`fit` per batch of {row['batch']}, {first}",
            "estimators": f"`MLPClassifier`, an epoch of {first} in {second}",
        }[row["part"]]
        limit = _LATENCY_LIMIT if (row["part"], first) == ("latency", "tiny") else float("inf")
        yield _race_line(records, what, race, limit)


def _short_epochs(records: Records) -> str:
    lines = [
        [
            title,
            *(duration(statistics.median(row["times"][name] for row in own.rows)) for name in own.last["times"]),
            cells.ranged(own.values("ratio")),
            f"at most {_SHORT_EPOCH_LIMIT}x",
            _holds(own, statistics.median(own.values("ratio")) <= _SHORT_EPOCH_LIMIT),
        ]
        for race in runs.side_by_side(records, "short-epochs")
        for title, own in race.items()
    ]
    header = ["Vectors", "A step in an epoch of 3", "In one of 3,000", "Ratio", "Target", "Met"]
    return table(header, lines) if lines else "Not timed."


def _holds(own: Series, reached: bool) -> str:
    return cells.met({"": reached}, len(own.rows))


def _sizes(own: Series) -> dict[str, float]:
    """Median bytes, by name."""
    names = dict.fromkeys(name for row in own.rows for name in row["bytes"])
    return {name: statistics.median(row["bytes"][name] for row in own.rows if name in row["bytes"]) for name in names}


def _startup_line(own: Series) -> Line:
    row, seconds = own.last, [row["times"]["gpubp"] for row in own.rows]
    what, kernels = f"New process to first step, {row['workload']}", max(own.values("new_kernels"), default=None)
    ours = cells.ranged(seconds, duration) + ("" if kernels is None else f", {kernels} kernels compiled")
    if row["workload"] == "new layer sizes":
        return what, ours, "", "none compiled", _holds(own, not kernels)
    return (
        what,
        ours,
        cells.best_peer(own),
        f"{row['limit']} s",
        _holds(own, statistics.median(seconds) <= row["limit"]),
    )


def _memory_line(own: Series) -> Line:
    row, sizes = own.last, {peers.library(name): size for name, size in _sizes(own).items()}
    size, ours = sizes.pop("gpubp"), cells.ranged([row["bytes"]["gpubp"] for row in own.rows], amount)
    what = f"Peak memory beyond the import and {amount(row['data_bytes'])} of data, {row['workload']}"
    theirs = ", ".join(f"{amount(size)} ({peers.TITLES[library]})" for library, size in sizes.items())
    return what, ours, theirs, "at most PyTorch's", _holds(own, size <= sizes["torch"]) if "torch" in sizes else ""


def _ratio_line(what: str, own: Series, target: str, limit: float) -> Line:
    ratios = own.values("ratio")
    return (
        f"{what}, {own.last['workload']}",
        cells.ranged(ratios),
        "",
        target,
        _holds(own, statistics.median(ratios) <= limit),
    )


def _resource_lines(record: Record) -> Iterator[Line]:
    yield from map(_startup_line, runs.series(record, "startup").values())
    yield from map(_memory_line, runs.series(record, "memory").values())
    for own in runs.series(record, "concurrent").values():
        what = "Time of two fits at once over two in turn"
        yield _ratio_line(what, own, f"at most {_CONCURRENT_LIMIT}x", _CONCURRENT_LIMIT)
    for own in runs.series(record, "scaling").values():
        (few, many), rows = _sizes(own).values(), own.last["rows"]
        yield _ratio_line(f"Time from {rows:,} rows to 10 times as many", own, "10x", _SCALING_LIMIT)
        order = 9 * rows * _ORDER_BYTES
        ours, target = f"{amount(few)} to {amount(many)}", f"at most {amount(order)} more"
        yield "Work memory for the same", ours, "", target, _holds(own, many - few <= order)


def _sparse(record: Record) -> str:
    header = ["Non-zeros of columns", "For each non-zero", "Work memory", "Rows if dense", "gpubp", "Peer", "Speed-up"]
    lines = [
        [
            own.last["workload"],
            duration(own.median(lambda row: row["times"]["gpubp"] / row["non_zeros"])),
            *map(amount, _sizes(own).values()),
            *_figures(own),
        ]
        for own in runs.series(record, "sparse").values()
    ]
    return table(header, lines)


def _compilation(record: Record) -> str:
    """gpubp's kernels are ready before a race. The start-up rows time their compilation."""

    def cell(own: Series, name: str) -> str:
        seconds = [row["compile"][name] for row in own.rows if name in row.get("compile", ())]
        return f"{statistics.median(seconds):.1f} s" if seconds else "not entered"

    named = runs.series(record, *workloads.CPU).values()
    lines = [[own.last["workload"], cell(own, "jax"), cell(own, "torch compiled")] for own in named]
    return table(["Workload", "JAX", "PyTorch, compiled"], lines)


def _circumstances(title: str, record: Record) -> str:
    def distinct(key: str) -> str:
        return ", ".join(sorted({str(row[key]) for row in record.rows if row.get(key) is not None}))

    limits = {"float32": _limit(record, *workloads.CPU), "float64": _limit(record, "float64")}
    unheld = sorted({name.partition(",")[0] for row in record.rows for name in row.get("unheld", ())})
    count = len({row["run"] for row in record.rows})
    facts = {
        "Machine": machine.summary(record.contents["machine"]),
        "Runs": f"{count}" + f", fewer than the {runs.RUNS} that a figure needs" * (count < runs.RUNS),
        "Not held to it": ", ".join(unheld),
        "Measured": distinct("date"),
        "Commit": distinct("commit"),
        "Arithmetic limit": ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {kind}" for kind, rate in limits.items() if rate),
        "Seeds of the shapes": distinct("seed"),
    }
    heading = f"- {title}" + ", by holding the libraries to it on a machine with AVX-512" * record.contents["held"]
    return "\n".join([heading, *(f"  - {label}: {fact}" for label, fact in facts.items() if fact)])


def _machines(records: Records) -> str:
    lines = [_circumstances(title, record) for title, record in records.items()]
    avx2, avx512 = isa.TITLES["avx2"], isa.TITLES["avx512"]
    lines += [f"- {title} was not timed." for title in (avx2, avx512) if title not in records]
    if avx512 in records and any(not own.contents["held"] for title, own in records.items() if title != avx512):
        lines.append(f"- {avx512} was not timed again on the machine without it: its figures are another machine's.")
    return "\n".join(lines)


def cpu_blocks(records: Records) -> dict[str, str]:
    """Parts that need only one instruction set come from the newest record of a machine's own."""
    native = max(records.values(), key=lambda own: (not own.contents["held"], max(row["date"] for row in own.rows)))
    return {
        "machine": _machines(records),
        "headline": _headline(records),
        "workloads": _workloads(records),
        "training": _races(records, *workloads.CPU),
        "libraries": _libraries(records),
        "epochs": _short_epochs(records),
        "compilation": _compilation(native),
        "float64": _races(records, "float64"),
        "calls": _comparison(records, "What", list(_call_lines(records))),
        "resources": table(["What", "gpubp", "Peers", "Target", "Met"], list(_resource_lines(native))),
        "shapes": _worst_shapes(records),
        "sparse": _sparse(native),
    }
