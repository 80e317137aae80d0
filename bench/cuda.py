"""Everything that needs a GPU, in under 8 minutes: the tests, compute-sanitizer, the ceilings and the races."""

import argparse
import datetime
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module, util
from pathlib import Path

from bench import ROOT, peers, record, workloads
from bench.blocks import gpu_block
from gpubp import DeviceError, devices
from gpubp.benchmark import machine

RECORD = record.RESULTS / "cuda.json"
_CHECKS = ("tests", "memcheck", "racecheck", "synccheck")
_MEASUREMENTS = ("ceilings", *workloads.CUDA)
_CHECKING_SHARE = 0.25  # of the time
_LOG_LINES = 30


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser, parts = argparse.ArgumentParser("python -m bench.cuda", description=__doc__), (*_CHECKS, *_MEASUREMENTS)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--peers", nargs="*", choices=peers.ON_GPU, default=peers.ON_GPU, help="all by default")
    parser.add_argument("--seconds", type=float, default=460, help="the time limit for all parts together (460)")
    parser.add_argument("--commit", help="the commit to record, in a copy that has no history")
    parser.add_argument("--out", type=Path, help="record here, and not in bench/results/cuda.json")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on the emulator and the CPU; not recorded")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(parts)}")
    if options.rehearse and options.out and options.out.resolve() == RECORD.resolve():
        parser.error("a rehearsal measures nothing, so it may not write the record")
    options.parts = [part for part in parts if part in options.parts or not options.parts]
    return options


def _command(part: str, options: argparse.Namespace) -> list[str] | None:
    """None for a part whose tool is missing."""
    python = [sys.executable, "-m"]
    if part in _MEASUREMENTS:
        child = [*python, "bench.cuda", part, "--child", "--out", str(options.out), "--peers", *options.peers]
        return child + ["--rehearse"] * options.rehearse
    if part == "tests":
        pytest = [*python, "pytest", "-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors"]
        pytest += ["--ignore", "tests/test_readers.py"]  # it has no GPU test, and needs DuckDB, which may be missing
        workers = ["-n", str(min(8, machine.cores() // 2))] if util.find_spec("xdist") else []
        return pytest + (["--collect-only"] if options.rehearse else workers)
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if options.rehearse or not sanitizer:
        return None
    flags = ["--tool", part, "--error-exitcode", "1", "--report-api-errors", "no"]
    libraries = ["--kernel-name-exclude", "regex=nvjet|cutlass|xmma|gemm|gemv"]  # cuBLAS's kernels
    return [sanitizer, *flags, *libraries, *python, "gpubp", "check"]


def _stop(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def execute(commands: Mapping[str, Sequence[str]], seconds: float) -> dict[str, tuple[str, str]]:
    """Run the commands at once, for each one's status and output. A late one is killed, with all that it started."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "kernels"))),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes three quarters of the card
    }
    deadline, started, outcomes = time.perf_counter() + seconds, {}, {}
    with ExitStack() as stack:
        for name, command in commands.items():
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0)
            stack.callback(_stop, child)
            started[name] = child, log
        for name, (child, log) in started.items():
            try:
                status = "failed" if child.wait(max(0, deadline - time.perf_counter())) else "passed"
            except subprocess.TimeoutExpired:
                status = "ran out of time"
                _stop(child)
            log.seek(0)
            outcomes[name] = status, log.read()
    return outcomes


def _run_together(parts: Sequence[str], options: argparse.Namespace, seconds: float) -> None:
    outcomes = execute({part: command for part in parts if (command := _command(part, options))}, seconds)
    results = record.Record(options.out)  # as the parts have left it
    for part in parts:
        status, log = outcomes.get(part, ("not available", ""))
        print(f"== {part}: {status}\n{log}", flush=True)
        lines = log.splitlines()[-_LOG_LINES if status != "passed" else -1 :]
        results.update(parts=results.contents["parts"] | {part: {"status": status, "log": lines}})


def run_parts(options: argparse.Namespace, deadline: float) -> int:
    """The checks run together, as they time nothing. Then each measurement has the GPU to itself."""
    results, card, commit = record.Record(options.out), devices.gpu("cuda").name, options.commit or record.commit()
    results.keep_if(card=card, machine=machine.describe(record.PACKAGES), commit=commit, rehearsal=options.rehearse)
    results.update(date=str(datetime.date.today()), parts=results.contents.get("parts", {}))

    waiting = [part for part in options.parts if part in _MEASUREMENTS]
    if checks := [part for part in options.parts if part in _CHECKS]:
        _run_together(checks, options, (deadline - time.perf_counter()) * (_CHECKING_SHARE if waiting else 1))
    for done, part in enumerate(waiting):
        # The first race fills the peers' compile caches, so it may take half as much again as its share.
        _run_together([part], options, (deadline - time.perf_counter()) * min(1, 1.5 / (len(waiting) - done)))

    results = record.Record(options.out)
    statuses = {part: results.contents["parts"][part]["status"] for part in options.parts}
    print(gpu_block(results), "; ".join(f"{part}: {status}" for part, status in statuses.items()), sep="\n\n")
    return 0 if set(statuses.values()) <= {"passed", "not available"} else 1


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if a part failed or ran out of time, or if an answer disagreed."""
    options = parse(arguments)
    deadline = time.perf_counter() + options.seconds
    with ExitStack() as stack:
        if options.rehearse:
            sys.path.append(str(ROOT / "tests"))
            stack.enter_context(import_module("emulator").installed())
            options.out = options.out or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "rehearsal.json"
        options.out = (options.out or RECORD).resolve()
        try:
            devices.resolve("cuda")
        except DeviceError as error:
            sys.exit(str(error))
        if not options.child:
            return run_parts(options, deadline)
        from bench.parts import gpu  # it imports PyTorch

        return 0 if gpu.measure(options.parts[0], gpu.Venue(options.rehearse, options.peers), options.out) else 1


if __name__ == "__main__":
    sys.exit(main())
