"""A step's three matmuls, shared among the members of a thread group.

    forward    a     = f(a_in W + b)           rows x n_in  times  n_in x n_out
    backward   delta = (delta W^T) * f'(z)     rows x n_out times  n_out x n_in
    outer      dW    = a_in^T delta            n_in x rows  times  rows x n_out

The left operand is the one whose zeros can be skipped. The outer product is computed transposed if the deltas have
enough more of them than the activations.
"""

from __future__ import annotations

from gpubp_kernels.cpu.blocks import (
    Matmul,
    Matrix,
    Region,
    ceil_div,
    density,
    even_size,
    multiply,
    panel_of,
    price,
)
from gpubp_kernels.cpu.machine import call, inlined, jit, plan_at, stage_call
from gpubp_kernels.cpu.records import DENSE, LISTED, SPARSE, Slice, StageEntry, StepPlan

_FLIP_PRICE = 12  # to transpose a vector of the gradient and pass it on, in the units of `price`
_TRANSPOSE_PRICE, _REDUCE_PRICE = 5.5, 3.0  # likewise, to transpose a vector of weights, and to add up a vector of sums
_FEW_ROWS = 32  # more would need `tiles.dots` to be blocked for the caches


@jit
def my_rows(me: Slice, stage: StageEntry, column: int, rows: int, unit: int) -> tuple[int, int]:
    """This member's rows of the panel at `column`, in whole units.

    Members take whole panels where there are enough, and so keep the same weights in their own caches.
    """
    if me.members == 1:
        return 0, rows
    width, units = min(stage.panel, stage.n_out - column), ceil_div(rows, unit)
    first = (units * stage.n_out * me.member // me.members - units * column) // width
    last = (units * stage.n_out * (me.member + 1) // me.members - units * column) // width
    return max(first * unit, 0), min(last * unit, rows)


@inlined
def my_columns(me: Slice, stage: StageEntry, width: int) -> tuple[int, int]:
    if not stage.share:
        return 0, width
    return min(stage.share * me.member, width), min(stage.share * (me.member + 1), width)


@jit
def my_weight_rows(me: Slice, stage: StageEntry, column: int) -> tuple[int, int, bool]:
    """Also whether the biases are this member's: they go with the last row, and without any rows with the panel."""
    lanes = plan_at(me.plan).lanes  # whole vectors of a_in are the best, if there are enough to share evenly
    first, last = my_rows(me, stage, column, max(stage.n_in, 1), lanes if stage.n_in >= 4 * lanes * me.members else 2)
    if stage.share:
        first, last = my_columns(me, stage, stage.n_in)
    return first, min(last, stage.n_in), first < last >= stage.n_in


def forward(arguments: int) -> int:
    """If the layer's inputs are split among the thread group, each member makes a partial sum for `join`."""
    me, stage, _, _ = stage_call(arguments)
    plan, base, rows = plan_at(me.plan), me.activations, me.rows
    begin, end = my_columns(me, stage, stage.n_in)
    a = Matrix(base + stage.left + begin * plan.item, stage.left_row, plan.item)
    a = Matrix(base + stage.left, 8, 0) if stage.listed else a
    z = base + (stage.partial + me.member * plan.chunk * stage.row if stage.partial else stage.a)
    for column in range(0, stage.n_out, stage.panel):
        first, last = (0, rows) if stage.partial else my_rows(me, stage, column, rows, 1)
        if first < last and begin < end:
            offset, vectors = panel_of(me, stage, column)
            w_row = vectors * plan.width
            w = Matrix(plan.parameters + offset + begin * w_row, w_row, 0)
            biases = Matrix(w.address + (end - begin) * w_row if end == stage.n_in else plan.zeros, 0, 0)
            kind = LISTED
            if not stage.listed:
                found = density(me, a.address + first * a.row, a.row, last - first, end - begin, end - begin, vectors)
                kind = SPARSE if price(plan, found, end - begin, vectors) < vectors else DENSE
            out, epilogue = Matrix(z + column * plan.item, stage.row, 0), 0 if stage.partial else stage.kernel
            matmul = Matmul(kind, left=a, right=w, depth=end - begin, start=biases, packs_weights=False)
            multiply(me, stage, matmul, Region(first, last, column, vectors), out, epilogue)
    return 0


def join(arguments: int) -> int:
    """Finish some rows or columns of a layer from the members' partial sums."""
    me, stage, first, last = stage_call(arguments)
    plan = plan_at(me.plan)
    begin, end = my_columns(me, stage, stage.n_out)
    if stage.share:
        first, last = 0, me.rows
    for column in range(begin, end, stage.panel):
        vectors = ceil_div(min(stage.panel, end - column), plan.lanes)
        for row in range(first, last, 32):
            rows, corner = min(32, last - row), me.activations + row * stage.row + column * plan.item
            out, out_row = (me.sums, vectors * plan.width) if stage.kernel else (corner + stage.a, stage.row)
            parts, stride = corner + stage.partial, plan.chunk * stage.row
            call(plan.add, (out, out_row, parts, stage.row, stride, stage.n_parts, rows, vectors))
            if stage.kernel:
                call(stage.kernel, (me, stage, out, row, rows, column, vectors))
    return 0


@inlined
def _has_few_rows(plan: StepPlan, stage: StageEntry, rows: int, each: float) -> bool:
    """Whether `tiles.dots` costs less than transposing the weights and then paying `each` for a row's FMA."""
    tiled = rows if rows <= 2 else (rows + 3) & -4
    return rows <= _FEW_ROWS and tiled * (1 + _REDUCE_PRICE * plan.lanes / stage.n_in) < _TRANSPOSE_PRICE + rows * each


@inlined
def _backward_by_dots(me: Slice, stage: StageEntry, region: Region) -> None:
    plan, (first, last, column, vectors) = plan_at(me.plan), region
    a, block = me.activations + stage.left + first * stage.left_row, plan.parameters + stage.weights
    shape = stage.n_out + 1, stage.weights_panel >> plan.lane_bits, (stage.n_in + plan.lanes - 1) >> plan.lane_bits
    out = me.sums, vectors * plan.width
    count = min(vectors * plan.lanes, stage.n_out - column)
    call(plan.dots, (*out, a, stage.left_row, last - first, block, *shape, column, count))
    call(stage.kernel, (me, stage, me.sums, first, last - first, column, vectors))


def backward(arguments: int) -> int:
    """The sums start from the delta of any skip."""
    me, stage, _, _ = stage_call(arguments)
    plan, depth, rows = plan_at(me.plan), stage.n_in, me.rows
    a, zeros = Matrix(me.activations + stage.left, stage.left_row, plan.item), Matrix(plan.zeros, 0, 0)
    begin, end = my_columns(me, stage, stage.n_out)
    for column in range(begin, end, stage.panel):
        first, last = (0, rows) if stage.share else my_rows(me, stage, column, rows, 1)
        if first < last:
            vectors = (min(stage.panel, end - column) + plan.lanes - 1) >> plan.lane_bits
            found = density(me, a.address + first * a.row, a.row, last - first, depth, depth, vectors)
            each = min(price(plan, found, depth, vectors) / vectors, 1.0)
            if not stage.skip and _has_few_rows(plan, stage, last - first, each):
                _backward_by_dots(me, stage, Region(first, last, column, vectors))
                continue
            kind, w = SPARSE if each < 1 else DENSE, Matrix(me.packed, vectors * plan.width, 0)
            start = Matrix(me.activations + stage.skip + column * plan.item, stage.row, 0) if stage.skip else zeros
            matmul = Matmul(kind, left=a, right=w, depth=depth, start=start, packs_weights=True)
            multiply(me, stage, matmul, Region(first, last, column, vectors), zeros, stage.kernel)
    return 0


@inlined
def _outer_transposed(
    me: Slice, stage: StageEntry, rows: int, region: Region, stored: int, adding: bool, update: int
) -> None:
    """`outer` for one region of the weights, as (delta^T a_in)^T."""
    plan, (first, last, column, vectors) = plan_at(me.plan), region
    delta = Matrix(me.activations + stage.delta + column * plan.item, plan.item, stage.row)
    size, w_row = even_size(last - first, plan.panel_vectors * plan.lanes, plan.lanes), vectors * plan.width
    for top in range(first, last, size):
        across = ceil_div(min(size, last - top), plan.lanes)
        a_in = Matrix(me.activations + stage.left + top * plan.item, stage.left_row, 0)
        matmul = Matmul(SPARSE, left=delta, right=a_in, depth=rows, start=Matrix(plan.zeros, 0, 0), packs_weights=False)
        out = Matrix(me.sums, across * plan.width, 0)
        multiply(me, stage, matmul, Region(0, vectors * plan.lanes, 0, across), out, 0)
        for row in range(top, min(top + size, last), plan.lanes):
            count, place = min(plan.lanes, last - row), stored + row * w_row
            call(plan.transpose, (me.packed, w_row, me.sums + (row - top) * plan.item, out.row, vectors))
            if adding or not update:
                target = me.packed if update else place
                call(plan.add, (target, 0, me.packed, 0, place - me.packed, 1 + adding, 1, count * vectors))
            if update:
                call(update, (me, stage, me.packed, row, count, column, vectors))


@inlined
def _outer_weights(
    me: Slice, stage: StageEntry, rows: int, region: Region, out: Matrix, adding: bool, update: int
) -> None:
    """One region of dW, by the cheapest way."""
    plan, (first, last, column, vectors) = plan_at(me.plan), region
    a = Matrix(me.activations + stage.left, plan.item, stage.left_row)
    delta = Matrix(me.activations + stage.delta + column * plan.item, stage.row, 0)
    if stage.listed:
        kind, a = LISTED, Matrix(a.address + 8 * (plan.chunk + 1), 8, 0)
    elif price(plan, 0.0, rows, plan.panel_vectors) >= plan.panel_vectors:  # too few rows for any zeros to pay
        kind = DENSE
    else:
        found = density(me, a.address + first * a.row, a.column, rows, last - first, rows, vectors)
        straight = price(plan, found, rows, vectors)
        kind = SPARSE if straight < vectors else DENSE
        across = ceil_div(min(even_size(last - first, plan.panel_vectors * plan.lanes, 1), last - first), plan.lanes)
        found = density(me, delta.address, delta.row, rows, vectors * plan.lanes, rows, across)
        flipped = price(plan, found, rows, across)
        flipped = (flipped + _FLIP_PRICE * across / rows) * ceil_div(last - first, across * plan.lanes) * plan.lanes
        if flipped * vectors < min(straight, vectors) * (last - first):
            _outer_transposed(me, stage, rows, region, out.address, adding, update)
            return
    start = out if adding else Matrix(plan.zeros, 0, 0)
    multiply(me, stage, Matmul(kind, a, delta, depth=rows, start=start, packs_weights=False), region, out, update)


def outer(arguments: int) -> int:
    """A chunk's gradient, added to the slice's stored one if `adding`, and left there unless `update` takes it."""
    me, stage, _, _ = stage_call(arguments)
    plan, rows, adding, update = plan_at(me.plan), me.rows, me.adding != 0, me.update
    for column in range(0, stage.n_out, stage.panel):
        first, last, with_biases = my_weight_rows(me, stage, column)
        offset, vectors = panel_of(me, stage, column)
        out = Matrix(me.gradient + offset, vectors * plan.width, 0)
        if first < last:
            _outer_weights(me, stage, rows, Region(first, last, column, vectors), out, adding, update)
        if with_biases:  # which are the weights of an input that is always 1
            ones, kind = Matrix(plan.ones, 0, plan.item), SPARSE if vectors > 2 else DENSE
            delta = Matrix(me.activations + stage.delta + column * plan.item, stage.row, 0)
            start = out if adding else Matrix(plan.zeros, 0, 0)
            matmul = Matmul(kind, left=ones, right=delta, depth=rows, start=start, packs_weights=False)
            multiply(me, stage, matmul, Region(last, last + 1, column, vectors), out, update)
    return 0
