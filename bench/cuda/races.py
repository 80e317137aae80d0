"""gpubp against its peers on the named workloads, and the card's ceilings.

Compiling takes far longer than timing. So `compile_ahead` first fills the libraries' caches on disk, in many processes
at once, and `race` then has the card to itself.
"""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from bench import peers, workloads
from bench.cuda.venue import Venue, die_if_spoiled
from bench.peers.ours import Gpubp
from bench.race import Field, Row, describe, explain, final, is_sound, summary, with_faults_of
from bench.record import Record
from bench.workloads import Problem, row_orders
from gpubp import devices
from gpubp.benchmark import hardware
from gpubp.benchmark.timing import Effort
from gpubp_kernels.cuda.ledger import Ledger

# The contestants that share a process of `compile_ahead`, the slowest first.
COMPILED_TOGETHER = (
    ("torch max-autotune graph", "torch max-autotune"),
    ("jax", "jax graph"),
    ("gpubp", "gpubp array", "gpubp cpu", "gpubp autotune"),
    ("torch compiled graph",),
)
_COMPILING_NOTHING = ("torch eager", "torch graph")
_BASELINES = ("gpubp array", "gpubp cpu")
_EFFORT = Effort(turns=7, turn_seconds=0.1, most_units=256, patience=1.0)
_BRIEF_EPOCH_FLOP, _BRIEF_EPOCH_STEPS = 2e11, 32
_PRECISIONS = ("float32", "tf32", "bf16")


def ceilings(venue: Venue) -> bool:
    """Flop per second of a large matmul, the better of PyTorch's and gpubp's call, and bytes per second of a copy."""
    from bench.peers.with_torch import copy_run, matmul_run

    results, device = Record(venue.out), venue.device("torch")
    size, copied = (64, 1 << 12) if venue.rehearsal else (8192, 1 << 31)
    found = {"copy": hardware.rate(copy_run(copied, device), 2 * copied)}  # read, and written
    for precision in _PRECISIONS:
        theirs = hardware.rate(matmul_run(size, precision, device), 2 * size**3)
        found[precision] = max(theirs, hardware.gpu_flops("cuda:0", precision, size))
        results.update(ceilings=found)
    return True


def _problem(venue: Venue, part: str) -> Problem:
    return Problem.of(venue.sized(workloads.CUDA[part].workload))


def _brief(problem: Problem) -> Problem:
    """For the baselines, which are too slow for whole epochs."""
    workload = problem.workload
    steps = max(2, min(int(_BRIEF_EPOCH_FLOP / workload.flop), _BRIEF_EPOCH_STEPS, workload.steps))
    return problem.first(workload.batch, steps)


def compiled_mark(venue: Venue, part: str, contestant: str) -> Path:
    return venue.scratch / f"{part} {contestant}.compiled"


def compile_ahead(venue: Venue, part: str, *names: str) -> bool:
    return compile_for(venue, part, _problem(venue, part), names)


def compile_for(venue: Venue, part: str, problem: Problem, names: Iterable[str]) -> bool:
    """Train each contestant for an epoch. One that fails here fails again in the race, where that is recorded."""
    sound = True
    for name in names:
        began, own = time.perf_counter(), _brief(problem) if name in _BASELINES else problem
        if name == "gpubp autotune":  # its kernels are kept, but not its choice, which needs a quiet card
            devices.gpu("cuda").ledger = Ledger(None, None)
        try:
            contestant = peers.make(name, own, venue.device(name))
            contestant.prepare(row_orders(own.workload, 1))
            contestant.train(1)
        except Exception:
            traceback.print_exc()
            sound = False
        else:
            compiled_mark(venue, part, name).touch()
            print(f"{name} is ready after {time.perf_counter() - began:.0f} s")
    return sound


def unraced(stages: Iterable[str]) -> Row:
    """A row's results before its first stage."""
    row: Row = {"plan": None, "times": {}, "best_peer": None, "speedup": None}
    return row | {"disagree": [], "failures": {}, "unfinished": list(stages)}


def train(field: Field, effort: Effort, names: list[str]) -> Row:
    """Race these contestants, and note the plan of each that has one."""
    row = field.train(effort, first_epoch=True, names=names)
    for name, figures in row["times"].items():
        if isinstance(contestant := field.contestants[name], Gpubp):
            figures["plan"] = contestant.net.plan
    return row | {"plan": row["times"]["gpubp"]["plan"]}


class _Race:
    """Each stage takes the row, and gives it back with more in it."""

    def __init__(self, venue: Venue, part: str) -> None:
        self._venue, self._part, self._effort = venue, part, venue.effort(_EFFORT)
        self.problem = _problem(venue, part)
        self._field = Field([], self.problem, venue.device)

    def stages(self) -> Iterator[tuple[str, Callable[[Row], Row]]]:
        """Whatever may be slow to compile, or may crash, comes last and alone, where it can spoil nothing else."""
        rivals = [name for name in self._venue.rivals if name not in _COMPILING_NOTHING]
        ready = [name for name in rivals if compiled_mark(self._venue, self._part, name).exists()]
        yield "memory", self._memory
        yield "heat", partial(self._against, [name for name in self._venue.rivals if name in _COMPILING_NOTHING])
        if ready:
            yield "final", partial(self._against, ready)
        yield "baselines", self._baselines
        yield "gpubp autotune", self._autotune
        for name in rivals:
            if name not in ready:
                yield name, partial(self._against, [name])

    def _memory(self, row: Row) -> Row:
        """The peaks of a first epoch, beyond the rows. PyTorch's count needs the device to itself."""
        from bench.peers.with_torch import Torch

        problem, workload = self.problem, self.problem.workload
        theirs = Torch(problem, self._venue.device("torch"))
        theirs.prepare(row_orders(workload, 1))
        x, y = (hardware.to_device(array, "cuda:0") for array in (problem.x, problem.y))

        def fit() -> None:
            workload.network("cuda").fit(x, y, 1, workload.batch, workload.optimizer)

        fit()  # a plan's check of itself takes memory too
        return row | {"bytes": {"gpubp": hardware.peak_memory(fit, "cuda:0"), "torch eager": theirs.peak_memory()}}

    def _train(self, names: list[str]) -> Row:
        return train(self._field, self._effort, names)

    def _against(self, newcomers: list[str], row: Row) -> Row:
        return final(row, newcomers, self._train)

    def _baselines(self, row: Row) -> Row:
        field = Field(["gpubp", *_BASELINES], _brief(self.problem), self._venue.device)
        return _joined(row, field.train(self._effort, first_epoch=True))

    def _autotune(self, row: Row) -> Row:
        return _joined(row, self._train(["gpubp", "gpubp autotune"]))


def _joined(row: Row, other: Row) -> Row:
    """With the times of gpubp's other forms, which leave `speedup` as it is."""
    others = {name: figures for name, figures in other["times"].items() if name != "gpubp"}
    return with_faults_of(other, row) | {"times": row["times"] | others}


def race(venue: Venue, part: str) -> bool:
    """The row is written after each stage, and lists those still `unfinished` in case time runs out."""
    results, contest = Record(venue.out), _Race(venue, part)
    others, stages = results.rows, dict(contest.stages())
    workload, target = contest.problem.workload, workloads.CUDA[part].target
    row: Row = {"part": part, "workload": part.removesuffix(f"-{workload.precision}"), "target": target}
    row |= describe(workload) | unraced(stages)
    results.update(rows=[*others, row])
    for stage, extend in stages.items():
        began = time.perf_counter()
        try:
            row = extend(row)
        except Exception as error:
            traceback.print_exc()
            row["failures"][stage] = explain(error)
        row["unfinished"].remove(stage)
        results.update(rows=[*others, row])
        print(f"{stage} took {time.perf_counter() - began:.0f} s")
        die_if_spoiled()
    print(summary(row))
    return is_sound(row)
