"""The runs: which processes each one starts, and how they share its time."""

import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bench import peers, workloads
from bench.cuda import races, shapes
from bench.cuda.jobs import FAILED, LATE, PASSED, Job, Outcome, execute
from bench.cuda.results import replace_part
from bench.cuda.venue import Venue
from bench.record import Record
from gpubp.benchmark import machine

UNAVAILABLE = "not available"
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
_SANITIZER_FLAGS = ["--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "20"]
_SANITIZER_FLAGS += ["--kernel-name-exclude", "regex=nvjet|cutlass|xmma|gemm|gemv"]  # cuBLAS's kernels
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # for processes that fill the cores between them
_MOST_PROCESSES = 16  # each takes a context on the card
_RESTARTS = 40
_COMPILING_SHARE = {"races": 0.4, "shapes": 0.4, "plans": 0.3}  # of a run's time, at most
_WEIGHTS = {"ceilings": 0.5, "wide": 1.5}  # in sharing out the rest; other parts have 1
_NARROW = ("narrow", "narrow-128")  # a run of their own, or every race would have too little time
_LOG_LINES = 20  # from each end


@dataclass(frozen=True)
class Run:
    venue: Venue
    parts: Sequence[str]
    deadline: float  # by time.time
    stamp: dict[str, Any]  # the commit, the date and the machine

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()

    def child(self, *task: str) -> list[str]:
        venue = self.venue
        places = ["--out", str(venue.out), "--scratch", str(venue.scratch), *["--rehearse"] * venue.rehearsal]
        settings = ["--seed", str(venue.seed), "--peers", *venue.rivals]
        return [sys.executable, "-m", "bench.cuda.child", *task, *places, *settings]

    def begin(self) -> None:
        """Drop the parts' earlier results. If this process is ended from outside, the record still tells the truth."""
        results = Record(self.venue.out)
        for part in self.parts:
            replace_part(results, part, {"status": LATE, **self.stamp})

    def note(self, part: str, outcome: Outcome, **details: Any) -> None:
        results, (status, log) = Record(self.venue.out), outcome
        log = log if len(log) <= 2 * _LOG_LINES else [*log[:_LOG_LINES], "...", *log[-_LOG_LINES:]]
        entry = {"status": status, **self.stamp, **details, "log": log}
        results.update(parts=results.contents["parts"] | {part: entry})
        print(f"== {part}: {status}", flush=True)


def _processes() -> int:
    return min(machine.cores(), _MOST_PROCESSES)


def _checks(run: Run) -> None:
    """All at once, as they time nothing. A rehearsal runs `gpubp check` without the sanitizer."""
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    jobs = {}
    for tool in (part for part in run.parts if part in _SANITIZERS):
        if run.venue.rehearsal or sanitizer:
            wrapper = [] if run.venue.rehearsal else [str(sanitizer), "--tool", tool, *_SANITIZER_FLAGS]
            jobs[tool] = Job([*wrapper, *run.child("child.check")], _ONE_THREAD)
        else:
            run.note(tool, Outcome(UNAVAILABLE, []))
    workers = [f"tests {n + 1}" for n in range(max(1, _processes() - len(_SANITIZERS))) if "tests" in run.parts]
    worker = Job(run.child("tests.work"), _ONE_THREAD | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, _RESTARTS)
    outcomes = execute(jobs | dict.fromkeys(workers, worker), run.seconds_left)
    for tool in jobs:
        run.note(tool, outcomes[tool])
    if workers:
        _note_tests(run, [outcomes[name] for name in workers])


def _note_tests(run: Run, workers: list[Outcome]) -> None:
    from bench.cuda import tests  # only this part needs pytest

    found, statuses = tests.outcomes(run.venue.scratch), {worker.status for worker in workers}
    faulty = found["failures"] or found["unfinished"] or found["not_reached"] or not found["passed"]
    status = LATE if LATE in statuses else FAILED if faulty or FAILED in statuses else PASSED
    run.note("tests", Outcome(status, [line for worker in workers for line in worker.log]), **found)


def _race_variables(run: Run, part: str) -> dict[str, str]:
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes three quarters of the card
        "JAX_COMPILATION_CACHE_DIR": str(run.venue.scratch / f"jax-{part}"),  # PyTorch and CuPy keep theirs unasked
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def _races(run: Run) -> None:
    """Each part gets its share of the time that is left, so none can take from a later one's."""
    compiling = {}
    for group in races.COMPILED_TOGETHER:
        names = [name for name in group if name in run.venue.rivals or peers.library(name) == "gpubp"]
        for part in (part for part in reversed(run.parts) if part in workloads.CUDA and names):
            command, variables = run.child("races.compile_ahead", part, *names), _race_variables(run, part)
            compiling[f"{part}: {names[0]}"] = Job(command, variables | _ONE_THREAD)
    execute(compiling, _COMPILING_SHARE["races"] * run.seconds_left, _processes())
    weights = [_WEIGHTS.get(part, 1) for part in run.parts]
    for done, part in enumerate(run.parts):
        command = run.child("races.ceilings") if part == "ceilings" else run.child("races.race", part)
        seconds = run.seconds_left * weights[done] / sum(weights[done:])
        run.note(part, execute({part: Job(command, _race_variables(run, part))}, seconds)[part])


def _shapes(run: Run) -> None:
    variables = _race_variables(run, "shapes")
    compiling = {
        f"{name}: {group[0]}": Job(run.child("shapes.compile_ahead", name, *group), variables | _ONE_THREAD)
        for group in shapes.compiled_together(run.venue)
        for name in shapes.names(run.venue)
    }
    execute(compiling, _COMPILING_SHARE["shapes"] * run.seconds_left, _processes())
    measuring = Job(run.child("shapes.measure", str(run.deadline)), variables, _RESTARTS)
    run.note("shapes", execute({"shapes": measuring}, run.seconds_left)["shapes"], seed=run.venue.seed)


def _plans(run: Run) -> None:
    shares = _processes()
    commands = {f"compile {n + 1}": run.child("plans.compile_ahead", str(n), str(shares)) for n in range(shares)}
    compiling = {name: Job(command, _ONE_THREAD) for name, command in commands.items()}
    execute(compiling, _COMPILING_SHARE["plans"] * run.seconds_left)
    measuring = Job(run.child("plans.measure", str(run.deadline)), _ONE_THREAD, _RESTARTS)
    run.note("plans", execute({"plans": measuring}, run.seconds_left)["plans"])


RUNS: dict[str, tuple[Callable[[Run], None], tuple[str, ...]]] = {
    "checks": (_checks, ("tests", *_SANITIZERS)),
    "races": (_races, ("ceilings", *(part for part in workloads.CUDA if part not in _NARROW))),
    "narrow-races": (_races, _NARROW),
    "shapes": (_shapes, ("shapes",)),
    "plans": (_plans, ("plans",)),
}
