"""What one slice does to bring in a chunk, and with a stored gradient afterwards."""

from __future__ import annotations

from gpubp_kernels.cpu import matmuls
from gpubp_kernels.cpu.blocks import panel_of
from gpubp_kernels.cpu.machine import call, job_at, plan_at, read, slice_at, stage_call, stage_of
from gpubp_kernels.cpu.records import AHEAD_ROWS, WINDOW_ROWS

_UPDATE_ROWS = 32


def gather(arguments: int) -> int:
    """Bring in this chunk, and start to prefetch the following one."""
    me, stage, first, last = stage_call(arguments)
    plan = plan_at(me.plan)
    job = job_at(plan.job)
    if job.indptr or stage.share:
        first, last = 0, me.rows
    position, count = me.start + me.position + first, last - first
    if not me.window_first <= position <= me.window_end - count:
        in_a_run = me.following + first == position + count  # then the next chunks' rows come straight after these
        me.window_first, me.window_end = position, min(position + count + WINDOW_ROWS * in_a_run, job.n_rows)
        call(plan.shuffle, (me, me.window, position, me.window_end - position))
    me.order = me.window + 8 * (position - me.window_first - first)
    ahead = me.window_end - position - count
    if not ahead and me.following + first < job.n_rows and position == me.window_first:
        ahead = min(AHEAD_ROWS, count, job.n_rows - me.following - first)
        call(plan.shuffle, (me, me.order + 8 * last, me.following + first, ahead))
    if job.indptr and me.member:  # one member takes sparse rows
        return 0
    if call(stage.kernel, (me, stage, first, last, last + ahead)):
        job.failed = 1
    return 0


def finish_gradient(arguments: int) -> int:
    """This slice's share of the stored gradient: sum its `parts`, then `update` by it or measure it for clipping."""
    me, parts, update = slice_at(read(arguments)), read(arguments + 8), read(arguments + 16)
    plan = plan_at(me.plan)
    member, members = me.member, me.members
    me.member, me.members = me.index, plan.n_slices  # for this, the slices are always a thread group
    for block in range(plan.n_blocks):
        stage = stage_of(plan, plan.n_stages - 1 - block)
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
                if update:
                    call(update, (me, stage, sums, row, rows, column, vectors))
                elif job_at(plan.job).clip:
                    call(plan.measure, (me, place, rows * vectors, row < last))
                row += rows
    me.member, me.members = member, members
    return 0
