"""The register tiles that skip the zeros of A. Their arguments mean what those of `tiles.dense` do."""

from __future__ import annotations

from itertools import product

from llvmlite import ir

from gpubp_kernels.cpu.records import MASK_BITS
from gpubp_kernels.cpu.tiles import accumulate, load_row, store_row
from gpubp_kernels.cpu.vector import LINE, LONG, WORD, Value, Variable, Writer

_BUSY_SUMS = 7  # about as many as keep two FMA units of latency 4 busy
_LATENCY = 4  # of an FMA, in cycles. On so few vectors, a term takes as long for one row as for two.
_FEW_TERMS = 5  # a loop's mispredicted end costs more than taking so many for both rows
_AHEAD_ROWS = 6  # of A, by which prefetching leads


def _widths(most: int) -> dict[int, int]:
    return {vectors: vectors for vectors in range(1, most + 1)}


def _sum_terms(k: Writer, start: Value, out: Value, width: int, terms: _Masked | _Listed) -> None:
    """One output row."""
    chains = [[Variable(vector) for vector in load_row(k, start, width)]]
    if width < _BUSY_SUMS:  # too few sums to hide the FMA's latency: alternate between two sets
        factor, address = terms.take_odd()
        chains.append([Variable(vector * factor) for vector in load_row(k, address, width)])
    with k.repeat(terms.remain):
        for sums in chains:
            factor, address = terms.take()
            accumulate(sums, factor, load_row(k, address, width))
    totals = [sum((total.value for total in rest), first.value) for first, *rest in zip(*chains, strict=True)]
    store_row(k, out, totals)


class _Masked:
    """The terms of a row whose non-zeros are the bits of a mask. Each is a factor and the address of a row of B."""

    def __init__(self, mask: Value, a: Value, a_step: Value, b: Value, b_row: Value) -> None:
        self.left, self.a, self.a_step, self.b, self.b_row = Variable(mask), a, a_step, b, b_row

    def remain(self) -> Value:
        return self.left.value != 0

    def take(self) -> tuple[Value, Value]:
        p = self.left.value.lowest_bit()
        self.left.value &= self.left.value - 1
        return p.k.read(self.a + p * self.a_step), self.b + p * self.b_row

    def take_odd(self) -> tuple[Value, Value]:
        """Leave an even number, without a branch: take a term, or else make one of 0."""
        mask = self.left.value
        odd = mask.call("ctpop") & 1 != 0
        self.left.value = mask | ~odd.to(LONG) & 1
        factor, address = self.take()
        self.left.value = odd.where(self.left.value, mask)
        return (factor.view(ir.IntType(8 * mask.k.item)) & -odd.to(ir.IntType(8 * mask.k.item))).view(
            mask.k.real
        ), address


class _Listed:
    """The terms of a row that is given as a list, from address `first` to `end`."""

    def __init__(self, first: Value, end: Value, values: Value, b: Value, b_row: Value) -> None:
        self.entry, self.end, self.values, self.b, self.b_row = Variable(first), end, values, b, b_row

    def remain(self) -> Value:
        return self.entry.value != self.end

    def take(self) -> tuple[Value, Value]:
        entry, k = self.entry.value, self.end.k
        self.entry.value += 16
        return k.read(self.values + k.read(entry + 8, LONG) * k.item), self.b + k.read(entry, LONG) * self.b_row

    def take_odd(self) -> tuple[Value, Value]:
        k = self.end.k
        factor, address = Variable(k.constant(0, k.real)), Variable(self.b)
        with k.when((self.end - self.entry.value) & 16 != 0):
            factor.value, address.value = self.take()
        return factor.value, address.value


def sparse(
    k: Writer,
    *,
    out: Value, out_row: Value, start: Value, start_row: Value,
    a: Value, a_row: Value, a_step: Value, b: Value, b_row: Value,
    depth: Value, vectors: Value, rows: Value,
) -> None:  # fmt: skip
    """The matmul with A's exact zeros skipped, for a depth of at most MASK_BITS.

    Nothing is compressed: a row's non-zeros are the bits of one mask, which a loop clears one by one. A term costs
    vectors + 1 loads for `vectors` FMAs, so loads set the pace, and where two rows fit the registers they share some.
    One of A's strides is an element; A is read, to no effect, up to a whole mask or vector past its edge.
    """
    masks = _Masks(k, a, a_row, a_step, depth, rows)
    with k.loop(rows, 2) as i:
        pair = masks.of_pair(i)

        def row(n: Value | int) -> tuple[Value, Value, Value]:
            return a + (i + n) * a_row, start + (i + n) * start_row, out + (i + n) * out_row

        for paired in k.either((i + 1 < rows) & (vectors <= k.target.paired_vectors)):
            if paired:
                for width in k.cases(vectors, _widths(k.target.paired_vectors)):
                    _sum_pair(k, pair, [row(0), row(1)], a_step, b, b_row, width)
            else:
                with k.loop((rows - i).minimum(2)) as n:
                    factors, source, target = row(n)
                    for width in k.cases(vectors, _widths(k.target.panel_vectors)):
                        _sum_terms(k, source, target, width, _Masked((n == 0).where(*pair), factors, a_step, b, b_row))


def _sum_pair(
    k: Writer, masks: list[Value], rows: list[tuple[Value, Value, Value]], a_step: Value, b: Value, b_row: Value,
    width: int,
) -> None:  # fmt: skip
    """Two output rows, each given by the addresses of its factors, its start and its result.

    Terms that only one row has are taken one for each row at a time, while both have some. If many are left, they get a
    loop of their own. All the others are taken for both rows, which then load B once.
    """
    sums = [[Variable(vector) for vector in load_row(k, start, width)] for _, start, _ in rows]
    shared, (first, second) = masks[0] & masks[1], (factors for factors, _, _ in rows)
    own = [
        _Masked(mask ^ shared, factors, a_step, b, b_row) for mask, factors in zip(masks, (first, second), strict=True)
    ]
    with k.loop(own[0].left.value.call("ctpop").minimum(own[1].left.value.call("ctpop"))):
        for terms, totals in zip(own, sums, strict=True):
            factor, address = terms.take()
            accumulate(totals, factor, load_row(k, address, width))
    for terms, totals in zip(own, sums, strict=True) if width > _LATENCY else ():
        with k.when(terms.left.value.call("ctpop") > _FEW_TERMS), k.repeat(terms.remain):
            factor, address = terms.take()
            accumulate(totals, factor, load_row(k, address, width))
    rest = Variable(shared | own[0].left.value | own[1].left.value)
    with k.repeat(lambda: rest.value != 0):
        p = rest.value.lowest_bit()
        rest.value &= rest.value - 1
        factors = [k.read(row + p * a_step).broadcast() for row in (first, second)]
        for j in range(width):
            vector = k.load(b + p * b_row + j * k.width)
            for factor, totals in zip(factors, sums, strict=True):
                totals[j].value = factor.fma(vector, totals[j].value)
    for (_, _, out), totals in zip(rows, sums, strict=True):
        store_row(k, out, [total.value for total in totals])


class _Masks:
    """The masks of A's rows, two at a time. They are made ahead of their use, from lines prefetched earlier still."""

    def __init__(self, k: Writer, a: Value, a_row: Value, a_step: Value, depth: Value, rows: Value) -> None:
        self.k, self.a, self.a_row, self.a_step, self.depth, self.last = k, a, a_row, a_step, depth, rows - 1
        self.transposed, self.in_depth = a_step != k.item, k.constant(-1) >> (MASK_BITS - depth)
        self.of_group, self.coming = k.stack(8 * k.lanes), [Variable(k.constant(0)) for _ in range(2)]
        with k.when(~self.transposed):
            self._look_at(k.constant(0))

    def _look_at(self, i: Value) -> None:
        for n, mask in enumerate(self.coming):
            mask.value = _row_mask(self.k, self.a + (i + n).minimum(self.last) * self.a_row) & self.in_depth

    def of_pair(self, i: Value) -> list[Value]:
        """Those of rows i and i + 1, for i = 0, 2, 4, ... in turn."""
        k, corner, pair = self.k, self.a + i * self.a_row, [Variable(mask.value) for mask in self.coming]
        for transposed in k.either(self.transposed):
            if transposed:
                with k.when(i & (k.lanes - 1) == 0):
                    k.store(self.of_group, _column_masks(k, corner, self.a_step, self.depth))
                for n, mask in enumerate(pair):
                    mask.value = k.read(self.of_group + 8 * ((i & (k.lanes - 1)) + n), LONG)
                lines = 2 * MASK_BITS * k.item // LINE  # each pair's share of the next line in all terms
                first = (i >> 1) * lines & (MASK_BITS - 1)
                with k.when(first < self.depth):
                    for p in range(lines):
                        k.prefetch(corner + LINE + (first + p) * self.a_step)
            else:
                with k.when(i + 2 <= self.last):
                    self._look_at(i + 2)
                for n, offset in product(range(2), range(0, MASK_BITS * k.item, LINE)):
                    k.prefetch(corner + (_AHEAD_ROWS + n) * self.a_row + offset)
        return [mask.value for mask in pair]


def _row_mask(k: Writer, address: Value) -> Value:
    mask = k.constant(0)
    for j, vector in enumerate(load_row(k, address, MASK_BITS // k.lanes)):
        mask |= (vector != 0).pack() << (j * k.lanes)
    return mask


def _column_masks(k: Writer, address: Value, stride: Value, depth: Value) -> Value:
    """The masks of `lanes` adjacent columns, built in two 32-bit halves."""
    masks = k.full(0, LONG)
    for first in (0, 32):
        half, bit = Variable(k.full(0, WORD)), Variable(k.full(1, WORD))
        with k.loop((depth - first).minimum(32)) as p:
            half.value = (k.load(address + (first + p) * stride) != 0).where(half.value | bit.value, half.value)
            bit.value += bit.value
        masks |= half.value.to(LONG) << first
    return masks


def listed(
    k: Writer,
    *,
    out: Value, out_row: Value, start: Value, start_row: Value,
    starts: Value, values: Value, b: Value, b_row: Value, vectors: Value, rows: Value,
) -> None:  # fmt: skip
    """The matmul for an A given as lists. Row i's entries lie from address `starts[i]` to `starts[i + 1]`, and
    each is two int64: a row of B, and a position in `values`."""
    for width in k.cases(vectors, _widths(k.target.panel_vectors)):
        with k.loop(rows) as i:
            first, end = k.read(starts + 8 * i, LONG), k.read(starts + 8 * i + 8, LONG)
            source, target = start + i * start_row, out + i * out_row
            with k.when((first != end) | (source != target)):
                _sum_terms(k, source, target, width, _Listed(first, end, values, b, b_row))
