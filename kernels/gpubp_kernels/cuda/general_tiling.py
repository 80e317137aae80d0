"""The tiles of csrc/tile.cuh, as pure functions of the shapes and the card's limits."""

from collections.abc import Sequence
from typing import NamedTuple

from gpubp_kernels.cuda.layout import ceil_div
from gpubp_kernels.cuda.work import STATIC_SHARED, Limits

STAGE_BYTES = 16 << 10  # of shared memory, for a pair of panels; see panel.cuh
_ASYNC_COPIES = 80  # the first compute capability with cp.async
_MULTIPLY_ADDS = {"float64": 32, "float32": 128, "tf32": 256, "bf16": 512}  # a cycle, on one multiprocessor
_HALF_THE_LANES = 80  # the last compute capability with 64 for float32
_L2_BYTES, _MEMORY_BYTES = 32, 8  # a cycle, for each multiprocessor while all are at work
_BLOCK_CYCLES = 1024  # the wait for the first panels, and the sums' way through shared memory
_LONG_SUM = 256  # terms


class Matmuls(NamedTuple):
    """Those of one launch."""

    results: Sequence[tuple[int, int]]  # their shapes
    inner: int
    precision: str
    moved: int = 0  # values to or from memory for each output, where that is more than the cache holds


def tiles(rows: int, columns: int, tile: int) -> int:
    return ceil_div(rows, tile) * ceil_div(columns, tile)


def sizes(precision: str) -> tuple[int, ...]:
    """In float64 a thread has too few registers for the largest."""
    return (16, 32, 64) if precision == "float64" else (16, 32, 64, 128)


def stages(limits: Limits) -> int:
    """As many as leave room for a second block, up to 4. Two stages mean plain loads, and more mean `cp.async`."""
    room = (limits.shared // 2 - STATIC_SHARED) // STAGE_BYTES
    return max(2, min(room, 4)) if limits.capability >= _ASYNC_COPIES else 2


def span(tile: int, inner: int, precision: str) -> int:
    """A thread's outputs, each way, without tensor cores. 8 x 8 halve the reads, but leave more slices to add up."""
    return 8 if precision != "float64" and (tile > 32 or (tile == 32 and inner >= _LONG_SUM)) else 4


def cycles(launch: Matmuls, tile: int, limits: Limits) -> int:
    """Of the busiest multiprocessor, by count. Blocks that share one share its rates too, so a wave is one on each."""
    results, inner, precision, moved = launch
    waves = ceil_div(sum(tiles(*shape, tile) for shape in results), limits.multiprocessors)
    rate = _MULTIPLY_ADDS[precision]
    if precision == "float32" and (span(tile, inner, precision) == 4 or limits.capability <= _HALF_THE_LANES):
        rate //= 2
    size = 8 if precision == "float64" else 4
    memory = 2 * tile * inner * size // _L2_BYTES + moved * tile * tile * size // _MEMORY_BYTES
    return waves * (max(tile * tile * inner // rate, memory) + _BLOCK_CYCLES)


def tile_for(launch: Matmuls, limits: Limits) -> int:
    """The one with the fewest cycles; of equals, the smallest."""
    return min(sizes(launch.precision), key=lambda tile: cycles(launch, tile, limits))
