"""One panel of a matmul, cut into blocks that fit the caches and handed to the tiles and an epilogue."""

from __future__ import annotations

from typing import NamedTuple

from gpubp_kernels.cpu.machine import call, inlined, jit, job_at, plan_at, read
from gpubp_kernels.cpu.records import (
    DENSE,
    LISTED,
    MASK_BITS,
    SPARSE,
    Slice,
    StageEntry,
    StepPlan,
)

_SAMPLE_ROWS = 6


class Matrix(NamedTuple):
    address: int
    row: int  # the stride from row to row, in bytes
    column: int  # from column to column; 0 where a tile reads whole vectors


class Matmul(NamedTuple):
    """`start + left right`, where each sum has `depth` terms."""

    tile: int  # DENSE, SPARSE or LISTED
    left: Matrix
    right: Matrix
    depth: int
    start: Matrix
    packs_weights: bool  # `right` is then W^T, transposed a block at a time


class Region(NamedTuple):
    """Rows `first` to `last` of the panel that begins at `column` and is `vectors` wide."""

    first: int
    last: int
    column: int
    vectors: int


@jit
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@jit
def even_size(count: int, most: int, unit: int) -> int:
    """The size, in whole units, of the fewest equal pieces of at most `most` that cover `count`."""
    return most if count <= most else ceil_div(ceil_div(count, ceil_div(count, most)), unit) * unit


@jit
def panel_of(me: Slice, stage: StageEntry, column: int) -> tuple[int, int]:
    """The offset in a slot of the panel that begins at `column`, and its width in vectors."""
    plan = plan_at(me.plan)
    vectors = (min(stage.panel, stage.n_out - column) + plan.lanes - 1) >> plan.lane_bits
    return stage.weights + column * (stage.n_in + 1) * plan.item, vectors


@jit
def price(plan: StepPlan, density: float, depth: int, vectors: int) -> float:
    """What the sparse tile takes for each row and term, where the dense one takes `vectors`: about half cycles."""
    if vectors <= plan.paired_vectors:
        return density * max(vectors + 1 - density, 4) + (34 + 2 * vectors) / min(depth, MASK_BITS)
    return density * max(vectors + 1.3, 4.5) + (56 + 2 * vectors) / min(depth, MASK_BITS)


@jit
def density(me: Slice, a: int, a_row: int, rows: int, columns: int, depth: int, vectors: int) -> float:
    """The share of non-zeros in a sample of rows; or 1 where, at that depth and width, few zeros would not do."""
    if price(plan_at(me.plan), 0.15, depth, vectors) >= vectors:
        return 1.0
    sample = min(rows, _SAMPLE_ROWS)
    return float(call(plan_at(me.plan).count, (a, a_row * (rows // sample), sample, columns)) / (sample * columns))


@inlined
def _transposed_weights(me: Slice, stage: StageEntry, first: int, count: int, column: int, vectors: int) -> int:
    """Rows `first` to `first + count` of W^T, from `column` on, as a panel in the slice's own memory."""
    plan = plan_at(me.plan)
    for j in range(first, first + count, plan.lanes):
        within = j % stage.weights_panel
        offset = stage.weights + (j - within) * (stage.n_out + 1) * plan.item
        panel_vectors = ceil_div(min(stage.weights_panel, stage.n_in - j + within), plan.lanes)
        source = plan.parameters + offset + column * panel_vectors * plan.width + within * plan.item
        target = me.packed + (j - first) * vectors * plan.width
        call(plan.transpose, (target, vectors * plan.width, source, panel_vectors * plan.width, vectors))
    return me.packed


@jit
def multiply(me: Slice, stage: StageEntry, matmul: Matmul, region: Region, out: Matrix, epilogue: int) -> None:
    """One region of a matmul for `stage`, handed to the kernel `epilogue` or, without one, left in `out`.

    Some rows of the panel stay in a near cache while a block of rows passes over them.
    """
    (kind, a, b, depth, start, packs_weights), (first, last, column, vectors) = matmul, region
    plan = plan_at(me.plan)
    sums_row, tile = vectors * plan.width, plan.sparse if kind == SPARSE else plan.dense
    entry = plan.blocking + 32 * (vectors - 1) + 16 * (kind == DENSE)
    span = depth if kind == LISTED else even_size(depth, read(entry), plan.lanes if a.column == plan.item else 1)
    top, handful = first, read(entry + 8)
    while top < last:  # a `range` with a step would divide, which shows in a small network
        bottom, p = min(top + plan.block_rows, last), 0
        while p < depth:
            terms, panel = min(span, depth - p), b.address + p * b.row
            closing = p + terms == depth
            if packs_weights:
                panel = _transposed_weights(me, stage, p, terms, column, vectors)
            row = top
            while row < bottom:
                rows = min(handful, bottom - row) if closing or kind == DENSE else bottom - row
                left = a.address + row * a.row + p * a.column
                sums = me.sums + (row - top) * sums_row if span < depth else me.sums
                source, source_row = (sums, sums_row) if p else (start.address + row * start.row, start.row)
                to, to_row = (out.address + row * out.row, out.row) if closing and not epilogue else (sums, sums_row)
                if kind == LISTED:
                    values = job_at(plan.job).x
                    call(plan.listed, (to, to_row, source, source_row, left, values, panel, b.row, vectors, rows))
                else:
                    call(
                        tile,
                        (to, to_row, source, source_row, left, a.row, a.column, panel, b.row, terms, vectors, rows),
                    )
                if closing and epilogue:
                    call(epilogue, (me, stage, sums, row, rows, column, vectors))
                row += rows
            p += terms
        top = bottom
