"""Is a GPU worth it? Whole training steps, on each of gpubp's entrants in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpubp.benchmark import hardware
from gpubp.benchmark.entrants import CHECK_STEPS, Entrant, first_costs, gap, in_time
from gpubp.benchmark.timing import BRIEF, Timing, race, repeated, stopwatch
from gpubp.benchmark.workload import Workload
from gpubp_kernels.backend import HostArray

_EPOCH_SECONDS, _EPOCH_STEPS, _EPOCH_VALUES = 0.005, 256, 1 << 23  # what an epoch aims at, and its limits
_LONGEST_EPOCH = 0.1  # seconds: under load, threads that wait for each other can be a hundred times slower


@dataclass(frozen=True)
class Result:
    entrant: Entrant
    workload: Workload
    step: Timing
    memory: int  # bytes at the peak, on the entrant's device and without the data
    transfer: float | None  # seconds to move a batch to the GPU, which `step` leaves out
    gap: float  # of its first costs from the first entrant's, relatively

    @property
    def steady(self) -> bool:
        return self.step.steady

    @property
    def rows_per_second(self) -> float:
        return self.workload.batch / self.step.median

    @property
    def flops(self) -> float:
        return self.workload.flop / self.step.median


class _Runner:
    """One entrant's network, with an epoch of rows on its device."""

    def __init__(self, entrant: Entrant, workload: Workload, x: HostArray, y: HostArray) -> None:
        self.entrant, self.workload = entrant, workload
        self.host_rows = x[: workload.rows].astype(workload.dtype, copy=False), y[: workload.rows]
        self._upload()
        self.net = entrant.network(workload)
        self.warm_up = stopwatch(repeated(self._check))
        if workload.steps > 2:
            self._shorten_if_slow()

    def _shorten_if_slow(self) -> None:
        step = stopwatch(repeated(lambda: first_costs(self.net, self.workload, self.x, self.y))) / CHECK_STEPS
        if step * self.workload.steps > _LONGEST_EPOCH:
            self.workload = replace(self.workload, steps=max(2, int(_LONGEST_EPOCH / step)))
            x, y = (array[: self.workload.rows] for array in self.host_rows)
            self.host_rows = x, y
            self._upload()

    def _upload(self) -> None:
        self.x, self.y = (hardware.to_device(array, self.entrant.device) for array in self.host_rows)

    def _check(self) -> None:
        self.costs = first_costs(self.net, self.workload, self.x, self.y)

    def train(self, epochs: int) -> None:
        self.net.fit(self.x, self.y, epochs, self.workload.batch, self.workload.optimizer)

    def _start_afresh(self) -> None:
        batch = self.workload.batch
        self.entrant.network(self.workload).fit(self.x[:batch], self.y[:batch], 1, batch, self.workload.optimizer)

    def result(self, epoch: Timing, reference: list[float]) -> Result:
        device, step = self.entrant.device, epoch.per(self.workload.steps)
        step = step._replace(compile=step.compile + max(0.0, self.warm_up - CHECK_STEPS * step.median))
        del self.net
        transfer = None if device == "cpu" else stopwatch(repeated(self._upload)) / self.workload.steps
        memory = hardware.peak_memory(self._start_afresh, device)
        return Result(self.entrant, self.workload, step, memory, transfer, gap(self.costs, reference))


def _with_epoch(workload: Workload, entrant: Entrant) -> Workload:
    most = min(_EPOCH_STEPS, _EPOCH_VALUES // (workload.batch * (workload.layers[0] + workload.layers[-1])))
    steps = max(2, min(int(_EPOCH_SECONDS / entrant.floor(workload)), most))
    return replace(workload, steps=steps, precision=entrant.precision)


def measure(workload: Workload, entrants: Sequence[Entrant], deadline: float) -> list[Result]:
    """All start from the same weights and rows. A faster entrant has a longer epoch."""
    own = {entrant: _with_epoch(workload, entrant) for entrant in entrants}
    rows = replace(workload, steps=max(each.steps for each in own.values())).random_rows()
    runners = {str(entrant): _Runner(entrant, own[entrant], *rows) for entrant in in_time(entrants, deadline)}
    epochs = race({name: runner.train for name, runner in runners.items()}, BRIEF, deadline=deadline)
    reference = runners[str(entrants[0])].costs
    return [runner.result(epochs[name], reference) for name, runner in runners.items()]


class Verdict(NamedTuple):
    """A GPU's fused engine against the CPU's."""

    entrant: Entrant
    least: float  # times the CPU's speed, over the workloads that both ran
    most: float
    wins_from: Workload | None  # the smallest from which it wins on every larger one too


def verdicts(results: Sequence[Result]) -> list[Verdict]:
    """Tensor cores are set against the CPU's float32."""

    def job(result: Result) -> object:
        return result.workload.layers, result.workload.batch, result.entrant.precision == "float64"

    fused = sorted((result for result in results if result.entrant.engine == "fused"), key=lambda r: r.workload.flop)
    on_cpu = {job(result): result.step.median for result in fused if result.entrant.device == "cpu"}
    gains: dict[Entrant, list[float]] = {}
    wins_from: dict[Entrant, Workload | None] = {}
    for result in fused:
        if result.entrant.device != "cpu" and job(result) in on_cpu:
            gain = on_cpu[job(result)] / result.step.median
            gains.setdefault(result.entrant, []).append(gain)
            wins_from[result.entrant] = (wins_from.get(result.entrant) or result.workload) if gain > 1 else None
    return [Verdict(entrant, min(own), max(own), wins_from[entrant]) for entrant, own in gains.items()]
