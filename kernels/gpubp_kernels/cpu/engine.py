"""The engine for `device="cpu"`: it describes each call as a job, and has the compiled step run it."""

import importlib
import math
import struct
from functools import cache, lru_cache
from typing import Any

import numpy as np

from gpubp_kernels import counters
from gpubp_kernels.backend import Array, HostArray
from gpubp_kernels.contract import Architecture, Data, Engine, NonFiniteInputError, Steps, Team
from gpubp_kernels.cpu import compiler, epilogues, gather, head, host, plan, processor, threads, tiles
from gpubp_kernels.cpu.memory import Layout, Workspace, address
from gpubp_kernels.cpu.records import FORWARD, GRADIENT, JOB, SCAN, TRAIN

_JOB = struct.Struct("".join("d" if JOB[name] == np.float64 else "q" for name in JOB.names or ()))
_RESULTS = struct.Struct("qqqd")  # the job's last fields
_WAKE_WORK = 1_000_000  # vector FMAs, about 0.1 ms: a shorter call is over before a sleeping thread could join it
_KEPT_WORKSPACES = 6
_UNIT_SCALE = np.array([1.0, 0.0])
_ALWAYS: tuple[compiler.Kernel, ...] = (gather.shuffle, processor.set_mode, processor.relax)
_PRODUCTS: tuple[compiler.Kernel, ...] = (tiles.dense, tiles.sparse, tiles.count, tiles.add, gather.prefetch)
_BACKWARD: tuple[compiler.Kernel, ...] = (tiles.transpose, epilogues.measure)
_step_work = lru_cache(maxsize=256)(plan.step_work)
_kernel = lru_cache(maxsize=1024)(compiler.kernel)


@cache
def _numba_function(module: str, name: str) -> int:
    """Importing these modules compiles them, so that is left until the disk cache has been tried."""
    return compiler.compiled(name, module, lambda: getattr(importlib.import_module(f"{__package__}.{module}"), name))


class CpuEngine(Engine):
    def __init__(
        self, architecture: Architecture, threads: int | None = None, target: host.Target | None = None
    ) -> None:
        super().__init__(architecture)
        self._threads, self._target = threads, target or host.target(architecture.dtype.itemsize)
        self._layout = Layout(architecture, self._target)
        self._slots = self._layout.allocate(1)
        self._workspaces: dict[Any, Workspace] = {}

    def read(self, slot: int) -> HostArray:
        return self._layout.read(self._slots[slot])

    def write(self, slot: int, flat: HostArray) -> None:
        self._layout.write(self._slots[slot], flat)

    def reset_moments(self, count: int) -> None:
        slots = self._layout.allocate(1 + count)
        slots[0] = self._slots[0]
        self._workspaces.clear()
        self._slots = slots

    def place(self, data: Data, team: Team | None = None) -> Data:
        if isinstance(data.x, np.ndarray):
            self._run(SCAN, data)
        elif not np.isfinite(data.x.data).all():
            raise NonFiniteInputError
        return data

    def train(self, data: Data, steps: Steps) -> float:
        return self._run(TRAIN, data, steps.factors, steps)[0]

    def forward(self, data: Data) -> tuple[float, Array]:
        outputs = np.empty((data.x.shape[0], self.architecture.sizes[-1]), self.architecture.dtype)
        return self._run(FORWARD, data, outputs=outputs)[0], outputs

    def gradient(self, data: Data, scale: float) -> tuple[float, HostArray]:
        cost, workspace = self._run(GRADIENT, data, np.array([scale, 0.0]))
        return cost, self._layout.read(workspace.gradient[0])

    def _run(
        self, task: int, data: Data, factors: HostArray = _UNIT_SCALE, steps: Steps | None = None, outputs: Array = None
    ) -> tuple[float, Workspace]:
        x, y, weight, y_scale, y_shift, scaling = data
        target, formulas, n_rows = self._target, self.architecture.head, x.shape[0]
        batch, count, dropout = (n_rows, 1, ()) if steps is None else (steps.batch, len(factors), steps.dropout)
        work = _step_work(self.architecture.sizes, batch, task, target.lanes)
        if isinstance(x, np.ndarray):
            workspace = self._workspace(task, batch, work, dropout, None)
            bring, lists = _kernel(gather.gather, target, x.itemsize, scaling is not None), (0, 0, 0)
        else:
            if steps is None:
                self.place(data)
            indptr, indices = np.ascontiguousarray(x.indptr, x.indices.dtype), np.ascontiguousarray(x.indices)
            workspace = self._workspace(task, batch, work, dropout, x)
            bring, lists = (
                _numba_function("lists", "list_entries"),
                (address(indptr), address(indices), indices.itemsize),
            )
            x = np.ascontiguousarray(x.data)
        cost, targets = 0, (0, 0, 0)
        if y is not None and task != SCAN:
            cost = _kernel(head.cost, target, formulas.cost, formulas.delta if task > FORWARD else None, y.ndim == 1)
            targets = address(y), y.nbytes // n_rows, address(weight)
        if steps is None:
            update, training = 0, (0, 0, 0, 0.0, 0, 0, 0, 0)
        else:
            update, table = _kernel(epilogues.update, target, steps.rule), steps.coefficients
            order = (0, 0, 0) if steps.epoch is None else (steps.epoch, *counters.order_domain(n_rows))
            training = (steps.start, address(table), 8 * table.shape[1], steps.clip, steps.key, *order)
        alone = len(workspace.threads) == 1 or work * count < _WAKE_WORK
        tallies = np.empty(len(workspace.threads) * count)
        _JOB.pack_into(
            workspace.job, 0, task, bring, cost, update,
            address(x), x.itemsize * x.shape[-1], x.itemsize, n_rows, *targets, y_scale, y_shift,
            address(scaling), address(outputs), *lists, batch, count, address(factors), *training,
            self.steps, address(tallies), alone, workspace.ticket, 0, count, 0, 0.0,
        )  # fmt: skip
        run, before = threads.as_function(_numba_function("step", "run")), self.steps
        self.steps += count * (task == TRAIN)
        if alone:
            run(workspace.threads[0])
        else:
            threads.run_together(run, workspace.threads)
        workspace.ticket, stop, failed, total = _RESULTS.unpack_from(workspace.job, _JOB.size - _RESULTS.size)
        if failed and task != TRAIN:
            raise NonFiniteInputError
        if failed:
            self.steps = before + stop
        return math.nan if failed else total, workspace

    def _workspace(self, task: int, batch: int, work: int, dropout: tuple[float, ...], sparse: Any) -> Workspace:
        target, backward, sizes = self._target, task > FORWARD, self.architecture.sizes
        limit = (
            1 if work < 2 * plan._SLICE_WORK else min(self._threads or host.available_threads(), threads.MAX_THREADS)
        )
        choice, entries = plan.choose(sizes, batch, task, limit, target, sparse is not None), None
        if sparse is not None:
            entries = 1 << min(sparse.nnz, choice.chunk * int(np.diff(sparse.indptr).max())).bit_length()
        key = choice, task, dropout, entries
        if key in self._workspaces:
            return self._workspaces[key]
        if len(self._workspaces) == _KEPT_WORKSPACES:
            del self._workspaces[next(iter(self._workspaces))]
        workspace = Workspace(self._layout, choice, task, entries)
        workspace.plan["parameters"], workspace.plan["sleep"] = address(self._slots), threads.yield_address()
        for write in _ALWAYS + _PRODUCTS + _BACKWARD * backward + (tiles.listed,) * (sparse is not None):
            workspace.plan[write.__name__] = _kernel(write, target)
        if task == FORWARD:
            workspace.plan["output"] = _kernel(head.output, target, self.architecture.head.output)
        for layer, unit, rate in zip(
            workspace.layers, self.architecture.hidden, dropout or [0.0] * len(sizes), strict=False
        ):
            unit = unit.dropped if rate else unit
            layer["activate"] = _kernel(epilogues.activate, target, unit, backward and unit.slope_from_value is None)
            layer["hadamard"] = _kernel(epilogues.hadamard, target, unit) if backward else 0
            layer["threshold"], layer["boost"] = counters.dropout_threshold(rate), 1 / (1 - rate)
        self._workspaces[key] = workspace
        return workspace
