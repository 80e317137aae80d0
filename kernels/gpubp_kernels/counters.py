"""Counter-based randomness: the row order and the dropout masks, as pure functions on 32-bit words.

Nothing here has state, so every device, thread and rank computes the same values, each for its own rows alone.
"""

import numpy as np

from gpubp_kernels.backend import Array, namespace
from gpubp_kernels.symbolic.expr import Expr, variable
from gpubp_kernels.symbolic.interpret import on_arrays

KEY, POSITION, MASK, SHIFT = (variable(name, "word") for name in ("key", "position", "mask", "shift"))
STEP, LAYER, ROW_KEY, UNIT, THRESHOLD = (
    variable(name, "word") for name in ("step", "layer", "row_key", "unit", "threshold")
)
_GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio: consecutive multiples are far apart


def _mix(x: Expr) -> Expr:
    """A bijection in which each input bit flips half the output bits. The constants are Chris Wellons's lowbias32."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def _scramble(x: Expr) -> Expr:
    key = _mix(KEY) ^ STEP
    for _ in range(5):  # each line is a bijection on the bits under MASK
        key = _mix(key + _GOLDEN)
        x = ((x + (key >> 1)) * (_mix(key) | 1)) & MASK
        x = x ^ (x >> SHIFT)
    return x


# A keyed permutation of 0..MASK, with STEP the epoch. Applying it again until the result is below the row count
# (cycle walking) permutes the rows.
SCRAMBLED = _scramble(POSITION)
# The key of one row's dropout mask, from the step, the hidden layer (from 0) and the row's POSITION in its batch.
DROPOUT_ROW_KEY = _mix(_mix(_mix(_mix(KEY ^ _GOLDEN) + STEP) + LAYER) + POSITION)
# Whether a UNIT of that row survives.
KEPT = _mix(ROW_KEY + UNIT * _GOLDEN) >= THRESHOLD


def order_domain(rows: int) -> tuple[int, int]:
    """MASK and SHIFT for permuting `rows` rows. Fewer than 6 bits would mix too little."""
    bits = max((rows - 1).bit_length(), 6)
    return (1 << bits) - 1, (bits + 1) // 2


def dropout_threshold(rate: float) -> int:
    return int(rate * 2**32)


def words(values: dict[Expr, int]) -> dict[Expr, Array]:
    return {symbol: np.uint32(value % 2**32) for symbol, value in values.items()}


def row_order(positions: Array, rows: int, key: int, epoch: int) -> Array:
    """The rows that an epoch visits at `positions`."""
    mask, shift = order_domain(rows)
    settings = words({KEY: key, STEP: epoch, MASK: mask, SHIFT: shift})
    xp = namespace(positions)
    order, pending = positions.astype(np.uint32), xp.arange(len(positions))
    while len(pending):
        (order[pending],) = on_arrays([SCRAMBLED], {POSITION: order[pending], **settings}, np.float64)
        pending = pending[order[pending] >= rows]
    return order.astype(np.int64)
