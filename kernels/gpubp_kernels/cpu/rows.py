"""The kernels at a network's two ends, which work row by row: the order, the gather, the outputs and the cost.

Each takes rows `first` to `last` of the chunk in hand.
"""

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from gpubp_kernels import counters
from gpubp_kernels.cpu.epilogues import records_of, word
from gpubp_kernels.cpu.functions import on_vectors
from gpubp_kernels.cpu.records import LAYER
from gpubp_kernels.cpu.vector import BYTE, DOUBLE, FLOAT, LONG, WORD, Record, Value, Variable, Writer
from gpubp_kernels.formulas import Y, Z
from gpubp_kernels.symbolic.expr import Expr, passes

_ELEMENTS: dict[int, ir.Type] = {1: BYTE, 4: FLOAT, 8: DOUBLE}
_AHEAD_BYTES = 4096  # how far the gather's prefetches run ahead of its copies


def shuffle(k: Writer, *, share: Value, first: Value, last: Value, position: Value) -> None:
    """Look up the rows that the epoch visits, where the chunk begins at `position`."""
    me, plan, job = records_of(share)
    order, n_rows, mask = me.activations + plan.order + 8 * first, word(job.n_rows), job.order_mask
    known = {counters.KEY: word(job.key), counters.STEP: word(job.epoch)}
    known |= {counters.MASK: word(mask), counters.SHIFT: word(job.order_shift)}
    with k.loop(last - first, k.lanes) as i:
        wanted = k.below(last - first - i)
        rows, pending = Variable(k.positions(position + first + i)), Variable(wanted & (mask != 0))
        with k.repeat(lambda: pending.value.pack() != 0):
            (moved,) = on_vectors(k, [counters.SCRAMBLED], known | {counters.POSITION: rows.value})
            rows.value = pending.value.where(moved, rows.value)
            pending.value &= moved >= n_rows
        k.store(order + 8 * i, rows.value.to(LONG), wanted)


def gather(k: Writer, source_item: int, scaled: bool, *, share: Value, first: Value, last: Value) -> Value:
    """Copy rows of x into a[0], scaled in float64 and then converted. Returns non-zero if one is not finite."""
    me, plan, job = records_of(share)
    order, inputs, stride = (
        me.activations + plan.order,
        me.activations + plan.inputs,
        Record(LAYER, plan.layers).a_in_row,
    )
    x, x_row, scaling, n_in = job.x, job.x_row, job.scaling, Record(LAYER, plan.layers).n_in
    whole, ahead = n_in & -k.lanes, (k.constant(_AHEAD_BYTES) // x_row + 1).minimum(16)
    probe = Variable(k.full(0, ir.IntType(8 * k.item)))

    def copy(source: Value, target: Value, j: Value, mask: Value | None) -> None:
        value = k.load(source + j * source_item, _ELEMENTS[source_item], mask)
        if scaled:
            centre, factor = (k.load(scaling + 8 * (row * n_in + j), DOUBLE, mask) for row in range(2))
            value = (value.to(DOUBLE) - centre) * factor
        value = value.to(k.real)
        k.store(target + j * k.item, value)
        probe.value |= (value - value).view(probe.value.raw.type.element)  # 0 unless infinite or NaN

    with k.loop(last - first) as offset:
        i = first + offset
        source, coming = (x + k.read(order + 8 * n, LONG) * x_row for n in (i, (i + ahead).minimum(last - 1)))
        with k.loop(whole, k.lanes) as j:
            k.prefetch(coming + j * source_item)
            copy(source, inputs + i * stride, j, None)
        k.prefetch(coming + x_row - 1)
        with k.when(whole < n_in):
            copy(source, inputs + i * stride, whole, k.below(n_in - whole))
    return (probe.value != 0).pack()


def _sweep(
    k: Writer, n_out: Value, narrow: bool, formulas: Sequence[Expr],
    read: Callable[[Value, Value], dict[Expr, Value]], write: Callable[[Value, Value, list[Value]], None],
) -> None:  # fmt: skip
    """Compute `formulas` along one row: a sweep for each group of reductions, and a last one that `write`s.

    `read` and `write` take a column and the mask of its lanes that exist. If the row is `narrow`, one vector, there
    are no loops, and LLVM shares the work among the sweeps.
    """

    def along(body: Callable[[Value, Value], None]) -> None:
        if narrow:
            body(k.constant(0), k.below(n_out))
        else:
            with k.loop(n_out, k.lanes) as j:
                body(j, k.below(n_out - j))

    def reduce(group: list[Expr]) -> None:
        rules = [(0.0, Value.__add__) if node.op == "sum" else (-math.inf, Value.maximum) for node in group]
        totals = [Variable(k.full(neutral)) for neutral, _ in rules]

        def add(j: Value, mask: Value) -> None:
            terms = on_vectors(k, [node.args[0] for node in group], reduced | read(j, mask))
            for total, term, (neutral, join) in zip(totals, terms, rules, strict=True):
                total.value = mask.where(term, neutral) if narrow else join(mask.where(term, neutral), total.value)

        along(add)
        reduced.update(
            {node: total.value.reduce(join) for node, total, (_, join) in zip(group, totals, rules, strict=True)}
        )

    reduced: dict[Expr, Value] = {}
    for group in passes(formulas):
        reduce(group)
    along(lambda j, mask: write(j, mask, on_vectors(k, formulas, reduced | read(j, mask))))


def output(k: Writer, formula: Expr, *, share: Value, layer: Value, first: Value, last: Value) -> None:
    """a[L] = f(z[L]), into the caller's array."""
    (me, plan, job), this = records_of(share), Record(LAYER, layer)
    order, z, stride, n_out, outputs = (
        me.activations + plan.order,
        me.activations + this.a,
        this.a_row,
        this.n_out,
        job.outputs,
    )

    def one_row(i: Value, narrow: bool) -> None:
        target = outputs + k.read(order + 8 * i, LONG) * n_out * k.item
        _sweep(
            k, n_out, narrow, [formula],
            lambda j, mask: {Z: k.load(z + i * stride + j * k.item)},
            lambda j, mask, values: k.store(target + j * k.item, values[0], mask),
        )  # fmt: skip

    for narrow in k.either(n_out <= k.lanes):
        with k.loop(last - first) as offset:
            one_row(first + offset, narrow)


def head(
    k: Writer, cost: Expr, delta: Expr | None, labelled: bool, *, share: Value, layer: Value, first: Value, last: Value
) -> None:
    """Add the rows' weighted costs to the slice's, and store delta[L] times the row's weight and the step's scale."""
    (me, plan, job), this = records_of(share), Record(LAYER, layer)
    order, base, stride, n_out = me.activations + plan.order, me.activations, this.a_row, this.n_out
    z, deltas, y, weights = base + this.a, base + this.delta, job.y, job.weight
    weight_row, weights = (weights != 0).where(k.item, k.constant(0)), (weights != 0).where(weights, plan.ones)
    y_scale, y_shift = job.y_scale.to(k.real), job.y_shift.to(k.real)
    scale, y_row = k.read(job.factors + 16 * me.step, DOUBLE).to(k.real), 8 if labelled else n_out * k.item
    total, row_cost = Variable(k.constant(0, DOUBLE)), Variable(k.full(0))

    def one_row(i: Value, narrow: bool) -> None:
        row = k.read(order + 8 * i, LONG)
        target, weight = y + row * y_row, k.read(weights + row * weight_row)

        def read(j: Value, mask: Value) -> dict[Expr, Value]:
            if labelled:
                raw = (k.positions(j) == k.read(target, LONG).to(WORD)).where(k.full(1), 0)
            else:
                raw = k.load(target + j * k.item, mask=mask)
            return {Z: k.load(z + i * stride + j * k.item), Y: raw.fma(y_scale, y_shift)}

        def write(j: Value, mask: Value, values: list[Value]) -> None:
            row_cost.value = values[0]
            if delta is not None:
                k.store(deltas + i * stride + j * k.item, mask.where(values[1] * (weight * scale), 0))

        _sweep(k, n_out, narrow, [cost] if delta is None else [cost, delta], read, write)
        total.value += row_cost.value.first().to(DOUBLE) * weight.to(DOUBLE)

    with k.loop(last - first) as offset:
        row = k.read(order + 8 * (first + offset), LONG)
        k.prefetch(y + row * y_row)
        k.prefetch(weights + row * weight_row)
    for narrow in k.either(n_out <= k.lanes):
        with k.loop(last - first) as offset:
            one_row(first + offset, narrow)
    me.cost += total.value
