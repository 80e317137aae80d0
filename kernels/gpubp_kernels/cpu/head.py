"""The kernels after the last matmul: the outputs, and the cost with its delta, for rows `first` to `last`."""

import math

from gpubp_kernels.cpu.epilogues import records_of
from gpubp_kernels.cpu.records import STAGE
from gpubp_kernels.cpu.row_views import OneRow, Source, each_view, reduced
from gpubp_kernels.cpu.vector import DOUBLE, LONG, WORD, Record, Value, Variable, Writer
from gpubp_kernels.formulas import Head, Y, Z
from gpubp_kernels.symbolic.expr import Expr, apply, variable

_COLUMN = variable("column")


def output(k: Writer, formula: Expr, *, share: Value, stage: Value, first: Value, last: Value) -> None:
    """a[L] = f(z[L]), into the caller's array if there is one."""
    (me, _, job), this = records_of(share), Record(STAGE, stage)
    order, z, stride, n_out, outputs = me.order, me.activations + this.a, this.row, this.n_out, job.outputs

    def write(view: OneRow) -> None:
        at = reduced(view, [formula], {Z: view.source(lambda i: z + i * stride, padded=True)})
        view.fill(lambda i: outputs + k.read(order + 8 * i, LONG) * (n_out * k.item), False, lambda j: at(formula, j))

    with k.when(outputs != 0):
        for view in each_view(k, n_out, first, last):
            write(view)


def _is_right(head: Head) -> Expr:
    """1 if the row's first largest output is the one that Y marks, and else 0."""
    first = -apply("max", apply("where", head.output == apply("max", head.output), -_COLUMN, -math.inf))
    return apply("sum", apply("where", first == _COLUMN, apply("where", Y > 0, 1, 0), 0))


def cost(
    k: Writer, head: Head, backward: bool, labelled: bool, *, share: Value, stage: Value, first: Value, last: Value
) -> None:
    """Add the rows' weighted costs to the slice's.

    If going `backward`, store delta[L] times the row's weight and the step's scale. If not, count the `labelled` rows
    that are right.
    """
    per_row = {"cost": head.cost} | ({"right": _is_right(head)} if labelled and not backward else {})
    (me, _, job), this = records_of(share), Record(STAGE, stage)
    order, stride, n_out, y, y_row, weights = me.order, this.row, this.n_out, job.y, job.y_row, job.weight
    z, deltas = me.activations + this.a, me.activations + this.delta
    totals = {name: Variable(k.full(0, DOUBLE)) for name in per_row}
    y_scale, y_shift = job.y_scale.to(k.real), job.y_shift.to(k.real)
    scale = k.read(job.factors + 16 * me.step, DOUBLE).to(k.real)

    def targets(view: OneRow) -> Source:
        if not labelled:
            return view.source(lambda i: y + k.read(order + 8 * i, LONG) * y_row, padded=False)
        label = view.per_row(lambda i: k.read(y + 8 * k.read(order + 8 * i, LONG), LONG).to(WORD))
        return lambda j: (view.columns(j) == label).where(k.full(1), 0)

    def write(view: OneRow) -> None:
        weight, raw = Variable(k.full(1)), targets(view)
        with k.when(weights != 0):
            weight.value = view.per_row(lambda i: k.read(weights + k.item * k.read(order + 8 * i, LONG)))
        sources = {Z: view.source(lambda i: z + i * stride, padded=True), Y: lambda j: raw(j).fma(y_scale, y_shift)}
        sources[_COLUMN] = lambda j: view.columns(j).to(k.real)
        at = reduced(view, [*per_row.values(), *[head.delta] * backward], sources)
        for name, formula in per_row.items():
            value = at(formula, k.constant(0)).to(DOUBLE) * weight.value.to(DOUBLE)
            totals[name].value += view.counted.where(value, 0)
        if backward:
            view.fill(lambda i: deltas + i * stride, True, lambda j: at(head.delta, j) * (weight.value * scale))

    for view in each_view(k, n_out, first, last):
        write(view)
    for name, total in totals.items():
        setattr(me, name, getattr(me, name) + total.value.total())
