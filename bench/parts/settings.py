"""What the command line chose."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench import peers, workloads
from bench.workloads import Problem
from gpubp.benchmark.timing import Effort
from gpubp.benchmark.workload import Workload


@dataclass(frozen=True)
class Settings:
    rivals: Sequence[str]  # names of libraries or of contestants
    images: Path
    seed: int
    shapes: Sequence[int]  # which of the seed's random shapes
    quick: bool = False
    toy: bool = False

    def names(self, candidates: Iterable[str] = peers.ON_CPU) -> list[str]:
        return ["gpubp", *(name for name in candidates if {name, peers.library(name)} & {*self.rivals})]

    def effort(self, full: Effort) -> Effort:
        if self.toy:
            return workloads.TOY_EFFORT
        full = full._replace(culls=True)
        if self.quick:
            return full._replace(turns=5, turn_seconds=full.turn_seconds / 2, patience=0.5, least_turns=2)
        return full

    def sized(self, workload: Workload) -> Workload:
        return workloads.toy(workload) if self.toy else workload

    def problem(self, name: str, precision: str = "float32", batch: int = 0, steps: int = 0) -> Problem:
        """A named workload after its head start, in its own batches or in others."""
        named = workloads.CPU[name]
        named = named._replace(workload=self.sized(replace(named.workload, precision=precision)))
        problem = workloads.named_problem(named, self.images, reuse=not self.toy)
        return problem.first(batch or named.workload.batch, steps or named.workload.steps)
