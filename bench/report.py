"""Turn the records in bench/results into the tables and the chart of the README and docs/."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import ROOT, runs
from bench.blocks import gpu_block, gpu_shapes_block, rows_of
from bench.chart import draw
from bench.cpu_blocks import cpu_blocks
from bench.cuda.thresholds import verdict
from bench.feature_blocks import feature_blocks
from bench.record import RESULTS, Record

_BLOCK = re.compile(r"<!-- bench: (\w+) -->\n(?:.*?\n)??<!-- /bench -->", re.DOTALL)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def fill(page: str, contents: dict[str, str]) -> str:
    """Replace what lies between each `<!-- bench: NAME -->` and the next `<!-- /bench -->`."""
    if unknown := set(_BLOCK.findall(page)) - set(contents):
        raise ValueError(f"there is no block {min(unknown)!r}; choose from {', '.join(contents)}")
    return _BLOCK.sub(lambda found: f"<!-- bench: {found[1]} -->\n\n{contents[found[1]]}\n\n<!-- /bench -->", page)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES, help="to fill in")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of the records")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "performance.png")
    parser.add_argument("--print", action="store_true", help="print every block, and write nothing")
    options = parser.parse_args(arguments)
    if not (records := runs.load(options.results)):
        parser.error(f"{options.results} holds no results; run python -m bench.cpu")
    contents, on_gpu = cpu_blocks(records) | feature_blocks(options.results), Record(options.results / "cuda.json")
    contents |= {"cuda": gpu_block(on_gpu)} if on_gpu.rows else {}
    contents |= {"cuda-shapes": gpu_shapes_block(on_gpu)} if rows_of(on_gpu.rows, "shapes") else {}
    contents |= {"plans": verdict(on_gpu.contents["grid"])} if "grid" in on_gpu.contents else {}
    if options.print:
        print(fill("\n\n".join(f"<!-- bench: {name} -->\n<!-- /bench -->" for name in contents), contents))
        return 0
    for page in options.pages:
        page.write_text(fill(page.read_text(encoding="utf-8"), contents), encoding="utf-8")
    draw(records, options.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())
