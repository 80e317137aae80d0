"""Which plan runs some work, and in what tiles. These are pure functions of the shapes and the card's limits.

The thresholds come from counting launches, bytes and arithmetic; docs/gpu-plans.md has the sums.
"""

from collections.abc import Container
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.cuda.layout import BLOCK, PaddedLayout, ceil_div, padded, power_of_two
from gpubp_kernels.cuda.narrow_tiling import narrow_tiling
from gpubp_kernels.cuda.off_chip_tiling import off_chip_tilings, spreads_enough
from gpubp_kernels.cuda.work import FUSED_LAYERS, STATIC_SHARED, Limits, Work

TENSOR_CORES = 80  # the first compute capability with tf32 and bf16
TENSOR_PLANS = ("narrow", "library", "general")  # the small plan computes in float32 whatever the precision
_MAX_CAPACITY = 1 << 20
_LIBRARY_WORK = {"float64": 1 << 26, "float32": 1 << 29, "tf32": 1 << 28, "bf16": 1 << 28}  # multiply-adds, forward
_LIBRARY_ROWS = 8192  # a block of `gradient` sums over all rows, where the library would share them out
_NARROW_ROWS = 1024
_SMALL_WIDTH, _SMALL_WEIGHTS, _SMALL_FIRST_WEIGHTS = 2048, 1 << 17, 1 << 14
_SMALL_THREADS = 512
_TAIL_WIDTH = 4096
_HELD_BYTES = 64  # of each array, that a thread of a row kernel keeps in registers


def precision_in_use(precision: str, limits: Limits) -> str:
    return "float32" if precision in ("tf32", "bf16") and limits.capability < TENSOR_CORES else precision


def row_bytes(architecture: Architecture, inputs: bool = False) -> int:
    """At most, for one row's inputs, activations, slopes or terms, and deltas; that of the `inputs` too if asked."""
    n_in, *widths = map(padded, architecture.sizes)
    values = sum((2 + len(own)) * ld for own, ld in zip(architecture.operation_blocks, widths, strict=True))
    return ((1 + inputs) * n_in + values) * architecture.dtype.itemsize


@lru_cache(maxsize=64)
def capacity(architecture: Architecture, rows: int, budget: int, inputs: bool = False) -> int:
    """How many of `rows` to take at once, so that they fit `budget` bytes."""
    streamed = 4 * 8 * architecture.sizes[0]  # as float64, twice on the device and twice in pinned memory
    most = max(1, budget // max(row_bytes(architecture, inputs), streamed))
    return min(rows, 1 << (most.bit_length() - 1), _MAX_CAPACITY)


def eligible(architecture: Architecture, work: Work, limits: Limits) -> list[str]:
    """The plans that can do this work, however slowly."""
    able = {
        "narrow": narrow_tiling(architecture, work, limits) or off_chip_tilings(architecture, limits),
        "library": True,
        "small": small_tiling(architecture, work, limits) and not work.layerwise,
        "general": True,
    }
    return [plan for plan, can in able.items() if can]


def choose(architecture: Architecture, work: Work, limits: Limits, excluded: Container[str] = ()) -> str | None:
    """The first plan that pays, else the general one, else any other. None if all are `excluded`."""
    multiply_adds, small = work.capacity * architecture.n_parameters, small_tiling(architecture, work, limits)
    pays = {
        "narrow": work.capacity >= _NARROW_ROWS and spreads_enough(architecture, work, limits),
        "library": multiply_adds >= _LIBRARY_WORK[architecture.precision] or work.capacity >= _LIBRARY_ROWS,
        "small": small and work.capacity <= small.rows * limits.multiprocessors,  # while all blocks run at once
    }
    plans = [plan for plan in eligible(architecture, work, limits) if plan not in excluded]
    return next(iter([*filter(pays.get, plans), *reversed(plans)]), None)


def calls_library(plan: str, architecture: Architecture, work: Work, limits: Limits) -> bool:
    """Whether cuBLASLt computes any of that plan's matmuls."""
    if plan == "narrow":
        return work.goal.backward and not narrow_tiling(architecture, work, limits)
    return plan == "library"


class RowTiling(NamedTuple):
    lanes: int  # threads per row
    held: int  # packs per thread


def row_tiling(packs: int, pack_bytes: int) -> RowTiling:
    """For rowwise.cuh. A row stays within a warp while its registers hold it, and then takes up to the whole block."""
    most = _HELD_BYTES // pack_bytes
    lanes = min(max(min(power_of_two(packs), 32), power_of_two(ceil_div(packs, most))), 256)
    return RowTiling(lanes, min(ceil_div(packs, lanes), most))


class TailTiling(NamedTuple):
    outputs: int  # rounded up, so that more networks share a kernel
    across: int  # threads that share four rows
    spans: int  # packs of a row, for each thread
    lanes: int  # that share a row's head
    blocks: int  # per multiprocessor, which bounds a thread's registers

    @property
    def rows(self) -> int:
        return 4 * 256 // self.across


def tail_tiling(architecture: Architecture) -> TailTiling | None:
    """For tail.cu, whose threads keep four rows' outputs, and their columns' bias gradients, in registers."""
    n_in, n_out = architecture.sizes[-2:]
    if n_out > BLOCK or n_in > _TAIL_WIDTH:
        return None
    packs = padded(n_in) // (8 if architecture.precision == "bf16" else 4)
    across, outputs = min(max(power_of_two(packs), 8), 256), 4 * ceil_div(n_out, 4)
    lanes = min(max(power_of_two(outputs), across // 32), across // 4)  # whole warps, and at most the block
    spans = ceil_div(packs, across)
    return TailTiling(outputs, across, spans, lanes, 2 if spans == 1 and architecture.precision != "float64" else 1)


class SmallTiling(NamedTuple):
    first: int  # 1 if the first layer has a launch of its own, else 0
    rows: int  # per block
    threads: int
    shared: int  # bytes


def small_tiling(architecture: Architecture, work: Work, limits: Limits) -> SmallTiling | None:
    """The lowest blocks that all run at once, or else the tallest."""
    tilings = small_tilings(architecture, limits)
    at_once = [tiling for tiling in tilings if work.capacity <= tiling.rows * limits.multiprocessors]
    return next(iter(at_once + tilings[-1:]), None)


def small_tilings(architecture: Architecture, limits: Limits) -> list[SmallTiling]:
    """For rows.cu. Every block reads all of its layers' weights, so there must be few."""
    widths = PaddedLayout(architecture).widths
    weights = [ld_in * ld for ld_in, ld in pairwise(widths)]
    first = int(weights[0] > _SMALL_FIRST_WEIGHTS)
    if (
        not architecture.is_plain
        or not first < len(weights) <= FUSED_LAYERS
        or sum(weights[first:]) > _SMALL_WEIGHTS
        or max(widths[1:]) > _SMALL_WIDTH
    ):
        return []
    per_row = (4 * _SMALL_THREADS + 2 * sum(widths[first:])) * architecture.dtype.itemsize
    heights = [rows for rows in (2, 4, 8) if rows * per_row + STATIC_SHARED <= limits.shared]
    return [SmallTiling(first, rows, _SMALL_THREADS, rows * per_row) for rows in heights]
