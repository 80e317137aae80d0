"""Runs of steps: their Step records, how they are cut into programs, and the launches of those."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpubp_kernels import counters
from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import ProcessGroup, Steps, Wait, share
from gpubp_kernels.cuda.collective import Collective, SharedProgram
from gpubp_kernels.cuda.executor import Executor, ProgramSpec, Update
from gpubp_kernels.cuda.feed import Feed
from gpubp_kernels.cuda.interrupts import uninterrupted
from gpubp_kernels.cuda.layout import ceil_div
from gpubp_kernels.cuda.staging import Stager
from gpubp_kernels.cuda.step_table import StepTable

_KEPT_LAYOUTS = 4


class _Launch(NamedTuple):
    """A program, with the steps of its run that it belongs to and the position of its first row in their batches."""

    spec: ProgramSpec
    steps: slice
    first: int


class Trainer:
    """Takes runs of steps, all with the settings of `steps`, on one executor and one feed."""

    def __init__(self, executor: Executor, feed: Feed, steps: Steps, collective: Collective | None = None) -> None:
        plan = executor.plan
        self._executor, self._state, self._data = executor, plan.state, feed.data
        self._stager, self._update = (
            Stager(plan.state, feed, plan.staging),
            Update(steps.rule, steps.clip > 0, collective),
        )
        self._together = _power_below(min(plan.staging.steps, max(1, feed.most_rows // plan.work.capacity)))
        if steps.group and ceil_div(steps.batch, steps.group.size) > plan.work.capacity:
            self._together = 1  # where one rank takes its share in chunks, no rank may join steps
        self._layouts: dict[tuple[int, int, int], tuple[HostArray, list[_Launch]]] = {}

    def start(self, steps: Steps) -> Wait:
        """Put the steps on the current stream. A Ctrl-C comes between two programs, and so between two updates."""
        state, executor, stream = self._state, self._executor, self._state.gpu.stream
        collective = self._update.collective
        together = collective.least(self._together) if collective else self._together
        if (shape := (steps.start, len(steps.factors), together)) not in self._layouts:
            if len(self._layouts) == _KEPT_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
            self._layouts[shape] = self._lay_out(steps, together)
        blank, launches = self._layouts[shape]
        table, shared = self._table(blank, steps), self._aligned(launches, collective) if collective else {}
        state.rounded_is_current &= executor.plan.keeps_rounded
        executor.plan.prepare()
        table.send(stream)
        with uninterrupted() as allow_interrupt:
            for spec, own, first in launches:
                allow_interrupt()
                program = (shared and shared.get(spec)) or executor.program(spec)
                self._stager.fill(stream, table, own, first, spec.rows[0])
                program.run(stream)
                state.launched += len(spec.rows) if spec.update else 0
        table.fetch(stream)
        return partial(self._objectives, table, steps, state.launched)

    def _aligned(self, launches: list[_Launch], collective: Collective) -> dict[ProgramSpec, SharedProgram]:
        """The programs with all-reduces. They are held for the whole run, as ranks' executors drop different ones."""
        programs = ((spec, self._executor.program(spec)) for spec in dict.fromkeys(each.spec for each in launches))
        shared = {spec: program for spec, program in programs if isinstance(program, SharedProgram)}
        collective.align(list(shared.values()))
        return shared

    def _lay_out(self, steps: Steps, together: int) -> tuple[HostArray, list[_Launch]]:
        """The Step records and launches, as far as they are the same for all runs of this start and length."""
        data, n_rows = self._data, self._data.x.shape[0]
        blank = np.zeros(len(steps.factors), self._state.records["Step"])
        blank["epoch"], blank["position"], blank["rows"] = steps._replace(epoch=0).places(n_rows)
        blank["mask"], blank["shift"] = (0, 0) if steps.epoch is None else counters.order_domain(n_rows)
        blank["key"], blank["count"] = steps.key % 2**32, np.arange(len(blank))
        blank["y_scale"], blank["y_shift"] = data.y_scale, data.y_shift
        blank["clip"] = min(steps.clip, float(np.finfo(blank.dtype["clip"]).max))
        return blank, list(self._cut(steps, blank["rows"].tolist(), n_rows, together))

    @np.errstate(over="ignore")  # a learning rate beyond float32 makes an update that is not finite
    def _table(self, blank: HostArray, steps: Steps) -> StepTable:
        table = self._state.next_table()
        records = table.load(blank)
        records["coefficients"][:, : steps.coefficients.shape[1]] = steps.coefficients
        records["scale"], records["penalty"] = steps.factors.T
        records["count"] += self._state.launched
        records["epoch"] += (steps.epoch or 0) % 2**32
        return table

    def _cut(self, steps: Steps, sizes: list[int], n_rows: int, most: int) -> Iterator[_Launch]:
        """A batch that passes the plan's capacity is a program for each chunk, and only the last of those updates."""
        capacity, done = self._executor.plan.work.capacity, 0
        per_epoch = ceil_div(n_rows, steps.batch)
        while done < len(sizes):
            own, index = share(sizes[done], steps.group), (steps.start // steps.batch + done) % per_epoch
            if len(own) > capacity or (index == per_epoch - 1 and (steps.group or steps.batch > capacity)):
                count = 1
            else:  # a program's batches have one `first`, and a rank's share of a short batch begins elsewhere
                count = _together(index, len(sizes) - done, per_epoch, most, whole_epochs=not steps.group)
            whole = tuple(sizes[done : done + count])
            for first in own[::capacity] or [own.start]:
                rows = min(capacity, own.stop - first)
                spec = ProgramSpec(tuple(min(rows, size - first) for size in whole), accumulate=first > own.start)
                if first + rows == own.stop:
                    spec = spec._replace(update=self._update, whole=whole if steps.group else ())
                yield _Launch(spec, slice(done, done + count), first)
            done += count

    @np.errstate(all="ignore")
    def _objectives(self, table: StepTable, steps: Steps, end: int) -> HostArray:
        totals, state = table.totals(), self._state
        costs = _summed(totals["cost"], steps.group)
        objectives: HostArray = steps.factors[:, 0] * costs + steps.factors[:, 1] * totals["squares"] / 2
        objectives *= table.records["rows"]
        *_, failed, bad_input = totals[-1].item()
        if failed or bad_input:
            state.catch_up()
            objectives[totals["failed"] != 0] = np.nan
        else:
            state.steps = end
        return objectives


def heights(n_rows: int, batch: int, capacity: int, group: ProcessGroup | None = None) -> set[int]:
    """The numbers of rows that a plan is given at once, when `n_rows` go in batches."""
    shares = (len(share(size, group)) for size in (batch, n_rows % batch))
    return {height for rows in shares for height in (min(rows, capacity), rows % capacity)} - {0}


def _together(index: int, left: int, per_epoch: int, most: int, whole_epochs: bool) -> int:
    """How many of the `left` steps from step `index` of an epoch go in one program of at most `most`.

    A few programs must serve all runs. So one has a power of two of full batches, or an epoch's last steps, or a power
    of two of whole epochs.
    """
    tail = (per_epoch - 1) % most + 1 if whole_epochs else 1
    if index < per_epoch - tail:
        return _power_below(min(most, left, per_epoch - tail - index))
    if index == per_epoch - tail and left >= tail:
        return tail if index else tail * _power_below(min(most, left) // tail)
    return _power_below(max(1, min(left, per_epoch - 1 - index)))


def _power_below(most: int) -> int:
    return 1 << (most.bit_length() - 1)


def _summed(costs: HostArray, group: ProcessGroup | None) -> HostArray:
    if group:
        costs = costs.copy()
        group.start_all_reduce(costs)()
    return costs
