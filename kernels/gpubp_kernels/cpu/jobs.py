"""Jobs for the compiled step: linking the kernels that one needs, describing it, and running it."""

import ctypes
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from gpubp_kernels import counters
from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import Data, Steps
from gpubp_kernels.cpu import compiler, epilogues, gather, plan, processor, sparse_tiles, threads, tiles
from gpubp_kernels.cpu.memory import PanelLayout, address
from gpubp_kernels.cpu.records import DONE, JOB, SCAN
from gpubp_kernels.cpu.staffing import Staffing
from gpubp_kernels.cpu.table import JobKind, kernel
from gpubp_kernels.cpu.workspace import Workspace

ALL_PHASES = 1 << 62
_WAKE_WORK = 1_000_000  # vector FMAs, about 0.1 ms: a shorter call is over before a sleeping thread could join it
_CLOSE_SECONDS = 5e-4  # but if such calls follow each other this closely, it stays awake for them
_SURE_WORK = 500_000  # for each slice of a step, about 50 us: more threads always gain
_LONG_WORK = 500_000_000  # about 0.1 s on one core: Ctrl-C does not wait for the end of a longer step
_ALWAYS: tuple[compiler.KernelWriter, ...] = (gather.shuffle, processor.set_mode, processor.relax)
_MATMULS: tuple[compiler.KernelWriter, ...] = (
    tiles.dense,
    sparse_tiles.sparse,
    tiles.count,
    tiles.add,
)


class _JobFields(ctypes.Structure):
    """`records.Job` for Python. A field is set several times as fast as in a NumPy record."""

    _fields_ = tuple((name, np.ctypeslib.as_ctypes_type(JOB[name])) for name in JOB.names or ())


class Runner:
    """Runs jobs of one kind on the parameters and moments in `slots`."""

    def __init__(self, layout: PanelLayout, slots: HostArray, kind: JobKind) -> None:
        self._step = compiler.as_function(compiler.numba_function("step", "run"))
        self.layout, self.kind, self.memory = layout, kind, Workspace(layout, kind)
        self.job = _JobFields.from_buffer(self.memory.job)
        self.job.task, self.job.x_item, self.job.end_phase = kind.task, kind.x_item, ALL_PHASES
        self.memory.plan["parameters"], self.memory.plan["sleep"] = address(slots), threads.yield_address()
        self._link()
        self._row_work = plan.step_work(layout.architecture, 64, kind.task, layout.target.lanes) / 64
        self._long, self._objectives = False, np.empty(0)
        self._settings: tuple[Any, ...] = ()
        self._slices, self._last_began, self._staffing = address(self.memory.slices), 0.0, Staffing()
        self._phases_done = self.memory.slices.view(np.int64)[DONE // 8 :].data
        self._arrays: tuple[Any, ...] = ()

    def _link(self) -> None:
        """The kernels that are not a stage's own."""
        kind, target, links = self.kind, self.layout.target, self.memory.plan
        listed = (sparse_tiles.listed,) * (kind.entries is not None)
        matmuls = _MATMULS + (tiles.transpose, tiles.dots, epilogues.measure) * kind.goal.backward + listed
        links["run"] = compiler.numba_function("step", "run")
        for write in _ALWAYS + matmuls * (kind.task != SCAN):
            links[write.__name__] = kernel(write, target)
        if kind.task != SCAN:
            compiler.numba_function("matmuls", "join")  # now, so that other layer sizes will compile nothing
        if kind.goal.backward:
            links["finish"] = compiler.numba_function("stages", "finish_gradient")
        if kind.rule:
            links["update"] = kernel(epilogues.update, target, kind.rule)

    def describe(
        self,
        data: Data,
        batch: int,
        factors: HostArray,
        steps: Steps | None = None,
        lifetime_step: int = 0,
        outputs: HostArray | None = None,
    ) -> None:
        """Write the fields that jobs of this kind use. The caller keeps the arrays alive until it has run."""
        job, (x, y, weight, y_scale, y_shift, scaling) = self.job, data
        n_rows, count = x.shape[0], len(factors)
        if self.kind.entries is not None:
            self._arrays = tuple(
                map(np.ascontiguousarray, (x.data, x.indices, x.indptr.astype(x.indices.dtype, copy=False)))
            )
            x, indices, indptr = self._arrays
            job.indptr, job.indices, job.index_bytes = address(indptr), address(indices), indices.itemsize
        job.x, job.y, job.factors = address(x), address(y), address(factors)
        if scaling is not None:
            job.scaling = address(scaling)
        job.weight = 0 if weight is None else address(weight)
        if steps is None:
            job.outputs = address(outputs)
        else:
            job.coefficients, job.lifetime_step = address(steps.coefficients), lifetime_step
        settings = n_rows, batch, count, y_scale, y_shift, steps and (steps.start, steps.epoch, steps.key, steps.clip)
        if settings != self._settings:  # in a stream of batches, they stay the same
            self._settings = ()
            job.n_rows, job.batch, job.steps, job.x_row = n_rows, batch, count, x.itemsize * x.shape[-1]
            job.y_row, job.y_scale, job.y_shift = 0 if y is None else y.nbytes // n_rows, y_scale, y_shift
            if steps is not None:
                job.start, job.clip, job.key, job.epoch = steps.start, steps.clip, steps.key, steps.epoch or 0
                job.order_mask, job.order_shift = (0, 0) if steps.epoch is None else counters.order_domain(n_rows)
                job.coefficients_row = 8 * steps.coefficients.shape[1]
                job.batch_offset, job.stored, job.first_phase, job.end_phase = 0, False, 0, ALL_PHASES
            self._long, self._settings = self._row_work * batch > _LONG_WORK, settings
        job.alone = self._make_room(count, batch)
        self._rewind(count)

    def _rewind(self, count: int) -> None:
        job = self.job
        job.ticket, job.stop = self._phases_done[0], count
        job.taken_rows = job.cancelled = job.taken = job.failed = 0

    def _make_room(self, count: int, batch: int) -> bool:
        """Ready the objectives for `count` steps, and tell whether this thread should take them alone."""
        slices = self.kind.choice.slices
        if len(self._objectives) < slices * count:
            self._objectives = np.zeros(slices * count)
            self.job.objectives = address(self._objectives)
        if slices == 1 or self._row_work * (batch + 4) * count >= _WAKE_WORK:
            return slices == 1
        earlier, self._last_began = self._last_began, perf_counter()
        return self._last_began - earlier > _CLOSE_SECONDS

    def run(self) -> None:
        if self._long:
            threads.run_interruptibly(self._run_here, partial(setattr, self.job, "cancelled", True))
        else:
            self._run_here()

    def _run_here(self) -> None:
        job, slices = self.job, self.kind.choice.slices
        if job.alone:
            self._step(self._slices)
        elif self._row_work * job.batch > _SURE_WORK * slices:
            threads.run_together(self._slices, slices)
        else:
            job.alone, began = self._staffing.alone, perf_counter()
            self._step(self._slices) if job.alone else threads.run_together(self._slices, slices)
            self._staffing.note(perf_counter() - began, job.steps * job.batch + 1)

    def repeater(self) -> Callable[[], int]:
        """What runs the job, which has one step, afresh on what its arrays then hold, and returns whether it failed."""
        if self.kind.choice.slices == 1:
            return partial(compiler.as_function(compiler.numba_function("pool", "run_again")), self._slices)

        def repeat() -> int:
            self.job.alone = self._make_room(1, self.job.batch)
            self._rewind(1)
            self._run_here()
            return int(self.job.failed)

        return repeat

    def objectives(self, count: int) -> HostArray:
        """Those of a job of `count` steps."""
        return self._objectives[:count].copy()

    def run_phases(self, phases: range) -> None:
        """Run part of the job's step."""
        job, self._settings = self.job, ()
        job.first_phase, job.end_phase, job.ticket = phases.start, phases.stop, self._phases_done[0]
        self.run()

    def repeat_phase(self, phase: int, count: int) -> None:
        """Run one phase again and again, on what the earlier ones left in memory."""
        job = self.job
        job.alone, job.steps, job.stop = self._make_room(count, job.batch), count, count
        self.run_phases(range(phase, phase + 1))
