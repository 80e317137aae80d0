"""The kernels that bring a chunk's rows in: their order, and the copy into a[0].

A slice takes all columns, or its `StageEntry.share` of them.
"""

from llvmlite import ir

from gpubp_kernels import counters
from gpubp_kernels.cpu.epilogues import records_of, word
from gpubp_kernels.cpu.functions import on_vectors
from gpubp_kernels.cpu.records import AHEAD_ROWS, STAGE
from gpubp_kernels.cpu.vector import BYTE, DOUBLE, FLOAT, LONG, WORD, Record, Value, Variable, Writer

_ELEMENTS: dict[int, ir.Type] = {1: BYTE, 2: ir.IntType(16), 4: FLOAT, 8: DOUBLE}
_AHEAD_BYTES = 8192  # on their way from memory at any time


def shuffle(k: Writer, *, share: Value, out: Value, position: Value, rows: Value) -> None:
    """Store the numbers of the rows that the epoch visits from `position` on, and up to a vector of spare values."""
    me, _, job = records_of(share)
    n_rows, mask = word(job.n_rows), job.order_mask
    known = {counters.KEY: word(job.key), counters.STEP: word(me.epoch)}
    known |= {counters.MASK: word(mask), counters.SHIFT: word(job.order_shift)}
    with k.loop(rows, k.lanes) as i:
        row, pending = Variable(k.positions(position + i)), Variable(k.below(rows - i) & (mask != 0))
        with k.repeat(lambda: pending.value.pack() != 0):
            (moved,) = on_vectors(k, [counters.SCRAMBLED], known | {counters.POSITION: row.value})
            row.value = pending.value.where(moved, row.value)
            pending.value &= moved >= n_rows
        k.store(out + 8 * i, row.value.to(LONG))


def _from_half(bits: Value) -> Value:
    """float16 as float32. Not every processor has an instruction for that."""
    size = bits & 0x7FFF
    rebias = (size < 0x7C00).where(bits.like(112 << 23), 224 << 23)  # infinity and NaN keep the largest exponent
    widened = (size < 0x400).where((size.to(FLOAT) * 2.0**-24).view(WORD), (size << 13) + rebias)
    return (widened | (bits ^ size) << 16).view(FLOAT)


def gather(
    k: Writer, source_item: int, scaled: bool,
    *, share: Value, stage: Value, first: Value, last: Value, known: Value,
) -> Value:  # fmt: skip
    """Copy rows of x into a[0], scaled in float64 and then converted. Returns non-zero if one is not finite.

    The order is `known` some way past the `last` row, for prefetching.
    """
    (me, _, job), this = records_of(share), Record(STAGE, stage)
    begin = (this.share * me.member).minimum(this.n_out)
    columns = (this.share != 0).where(this.share, this.n_out).minimum(this.n_out - begin)
    order, inputs, stride = me.order, me.activations + this.a + begin * k.item, this.row
    x, x_row, scaling, n_in = job.x + begin * source_item, job.x_row, job.scaling + 8 * begin, this.n_out
    whole, ahead = columns & -k.lanes, (k.constant(_AHEAD_BYTES) // (columns * source_item + 1) + 1).minimum(AHEAD_ROWS)
    y, y_row, weight = job.y, job.y_row, job.weight
    integer = ir.IntType(8 * k.item)
    probe = Variable(k.full(0, integer))

    def copy(source: Value, target: Value, j: Value, mask: Value | None) -> None:
        value = k.load(source + j * source_item, _ELEMENTS[source_item], mask)
        if source_item == 2:
            value = _from_half(value.to(WORD))
        if scaled:
            centre, factor = (k.load(scaling + 8 * (row * n_in + j), DOUBLE, mask) for row in range(2))
            value = (value.to(DOUBLE) - centre) * factor
        value = value.to(k.real)
        k.store(target + j * k.item, value)
        probe.value |= (value - value).view(integer)  # 0 unless infinite or NaN

    with k.loop(last - first) as offset:
        i = first + offset
        row, later = (k.read(order + 8 * n, LONG) for n in (i, (i + ahead).minimum(known - 1)))
        source, coming = x + row * x_row, x + later * x_row
        k.prefetch((y != 0).where(y + row * y_row, order))
        k.prefetch((weight != 0).where(weight + row * k.item, order))
        with k.loop(whole, k.lanes) as j:
            k.prefetch(coming + j * source_item)
            copy(source, inputs + i * stride, j, None)
        k.prefetch(coming + whole * source_item)
        k.prefetch(coming + columns * source_item - 1)
        with k.when(whole < columns):
            copy(source, inputs + i * stride, whole, k.below(columns - whole))
    return (probe.value != 0).pack()
