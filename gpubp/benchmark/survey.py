"""Is a GPU worth it? gpubp's devices, engines and precisions, side by side on the same work."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpubp.benchmark import hardware
from gpubp.benchmark.timing import Effort, Timing, race, repeated, stopwatch
from gpubp.benchmark.workload import COST_TOLERANCE, Workload, answer_gap
from gpubp.network import Network
from gpubp_kernels.backend import Array, HostArray

_EFFORT = Effort(turns=5, turn_seconds=0.03, patience=0.3)
_CHECK_STEPS = 3
_LEAST_STEPS = _CHECK_STEPS + 2 * (1 + _EFFORT.least_turns) + 1  # checked, timed in epochs of two, and weighed
_EPOCH_SECONDS, _EPOCH_STEPS, _EPOCH_VALUES = 0.005, 64, 1 << 24  # what an epoch aims at, and its limits


class Entrant(NamedTuple):
    device: str
    engine: str
    precision: str

    def __str__(self) -> str:
        return " ".join(self)


@dataclass(frozen=True)
class Result:
    entrant: Entrant
    workload: Workload
    step: Timing
    ceiling: float  # flop per second
    memory: int  # bytes at the peak, on the entrant's device and without the data
    transfer: float | None  # seconds to move a batch to the GPU, which `step` leaves out
    gap: float  # from the first entrant's costs, relatively

    @property
    def rows_per_second(self) -> float:
        return self.workload.batch / self.step.median

    @property
    def flops(self) -> float:
        return self.workload.flop / self.step.median

    @property
    def agrees(self) -> bool:
        return self.gap <= COST_TOLERANCE


class Skipped(NamedTuple):
    entrant: Entrant
    workload: Workload
    reason: str


def entrants(devices: Sequence[str], precisions: Sequence[str]) -> list[Entrant]:
    """The most telling first. Each has the precision that its engine really uses, so none comes twice."""
    found = (
        Entrant(device, engine, Workload((2, 2), 1, 1, precision=precision).network(device, engine).precision)
        for engine in ("fused", "array")
        for precision in precisions
        for device in devices
    )
    return list(dict.fromkeys(found))


class _Runner:
    """One entrant's network, with an epoch of rows on its device."""

    def __init__(self, entrant: Entrant, workload: Workload, x: HostArray, y: HostArray) -> None:
        self.entrant, self.workload = entrant, workload
        x, y = x[: workload.rows].astype(workload.dtype, copy=False), y[: workload.rows]
        self.x, self.y = (hardware.to_device(array, entrant.device) for array in (x, y))
        self.transfer = None
        if entrant.device != "cpu":
            self.transfer = stopwatch(repeated(partial(hardware.to_device, x, entrant.device))) / workload.steps
        self.net = self._network()
        self.costs: list[float] = []
        self.first = stopwatch(lambda steps: self.costs.extend(self._one_batch(self.net, steps)), _CHECK_STEPS)

    def _network(self) -> Network:
        return self.workload.network(self.entrant.device, self.entrant.engine)

    def _fit(self, net: Network, x: Array, y: Array, epochs: int) -> list[float]:
        return net.fit(x, y, epochs, self.workload.batch, self.workload.optimizer).cost

    def _one_batch(self, net: Network, steps: int) -> list[float]:
        return self._fit(net, self.x[: self.workload.batch], self.y[: self.workload.batch], steps)

    def train(self, epochs: int) -> None:
        self._fit(self.net, self.x, self.y, epochs)

    def result(self, epoch: Timing, reference: list[float]) -> Result:
        device, step = self.entrant.device, epoch.per(self.workload.steps)
        step = step._replace(compile=step.compile + max(0.0, self.first - _CHECK_STEPS * step.median))
        del self.net
        memory = hardware.peak_memory(lambda: self._one_batch(self._network(), 1), device)
        ceiling, gap = hardware.ceiling(device, self.entrant.precision), answer_gap([self.costs], [reference])
        return Result(self.entrant, self.workload, step, ceiling, memory, self.transfer, gap)


def _floor(entrant: Entrant, workload: Workload) -> float:
    """Seconds for a step's arithmetic at the device's ceiling. An update takes about as long as 32 rows."""
    return replace(workload, batch=workload.batch + 32).flop / hardware.ceiling(entrant.device, entrant.precision)


def compare(workload: Workload, field: Sequence[Entrant], seconds: float) -> Iterator[Result | Skipped]:
    """Time as many of `field` as should fit in `seconds`. All must reach the same costs on one batch."""
    admitted = {}
    for entrant in field:
        floor = _floor(entrant, workload)
        if (need := 2 * _LEAST_STEPS * floor) > max(seconds, _EFFORT.patience):
            yield Skipped(entrant, workload, f"it needs some {need:.2g} s more than --seconds leaves")
            continue
        seconds -= need
        steps = min(int(_EPOCH_SECONDS / floor), _EPOCH_STEPS, _EPOCH_VALUES // workload.batch // workload.layers[0])
        admitted[entrant] = replace(workload, steps=max(2, steps), precision=entrant.precision)
    if not admitted:
        return
    rows = replace(workload, steps=max(own.steps for own in admitted.values())).random_rows()
    runners = {}
    for entrant, own in admitted.items():
        try:
            runners[str(entrant)] = _Runner(entrant, own, *rows)
        except MemoryError:
            yield Skipped(entrant, workload, "out of memory")
    reference = next((runner.costs for runner in runners.values()), [])
    for name, epoch in race({name: runner.train for name, runner in runners.items()}, _EFFORT).items():
        yield runners[name].result(epoch, reference)


def survey(workloads: Sequence[Workload], field: Sequence[Entrant], seconds: float) -> Iterator[Result | Skipped]:
    """From the smallest workload up. Each gets a share of the time that is left, by its arithmetic."""
    deadline, waiting = time.perf_counter() + seconds, sorted(workloads, key=lambda workload: -workload.flop)
    while waiting:
        share = waiting[-1].flop ** 0.5 / sum(workload.flop**0.5 for workload in waiting)
        yield from compare(waiting.pop(), field, share * (deadline - time.perf_counter()))


class Verdict(NamedTuple):
    """A GPU's fused engine against the CPU's."""

    entrant: Entrant
    least: float  # times the CPU's speed, over the workloads that both ran
    most: float
    wins_from: Workload | None  # the smallest from which it wins on every larger one too
    wins_all: bool


def verdicts(results: Sequence[Result]) -> list[Verdict]:
    """Tensor cores are set against the CPU's float32."""
    fused = sorted((result for result in results if result.entrant.engine == "fused"), key=lambda r: r.workload.flop)

    def key(workload: Workload) -> object:
        return workload.layers, workload.batch, workload.dtype

    cpu = {key(result.workload): result.step.median for result in fused if result.entrant.device == "cpu"}
    gains: dict[Entrant, list[tuple[Workload, float]]] = {}
    for result in fused:
        if result.entrant.device != "cpu" and key(result.workload) in cpu:
            gain = cpu[key(result.workload)] / result.step.median
            gains.setdefault(result.entrant, []).append((result.workload, gain))
    found = []
    for entrant, pairs in gains.items():
        ratios = [gain for _, gain in pairs]
        start = max((i + 1 for i, gain in enumerate(ratios) if gain <= 1), default=0)
        wins_from = pairs[start][0] if start < len(pairs) else None
        found.append(Verdict(entrant, min(ratios), max(ratios), wins_from, start == 0))
    return found
