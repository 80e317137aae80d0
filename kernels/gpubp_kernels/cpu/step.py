"""Many steps in one call, on any number of threads.

A chunk of rows goes through stages: the gather, each layer forward, the cost, each layer backward, the gradients.
A step is a few phases, each cut into slices. In a team, a phase is one stage, of which each slice takes a share.
Otherwise each slice takes its own rows through all the stages in one phase, and their gradients are then combined.

A slice's result does not depend on which thread runs it, and a thread that is kept waiting takes over slices that
nobody has begun. So a late or descheduled thread costs speed, but changes no bit and blocks nobody for long.
"""

from __future__ import annotations

import math

from gpubp_kernels.contract import CLIP_EPSILON
from gpubp_kernels.cpu import products
from gpubp_kernels.cpu.machine import (
    acquire,
    call,
    jit,
    job_at,
    layer_at,
    plan_at,
    raise_to,
    read_real,
    release,
    slice_at,
    write_real,
)
from gpubp_kernels.cpu.processor import FLUSHING
from gpubp_kernels.cpu.products import ceil_div, even_size
from gpubp_kernels.cpu.records import CLAIMED, DONE, FORWARD, LAYER, SCAN, SLICE, TRAIN, Layer, Plan, Slice

_LAYER_BYTES, _SLICE_BYTES = LAYER.itemsize, SLICE.itemsize
_SPINS = 64  # a microsecond or two, before a waiting thread looks for work and then offers its core to others
_UPDATE_ROWS = 32


@jit
def _layer(plan: Plan, index: int) -> Layer:
    return layer_at(plan.layers + index * _LAYER_BYTES)


@jit
def _run_stage(me: Slice, stage: int, rows: int, adding: bool, updating: bool) -> None:
    plan = plan_at(me.plan)
    job, depth = job_at(plan.job), plan.n_layers
    member, members, group = (me.index, plan.n_slices, 0) if plan.team else (0, 1, me.index)
    first, last = rows * member // members, rows * (member + 1) // members
    if stage == 0:
        if job.indptr:  # the lists are one slice's work
            first, last = 0, 0 if member else rows
        if first < last:
            call(plan.shuffle, (me, first, last, job.start + me.step * job.batch + me.position))
            if call(job.gather, (me, first, last)):
                job.failed = 1
    elif stage <= depth:
        products.forward(me, _layer(plan, stage - 1), rows, member, members)
    elif stage == depth + 1:
        if job.outputs:
            call(plan.output, (me, _layer(plan, depth - 1), first, last))
        if job.y:
            call(job.head, (me, _layer(plan, depth - 1), first, last))
            if job.task == TRAIN and not math.isfinite(me.cost):
                job.stop, job.failed = me.step, 1
    elif stage <= 2 * depth:
        index = 2 * depth - stage
        products.backward(me, _layer(plan, index), _layer(plan, index + 1), rows, member, members)
    elif me.step < job.stop:
        stored, update = plan.gradient + group * plan.slot, job.update if updating else 0
        for index in range(depth):
            products.outer(me, _layer(plan, index), rows, member, members, stored, adding, update)


@jit
def _finish_gradient(me: Slice, parts: int, measure: bool, update: int) -> None:
    """This slice's share of the stored gradient: sum its `parts`, then `measure` its norm or `update` by it."""
    plan = plan_at(me.plan)
    for index in range(plan.n_layers):
        layer = _layer(plan, index)
        for column in range(0, layer.n_out, layer.panel):
            offset, vectors = products.panel_of(me, layer, column)
            row, last = products.my_rows(layer, column, layer.n_in, plan.lanes, me.index, plan.n_slices)
            end, stride = last + (row < last == layer.n_in), vectors * plan.lanes * plan.item
            while row < end:
                rows = max(min(_UPDATE_ROWS, last - row), 1)  # the biases come last, and alone
                call(plan.combine, (me, offset + row * stride, rows * stride, parts, row < last, measure))
                if update:
                    call(update, (me, layer, plan.gradient + offset + row * stride, row, rows, column, vectors))
                row += rows


@jit
def _run_phase(me: Slice, step: int, phase: int, rows: int, stages: int, passes: int, phases: int) -> None:
    """The first `passes` of a step's phases take its rows through the stages; any others finish a stored gradient."""
    plan = plan_at(me.plan)
    job = job_at(plan.job)
    if phase == 0:
        me.step, me.penalty, me.factor = step, read_real(job.factors + 16 * step + 8), 1.0
        me.cost = me.squares = 0.0
    each = rows if plan.team else ceil_div(rows, plan.n_slices)
    if phase < passes:
        begin = 0 if plan.team else me.index * each
        end, size = min(begin + each, rows), even_size(each, plan.chunk, 1)
        first, last, stage, last_stage = begin, end, 0, stages
        if plan.team:
            first, stage = phase // stages * size, phase % stages
            last, last_stage = first + 1, stage + 1
        for position in range(first, last, size):
            me.position, count = position, min(size, end - position)
            updating = job.task == TRAIN and phases == passes and position + count == end
            for s in range(stage, last_stage):
                _run_stage(me, s, count, position > begin, updating)
    elif phase < phases - 1:
        me.norm = 0.0
        _finish_gradient(me, ceil_div(rows, each), True, 0)
    else:
        if job.clip:
            norm = 0.0
            for index in range(plan.n_slices):
                norm += slice_at(plan.slices + index * _SLICE_BYTES).norm
            me.factor = min(1.0, job.clip / (math.sqrt(norm) + CLIP_EPSILON))
        _finish_gradient(me, 1 if job.clip else ceil_div(rows, each), False, job.update)
    if phase == phases - 1:
        objective = read_real(job.factors + 16 * step) * me.cost + me.penalty / 2 * me.squares
        write_real(job.tallies + 8 * (me.index * job.steps + step), objective)
        if me.unsound:
            job.stop, job.failed, me.unsound = step + 1, 1, 0


def run(thread: int) -> int:
    """Take part in a job, with the slice at address `thread` as this thread's own."""
    own = slice_at(thread)
    plan = plan_at(own.plan)
    job, n_slices = job_at(plan.job), plan.n_slices
    mode = call(plan.set_mode, (FLUSHING,))
    stages = 1 if job.task == SCAN else plan.n_layers + 2 if job.task == FORWARD else 2 * plan.n_layers + 2
    finishing = 2 if job.clip else 1 if job.task > FORWARD and not plan.team and n_slices > 1 else 0
    ticket = job.ticket
    for step in range(job.steps):
        rows = min(job.batch, job.n_rows - job.start - step * job.batch)
        passes = stages * ceil_div(rows, even_size(rows, plan.chunk, 1)) if plan.team else 1
        for phase in range(passes + finishing):
            ticket += 1
            for turn in range(own.index, own.index + n_slices):
                address, spins = plan.slices + (turn if turn < n_slices else turn - n_slices) * _SLICE_BYTES, 0
                while acquire(address + DONE) < ticket:
                    impatient = address == thread or job.alone or spins >= _SPINS
                    if (
                        impatient
                        and acquire(address + CLAIMED) < ticket
                        and raise_to(address + CLAIMED, ticket) < ticket
                    ):
                        if step < job.stop:
                            _run_phase(slice_at(address), step, phase, rows, stages, passes, passes + finishing)
                        release(address + DONE, ticket)
                    else:
                        call(plan.sleep if spins > _SPINS else plan.relax, (0,))
                    spins += 1
    if own.index == 0:
        job.end_ticket = ticket
        for step in range(job.steps):
            objective = 0.0
            for index in range(n_slices):
                objective += read_real(job.tallies + 8 * (index * job.steps + step))
            job.total += objective * (
                min(job.batch, job.n_rows - job.start - step * job.batch) if job.task == TRAIN else 1
            )
    call(plan.set_mode, (mode,))
    return 0
