"""The gather for sparse input: a chunk's non-zeros listed by row and by column, as `sparse_tiles.listed` reads them.

If the rows go anywhere but into a matmul, they are made dense instead.
"""

from __future__ import annotations

from gpubp_kernels.cpu.machine import jit, job_at, plan_at, read, read_word, stage_call, write, write_word
from gpubp_kernels.cpu.records import GRADIENT, Job


@jit
def _index(job: Job, array: int, position: int) -> int:
    return read(array + 8 * position) if job.index_bytes == 8 else read_word(array + 4 * position)  # type: ignore[no-any-return]


def expand_entries(arguments: int) -> int:
    """Called as `list_entries` is."""
    me, stage, _, rows = stage_call(arguments)
    plan = plan_at(me.plan)
    job = job_at(plan.job)
    for i in range(rows):
        row, target = read(me.order + 8 * i), me.activations + stage.a + i * stage.row
        for place in range(target, target + stage.row, 8):
            write(place, 0)
        for position in range(_index(job, job.indptr, row), _index(job, job.indptr, row + 1)):
            if plan.item == 8:
                write(target + 8 * _index(job, job.indices, position), read(job.x + 8 * position))
            else:
                write_word(target + 4 * _index(job, job.indices, position), read_word(job.x + 4 * position))
    return 0


def list_entries(arguments: int) -> int:
    """Called as `gather.gather` is, but on all of a chunk's rows."""
    me, stage, _, rows = stage_call(arguments)
    plan, base = plan_at(me.plan), me.activations
    job, by_row, entry = job_at(plan.job), base + stage.a, base + plan.entries
    for i in range(rows):
        write(by_row + 8 * i, entry)
        row = read(me.order + 8 * i)
        for position in range(_index(job, job.indptr, row), _index(job, job.indptr, row + 1)):
            write(entry, _index(job, job.indices, position))
            write(entry + 8, position)
            entry += 16
    write(by_row + 8 * rows, entry)
    if job.task < GRADIENT:
        return 0
    # A counting sort. Column c's cursor is kept at c + 1, where it ends as the start of the next column.
    by_column, n_in = by_row + 8 * (plan.chunk + 1), stage.n_out
    for cursor in range(by_column + 8, by_column + 8 + 8 * n_in, 8):
        write(cursor, 0)
    for source in range(base + plan.entries, entry, 16):
        cursor = by_column + 8 + 8 * read(source)
        write(cursor, read(cursor) + 16)
    write(by_column, entry)
    for cursor in range(by_column + 8, by_column + 8 + 8 * n_in, 8):
        size = read(cursor)
        write(cursor, entry)
        entry += size
    for i in range(rows):
        for source in range(read(by_row + 8 * i), read(by_row + 8 * i + 8), 16):
            cursor = by_column + 8 + 8 * read(source)
            write(read(cursor), i)
            write(read(cursor) + 8, read(source + 8))
            write(cursor, read(cursor) + 16)
    return 0
