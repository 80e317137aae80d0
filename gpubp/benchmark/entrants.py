"""gpubp's own contestants: each device, engine and precision, and which of them there is time for."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, Protocol, TypeVar

from gpubp.benchmark import hardware, load
from gpubp.benchmark.workload import Workload, answer_gap
from gpubp.errors import DivergenceError
from gpubp.network import Network
from gpubp_kernels.backend import Array

CHECK_STEPS = 3
_FEWEST_STEPS = 12  # in checking, warming up, timing and weighing
_USUAL_SHARE = {"fused": 0.5, "array": 0.2}  # of the ceiling
_SETUP_SECONDS = 2e-8  # to draw a weight or an input
_TURNS_SECONDS = 0.3  # the turns of even the smallest workload
_ALWAYS_AFFORDABLE = 1.0  # seconds, until something has been timed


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


class _Entered(Protocol):
    @property
    def entrant(self) -> Entrant: ...


T = TypeVar("T", bound=_Entered)


class Outcome(NamedTuple, Generic[T]):
    """What came of one workload."""

    results: Sequence[T]
    skipped: list[Skipped]
    busy: bool  # other work was using the CPU just before or just after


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
    steps = _FEWEST_STEPS * entrant.floor(workload) / _USUAL_SHARE[entrant.engine]
    return _TURNS_SECONDS + steps + _SETUP_SECONDS * drawn


def within(
    deadline: float,
    workloads: Sequence[Workload],
    entrants: Sequence[Entrant],
    measure: Callable[[Workload, list[Entrant], float], Sequence[T]],
) -> Iterator[Outcome[T]]:
    """Measure each workload, from the smallest up, on as many entrants as fit before `deadline`.

    The deadline is on `time.perf_counter`. `measure` is given it too, and leaves out the entrants that it cannot begin.
    """
    paces, busy = [1.0], load.busy()  # a pace is what a workload took over what it was expected to take
    for workload in sorted(workloads, key=lambda workload: workload.flop):
        began, planned = time.perf_counter(), 0.0
        pace = max(1.0, min(paces[-2:]))  # one slow workload may only have compiled
        admitted, skipped = list[Entrant](), []
        for entrant in entrants:
            needed, first = _seconds_needed(entrant, workload), len(paces) == 1 and not admitted
            if began + pace * (planned + needed) <= deadline or (first and needed <= _ALWAYS_AFFORDABLE):
                admitted.append(entrant)
                planned += needed
            else:
                reason = f"it needs some {pace * needed:,.1f} s, more than --seconds leaves"
                skipped.append(Skipped(entrant, workload, reason))
        if not admitted:
            yield Outcome([], skipped, False)
            continue
        try:
            results, reason = measure(workload, admitted, deadline), "the time of --seconds ran out"
        except (MemoryError, DivergenceError) as error:
            results = []
            reason = "memory ran out" if isinstance(error, MemoryError) else "training diverges on random rows"
        timed = {result.entrant for result in results}
        skipped += [Skipped(entrant, workload, reason) for entrant in admitted if entrant not in timed]
        paces.append((time.perf_counter() - began) / planned)
        before, busy = busy, load.busy()
        yield Outcome(results, skipped, before or busy)


def in_time(entrants: Sequence[Entrant], deadline: float) -> Iterator[Entrant]:
    """The first, and the others while the deadline has not passed."""
    return (entrant for place, entrant in enumerate(entrants) if not place or time.perf_counter() < deadline)
