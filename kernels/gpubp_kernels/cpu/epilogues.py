"""What becomes of a matmul's sums while they are still in L1: the activation, the Hadamard step, or the update.

The sums are `rows` x `vectors`, contiguous, and stand at (`row`, `column`) of the whole matmul. All three kernels
take the same arguments, so that one loop serves the three matmuls.
"""

from gpubp_kernels import counters
from gpubp_kernels.cpu.functions import on_vectors
from gpubp_kernels.cpu.records import JOB, PLAN, SLICE, STAGE
from gpubp_kernels.cpu.vector import DOUBLE, WORD, Record, Value, Variable, Writer
from gpubp_kernels.formulas import DROPOUT_SCALE, A, G, Unit, UpdateRule, W, Z


def records_of(share: Value) -> tuple[Record, Record, Record]:
    """The slice at that address, its plan and its job."""
    me = Record(SLICE, share)
    plan = Record(PLAN, me.plan)
    return me, plan, Record(JOB, plan.job)


def word(value: Value) -> Value:
    return value.to(WORD).broadcast()


def activate(
    k: Writer, unit: Unit, stores_slope: bool, adds: bool,
    *, share: Value, stage: Value, sums: Value, row: Value, rows: Value, column: Value, vectors: Value,
) -> None:  # fmt: skip
    """a = f(z), with dropout if `unit` has it. If it `adds`, z includes the skip."""
    (me, _, job), this = records_of(share), Record(STAGE, stage)
    corner, stride = me.activations + row * this.row + column * k.item, this.row
    outputs = [(unit.value, corner + this.a)]
    if stores_slope:
        outputs.append((unit.slope, corner + this.kept))
    known = {
        counters.KEY: word(job.key),
        counters.STEP: word(job.lifetime_step + me.step),
        counters.LAYER: word(this.number),
        counters.THRESHOLD: word(this.threshold),
        DROPOUT_SCALE: this.dropout_scale.to(k.real).broadcast(),
    }
    position, skip = job.batch_offset + me.position + row, corner + this.skip
    with k.loop(rows) as i:
        known[counters.POSITION] = word(position + i)
        (known[counters.ROW_KEY],) = on_vectors(k, [counters.DROPOUT_ROW_KEY], known)
        with k.loop(vectors) as j:
            known[Z] = k.load(sums + (i * vectors + j) * k.width)
            if adds:
                known[Z] += k.load(skip + i * stride + j * k.width)
            known[counters.UNIT] = k.positions(column + j * k.lanes)
            values = on_vectors(k, [formula for formula, _ in outputs], known)
            for (_, address), value in zip(outputs, values, strict=True):
                k.store(address + i * stride + j * k.width, value)


def hadamard(
    k: Writer, unit: Unit,
    *, share: Value, stage: Value, sums: Value, row: Value, rows: Value, column: Value, vectors: Value,
) -> None:  # fmt: skip
    """delta = (W^T delta) * f'(z). Lanes past the layer's width become 0, which keeps their weights at 0."""
    me, this = Record(SLICE, share), Record(STAGE, stage)
    corner, stride = me.activations + row * this.row + column * k.item, this.row
    slope, kept = unit.slope_from_kept, this.kept
    dropout_scale, delta, n_out = this.dropout_scale.to(k.real).broadcast(), this.delta, word(this.n_out)
    with k.loop(rows) as i, k.loop(vectors) as j:
        place = corner + i * stride + j * k.width
        (factor,) = on_vectors(k, [slope], {A: k.load(place + kept), DROPOUT_SCALE: dropout_scale})
        product = k.load(sums + (i * vectors + j) * k.width) * factor
        k.store(place + delta, (k.positions(column + j * k.lanes) < n_out).where(product, 0))


def update(
    k: Writer, rule: UpdateRule,
    *, share: Value, stage: Value, sums: Value, row: Value, rows: Value, column: Value, vectors: Value,
) -> None:  # fmt: skip
    """Add the penalty to a gradient, and step its weights and moments in place. Row `n_in` is the biases."""
    (me, plan, job), this = records_of(share), Record(STAGE, stage)
    weights = plan.parameters + this.weights + column * (this.n_in + 1) * k.item + row * vectors * k.width
    slots = {symbol: weights + i * plan.slot for i, symbol in enumerate((W, *rule.moments))}
    table = job.coefficients + me.step * job.coefficients_row
    known = {symbol: k.read(table + 8 * i, DOUBLE).to(k.real).broadcast() for i, symbol in enumerate(rule.coefficients)}
    penalty, factor = (row < this.n_in).where(me.penalty, 0), me.factor
    squares, all_finite = Variable(k.full(0)), Variable(k.full(0) == 0)
    for plain in k.either((penalty == 0) & (factor == 1)):
        with k.loop(rows * vectors * k.width, k.width) as offset:
            known |= {symbol: k.load(address + offset) for symbol, address in slots.items()}
            known[G] = k.load(sums + offset)
            if not plain:
                known[G] = known[W].fma(penalty.to(k.real), known[G]) * factor.to(k.real)
                squares.value = known[W].fma(known[W], squares.value)
            finite, *values = on_vectors(k, [rule.finite, *rule.updates], known)
            all_finite.value &= finite
            for address, value in zip(slots.values(), values, strict=True):
                k.store(address + offset, value)
    with k.when(penalty != 0):
        me.squares += squares.value.total()
    me.not_finite |= (~all_finite.value).pack()


def measure(k: Writer, *, share: Value, offset: Value, vectors: Value, penalised: Value) -> None:
    """Add to the slice's `norm` the squares of a piece of the stored gradient, with its penalty."""
    me, plan, _ = records_of(share)
    gradient, weights = plan.gradient + offset, plan.parameters + offset
    penalty, norm = (penalised != 0).where(me.penalty, 0).to(k.real), Variable(k.full(0, DOUBLE))
    with k.loop(vectors * k.width, k.width) as i:
        g = k.load(weights + i).fma(penalty, k.load(gradient + i)).to(DOUBLE)
        norm.value = g.fma(g, norm.value)
    me.norm += norm.value.total()
