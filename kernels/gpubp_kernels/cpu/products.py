"""A step's three products, cut into panels and blocks for the tiles, and shared among the members of a team.

    forward    a     = f(a_in W + b)           rows x n_in  times  n_in x n_out
    backward   delta = (delta W^T) * f'(z)     rows x n_out times  n_out x n_in
    outer      dW    = a_in^T delta            n_in x rows  times  rows x n_out

In each, the left operand is an array of activations or deltas, and is the one whose zeros are skipped.
"""

from __future__ import annotations

from gpubp_kernels.cpu.machine import call, jit, job_at, plan_at
from gpubp_kernels.cpu.records import BLOCK_ROWS, MASK_BITS, PANEL_VECTORS, Layer, Slice

Matrix = tuple[int, int, int]  # an address, and the strides from row to row and from column to column
DENSE, SPARSE, LISTED = range(3)
_SAMPLE_ROWS = 8


@jit
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@jit
def even_size(count: int, most: int, unit: int) -> int:
    """The size, in whole units, of the fewest equal pieces of at most `most` that cover `count`."""
    return most if count <= most else ceil_div(ceil_div(count, ceil_div(count, most)), unit) * unit


@jit
def panel_of(me: Slice, layer: Layer, column: int) -> tuple[int, int]:
    """The offset in a slot of the panel that begins at `column`, and its width in vectors."""
    plan = plan_at(me.plan)
    vectors = ceil_div(min(layer.panel, layer.n_out - column), plan.lanes)
    return layer.weights + column * (layer.n_in + 1) * plan.item, vectors


@jit
def my_rows(layer: Layer, column: int, rows: int, unit: int, member: int, members: int) -> tuple[int, int]:
    """A member's rows of the panel at `column`. Members take whole panels where there are enough, and so keep the
    same weights in their own caches from step to step."""
    if members == 1:
        return 0, rows
    width, units = min(layer.panel, layer.n_out - column), ceil_div(rows, unit)
    first = (units * layer.n_out * member // members - units * column) // width
    last = (units * layer.n_out * (member + 1) // members - units * column) // width
    return max(first * unit, 0), min(last * unit, rows)


@jit
def _choose(me: Slice, a: int, a_row: int, rows: int, columns: int, depth: int, vectors: int) -> int:
    """DENSE or SPARSE, from the non-zeros counted in a sample of the left operand's rows.

    Costs are in half cycles for each row and term: an FMA or a load each, and about 40 to set up a masked row.
    """
    sample, span = min(rows, _SAMPLE_ROWS), min(depth, MASK_BITS)
    if vectors * span <= 64:
        return DENSE
    found = call(plan_at(me.plan).count, (a, a_row * (rows // sample), sample, columns))
    cost = found / (sample * columns) * max(vectors + 1.5, 4.5) + (24 + 3 * vectors) / span
    return SPARSE if cost < vectors else DENSE


@jit
def _tiles(
    me: Slice, kind: int, out: Matrix, start: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, vectors: int
) -> None:
    """out = start + a b, for one panel that fits L1."""
    plan = plan_at(me.plan)
    if kind == LISTED:
        call(plan.listed, (out[0], out[1], start[0], start[1], a[0], job_at(plan.job).x, b[0], b[1], vectors, rows))
    elif kind == SPARSE:
        call(plan.sparse, (out[0], out[1], start[0], start[1], a[0], a[1], a[2], b[0], b[1], depth, vectors, rows))
    else:
        call(plan.dense, (out[0], out[1], start[0], start[1], a[0], a[1], a[2], b[0], b[1], depth, vectors, rows))


@jit
def _transposed_weights(me: Slice, layer: Layer, first: int, count: int, column: int, vectors: int) -> int:
    """Rows `first` to `first + count` of W^T, from `column` on, as a panel in the slice's own memory."""
    plan = plan_at(me.plan)
    width = plan.lanes * plan.item
    for j in range(first, first + count, plan.lanes):
        within = j % layer.panel
        offset, panel_vectors = panel_of(me, layer, j - within)
        source = plan.parameters + offset + column * panel_vectors * width + within * plan.item
        target = me.packed + (j - first) * vectors * width
        call(plan.transpose, (target, vectors * width, source, panel_vectors * width, vectors))
    return me.packed


@jit
def _multiply(
    me: Slice, kind: int, out: Matrix, start: Matrix, a: Matrix, b: Matrix, first: int, last: int, depth: int,
    column: int, vectors: int, epilogue: int, layer: Layer, above: Layer,
) -> None:  # fmt: skip
    """Rows `first` to `last` of `start + a b` for one panel, handed to `epilogue` or, if that is 0, left in `out`.

    A `b` at address 0 stands for the transposed weights of the layer `above`.
    """
    plan = plan_at(me.plan)
    sums_row = vectors * plan.lanes * plan.item
    span = depth if kind == LISTED else even_size(depth, MASK_BITS, plan.lanes if a[2] == plan.item else 1)
    handful = (24 if kind == DENSE else 16) * (PANEL_VECTORS // vectors)  # sums that fit L1 beside the panel
    for top in range(first, last, BLOCK_ROWS):
        bottom = min(top + BLOCK_ROWS, last)
        for p in range(0, depth, span):
            terms = min(span, depth - p)
            closing = p + terms == depth
            panel = b[0] + p * b[1] if b[0] else _transposed_weights(me, above, p, terms, column, vectors)
            size = handful if closing and epilogue else BLOCK_ROWS
            for row in range(top, bottom, size):
                rows = min(size, bottom - row)
                sums = me.sums + (row - top) * sums_row if span < depth else me.sums
                source = (sums, sums_row, 0) if p else (start[0] + row * start[1], start[1], 0)
                target = (out[0] + row * out[1], out[1], 0) if closing and not epilogue else (sums, sums_row, 0)
                left = a[0] + row * a[1] + p * a[2], a[1], a[2]
                _tiles(me, kind, target, source, left, (panel, b[1], 0), rows, terms, vectors)
                if closing and epilogue:
                    call(epilogue, (me, layer, sums, row, rows, column, vectors))


@jit
def forward(me: Slice, layer: Layer, rows: int, member: int, members: int) -> None:
    plan, base = plan_at(me.plan), me.activations
    lists = layer.index == 0 and job_at(plan.job).indptr != 0
    a = (base + plan.inputs, 8, 0) if lists else (base + layer.a_in, layer.a_in_row, plan.item)
    for column in range(0, layer.n_out, layer.panel):
        first, last = my_rows(layer, column, rows, 1, member, members)
        if first < last:
            offset, vectors = panel_of(me, layer, column)
            w = plan.parameters + offset, vectors * plan.lanes * plan.item, 0
            out, biases = (base + layer.a + column * plan.item, layer.a_row, 0), (w[0] + layer.n_in * w[1], 0, 0)
            kind = (
                LISTED
                if lists
                else _choose(me, a[0] + first * a[1], a[1], last - first, layer.n_in, layer.n_in, vectors)
            )
            _multiply(
                me, kind, out, biases, a, w, first, last, layer.n_in, column, vectors, layer.activate, layer, layer
            )


@jit
def backward(me: Slice, layer: Layer, above: Layer, rows: int, member: int, members: int) -> None:
    plan = plan_at(me.plan)
    a, zeros = (me.activations + above.delta, above.a_row, plan.item), (plan.zeros, 0, 0)
    for column in range(0, layer.n_out, layer.panel):
        first, last = my_rows(layer, column, rows, 1, member, members)
        if first < last:
            vectors = panel_of(me, layer, column)[1]
            w = 0, vectors * plan.lanes * plan.item, 0
            kind = _choose(me, a[0] + first * a[1], a[1], last - first, above.n_out, above.n_out, vectors)
            _multiply(
                me, kind, zeros, zeros, a, w, first, last, above.n_out, column, vectors, layer.hadamard, layer, above
            )


@jit
def outer(
    me: Slice, layer: Layer, rows: int, member: int, members: int, stored: int, adding: bool, update: int
) -> None:
    """A chunk's gradient, added to the one at `stored` if `adding`, and left there unless `update` takes it."""
    plan, base = plan_at(me.plan), me.activations
    lists = layer.index == 0 and job_at(plan.job).indptr != 0
    a = (base + plan.inputs + 8 * (plan.chunk + 1), 8, 0) if lists else (base + layer.a_in, plan.item, layer.a_in_row)
    for column in range(0, layer.n_out, layer.panel):
        first, last = my_rows(layer, column, layer.n_in, plan.lanes, member, members)
        if first < last:
            offset, vectors = panel_of(me, layer, column)
            out = stored + offset, vectors * plan.lanes * plan.item, 0
            start = out if adding else (plan.zeros, 0, 0)
            delta = base + layer.delta + column * plan.item, layer.a_row, 0
            kind = LISTED if lists else _choose(me, a[0] + first * a[1], a[2], rows, last - first, rows, vectors)
            _multiply(me, kind, out, start, a, delta, first, last, rows, column, vectors, update, layer, layer)
            if last == layer.n_in:  # the biases are the weights of an input that is always 1
                ones = plan.ones, 0, plan.item
                kind = SPARSE if vectors > 2 else DENSE
                _multiply(
                    me, kind, out, start, ones, delta, last, last + 1, rows, column, vectors, update, layer, layer
                )
