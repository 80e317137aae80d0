"""What one slice does in each stage of a chunk, and with a stored gradient afterwards."""

from __future__ import annotations

import math

from gpubp_kernels.cpu import matmuls
from gpubp_kernels.cpu.blocks import panel_of, stage_of
from gpubp_kernels.cpu.machine import call, jit, job_at, plan_at
from gpubp_kernels.cpu.records import (
    AHEAD_ROWS,
    COST,
    DELTA,
    GATHER,
    JOIN,
    MATMUL,
    OUTER,
    OUTPUT,
    ROWS,
    TRAIN,
    Slice,
    StageEntry,
)

_UPDATE_ROWS = 32


@jit
def _gather(me: Slice, stage: StageEntry, first: int, last: int, rows: int, following: int) -> None:
    """Bring in this chunk, and start to prefetch the one at position `following`."""
    plan = plan_at(me.plan)
    job = job_at(plan.job)
    if job.indptr or stage.partial:
        first, last = 0, rows
    position = me.start + me.position + first
    call(plan.shuffle, (me, me.order + 8 * first, position, last - first))
    ahead = max(min(AHEAD_ROWS, last - first, job.n_rows - following - first), 0)
    call(plan.shuffle, (me, me.order + 8 * last, following + first, ahead))
    if job.indptr and me.member:  # one member takes sparse rows
        return
    if call(stage.kernel, (me, stage, first, last, last + ahead)):
        job.failed = 1


@jit
def run_stage(me: Slice, index: int, rows: int, following: int, adding: bool, update: int) -> None:
    plan = plan_at(me.plan)
    job, stage = job_at(plan.job), stage_of(plan, index)
    first, last = (
        (0, rows) if me.members == 1 else (rows * me.member // me.members, rows * (me.member + 1) // me.members)
    )
    if stage.kind == GATHER and job.cancelled:
        job.stop = me.step
    if me.step >= job.stop:
        return
    if stage.kind == GATHER:
        _gather(me, stage, first, last, rows, following)
    elif stage.kind == MATMUL:
        matmuls.forward(me, stage, rows)
    elif stage.kind == JOIN:
        matmuls.join(me, stage, first, last)
    elif stage.kind == ROWS:
        call(stage.kernel, (me, stage, first, last))
    elif stage.kind == OUTPUT:
        if job.outputs:
            call(stage.kernel, (me, stage, first, last))
    elif stage.kind == COST:
        if job.y:
            call(stage.kernel, (me, stage, first, last))
        if job.task == TRAIN and not math.isfinite(me.cost):
            job.stop, job.failed = me.step, 1
    elif stage.kind == DELTA:
        matmuls.backward(me, stage, rows)
    else:
        matmuls.outer(me, stage, rows, adding, update)


@jit
def finish_gradient(me: Slice, parts: int, measure: bool, update: int) -> None:
    """This slice's share of the stored gradient: sum its `parts`, then `measure` its norm or `update` by it."""
    plan = plan_at(me.plan)
    member, members = me.member, me.members
    me.member, me.members = me.index, plan.n_slices  # for this, the slices are always a thread group
    for index in range(plan.n_stages - 1, 0, -1):
        stage = stage_of(plan, index)
        if stage.kind != OUTER:
            break
        for column in range(0, stage.n_out, stage.panel):
            offset, vectors = panel_of(me, stage, column)
            row, last, with_biases = matmuls.my_weight_rows(me, stage, column)
            end = last + with_biases
            while row < end:
                rows = max(min(_UPDATE_ROWS, last - row), 1)  # the biases come last, and alone
                place = offset + row * vectors * plan.width
                sums = me.sums if update and parts > 1 else plan.gradient + place
                if parts > 1:
                    call(plan.add, (sums, 0, plan.gradient + place, 0, plan.slot, parts, 1, rows * vectors))
                if measure:
                    call(plan.measure, (me, place, rows * vectors, row < last))
                if update:
                    call(update, (me, stage, sums, row, rows, column, vectors))
                row += rows
    me.member, me.members = member, members
