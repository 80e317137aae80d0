"""Formulas that reduce along a row, as vector code.

In a long row a vector holds part of one row. In a short one, that would leave lanes idle and each row waiting on its
own reductions, so several rows are transposed and a vector holds one column.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from gpubp_kernels.cpu.functions import on_vectors
from gpubp_kernels.cpu.tiles import transposed
from gpubp_kernels.cpu.vector import WORD, Value, Variable, Writer
from gpubp_kernels.symbolic.expr import Expr, passes

_FEW_COLUMNS = 32
RowAddress = Callable[[Value], Value]  # the address of an array's row, from the row's place in the chunk
Source = Callable[[Value], Value]  # a vector, from the column at which it begins


class OneRow:
    """Vectors along row `i`."""

    def __init__(self, k: Writer, width: Value, i: Value) -> None:
        self.k, self.width, self.i, self.step = k, width, i, k.lanes
        self.counted = k.positions() == 0  # of a value that is the same along a row, the lanes that count

    def columns(self, j: Value) -> Value:
        return self.k.positions(j)

    def mask(self, j: Value, value: Value, neutral: float) -> Value:
        return self.k.below(self.width - j).where(value, neutral)

    def reduce(self, total: Value, join: Callable[[Value, Value], Value]) -> Value:
        return total.reduce(join)

    def per_row(self, scalar: Callable[[Value], Value]) -> Value:
        return scalar(self.i).broadcast()

    def per_column(self, address: Value) -> Source:
        """From a padded vector that all rows share."""
        return lambda j: self.k.load(address + j * self.k.item)

    def source(self, rows: RowAddress, padded: bool) -> Source:
        row, k = rows(self.i), self.k
        return lambda j: k.load(row + j * k.item, mask=None if padded else k.below(self.width - j))

    def fill(self, rows: RowAddress, padded: bool, values: Source) -> None:
        """Write `values` to a row. If it is `padded`, zeros fill its last vector."""
        row, k = rows(self.i), self.k
        with k.loop(self.width, k.lanes) as j:
            k.store(row + j * k.item, self.mask(j, values(j), 0), None if padded else k.below(self.width - j))


class _ManyRows(OneRow):
    """Vectors down the columns of the rows from `i`. Lanes from row `last` on repeat the row before it."""

    def __init__(self, k: Writer, width: Value, i: Value, last: Value) -> None:
        super().__init__(k, width, i)
        self.step, self.counted = 1, k.below(last - i)
        self.rows = [(i + lane).minimum(last - 1) for lane in range(k.lanes)]

    def columns(self, j: Value) -> Value:
        return j.to(WORD).broadcast()

    def mask(self, j: Value, value: Value, neutral: float) -> Value:
        return value

    def reduce(self, total: Value, join: Callable[[Value, Value], Value]) -> Value:
        return total

    def per_row(self, scalar: Callable[[Value], Value]) -> Value:
        return self.k.assemble([scalar(row) for row in self.rows])

    def per_column(self, address: Value) -> Source:
        return lambda j: self.k.read(address + j * self.k.item).broadcast()

    def source(self, rows: RowAddress, padded: bool) -> Source:
        k = self.k
        columns = k.stack(_FEW_COLUMNS * k.width)
        with k.loop(self.width, k.lanes) as j:
            mask = None if padded else k.below(self.width - j)
            for lane, column in enumerate(transposed([k.load(rows(i) + j * k.item, mask=mask) for i in self.rows])):
                k.store(columns + (j + lane) * k.width, column)
        return lambda j: k.load(columns + j * k.width)

    def fill(self, rows: RowAddress, padded: bool, values: Source) -> None:
        k = self.k
        columns = k.stack(_FEW_COLUMNS * k.width)
        with k.loop(self.width) as j:
            k.store(columns + j * k.width, values(j))
        with k.loop(self.width, k.lanes) as j:
            mask, square = k.below(self.width - j), [k.load(columns + (j + lane) * k.width) for lane in range(k.lanes)]
            for i, row in zip(self.rows, transposed(square), strict=True):
                k.store(rows(i) + j * k.item, mask.where(row, 0), None if padded else mask)


def each_view(k: Writer, width: Value, first: Value, last: Value) -> Iterator[OneRow]:
    """Write the body of a Python loop as a loop over the rows, once for each way of holding them."""
    for few in k.either((width <= _FEW_COLUMNS) & (last - first > 2)):
        with k.loop(last - first, k.lanes if few else 1) as i:
            yield _ManyRows(k, width, first + i, last) if few else OneRow(k, width, first + i)


def reduced(view: OneRow, formulas: Sequence[Expr], sources: dict[Expr, Source]) -> Callable[[Expr, Value], Value]:
    """Sweep the row once for each group of reductions. Returns what then computes a formula at a column."""
    k, known = view.k, dict[Expr, Value]()

    def at(outputs: Sequence[Expr], j: Value) -> list[Value]:
        return on_vectors(k, outputs, known | {symbol: source(j) for symbol, source in sources.items()})

    for group in passes(formulas):
        rules = [(0.0, Value.__add__) if node.op == "sum" else (-math.inf, Value.maximum) for node in group]
        totals = [Variable(k.full(neutral)) for neutral, _ in rules]
        with k.loop(view.width, view.step) as j:
            for total, term, (neutral, join) in zip(
                totals, at([node.args[0] for node in group], j), rules, strict=True
            ):
                total.value = join(view.mask(j, term, neutral), total.value)
        for node, total, (_, join) in zip(group, totals, rules, strict=True):
            known[node] = view.reduce(total.value, join)
    return lambda formula, j: at([formula], j)[0]
