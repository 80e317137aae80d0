"""The command line of `python -m bench.cuda`."""

import argparse
import secrets
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import bench.cuda
from bench import peers, record
from bench.cuda.jobs import PASSED
from bench.cuda.results import RECORD, merge
from bench.cuda.runs import RUNS, UNAVAILABLE, Run
from bench.cuda.summary import summary
from bench.cuda.venue import Venue, emulator
from gpubp import DeviceError, devices
from gpubp.benchmark import machine

_NAME = "python -m bench.cuda"


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    epilog = f"`{_NAME} merge FILE ...` adds records that were made elsewhere to bench/results/cuda.json."
    parser = argparse.ArgumentParser(_NAME, description=bench.cuda.__doc__, epilog=epilog)
    known = dict.fromkeys([*RUNS, *(part for _, parts in RUNS.values() for part in parts)])
    parser.add_argument("names", nargs="*", help=f"runs or single parts: {', '.join(known)}; by default, every run")
    parser.add_argument("--peers", nargs="*", choices=peers.ON_GPU, default=peers.ON_GPU, help="all by default")
    parser.add_argument("--seconds", type=float, default=465, help="the time limit of each run (465)")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="of the shapes; fresh by default")
    parser.add_argument("--commit", help="the commit to record, in a copy that has no history")
    parser.add_argument("--out", type=Path, help="record here, and not in bench/results/cuda.json")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on the emulator and the CPU; not recorded")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no run or part {min(unknown)!r}; choose from {', '.join(known)}")
    if options.seed < 0:
        parser.error(f"--seed must be 0 or more, not {options.seed}")
    if options.rehearse and options.out and options.out.resolve() == RECORD.resolve():
        parser.error("a rehearsal measures nothing, so it may not write the record")
    return options


def _merge(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(f"{_NAME} merge", description="Merge records of one card, and print the result.")
    parser.add_argument("files", nargs="+", type=Path, help="a later one's parts replace an earlier one's")
    parser.add_argument("--out", type=Path, default=RECORD, help="merge into this file (bench/results/cuda.json)")
    options = parser.parse_args(arguments)
    try:
        merged = merge(options.files, options.out.resolve())
    except ValueError as error:
        parser.error(str(error))
    print(summary(merged, list(merged.contents["parts"])))
    return 0


def _card(rehearsal: bool) -> str:
    with emulator() if rehearsal else nullcontext():
        try:
            return devices.gpu("cuda").name
        except DeviceError as error:
            sys.exit(str(error))


def _perform(options: argparse.Namespace, scratch: Path) -> int:
    began, asked, done = time.time(), set(options.names or RUNS), list[str]()
    out = (options.out or (scratch / "rehearsal.json" if options.rehearse else RECORD)).resolve()
    results = record.Record(out)
    results.keep_if(card=_card(options.rehearse), rehearsal=options.rehearse)
    results.update()
    stamp = record.stamp() | {"machine": machine.describe(record.PACKAGES)}
    stamp["commit"] = options.commit or stamp["commit"]
    venue = Venue(options.rehearse, list(options.peers), out, scratch, options.seed)
    for name, (perform, parts) in RUNS.items():
        if chosen := [part for part in parts if asked & {name, part}]:
            run = Run(venue, chosen, began + options.seconds, stamp)
            run.begin()
            perform(run)
            began, done = time.time(), done + chosen
    results = record.Record(out)
    print(f"\n{summary(results, done)}")
    return any(results.contents["parts"][part]["status"] not in (PASSED, UNAVAILABLE) for part in done)


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if a part failed or ran out of time, or if an answer disagreed."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["merge"]:
        return _merge(arguments[1:])
    options = parse(arguments)
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        return _perform(options, Path(scratch))
