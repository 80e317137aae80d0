"""Race gpubp against JAX, PyTorch, scikit-learn and ONNX Runtime on this machine's CPU."""

import argparse
import secrets
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from bench import isa, peers, record, runs, workloads
from bench.parts import calls, estimators, growth, processes, training
from bench.parts.settings import Settings
from bench.race import Row, is_sound, summary
from gpubp.benchmark import machine

PARTS: dict[str, Callable[[Settings], Iterator[Row]]] = {
    **{name: partial(training.named, name) for name in workloads.CPU},
    "short-epochs": training.short_epochs,
    "float64": training.float64,
    "shapes": training.shapes,
    "latency": calls.latency,
    "bulk": calls.bulk,
    "online": calls.online,
    "estimators": estimators.on_images,
    "startup": processes.startup,
    "memory": processes.memory,
    "concurrent": processes.concurrent,
    "scaling": growth.scaling,
    "sparse": growth.sparse_input,
}
_NATIVE_ONLY = ("float64", "startup", "memory", "concurrent", "scaling", "sparse")  # unless asked for by name


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.cpu", description=__doc__)
    known = dict.fromkeys([*map(peers.library, peers.PREDICTING), *peers.PREDICTING])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--run", type=int, default=1, choices=range(1, runs.RUNS + 1), help="which run this is part of")
    parser.add_argument("--peers", nargs="*", choices=known, metavar="PEER", help=f"any of {', '.join(known)}, or none")
    parser.add_argument("--quick", action="store_true", help="short turns against JAX, for tuning; not recorded")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the benchmark itself; not recorded")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="of the shapes; fresh by default")
    parser.add_argument("--shapes", type=int, nargs="+", default=range(1, 21), metavar="N", help="which ones (1 to 20)")
    parser.add_argument("--images", type=Path, default=workloads.FASHION_MNIST, help="the folder of Fashion-MNIST")
    parser.add_argument("--out", type=Path, help="record here, and not in bench/results/cpu-ISA.json")
    isa.add_option(parser)
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    isa.enter(options.isa, parser)
    if options.peers is None:
        options.peers = ["jax"] if options.quick else list(known)
    if not (options.out or options.quick or options.toy):
        options.out = runs.path(record.RESULTS, isa.current())
    return options


def _replaces(options: argparse.Namespace, part: str, row: Row) -> bool:
    """Whether running `part` replaces this earlier row. One seed's shapes can be run a few at a time."""
    other_shape = row.get("seed") == options.seed and int(row["workload"].split()[-1]) not in options.shapes
    return (row["run"], row["part"]) == (options.run, part) and not other_shape


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if a part or a peer failed, or if an answer disagreed. A missed target is only a result."""
    options = parse(arguments)
    settings = Settings(options.peers, options.images, options.seed, options.shapes, options.quick, options.toy)
    results, here, sound = record.Record(options.out), machine.describe(record.PACKAGES), True
    print(f"{isa.TITLES[isa.current()]} on {machine.summary(here)}")
    results.keep_if(machine=here, isa=isa.current(), held=isa.held())
    stamp = record.stamp()
    for part in options.parts or [part for part in PARTS if part not in _NATIVE_ONLY or not isa.held()]:
        began, rows = time.perf_counter(), [row for row in results.rows if not _replaces(options, part, row)]
        try:
            for row in PARTS[part](settings):
                print(summary(row), flush=True)
                rows.append({"run": options.run, "part": part} | runs.condensed(row) | stamp)
                results.update(rows=sorted(rows, key=lambda row: (list(PARTS).index(row["part"]), row["run"])))
                sound &= is_sound(row)
        except Exception:
            traceback.print_exc()
            sound = False
        print(f"({part} took {time.perf_counter() - began:.0f} s)\n", flush=True)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
