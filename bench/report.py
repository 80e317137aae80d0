"""Turn bench/results/cpu.json into the tables and the chart of docs/performance.md."""

import argparse
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench import ROOT, peers, workloads
from bench.chart import draw
from bench.race import Row, timing_of
from bench.record import RESULTS, Record
from gpubp.benchmark import machine
from gpubp.benchmark.timing import amount, duration

Line = Sequence[object]
_LIBRARIES = {"jax": "JAX", "torch": "PyTorch", "sklearn": "scikit-learn", "onnxruntime": "ONNX Runtime"}
_BLOCK = re.compile(r"<!-- bench: (\w+) -->\n(?:.*?\n)??<!-- /bench -->", re.DOTALL)
_LATENCY_LIMIT, _CONCURRENT_LIMIT, _SHAPES_TARGET = 10e-6, 1.3, 2
_SCALING_LIMIT = 11  # 10, with room for the spread
_ORDER_BYTES = 8


def _table(header: Line, lines: Sequence[Line]) -> str:
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in (header, ["---"] * len(header), *lines))


def _time(row: Row, library: str = "gpubp") -> str:
    """A library's best time."""
    timings = [timing_of(figures) for name, figures in row["times"].items() if peers.library(name) == library]
    return str(min(timings, default=""))


def _peer(row: Row) -> str:
    library = peers.library(row["best_peer"]) if row["best_peer"] else None
    return f"{_time(row, library)} ({_LIBRARIES[library]})" if library else ""


def _speedup(row: Row) -> str:
    doubt = "".join(f"; {name} disagrees" for name in row.get("disagree", ()))
    doubt += "".join(f"; {name} failed" for name in row.get("failures", ()))
    return f"{row['speedup']:.2f}x{doubt}" if row["speedup"] else ""


def _met(met: bool) -> str:
    return "yes" if met else "**no**"


def _reached(row: Row) -> bool:
    return bool(row["speedup"] and row["speedup"] >= row["target"])


def _of(rows: list[Row], *parts: str) -> list[Row]:
    return [row for row in rows if row["part"] in parts]


def _workloads(rows: list[Row]) -> str:
    header = ["Workload", "Layers", "Batch", "Activation", "Optimizer", "Data", "Non-zeros by layer"]
    keys = ("workload", "layers", "batch", "activation", "optimizer", "data")
    lines = [
        [*(row[key] for key in keys), ", ".join(f"{share:.0%}" for share in row["density"])]
        for row in _of(rows, *workloads.CPU)
    ]
    return _table(header, lines)


def _limit(rows: list[Row]) -> float:
    return max(float(row["ceiling"]) for row in rows)


def _races(rows: list[Row]) -> str:
    libraries = ["jax", "torch", "sklearn"]
    header = ["Workload", "gpubp", *map(_LIBRARIES.get, libraries), "Share of the limit", "Speed-up", "Target", "Met"]
    lines = [
        [
            row["workload"],
            *(_time(row, library) for library in ("gpubp", *libraries)),
            f"{row['flop'] / row['times']['gpubp']['median'] / _limit(rows):.0%}",
            _speedup(row),
            f"{row['target']:g}x",
            _met(_reached(row)),
        ]
        for row in rows
    ]
    return _table(header, lines)


def _shapes(rows: list[Row]) -> str:
    header = ["Layers", "Batch", "Activation", "Cost", "Optimizer", "gpubp", "Best peer", "Speed-up"]
    keys = ("layers", "batch", "activation", "objective", "optimizer")
    ranked = sorted(_of(rows, "shapes"), key=lambda row: row["speedup"] or 0)
    return _table(header, [[*(row[key] for key in keys), _time(row), _peer(row), _speedup(row)] for row in ranked])


def _speed_lines(rows: list[Row]) -> Iterator[Line]:
    if speedups := [row["speedup"] for row in _of(rows, "shapes") if row["speedup"]]:
        mean, what = statistics.geometric_mean(speedups), f"`fit`, {len(speedups)} random shapes"
        yield f"{what}, geometric mean", "", "", f"{mean:.2f}x", f"{_SHAPES_TARGET}x", _met(mean >= _SHAPES_TARGET)
        row = min(_of(rows, "shapes"), key=lambda row: row["speedup"] or 0)
        yield f"{what}, the worst", _time(row), _peer(row), _speedup(row), "1x", _met(_reached(row))
    for row in _of(rows, "latency", "bulk", "online"):
        name, target, met = row["workload"], f"{row['target']:g}x", _reached(row)
        if row["part"] == "bulk":
            what = "`{0}` on {2:,} rows, {1}".format(*name.split(", "), row["rows"])
        else:
            what = f"`predict` on 1 row, {name}" if row["part"] == "latency" else f"`fit` per batch of 32, {name}"
        if (row["part"], name) == ("latency", "tiny"):
            target += f", under {duration(_LATENCY_LIMIT)}"
            met &= row["times"]["gpubp"]["median"] < _LATENCY_LIMIT
        yield what, _time(row), _peer(row), _speedup(row), target, _met(met)


def _resource_lines(rows: list[Row]) -> Iterator[Line]:
    for row in _of(rows, "startup"):
        seconds, new_sizes = row["times"]["gpubp"]["median"], row["workload"] == "new layer sizes"
        ours = duration(seconds) + (f", {row['new_kernels']} kernels compiled" if "new_kernels" in row else "")
        target = "none compiled" if new_sizes else f"{row['limit']} s"
        met = not row["new_kernels"] if new_sizes else seconds <= row["limit"]
        yield f"New process to first step, {row['workload']}", ours, _peer(row), target, _met(met)
    for row in _of(rows, "memory"):
        sizes, what = row["bytes"], f"Peak memory beyond the import and {amount(row['data_bytes'])} of data"
        others = [f"{amount(n)} ({_LIBRARIES[peers.library(name)]})" for name, n in sizes.items() if name != "gpubp"]
        met = _met(sizes["gpubp"] < sizes["torch eager"]) if "torch eager" in sizes else ""
        yield f"{what}, {row['workload']}", amount(sizes["gpubp"]), ", ".join(others), "below PyTorch", met
    for row in _of(rows, "concurrent"):
        what, met = f"Two fits at once over two in turn, {row['workload']}", row["ratio"] <= _CONCURRENT_LIMIT
        yield what, f"{row['ratio']:.2f}x the time", "", f"at most {_CONCURRENT_LIMIT}x", _met(met)
    for row in _of(rows, "scaling"):
        few, many = row["bytes"].values()
        what, order = (
            f"From {row['rows']:,} rows to 10 times as many, {row['workload']}",
            9 * row["rows"] * _ORDER_BYTES,
        )
        yield what, f"{row['ratio']:.1f}x the time", "", "10x", _met(row["ratio"] <= _SCALING_LIMIT)
        ours, target = f"{amount(few)} to {amount(many)}", f"at most {amount(order)} more"
        yield "Work memory for the same", ours, "", target, _met(many - few <= order)


def _sparse(rows: list[Row]) -> str:
    header = ["Non-zeros of columns", "gpubp", "For each non-zero", "Work memory", "Rows if dense", "Peer", "Speed-up"]
    lines = [
        [
            row["workload"],
            _time(row),
            duration(row["times"]["gpubp"]["median"] / row["non_zeros"]),
            *map(amount, row["bytes"].values()),
            _peer(row),
            _speedup(row),
        ]
        for row in _of(rows, "sparse")
    ]
    return _table(header, lines)


def _compilation(rows: list[Row]) -> str:
    """gpubp's kernels are ready before a race, from the head start. The start-up rows time their compilation."""
    names = ("jax", "torch compiled")
    lines = [
        [row["workload"], *(f"{row['times'][name]['compile']:.1f} s" if name in row["times"] else "" for name in names)]
        for row in _of(rows, *workloads.CPU)
    ]
    return _table(["Workload", "JAX", "PyTorch, compiled"], lines)


def gpu_table(results: Record) -> str:
    """The record of `bench.cuda`."""
    ceilings, names = results.contents.get("ceilings", {}), ("gpubp", *peers.ON_GPU, "gpubp array", "gpubp cpu")
    rates = [f"{name} {rate / 1e12:.3g} {'TB' if name == 'copy' else 'TFLOP'}/s" for name, rate in ceilings.items()]

    def line(row: Row) -> Line:
        times, ceiling = (
            {name: timing_of(figures) for name, figures in row["times"].items()},
            ceilings.get(row["precision"]),
        )
        share = f"{row['flop'] / times['gpubp'].median / ceiling:.0%}" if ceiling and "gpubp" in times else ""
        memory = " against ".join(map(amount, row.get("bytes", {}).values()))
        outcome = _speedup(row), f"{row['target']:g}x", _met(_reached(row) and not row["unfinished"])
        return row["workload"], row["precision"], *(times.get(name, "") for name in names), share, memory, *outcome

    header = ["Workload", "Precision", *names, "Share of the matmul rate", "Memory against PyTorch", "Speed-up"]
    table = _table([*header, "Target", "Met"], [*map(line, results.rows)])
    return f"{results.contents['card']}, commit {results.contents['commit']}: {', '.join(rates)}\n\n{table}"


def blocks(results: Record) -> dict[str, str]:
    rows = results.rows

    def distinct(key: str) -> str:
        return ", ".join(sorted({str(row[key]) for row in rows if row.get(key) is not None}))

    races = {"float32": _of(rows, *workloads.CPU), "float64": _of(rows, "float64")}
    limits = ", ".join(f"{_limit(own) / 1e9:.0f} GFLOP/s in {precision}" for precision, own in races.items() if own)
    facts = {"Measured": distinct("date"), "Commit": distinct("commit"), "Arithmetic limit": limits}
    facts = {"Machine": machine.summary(results.contents["machine"]), **facts, "Seed of the shapes": distinct("seed")}
    return {
        "machine": "\n".join(f"- {label}: {fact}" for label, fact in facts.items() if fact),
        "workloads": _workloads(rows),
        "training": _races(races["float32"]),
        "compilation": _compilation(rows),
        "float64": _races(races["float64"]),
        "calls": _table(["What", "gpubp", "Best peer", "Speed-up", "Target", "Met"], list(_speed_lines(rows))),
        "resources": _table(["What", "gpubp", "Peers", "Target", "Met"], list(_resource_lines(rows))),
        "shapes": _shapes(rows),
        "sparse": _sparse(rows),
    }


def fill(page: str, contents: dict[str, str]) -> str:
    """Replace what lies between each `<!-- bench: NAME -->` and the next `<!-- /bench -->`."""
    if unknown := set(_BLOCK.findall(page)) - set(contents):
        raise ValueError(f"there is no block {min(unknown)!r}; choose from {', '.join(contents)}")
    return _BLOCK.sub(lambda found: f"<!-- bench: {found[1]} -->\n\n{contents[found[1]]}\n\n<!-- /bench -->", page)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=[ROOT / "docs" / "performance.md"], help="to fill in")
    parser.add_argument("--results", type=Path, default=RESULTS / "cpu.json")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "performance.png")
    parser.add_argument("--print", action="store_true", help="print every block, and write nothing")
    options = parser.parse_args(arguments)
    results = Record(options.results)
    if not results.rows:
        parser.error(f"{options.results} holds no results; run python -m bench.cpu")
    contents, on_gpu = blocks(results), Record(options.results.with_name("cuda.json"))
    contents |= {"cuda": gpu_table(on_gpu)} if on_gpu.rows else {}
    if options.print:
        print(fill("\n\n".join(f"<!-- bench: {name} -->\n<!-- /bench -->" for name in contents), contents))
        return 0
    for page in options.pages:
        page.write_text(fill(page.read_text(encoding="utf-8"), contents), encoding="utf-8")
    if raced := [row for row in _of(results.rows, *workloads.CPU) if row["best_peer"]]:
        draw(raced, _LIBRARIES, results.contents["machine"], options.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())
