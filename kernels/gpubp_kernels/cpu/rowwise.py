"""The kernels of a row formula, and that of the input's gradient, for rows `first` to `last`."""

from functools import partial

from gpubp_kernels.cpu.epilogues import records_of
from gpubp_kernels.cpu.records import STAGE
from gpubp_kernels.cpu.row_views import OneRow, RowAddress, Source, each_view, reduced
from gpubp_kernels.cpu.vector import DOUBLE, LONG, Record, Value, Variable, Writer
from gpubp_kernels.formulas import DELTA, DROPOUT_SCALE, A, RowFormula, Unit, Z
from gpubp_kernels.symbolic.expr import Expr, variable

_SKIP = variable("skip")


def _rows(me: Record, tensor: Value, stride: Value) -> RowAddress:
    first = me.activations + tensor
    return lambda i: first + i * stride


def _sweep(
    k: Writer, formula: RowFormula, share: Value, stage: Value, span: tuple[Value, Value],
    reads: dict[Expr, Value], writes: list[tuple[Expr, Value]],
) -> None:  # fmt: skip
    """Compute expressions of the stage's input, its parameters and the tensors in `reads`, each into its tensor."""
    (me, plan, _), this = records_of(share), Record(STAGE, stage)
    width, vectors, dropout_scale = this.n_out, plan.parameters + this.weights, this.dropout_scale.to(k.real)
    tensors = {Z: _rows(me, this.left, this.left_row)} | {name: _rows(me, at, this.row) for name, at in reads.items()}
    results = [(expression, _rows(me, at, this.row)) for expression, at in writes]
    padded = ((width + k.lanes - 1) & -k.lanes) * k.item

    def write(view: OneRow) -> None:
        sources: dict[Expr, Source] = {name: view.source(rows, padded=True) for name, rows in tensors.items()}
        sources |= {name: view.per_column(vectors + i * padded) for i, name in enumerate(formula.parameters)}
        sources[DROPOUT_SCALE] = lambda j: dropout_scale.broadcast()
        at = reduced(view, [expression for expression, _ in results], sources)
        for expression, rows in results:
            view.fill(rows, True, partial(at, expression))

    for view in each_view(k, width, *span):
        write(view)


def row_forward(k: Writer, formula: RowFormula, *, share: Value, stage: Value, first: Value, last: Value) -> None:
    """a = formula(a_in)"""
    _sweep(k, formula, share, stage, (first, last), {}, [(formula.value, Record(STAGE, stage).a)])


def row_backward(
    k: Writer, formula: RowFormula, unit: Unit | None, adds: bool,
    *, share: Value, stage: Value, first: Value, last: Value,
) -> None:  # fmt: skip
    """delta = (formula.by_input + skip) * f'(z), and the terms of the parameters' gradients."""
    this = Record(STAGE, stage)
    reads, delta = {DELTA: this.above}, formula.by_input
    if adds:
        reads[_SKIP], delta = this.skip, delta + _SKIP
    if unit:
        reads[A], delta = this.kept, delta * unit.slope_from_kept
    stored = [term for term in formula.by_parameters if term is not DELTA]
    terms = [(term, k.read(this.terms + 8 * i, LONG)) for i, term in enumerate(stored)]
    _sweep(k, formula, share, stage, (first, last), reads, [(delta, this.delta), *terms])


def input_gradient(k: Writer, *, share: Value, stage: Value, first: Value, last: Value) -> None:
    """dC/dx = delta[0] * factor, into the caller's array."""
    (me, _, job), this = records_of(share), Record(STAGE, stage)
    width, order, outputs, scaling, deltas = (
        this.n_out,
        me.order,
        job.outputs,
        job.scaling,
        _rows(me, this.delta, this.row),
    )
    with k.loop(last - first) as i, k.loop(width, k.lanes) as j:
        mask, value = k.below(width - j), Variable(k.load(deltas(first + i) + j * k.item))
        with k.when(scaling != 0):
            value.value = (value.value.to(DOUBLE) * k.load(scaling + 8 * (width + j), DOUBLE, mask)).to(k.real)
        k.store(outputs + (k.read(order + 8 * (first + i), LONG) * width + j) * k.item, value.value, mask)
