"""The engine for `device="cuda"`: it finds each call a feed for its rows, and a plan or else the array engine."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.backend import Array, HostArray, is_sparse, on_gpu, to_host
from gpubp_kernels.contract import (
    Data,
    Engine,
    NonFiniteInputError,
    ProcessGroup,
    Steps,
    Wait,
    share,
)
from gpubp_kernels.cuda import choice, collective, feed, sweeps
from gpubp_kernels.cuda.array_engine import GpuArrayEngine
from gpubp_kernels.cuda.executor import Executor, PlanChoice
from gpubp_kernels.cuda.feed import Feed, feed_for
from gpubp_kernels.cuda.gpu import Gpu, clear
from gpubp_kernels.cuda.interrupts import uninterrupted
from gpubp_kernels.cuda.layout import ceil_div, power_of_two
from gpubp_kernels.cuda.selection import Selector
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.trainer import Trainer, heights
from gpubp_kernels.cuda.trial import Form, Task
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.lowering import Goal

T = TypeVar("T")

_TRAINING_SHARE = 8  # a step's work buffers take up to this fraction of the card; a larger batch goes in chunks
_CHUNK_BYTES = 512 << 20  # the same, for calls that may choose their own chunks
_HELD_OUTPUTS = 1 << 26  # values that wait on the device for their copy to the host


class CudaEngine(Engine):
    """All work goes on the caller's current stream, and is finished when a call returns or a result is waited for.

    `forced_plan`, which is then not checked, and `forced_capacity` overrule the choice of plan and of the rows to take
    at once.
    """

    forced_plan: str | None = None
    forced_capacity = 0

    def __init__(self, architecture: Architecture, gpu: Gpu, autotune: bool = False) -> None:
        self.architecture, self._gpu = architecture, gpu
        precision = choice.precision_in_use(architecture.precision, gpu.limits)
        with gpu.selected(), self._naming_sizes():
            self.state = DeviceState(gpu, replace(architecture, precision=precision))
            self.state.settle()
        super().__init__(architecture)
        self.precision, self.selector = precision, Selector(self.state, autotune)
        self._has_trained = False

    @property
    def steps(self) -> int:
        before = self.state.steps_before_trial
        return self.state.steps if before is None else before

    @steps.setter
    def steps(self, count: int) -> None:
        self.state.steps = self.state.launched = count

    def read(self, slot: int) -> HostArray:
        with nullcontext() if self.state.crashed else self._call():
            return self.state.read(slot)

    def write(self, slot: int, flat: HostArray) -> None:
        with self._call():
            self.state.write(slot, flat)

    def reset_moments(self, count: int) -> None:
        state = self.state
        with self._call():
            if len(state.slots) != 1 + count:
                self.selector.forget_executors()  # their programs hold the old address
                slots = self._gpu.xp.empty((1 + count, state.layout.size), state.slots.dtype)
                slots.data.copy_from_device_async(state.slots.data, state.slots[0].nbytes)
                state.settle()  # the old array goes back to the pool of the stream that made it
                state.slots = slots
            clear(state.slots[1:])(self._gpu.stream)

    def place(self, data: Data, group: ProcessGroup | None = None) -> Data:
        state = self.state
        with self._call():
            if on_gpu(data.x) or (not is_sparse(data.x) and self._has_room(feed.n_bytes(data))):
                data = feed.resident(state, data)
            inputs = data._replace(y=None, weight=None)
            if not (self.forced_plan or self.selector.can_scan()):
                self._by_arrays(lambda engine: engine.check_inputs(inputs, group))
            elif not sweeps.is_finite(
                state, feed_for(state, inputs, False if group else None), share(data.x.shape[0], group)
            ):
                raise NonFiniteInputError
        return data

    def train(self, data: Data, steps: Steps) -> HostArray:
        with closing(self.pipeline(data)) as pipeline:
            return pipeline.start(steps)()

    def pipeline(self, data: Data) -> "_Pipeline":
        return _Pipeline(self, data)

    def _trainer(self, rows: Feed, steps: Steps, agreed: bool) -> Trainer | None:
        """None if no plan works here or, unless the ranks have `agreed` on that before, on another rank's GPU."""
        group, data = steps.group, rows.data
        if (needed := steps.coefficients.shape[1]) > (most := self.state.records.length("Step", "coefficients")):
            raise ValueError(f"on a GPU an optimizer may use {most} constants and settings; this one has {needed}")
        batch, goal = ceil_div(steps.batch, group.size if group else 1), Goal(backward=True, dropout=steps.dropout)
        capacity = self._rows_at_once(batch, self._gpu.limits.memory // _TRAINING_SHARE, goal)
        work = Work(capacity, goal, rows.plain, layerwise=group is not None)
        task = Task(work, Form.of(data), steps.rule, steps.clip > 0, stores=group is not None or batch > capacity)
        executor = self._executor(task, heights(data.x.shape[0], steps.batch, capacity, group))
        if group and not agreed:
            without = np.array([float(executor is None)])
            group.start_all_reduce(without)()
            executor = self._noted(task, None) if without[0] else executor
        if executor is None:
            return None
        return Trainer(executor, rows, steps, collective.connect(self._gpu, group) if group else None)

    def forward(self, data: Data) -> tuple[float, Array]:
        n_rows, n_out = data.x.shape[0], self.architecture.sizes[-1]
        if parts := _parts(data, n_out):
            outputs, cost = np.empty((n_rows, n_out), self.architecture.dtype), 0.0
            for part in parts:
                more, outputs[part] = self.forward(data.rows(part))
                cost += more
            return cost, outputs
        with self._call(n_rows):
            if not (swept := self._sweep(data, Goal())):
                return self._by_arrays(lambda engine: engine.forward(data))
            return 0.0 if data.y is None else swept.cost, swept.outputs if on_gpu(data.x) else swept.outputs.get()

    def gradient(self, data: Data, scale: float) -> tuple[float, HostArray]:
        with self._call(data.x.shape[0]):
            if not (swept := self._sweep(data, Goal(backward=True), scale)):
                return self._by_arrays(lambda engine: engine.gradient(data, scale))
            return scale * swept.cost, self.state.layout.unpad(self.state.gradient.get())

    def backward(self, data: Data, inputs: bool) -> tuple[Array, Array | None]:
        state, dtype = self.state, self.architecture.dtype
        if inputs and (parts := _parts(data, data.x.shape[1])):
            flat, by_input = np.zeros(self.architecture.n_parameters, dtype), np.empty(data.x.shape, dtype)
            for part in parts:
                more, by_input[part] = self.backward(data.rows(part), inputs)
                flat += more
            return flat, by_input
        with self._call(data.x.shape[0]):
            if not (swept := self._sweep(data, Goal(backward=True, given=True, inputs=inputs))):
                return self._by_arrays(lambda engine: engine.backward(data, inputs))
            if on_gpu(data.x):
                return state.layout.unpad(state.gradient), swept.by_input
            return state.layout.unpad(state.gradient.get()), to_host(swept.by_input)

    def _sweep(self, data: Data, goal: Goal, scale: float = 1.0) -> sweeps.Swept | None:
        """None if no plan works here."""
        rows, n_rows = feed_for(self.state, data), data.x.shape[0]
        budget = min(_CHUNK_BYTES, self._gpu.limits.memory // _TRAINING_SHARE)
        capacity = self._rows_at_once(power_of_two(n_rows), budget, goal)  # so calls of about one size share a plan
        task = Task(Work(capacity, goal, rows.plain), Form.of(rows.data))
        executor = self._executor(task, heights(n_rows, n_rows, capacity))
        return sweeps.sweep(executor, rows, scale) if executor else None

    def _rows_at_once(self, rows: int, budget: int, goal: Goal) -> int:
        return self.forced_capacity or choice.capacity(self.state.architecture, rows, budget, goal.inputs)

    def _executor(self, task: Task, heights: Collection[int]) -> Executor | None:
        if self.forced_plan:
            return self._noted(task, self.selector.made(task.work, PlanChoice(self.forced_plan)))
        return self._noted(task, self.selector.executor(task, heights))

    def _noted(self, task: Task, executor: Executor | None) -> Executor | None:
        """Keep `plan` and `precision` true of what runs."""
        name, asked = executor.name if executor else "array", self.state.architecture
        if task.work.goal.backward or not self._has_trained:
            lost = not executor or (self.selector.stepped_down and name not in choice.TENSOR_PLANS)
            self.plan, self.precision = name, asked.dtype.name if lost else asked.precision
            self._has_trained = task.work.goal.backward
        return executor

    def _by_arrays(self, call: Callable[[GpuArrayEngine], T]) -> T:
        """Have the array engine make a call, on a copy of the slots that then takes their place."""
        state = self.state
        with self._call():
            engine = GpuArrayEngine(state.architecture, self._gpu)
            engine.slots, engine.steps = [state.layout.unpad(slot) for slot in state.slots], state.steps
            try:
                return call(engine)
            finally:
                with uninterrupted():
                    for slot, flat in enumerate(engine.slots if engine.steps != state.steps else ()):
                        state.slots[slot], state.rounded_is_current = state.layout.pad(flat), False
                    self.steps = engine.steps

    def _has_room(self, size: int) -> bool:
        """Whether `size` bytes of data leave room for the moments, the gradient and the work buffers."""
        reserve = 4 * self.state.slots[0].nbytes + 3 * self._gpu.limits.memory // (2 * _TRAINING_SHARE)
        return size <= feed.PIECE_BYTES or size + reserve <= self._gpu.available_memory()

    @contextmanager
    def _call(self, rows: int = 0) -> Iterator[None]:
        with self._guarded(rows):
            yield
            self.state.settle()

    @contextmanager
    def _guarded(self, rows: int) -> Iterator[None]:
        with self._gpu.selected(), self._naming_sizes(rows):
            try:
                yield
            except BaseException:
                if not self.state.crashed:
                    self.state.catch_up()
                self.selector.forget_executors()  # a program that was cut short has left partial sums behind
                raise

    @contextmanager
    def _naming_sizes(self, rows: int = 0) -> Iterator[None]:
        try:
            yield
        except self._gpu.xp.cuda.memory.OutOfMemoryError as error:
            architecture, gpu = self.architecture, self._gpu
            parameters = architecture.n_parameters * architecture.dtype.itemsize
            per_row = choice.row_bytes(architecture)
            raise MemoryError(
                f"the {gpu.name} has run out of memory, with {gpu.available_memory() / 1e6:,.0f} MB of its "
                f"{gpu.limits.memory / 1e6:,.0f} MB left. {error} The parameters take {parameters / 1e6:,.1f} MB, and "
                f"so do the gradient and each of the optimizer's moments; a row takes up to {per_row / 1e3:,.1f} kB"
                f"{f', and this call has {rows:,} at a time' if rows else ''}. Lower batch_size or the layers' widths, "
                "use an optimizer with fewer moments, or leave X on the host"
            ) from None


def _parts(data: Data, width: int) -> list[slice]:
    """Rows on the host in parts, if their results of that width are too many to hold on the device. Else none."""
    n_rows, span = data.x.shape[0], max(1, _HELD_OUTPUTS // width)
    return [] if on_gpu(data.x) or n_rows <= span else [slice(first, first + span) for first in range(0, n_rows, span)]


class _Pipeline:
    """It keeps its feed to the end, and its trainer for as long as that one's executor may be used."""

    def __init__(self, engine: CudaEngine, data: Data) -> None:
        self._engine, self._data, self._generation = engine, data, -1
        self._feed: Feed | None = None
        self._trainer: Trainer | None = None

    def start(self, steps: Steps) -> Wait:
        engine, data = self._engine, self._data
        with engine._guarded(steps.batch):
            if self._feed is None:
                self._feed = feed_for(engine.state, data, engine._has_room(feed.n_bytes(data)))
                self._trainer = engine._trainer(self._feed, steps, agreed=False)
            elif self._trainer and self._generation != engine.selector.generation:
                self._trainer = engine._trainer(self._feed, steps, agreed=True)
            self._generation = engine.selector.generation
            if self._trainer:
                return self._trainer.start(steps)
        return partial(engine._by_arrays, lambda arrays: arrays.train(data, steps))

    def close(self) -> None:
        state = self._engine.state
        if not state.crashed:
            with self._engine._call():
                if state.launched != state.steps:
                    state.catch_up()
