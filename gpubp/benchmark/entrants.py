"""gpubp's own contestants: each device, engine and precision, and which of them there is time for."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from gpubp.benchmark import hardware
from gpubp.benchmark.workload import Workload, answer_gap
from gpubp.errors import DivergenceError
from gpubp.network import Network
from gpubp_kernels.backend import Array

T = TypeVar("T")

CHECK_STEPS = 3
_FEWEST_STEPS = 12  # in checking, warming up, timing and weighing
_USUAL_SHARE = {"fused": 0.5, "array": 0.2}  # of the ceiling
_SETUP_SECONDS = 2e-8  # to draw a weight or an input
_ALWAYS_AFFORDABLE = 0.3  # seconds


class Entrant(NamedTuple):
    device: str
    engine: str
    precision: str

    def __str__(self) -> str:
        return " ".join(self)

    @property
    def rank(self) -> tuple[str, bool, str]:
        """Its place in a table or a legend."""
        return self.device, self.engine != "fused", self.precision

    def network(self, workload: Workload) -> Network:
        return replace(workload, precision=self.precision).network(self.device, self.engine)

    def floor(self, workload: Workload) -> float:
        """Seconds for a step at the device's ceiling."""
        return workload.effective_flop / hardware.ceiling(self.device, self.precision)

    def agrees(self, gap: float) -> bool:
        """Whether rounding explains this `gap`. Adam's first steps turn a gradient's last bit into a whole step."""
        return gap <= (2e-2 if self.precision in ("tf32", "bf16") else 1e-3)


class Skipped(NamedTuple):
    entrant: Entrant
    workload: Workload
    reason: str


def field(devices: Sequence[str], precisions: Sequence[str]) -> list[Entrant]:
    """The most telling first. Each has the precision that its engine really uses, so none comes twice.

    The array engine is there as a baseline, so it enters in the first precision alone.
    """
    kinds = [*(("fused", precision) for precision in precisions), ("array", precisions[0])]
    asked = [Entrant(device, engine, precision) for engine, precision in kinds for device in devices]
    return list(dict.fromkeys(e._replace(precision=e.network(Workload((2, 2), 1, 1)).precision) for e in asked))


def first_costs(net: Network, workload: Workload, x: Array, y: Array) -> list[float]:
    """The costs of a few steps on the first batch. All but the first depend on every kernel."""
    return net.fit(x[: workload.batch], y[: workload.batch], CHECK_STEPS, workload.batch, workload.optimizer).cost


def gap(costs: list[float], reference: list[float]) -> float:
    return answer_gap([costs], [reference])


def _seconds_needed(entrant: Entrant, workload: Workload) -> float:
    drawn = 2 * workload.n_weights + 2 * workload.batch * (workload.layers[0] + workload.layers[-1])
    return _FEWEST_STEPS * entrant.floor(workload) / _USUAL_SHARE[entrant.engine] + _SETUP_SECONDS * drawn


def within(
    seconds: float,
    workloads: Sequence[Workload],
    entrants: Sequence[Entrant],
    measure: Callable[[Workload, list[Entrant]], Sequence[T]],
) -> Iterator[tuple[Sequence[T], list[Skipped]]]:
    """Measure each workload, from the smallest up, on as many entrants as fit in the time that is left."""
    deadline = time.perf_counter() + seconds
    for workload in sorted(workloads, key=lambda workload: workload.flop):
        left = deadline - time.perf_counter()
        admitted, skipped = [], []
        for entrant in entrants:
            needed = _seconds_needed(entrant, workload)
            if needed > max(left, _ALWAYS_AFFORDABLE):
                skipped.append(Skipped(entrant, workload, f"it needs some {needed:,.1f} s, more than --seconds leaves"))
            else:
                admitted.append(entrant)
                left -= needed
        try:
            results = measure(workload, admitted) if admitted else []
        except (MemoryError, DivergenceError) as error:
            reason = "memory ran out" if isinstance(error, MemoryError) else "training diverges on random rows"
            results, skipped = [], [*(Skipped(entrant, workload, reason) for entrant in admitted), *skipped]
        yield results, skipped
