"""The engine for `device="cpu"`: it describes each call as a job, and has the compiled step run it."""

import math
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from time import monotonic
from typing import Any

import numpy as np

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.backend import Array, HostArray
from gpubp_kernels.contract import Data, Engine, NonFiniteInputError, ProcessGroup, Steps, share
from gpubp_kernels.cpu import host, plan, ranks
from gpubp_kernels.cpu.jobs import Runner
from gpubp_kernels.cpu.memory import PanelLayout
from gpubp_kernels.cpu.records import FORWARD, GRADIENT, SCAN, TRAIN
from gpubp_kernels.cpu.table import JobKind
from gpubp_kernels.formulas import UpdateRule
from gpubp_kernels.lowering import Goal

_KEPT_RUNNERS = 12
_FEW_VALUES = 8192
_CORES_SECONDS = 0.01  # for which the number of cores is taken as known: asking takes as long as a small step
_UNIT_SCALE = np.array([[1.0, 0.0]])
_FORWARD, _BACKWARD = Goal(), Goal(backward=True)


def _is_surely_finite(x: HostArray, scaling: HostArray | None) -> bool:
    """A test that costs less than starting a job. If the squares' sum fits a float32, so does each value."""
    if scaling is not None or x.dtype.kind == "u":
        return scaling is None
    return x.size <= _FEW_VALUES and float(np.vdot(x, x)) < 1e38


def _goal(steps: Steps) -> Goal:
    return Goal(True, steps.dropout) if steps.dropout else _BACKWARD


class CpuEngine(Engine):
    def __init__(
        self, architecture: Architecture, threads: int | None = None, target: host.Target | None = None
    ) -> None:
        super().__init__(architecture)
        self._threads, self._layout = (
            threads,
            PanelLayout(architecture, target or host.target(architecture.dtype.itemsize)),
        )
        self._slots = self._layout.allocate(1)
        self._choose = lru_cache(maxsize=64)(partial(plan.choose, architecture))
        self._useful_threads = lru_cache(maxsize=64)(partial(plan.useful_threads, architecture))
        self._runners: dict[tuple[Any, ...], Runner] = {}
        self._described: HostArray | None = None  # the outputs of the `predictor` whose job its runner still holds
        self._cores, self._cores_asked = 1, -math.inf
        self._measured: weakref.ref[Any] | None = None

    def read(self, slot: int) -> HostArray:
        return self._layout.read(self._slots[slot])

    def write(self, slot: int, flat: HostArray) -> None:
        self._layout.write(self._slots[slot], flat)

    def reset_moments(self, count: int) -> None:
        slots = self._layout.allocate(1 + count)
        slots[0] = self._slots[0]
        self._runners.clear()
        self._described = None
        self._slots = slots

    def place(self, data: Data, group: ProcessGroup | None = None) -> Data:
        if (dense := isinstance(x := data.x, np.ndarray)) and _is_surely_finite(x, data.scaling):
            return data
        mine = share(x.shape[0], group)
        if not dense:
            values = x.data[x.indptr[mine.start] : x.indptr[mine.stop]]
            if values.size and not (np.isfinite(values.min()) and np.isfinite(values.max())):
                raise NonFiniteInputError
        elif mine:
            self._pass_over(SCAN, Data(x if group is None else x[mine.start : mine.stop], scaling=data.scaling))
        return data

    def train(self, data: Data, steps: Steps) -> HostArray:
        if steps.group is not None:
            return self._train_in_group(data, steps, steps.group)
        runner = self._runner(TRAIN, data, steps.batch, _goal(steps), steps.rule)
        runner.describe(data, steps.batch, steps.factors, steps, self.steps)
        try:
            runner.run()
        finally:  # a job runs to its end even after Ctrl-C
            self.steps += runner.job.taken
        return runner.objectives(len(steps.factors))

    def forward(self, data: Data) -> tuple[float, Array]:
        outputs = np.empty((data.x.shape[0], self.architecture.sizes[-1]), self.architecture.dtype)
        return self._pass_over(FORWARD, data, _UNIT_SCALE, outputs)[0], outputs

    def predictor(self, data: Data) -> Callable[[HostArray], HostArray]:
        """Describing a job takes longer than running a small one. So it is described on arrays of its own, and again
        only if another call has used the runners since."""
        inputs = data.x.copy()
        data = Data(inputs, scaling=data.scaling)
        outputs = np.empty((len(inputs), self.architecture.sizes[-1]), self.architecture.dtype)
        runner: Runner  # whose memory `repeat` uses, even once the engine has let it go
        repeat: Callable[[], int]

        def predict(x: HostArray) -> HostArray:
            nonlocal runner, repeat
            inputs[...] = x
            if self._described is not outputs:
                runner = self._pass_over(FORWARD, data, _UNIT_SCALE, outputs)[1]
                repeat, self._described = runner.repeater(), outputs
            elif repeat():
                raise NonFiniteInputError
            return outputs.copy()

        return predict

    def classify(self, data: Data) -> tuple[float, float]:
        cost, runner = self._pass_over(FORWARD, data)
        return cost, float(runner.memory.slices["right"].sum())

    def gradient(self, data: Data, scale: float) -> tuple[float, HostArray]:
        cost, runner = self._pass_over(GRADIENT, data, np.array([[scale, 0.0]]), goal=_BACKWARD)
        return cost, self._layout.read(runner.memory.gradient[0])

    def backward(self, data: Data, inputs: bool) -> tuple[Array, Array | None]:
        by_input = np.empty(data.x.shape, self.architecture.dtype) if inputs else None
        runner = self._pass_over(GRADIENT, data, _UNIT_SCALE, by_input, Goal(True, given=True, inputs=inputs))[1]
        return self._layout.read(runner.memory.gradient[0]), by_input

    def runner_in_stages(self, data: Data, steps: Steps) -> Runner:
        """For a step on all of `data` at once, in which each stage is a phase that can be run alone."""
        rows = data.x.shape[0]
        choice = plan.Choice(self._thread_count(TRAIN, rows), "stages", rows)
        runner = self._runner(TRAIN, data, rows, _goal(steps), steps.rule, choice)
        runner.describe(data, rows, steps.factors[:1], steps, self.steps)
        return runner

    def _pass_over(
        self, task: int, data: Data, factors: HostArray = _UNIT_SCALE, outputs: Array = None, goal: Goal = _FORWARD
    ) -> tuple[float, Runner]:
        """One job over all the rows, in their own order."""
        if not isinstance(data.x, np.ndarray):
            self.place(data)
        if task == FORWARD:
            self._described = None
        runner = self._runner(task, data, data.x.shape[0], goal)
        runner.describe(data, data.x.shape[0], factors, outputs=outputs)
        runner.run()
        if runner.job.failed:
            raise NonFiniteInputError
        return runner.job.total, runner

    def _train_in_group(self, data: Data, steps: Steps, group: ProcessGroup) -> HostArray:
        """Every rank follows rank 0's layout and plan, so that their gradients line up and their bits agree."""
        rows, target = -(-steps.batch // group.size), self._layout.target
        own = np.array([target.vector_bytes, self._thread_count(TRAIN, rows)], np.int64)
        vector_bytes, slices = np.frombuffer(group.broadcast(own.tobytes()), np.int64).tolist()
        if vector_bytes != target.vector_bytes:
            self._lay_out(PanelLayout(self.architecture, target._replace(vector_bytes=vector_bytes)))
        choice = plan.in_stages(self.architecture, rows, slices, self._layout.target)
        return ranks.train(self, self._runner(TRAIN, data, rows, _goal(steps), steps.rule, choice), data, steps, group)

    def _lay_out(self, layout: PanelLayout) -> None:
        slots = layout.allocate(len(self._slots))
        for index, slot in enumerate(slots):
            layout.write(slot, self.read(index))
        self._runners.clear()
        self._described = None
        self._layout, self._slots = layout, slots

    def _thread_count(self, task: int, rows: int) -> int:
        useful = self._useful_threads(rows, task, self._layout.target.lanes)
        if useful == 1:
            return 1
        if not self._threads and (now := monotonic()) > self._cores_asked + _CORES_SECONDS:
            self._cores, self._cores_asked = host.available_threads(), now
        most = self._threads or self._cores
        return useful if useful < most else most

    def _runner(
        self,
        task: int,
        data: Data,
        rows: int,
        goal: Goal,
        rule: UpdateRule | None = None,
        choice: plan.Choice | None = None,
    ) -> Runner:
        """The memory and kernels for steps of `rows` rows. A few are kept, as calls alternate."""
        x, sparse = data.x, not isinstance(data.x, np.ndarray)
        if choice is None:
            threads = self._thread_count(task, rows)
            choice = self._choose(rows, task, threads, self._layout.target, sparse)
        kind = (
            task,
            choice,
            x.dtype.itemsize,
            data.scaling is not None,
            self._most_entries(x, choice.chunk) if sparse else None,
            0 if data.y is None else data.y.ndim,
            rule,
            goal,
        )
        if (runner := self._runners.get(kind)) is None:
            if len(self._runners) == _KEPT_RUNNERS:
                del self._runners[next(iter(self._runners))]
            runner = self._runners[kind] = Runner(self._layout, self._slots, JobKind(*kind))
        return runner

    def _most_entries(self, x: Any, chunk: int) -> int:
        """A bound on a chunk's non-zeros. As a power of 2, it is the same for most data of a kind."""
        if self._measured is None or self._measured() is not x:
            self._longest_row, self._measured = int(np.diff(x.indptr).max()), weakref.ref(x)
        return 1 << min(x.nnz, chunk * self._longest_row).bit_length()
