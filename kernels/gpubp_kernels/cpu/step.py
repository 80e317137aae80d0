"""Many steps in one call, on any number of threads.

A step is a few phases, each cut into slices. In a thread group, the slices share each of a chunk's stages, and a
phase ends wherever one needs what another wrote. Otherwise each slice takes rows of its own through all the stages in
one phase, and their gradients are then combined.

A slice's result does not depend on which thread runs it, and a thread that is kept waiting takes over slices that
nobody has begun. So a late or descheduled thread costs speed, but changes no bit and blocks nobody for long.
"""

from __future__ import annotations

import math

from gpubp_kernels.contract import CLIP_EPSILON
from gpubp_kernels.cpu.blocks import ceil_div, even_size
from gpubp_kernels.cpu.machine import (
    acquire,
    advance,
    call,
    inlined,
    jit,
    job_at,
    plan_at,
    read,
    read_real,
    release,
    replace,
    slice_at,
    stage_of,
    write_real,
)
from gpubp_kernels.cpu.processor import FLUSHING
from gpubp_kernels.cpu.records import CLAIMED, DONE, FORWARD, SLICE_BYTES, TAKEN_ROWS, TRAIN, Slice

_SPINS = 64  # a microsecond or two, before a waiting thread looks for work and then offers its core to others


@jit
def _run_stages(me: Slice, part: int) -> None:
    """The chunk's stages from one cut to the next."""
    plan = plan_at(me.plan)
    job, first, last = job_at(plan.job), 0, me.rows
    if me.members > 1:
        first, last = me.rows * me.member // me.members, me.rows * (me.member + 1) // me.members
    if part == 0 and job.cancelled:
        job.stop = me.step
    for index in range(read(plan.cuts + 8 * part), read(plan.cuts + 8 * part + 8)):
        stage = stage_of(plan, index)
        if stage.run and me.step < job.stop:
            call(stage.run, (me, stage, first, last))
            if job.task == TRAIN and not math.isfinite(me.cost):
                job.stop, job.failed = me.step, 1


@inlined
def _run_phase(me: Slice, step: int, epoch: int, start: int, phase: int, rows: int, passes: int, phases: int) -> None:
    """The first `passes` of a step's phases take its rows through the stages; any others finish a stored gradient."""
    plan = plan_at(me.plan)
    job = job_at(plan.job)
    if phase == 0:
        me.step, me.penalty, me.factor = step, read_real(job.factors + 16 * step + 8), 1.0
        if step == 0 or epoch != me.epoch:
            me.window_end = -1
        me.epoch, me.start = epoch, start
        me.cost = me.right = me.squares = 0.0
    each = rows if plan.grouped else ceil_div(rows, plan.n_slices)
    if job.task == FORWARD and not (job.y or plan.grouped):  # with nothing to sum, a faster core may take more chunks
        me.position = advance(plan.job + TAKEN_ROWS, plan.chunk)
        while me.position < rows:
            me.rows, me.following = min(plan.chunk, rows - me.position), rows
            _run_stages(me, 0)
            me.position = advance(plan.job + TAKEN_ROWS, plan.chunk)
    elif phase < passes:
        begin = 0 if plan.grouped else me.index * each
        end, size = min(begin + each, rows), even_size(each, plan.chunk, 1)
        chunk, part = divmod(phase, plan.n_cuts)
        for position in range(begin + chunk * size, chunk * size + 1 if plan.grouped else end, size):
            me.position, closing = position, position + size >= end
            me.rows, me.adding = min(size, end - position), position > begin
            me.following = start + (job.batch + begin if closing else position + size)
            me.update = plan.update if closing and phases == passes else 0
            _run_stages(me, part)
    else:
        measuring, parts = phase < phases - 1, 1 if plan.grouped or phase > passes else ceil_div(rows, each)
        if measuring:
            me.norm = 0.0
        elif job.clip:
            norm = 0.0
            for index in range(plan.n_slices):
                norm += slice_at(plan.slices + index * SLICE_BYTES).norm
            me.factor = min(1.0, job.clip / (math.sqrt(norm) + CLIP_EPSILON))
        call(plan.finish, (me, parts, 0 if measuring else plan.update))
    if phase == phases - 1:
        objective = read_real(job.factors + 16 * step) * me.cost + me.penalty / 2 * me.squares
        if me.not_finite:
            job.stop, job.failed, me.not_finite, objective = step + 1, 1, 0, math.nan
        write_real(job.objectives + 8 * (me.index * job.steps + step), objective * (rows if job.task == TRAIN else 1))


def run(thread: int) -> int:
    """Take part in a job, with the slice at address `thread` as this thread's own."""
    own = slice_at(thread)
    plan = plan_at(own.plan)
    job, index, n_slices = job_at(plan.job), own.index, plan.n_slices
    mode = call(plan.set_mode, (FLUSHING,))
    finishing = 2 if job.clip else 1 if job.stored or (job.task > FORWARD and not plan.grouped and n_slices > 1) else 0
    ticket, epoch, start = job.ticket, job.epoch, job.start
    for step in range(job.steps):
        rows = min(job.batch, job.n_rows - start)
        passes = plan.n_cuts * ceil_div(rows, even_size(rows, plan.chunk, 1)) if plan.grouped else 1
        for phase in range(job.first_phase, min(job.end_phase, passes + finishing)):
            ticket += 1
            for turn in range(index, index + n_slices):
                address, spins = plan.slices + (turn if turn < n_slices else turn - n_slices) * SLICE_BYTES, 0
                while acquire(address + DONE) < ticket:
                    impatient = address == thread or job.alone or spins >= _SPINS
                    if (
                        impatient
                        and acquire(address + CLAIMED) < ticket
                        and replace(address + CLAIMED, ticket - 1, ticket) < ticket
                    ):
                        if step < job.stop:
                            _run_phase(slice_at(address), step, epoch, start, phase, rows, passes, passes + finishing)
                        release(address + DONE, ticket)
                    else:
                        call(plan.sleep if spins > _SPINS else plan.relax, (0,))
                    spins += 1
        start += rows
        if start == job.n_rows:
            epoch, start = epoch + 1, 0
    if index == 0:
        job.taken = job.stop
        for step in range(job.steps):
            job.total = 0.0
            for part in range(n_slices):
                job.total += read_real(job.objectives + 8 * (part * job.steps + step))
            write_real(job.objectives + 8 * step, job.total if step < job.stop else math.nan)
    call(plan.set_mode, (mode,))
    return 0
