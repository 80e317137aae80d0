"""Blocks of Markdown: what they share, and the GPU's races."""

from collections.abc import Sequence
from statistics import geometric_mean

from bench import peers, workloads
from bench.race import Row, timing_of
from bench.record import Record
from gpubp.benchmark.timing import amount

Line = Sequence[object]
_OUR_OTHER_FORMS = ("gpubp autotune", "gpubp array", "gpubp cpu")


def table(header: Line, lines: Sequence[Line]) -> str:
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in (header, ["---"] * len(header), *lines))


def faults(*rows: Row) -> str:
    doubts = [f"; {name} disagrees" for row in rows for name in row.get("disagree", ())]
    doubts += [f"; {name} failed" for row in rows for name in row.get("failures", ())]
    return "".join(dict.fromkeys(doubts))


def _speedup(row: Row) -> str:
    return f"{row['speedup']:.2f}x{faults(row)}" if row["speedup"] else ""


def _met(met: bool) -> str:
    return "yes" if met else "**no**"


def _reached(row: Row) -> bool:
    return bool(row["speedup"] and row["speedup"] >= row["target"])


def rows_of(rows: list[Row], *parts: str) -> list[Row]:
    return [row for row in rows if row["part"] in parts]


def _gpu_column(row: Row, ceilings: dict[str, float]) -> dict[str, object]:
    times = {name: timing_of(figures) for name, figures in row["times"].items()}
    ceiling, sizes = ceilings.get(row["precision"]), row.get("bytes", {})
    share = f"{row['flop'] / times['gpubp'].median / ceiling:.0%}" if ceiling and "gpubp" in times else ""
    return {
        "Time for a step": f"{row['workload']}, {row['precision']}",
        **{name: times.get(name, "") for name in ("gpubp", *peers.ON_GPU, *_OUR_OTHER_FORMS)},
        "Plan": row["plan"] or "",
        "Share of the matmul rate": share,
        **{f"Peak memory, {name}": amount(sizes[name]) if sizes else "" for name in ("gpubp", "torch eager")},
        "Speed-up": _speedup(row),
        "Target": f"{row['target']:g}x",
        "Met": f"unfinished: {', '.join(row['unfinished'])}" if row["unfinished"] else _met(_reached(row)),
    }


def gpu_block(results: Record) -> str:
    """The races of `bench.cuda`, with a column for each workload."""
    ceilings = results.contents.get("ceilings", {})
    rates = [f"{name} {rate / 1e12:.3g} {'TB' if name == 'copy' else 'TFLOP'}/s" for name, rate in ceilings.items()]
    commits = sorted({str(results.contents["parts"][row["part"]]["commit"]) for row in results.rows})
    heading = "; ".join([results.contents["card"] + f", commit {' and '.join(commits)}" * bool(commits), *rates])
    if not (columns := [_gpu_column(row, ceilings) for part in workloads.CUDA for row in rows_of(results.rows, part)]):
        return heading
    header, *lines = ([label, *(column[label] for column in columns)] for label in columns[0])
    return f"{heading}\n\n{table(header, lines)}"


def gpu_shapes_block(results: Record) -> str:
    """The random shapes of `bench.cuda`, the worst first."""
    rows = rows_of(results.rows, "shapes")
    if not (raced := sorted((row for row in rows if row["speedup"]), key=lambda row: row["speedup"])):
        return f"None of {len(rows)} random shapes was raced against a peer."
    lines = [
        [
            *(row[key] for key in ("layers", "batch", "plan")),
            timing_of(row["times"]["gpubp"]),
            f"{row['best_peer']} {timing_of(row['times'][row['best_peer']])}",
            _speedup(row),
            ", ".join(row["unfinished"]),
        ]
        for row in raced
    ]
    heading = (
        f"{len(raced)} of {len(rows)} random shapes, from seed {rows[0]['seed']}: a geometric mean of "
        f"{geometric_mean(row['speedup'] for row in raced):.2f}x, and at worst {raced[0]['speedup']:.2f}x."
    )
    header = ["Layers", "Batch", "Plan", "gpubp", "Best peer", "Speed-up", "Rounds not raced"]
    return f"{heading}\n\n{table(header, lines)}"
