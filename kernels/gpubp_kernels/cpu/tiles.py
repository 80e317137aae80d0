"""The register tiles of all three matmuls: `out = start + A B`, for a panel B that is a few vectors wide.

A[i, p] lies at `a + i * a_row + p * a_step`, so a transposed A costs nothing. Rows of B, `start` and `out` are whole
vectors. A `start_row` of 0 gives every row the same start: the biases, or zeros.

The tiles that skip zeros are in `sparse_tiles.py`.
"""

from __future__ import annotations

from gpubp_kernels.cpu.vector import Value, Variable, Writer


def load_row(k: Writer, address: Value, vectors: int) -> list[Value]:
    return [k.load(address + j * k.width) for j in range(vectors)]


def store_row(k: Writer, address: Value, row: list[Value]) -> None:
    for j, vector in enumerate(row):
        k.store(address + j * k.width, vector)


def accumulate(sums: list[Variable], factor: Value, row: list[Value]) -> None:
    factor = factor.broadcast()
    for total, vector in zip(sums, row, strict=True):
        total.value = factor.fma(vector, total.value)


def dense(
    k: Writer,
    *,
    out: Value, out_row: Value, start: Value, start_row: Value,
    a: Value, a_row: Value, a_step: Value, b: Value, b_row: Value,
    depth: Value, vectors: Value, rows: Value,
) -> None:  # fmt: skip
    """The matmul, in the fewest and most nearly equal register tiles.

    There is a tile for every height and width up to the registers' limit, so no edge is padded or masked. A term
    costs height + width loads for height x width FMAs, and so the FMA units set the pace.
    """
    heights = k.target.tile_heights
    shapes = {16 * h + w: (h, w) for w, most in enumerate(heights, 1) for h in range(1, most + 1)}
    column = Variable(k.constant(0))
    with k.repeat(lambda: column.value < vectors):
        strip, top = _next_piece(vectors - column.value, len(heights)), Variable(k.constant(0))
        most = (k.constant(int.from_bytes(bytes([0, *heights]), "little")) >> 8 * strip) & 255
        offset = column.value * k.width
        with k.repeat(lambda: top.value < rows):
            tall = _next_piece(rows - top.value, most)
            for height, width in k.cases(16 * tall + strip, shapes):
                tile = [top.value + i for i in range(height)]
                sums = [[Variable(v) for v in load_row(k, start + i * start_row + offset, width)] for i in tile]
                with k.loop(depth) as p:
                    row = load_row(k, b + p * b_row + offset, width)
                    for i, totals in zip(tile, sums, strict=True):
                        accumulate(totals, k.read(a + i * a_row + p * a_step), row)
                for i, totals in zip(tile, sums, strict=True):
                    store_row(k, out + i * out_row + offset, [total.value for total in totals])
            top.value += tall
        column.value += strip


def _next_piece(left: Value, most: Value | int) -> Value:
    """Whole pieces, but the last two are made equal: a sliver would have too few sums to hide the FMA's latency."""
    return (left <= most).where(left, ((left + 1) >> 1).minimum(most))


def dots(
    k: Writer,
    *,
    out: Value, out_row: Value, a: Value, a_row: Value, rows: Value,
    block: Value, block_rows: Value, panel_vectors: Value, vectors: Value, first: Value, count: Value,
) -> None:  # fmt: skip
    """`out = A W^T` with no transposing of W, which costs too much for a few rows of A.

    W is `count` rows, from the `first` on, of a `block` of parameters whose panels have `block_rows` rows and are
    `vectors` wide in all. A tile has a vector of sums for each of `lanes` results, and ends by adding each one's lanes.
    """
    heights = {height: height for height in (1, 2, 4) if height <= k.lanes}
    for height in k.cases((rows >= max(heights)).where(k.constant(max(heights)), rows.minimum(2)), heights):
        units = k.lanes // height
        with k.loop(count, units) as unit, k.loop(rows, height) as top:
            tile = [(top + i).minimum(rows - 1) for i in range(height)]
            sums = [Variable(k.full(0)) for _ in range(k.lanes)]
            with k.loop(vectors, panel_vectors) as done:
                w_row = (vectors - done).minimum(panel_vectors) * k.width
                w = block + done * block_rows * k.width + (first + unit) * w_row
                with k.loop(w_row, k.width) as j:
                    left = [k.load(a + i * a_row + done * k.width + j) for i in tile]
                    for u in range(units):
                        right = k.load(w + u * w_row + j)
                        for total, vector in zip(sums[u::units], left, strict=True):
                            total.value = vector.fma(right, total.value)
            totals = _lane_totals([total.value for total in sums])
            for n, i in enumerate(tile):
                k.store(out + i * out_row + unit * k.item, totals.shuffle(range(n * units, (n + 1) * units)))


def _lane_totals(vectors: list[Value]) -> Value:
    """A vector whose lanes are the sums of the lanes of so many vectors."""
    lanes = len(vectors)
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        low, high = _interleavings(lanes, bit)
        vectors = [x.shuffle(low, y) + x.shuffle(high, y) for x, y in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _interleavings(lanes: int, bit: int) -> tuple[list[int], list[int]]:
    """The shuffles that swap the choice between two vectors with one `bit` of the lane's number."""
    low = [lane ^ bit | lanes if lane & bit else lane for lane in range(lanes)]
    return low, [lane | lanes if lane & bit else lane | bit for lane in range(lanes)]


def count(k: Writer, *, a: Value, a_row: Value, rows: Value, columns: Value) -> Value:
    """The number of non-zeros."""
    found = Variable(k.constant(0))
    with k.loop(rows) as i, k.loop(columns, k.lanes) as j:
        found.value += ((k.load(a + i * a_row + j * k.item) != 0) & k.below(columns - j)).pack().call("ctpop")
    return found.value


def transposed(rows: list[Value]) -> list[Value]:
    """A square of lanes x lanes, turned in registers by swapping each bit of the row's number with the lane's."""
    lanes = len(rows)
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        low, high = _interleavings(lanes, bit)
        rows = [rows[i & ~bit].shuffle(high if i & bit else low, rows[i | bit]) for i in range(lanes)]
    return rows


def transpose(k: Writer, *, out: Value, out_row: Value, source: Value, source_row: Value, vectors: Value) -> None:
    """Turn a column of `vectors` squares into a row of them."""
    with k.loop(vectors) as square:
        rows = [k.load(source + (square * k.lanes + i) * source_row) for i in range(k.lanes)]
        for i, row in enumerate(transposed(rows)):
            k.store(out + i * out_row + square * k.width, row)


def add(
    k: Writer,
    *,
    out: Value, out_row: Value, parts: Value, parts_row: Value,
    stride: Value, n_parts: Value, rows: Value, vectors: Value,
) -> None:  # fmt: skip
    """The sum, in order, of `n_parts` matrices that lie `stride` apart."""
    with k.loop(rows) as i, k.loop(vectors * k.width, k.width) as j:
        place = parts + i * parts_row + j
        total = Variable(k.load(place))
        with k.loop(n_parts - 1) as part:
            total.value += k.load(place + (part + 1) * stride)
        k.store(out + i * out_row + j, total.value)
