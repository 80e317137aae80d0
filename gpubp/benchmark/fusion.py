"""What fusion gains: the delta and gradient kernels alone, beside the same equations in NumPy or CuPy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpubp.benchmark.entrants import Entrant, first_costs, gap, in_time
from gpubp.benchmark.timing import BRIEF, Run, Timing, race
from gpubp.benchmark.workload import Workload
from gpubp.network import Network
from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import Data, Steps
from gpubp_kernels.isolated import KernelName, isolate


@dataclass(frozen=True)
class KernelResult:
    entrant: Entrant
    workload: Workload
    kernel: KernelName
    layer: int  # from 1, as in delta[l] and W[l]
    flop: int
    fused: Timing
    unfused: Timing
    gap: float  # between the two engines' first costs, relatively

    @property
    def name(self) -> str:
        return f"{self.kernel} {self.layer}"

    @property
    def steady(self) -> bool:
        return self.fused.steady and self.unfused.steady

    @property
    def speedup(self) -> float:
        return self.unfused.median / self.fused.median


def _kernels(workload: Workload) -> list[tuple[KernelName, int, int]]:
    """Each one's name, layer and arithmetic. Of layers with equal shapes, the first stands for all."""
    sizes, first = workload.layers, dict[tuple[KernelName, int, int], int]()
    for layer in range(1, len(sizes) - 1):
        first.setdefault(("delta", sizes[layer], sizes[layer + 1]), layer)
    for layer in range(1, len(sizes)):
        first.setdefault(("gradient", sizes[layer - 1], sizes[layer]), layer)
    return [(kernel, layer, 2 * workload.batch * m * n) for (kernel, m, n), layer in first.items()]


def _run(net: Network, workload: Workload, rows: tuple[HostArray, HostArray], kernel: KernelName, layer: int) -> Run:
    rule = workload.optimizer.rule
    coefficients = rule.table(np.array([1]), np.array(0.0))  # a learning rate of 0, so repeats change nothing
    steps = Steps(rule, coefficients, np.array([[1 / workload.batch, 0.0]]), 0, workload.batch, key=0, epoch=None)
    return isolate(net._engine, kernel, layer - 1, net._engine.place(Data(*rows)), steps)


def _compare(workload: Workload, entrant: Entrant, deadline: float) -> list[KernelResult]:
    rows = workload.random_rows()
    nets = {"fused": entrant.network(workload), "unfused": entrant._replace(engine="array").network(workload)}
    difference = gap(*(first_costs(net, workload, *rows) for net in nets.values()))
    results = []
    for kernel, layer, flop in _kernels(workload):
        runs = {name: _run(net, workload, rows, kernel, layer) for name, net in nets.items()}
        timings = race(runs, BRIEF, deadline=deadline)
        results.append(KernelResult(entrant, workload, kernel, layer, flop, gap=difference, **timings))
    return results


def measure(workload: Workload, entrants: Sequence[Entrant], deadline: float) -> list[KernelResult]:
    """Each fused entrant against the array engine on its device."""
    own = {entrant: replace(workload, steps=1, precision=entrant.precision) for entrant in entrants}
    return [result for entrant in in_time(entrants, deadline) for result in _compare(own[entrant], entrant, deadline)]
