"""The gather for sparse input: a chunk's non-zeros listed by row and by column, as `tiles.listed` reads them."""

from __future__ import annotations

from gpubp_kernels.cpu.machine import jit, job_at, layer_at, plan_at, read, read_word, slice_at, write
from gpubp_kernels.cpu.records import GRADIENT, Job


@jit
def _index(job: Job, array: int, position: int) -> int:
    return read(array + 8 * position) if job.index_bytes == 8 else read_word(array + 4 * position)  # type: ignore[no-any-return]


def list_entries(arguments: int) -> int:
    """Called as `gather.gather` is, but on all of a chunk's rows."""
    me, rows = slice_at(read(arguments)), read(arguments + 16)
    plan, base = plan_at(me.plan), me.activations
    job, by_row, entry = job_at(plan.job), base + plan.inputs, base + plan.entries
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
    by_column, n_in = by_row + 8 * (plan.chunk + 1), layer_at(plan.layers).n_in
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
