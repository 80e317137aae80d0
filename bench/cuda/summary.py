"""A record as it is printed at the end of a run. Faults come last, where a cut-off output still shows them."""

from collections.abc import Iterator, Sequence
from typing import Any

from bench import workloads
from bench.blocks import gpu_block, gpu_shapes_block, rows_of
from bench.cuda.thresholds import verdict
from bench.race import Row
from bench.record import Record

_MOST_FAULTS = 20  # for each part


def _faults(results: Row, place: str = "") -> Iterator[str]:
    yield from (f"{place}{name} failed: {' '.join(why.split())[:160]}" for name, why in results["failures"].items())
    yield from (f"{place}{name} disagrees" for name in results.get("disagree", ()))


def _details(results: Record, part: str, entry: dict[str, Any]) -> Iterator[str]:
    if "passed" in entry:
        yield f"{entry['passed']} passed, {len(entry['failures'])} failed, {entry['not_reached']} not reached"
    if part == "shapes":  # its table has the later rounds that a shape missed
        for row in rows_of(results.rows, part):
            yield from [f"{row['workload']} was not reached"] * ("heat" in row["unfinished"])
            yield from _faults(row, "{workload}, {layers}, batch {batch}: ".format(**row))
        return
    for found in [entry] if "passed" in entry else rows_of(results.rows, part):
        yield from (f"{name} did not finish" for name in found["unfinished"])
        yield from _faults(found)
    yield from (f"{count} skipped: {why}" for why, count in entry.get("skipped", {}).items())
    yield from (f"{file} skipped: {why}" for file, why in entry.get("skipped_files", {}).items())
    if part == "plans":
        for point in results.contents.get("grid", {}).get("points", []):
            yield from _faults(point, "{layers}, {precision}, batch {batch}: ".format(**point))


def summary(results: Record, parts: Sequence[str]) -> str:
    """Of these parts."""
    blocks = [gpu_block(results)] if {"ceilings", *workloads.CUDA} & set(parts) else []
    blocks += [gpu_shapes_block(results)] if "shapes" in parts else []
    blocks += [verdict(results.contents["grid"])] if "plans" in parts and "grid" in results.contents else []
    lines = []
    for part in parts:
        entry = results.contents["parts"][part]
        details = list(_details(results, part, entry))
        more = [f"and {len(details) - _MOST_FAULTS} more"] if len(details) > _MOST_FAULTS else []
        lines += [f"{part}: {entry['status']}", *(f"  {line}" for line in details[:_MOST_FAULTS] + more)]
    lines += ["This was a rehearsal: its times say nothing about a GPU."] * results.contents["rehearsal"]
    return "\n\n".join([*blocks, "\n".join(lines)])
