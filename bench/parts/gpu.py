"""What `bench.cuda` measures. Each part runs in a process of its own: a CUDA fault spoils the one that it occurs in."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench import peers, record, workloads
from bench.peers.with_torch import Torch, copy_run, matmul_run
from bench.race import Field, Row, describe, final, is_sound, summary, with_faults_of
from bench.workloads import Problem, row_orders
from gpubp.benchmark import hardware
from gpubp.benchmark.timing import Effort

_EFFORT = Effort(turns=7, turn_seconds=0.1, most_units=256, patience=1.0)
_BRIEF_EPOCH_FLOP, _BRIEF_EPOCH_STEPS = 2e11, 32
_PRECISIONS = ("float32", "tf32", "bf16")


@dataclass(frozen=True)
class Venue:
    """A rehearsal has toy sizes, with gpubp on the emulator and the peers on the CPU."""

    rehearsal: bool
    rivals: Sequence[str]

    @property
    def peer_device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    def train(self, problem: Problem, names: list[str]) -> Row:
        field = Field([name for name in names if name.startswith("gpubp") or name in self.rivals], problem, self.device)
        return field.train(workloads.TOY_EFFORT if self.rehearsal else _EFFORT, first_epoch=True)

    def device(self, contestant: str) -> str:
        return "cuda" if peers.library(contestant) == "gpubp" else self.peer_device


def _ceilings(venue: Venue, results: record.Record) -> None:
    """Flop per second of a large product, the better of PyTorch's and gpubp's call, and bytes per second of a copy."""
    size, copied = (64, 1 << 12) if venue.rehearsal else (8192, 1 << 31)
    found = {"copy": hardware.rate(copy_run(copied, venue.peer_device), 2 * copied)}  # read, and written
    for precision in _PRECISIONS:
        theirs = hardware.rate(matmul_run(size, precision, venue.peer_device), 2 * size**3)
        found[precision] = max(theirs, hardware.gpu_flops("cuda:0", precision, size))
        results.update(ceilings=found)


def _memory(venue: Venue, problem: Problem, row: Row) -> Row:
    """The peaks of a first epoch, beyond the rows. PyTorch's count needs the device to itself, so this comes first."""
    theirs = Torch(problem, venue.peer_device)
    theirs.prepare(row_orders(problem.workload, 1))
    x, y = (hardware.to_device(array, "cuda:0") for array in (problem.x, problem.y))
    batch, optimizer = problem.workload.batch, problem.workload.optimizer
    ours = hardware.peak_memory(lambda: problem.workload.network("cuda").fit(x, y, 1, batch, optimizer), "cuda:0")
    return row | {"bytes": {"gpubp": ours, "torch eager": theirs.peak_memory()}}


def _heat(venue: Venue, problem: Problem, row: Row) -> Row:
    return row | venue.train(problem, ["gpubp", "torch eager", "torch graph", "jax"])


def _final(venue: Venue, problem: Problem, row: Row) -> Row:
    return final(row, ["torch compiled", "torch compiled graph", "jax graph"], partial(venue.train, problem))


def _baselines(venue: Venue, problem: Problem, row: Row) -> Row:
    """gpubp's array engine and its CPU engine, which are too slow for whole epochs."""
    workload, names = problem.workload, ["gpubp array", "gpubp cpu"]
    steps = max(2, min(int(_BRIEF_EPOCH_FLOP / workload.flop), _BRIEF_EPOCH_STEPS, workload.steps))
    brief = venue.train(problem.first(workload.batch, steps), ["gpubp", *names])
    times = row["times"] | {name: brief["times"][name] for name in names if name in brief["times"]}
    return with_faults_of(brief, row) | {"times": times}


_STAGES: dict[str, Callable[[Venue, Problem, Row], Row]] = {
    "memory": _memory,
    "heat": _heat,
    "final": _final,
    "baselines": _baselines,
}


def _race(name: str, venue: Venue, results: record.Record) -> Row:
    """The row is written after each stage, and lists those still `unfinished` in case time runs out."""
    named = workloads.CUDA[name]
    problem = Problem.of(workloads.toy(named.workload) if venue.rehearsal else named.workload)
    others = [row for row in results.rows if row["part"] != name]
    row: Row = {"part": name, "workload": name.partition("-")[0], "target": named.target, "unfinished": list(_STAGES)}
    row |= describe(problem.workload) | {
        "times": {},
        "best_peer": None,
        "speedup": None,
        "disagree": [],
        "failures": {},
    }
    for stage, extend in _STAGES.items():
        try:
            row = extend(venue, problem, row)
            row["unfinished"].remove(stage)
        except Exception:
            traceback.print_exc()
        results.update(rows=[*others, row])
    return row


def measure(part: str, venue: Venue, path: Path) -> bool:
    """Add a part's results to the record, and say whether all went well."""
    results = record.Record(path)
    if part == "ceilings":
        _ceilings(venue, results)
        return True
    row = _race(part, venue, results)
    print(summary(row))
    return is_sound(row) and not row["unfinished"]
