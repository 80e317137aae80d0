"""Results that are known by name, so that running one race again replaces its row and keeps the others."""

from collections.abc import Iterable
from pathlib import Path

from bench import record
from bench.race import Row
from gpubp.benchmark import machine


def keep(rows: Iterable[Row], path: Path | None, packages: Iterable[str] = ()) -> None:
    """Print each row's "summary" as it comes, and record the row at `path`."""
    results, here = record.Record(path), machine.describe(packages)
    print(machine.summary(here), flush=True)
    results.keep_if(machine=here)
    stamp = record.stamp()
    for row in rows:
        print(f"{row['name']}: {row['summary']}", flush=True)
        by_name = {other["name"]: other for other in results.rows} | {row["name"]: row | stamp}
        results.update(rows=list(by_name.values()))
