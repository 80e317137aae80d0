"""Which plan runs some work, and in what tiles. These are pure functions of the shapes and the card's limits.

The thresholds come from counting launches, bytes and arithmetic; docs/gpu-plans.md has the sums.
"""

from collections.abc import Container, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.cuda.layout import BLOCK, PaddedLayout, ceil_div, padded, power_of_two
from gpubp_kernels.formulas import Unit
from gpubp_kernels.lowering import DenseForward, Goal, lower

TENSOR_CORES = 80  # the first compute capability with tf32 and bf16
TENSOR_PLANS = ("narrow", "library")  # the others compute in float32 or float64 whatever the precision
TILES = (64, 32, 16)  # of the general plan
FUSED_LAYERS = 8  # the most that one kernel takes; see Layers in records.cuh
_MAX_CAPACITY = 1 << 20
_LIBRARY_WORK = {"float64": 1 << 26, "float32": 1 << 27, "tf32": 1 << 26, "bf16": 1 << 26}  # multiply-adds, forward
_LIBRARY_ROWS = 8192  # a block of `gradient` sums over all rows, where the library would share them out
_NARROW_ROWS, _NARROW_WIDTH = 1024, 128
_NARROW_REGISTERS = 220  # of 255; the rest hold addresses and the head's values
_SMALL_WIDTH, _SMALL_WEIGHTS, _SMALL_FIRST_WEIGHTS = 2048, 1 << 17, 1 << 14
_SMALL_THREADS = 512
_HELD_BYTES = 64  # of each array, that a thread of a row kernel keeps in registers
_STATIC_SHARED = 1024  # bytes, which count towards a block's limit too


class Limits(NamedTuple):
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared: int  # the most bytes of shared memory that a block may ask for
    memory: int  # bytes


class Work(NamedTuple):
    """What a plan is made for."""

    capacity: int  # the most rows at once
    goal: Goal
    plain_input: bool = False  # aligned float32 rows that need no scaling
    layerwise: bool = False  # each block's gradient is to be stored as soon as it can be had

    def units(self, architecture: Architecture) -> list[Unit]:
        stages = lower(architecture, self.goal)
        return [stage.hidden.unit for stage in stages if isinstance(stage, DenseForward) and stage.hidden]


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
        "narrow": narrow_tiling(architecture, work, limits),
        "library": True,
        "small": small_tiling(architecture, work, limits) and not work.layerwise,
        "general": True,
    }
    return [plan for plan, can in able.items() if can]


def choose(architecture: Architecture, work: Work, limits: Limits, excluded: Container[str] = ()) -> str | None:
    """The first plan that pays, else the general one, else any other. None if all are `excluded`."""
    multiply_adds, small = work.capacity * architecture.n_parameters, small_tiling(architecture, work, limits)
    pays = {
        "narrow": work.capacity >= _NARROW_ROWS,
        "library": multiply_adds >= _LIBRARY_WORK[architecture.precision] or work.capacity >= _LIBRARY_ROWS,
        "small": small and work.capacity <= small.rows * limits.multiprocessors,  # while all blocks run at once
    }
    plans = [plan for plan in eligible(architecture, work, limits) if plan not in excluded]
    return next(iter([*filter(pays.get, plans), *reversed(plans)]), None)


def tiles(rows: int, columns: int, tile: int) -> int:
    return ceil_div(rows, tile) * ceil_div(columns, tile)


def tile_for(results: Sequence[tuple[int, int]], limits: Limits) -> int:
    """The largest tile that still gives each multiprocessor a block."""
    fills = (tile for tile in TILES if sum(tiles(*shape, tile) for shape in results) >= limits.multiprocessors)
    return next(fills, TILES[-1])


class RowTiling(NamedTuple):
    lanes: int  # threads per row
    held: int  # packs per thread


def row_tiling(packs: int, pack_bytes: int) -> RowTiling:
    """For rowwise.cuh. A row stays within a warp while its registers hold it, and then takes up to the whole block."""
    most = _HELD_BYTES // pack_bytes
    lanes = min(max(min(power_of_two(packs), 32), power_of_two(ceil_div(packs, most))), 256)
    return RowTiling(lanes, min(ceil_div(packs, lanes), most))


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
    heights = [rows for rows in (2, 4, 8) if rows * per_row + _STATIC_SHARED <= limits.shared]
    return [SmallTiling(first, rows, _SMALL_THREADS, rows * per_row) for rows in heights]


class NarrowTiling(NamedTuple):
    warps: int
    stack: int  # blocks of 16 rows per warp
    shapes: list[dict[str, int]]  # the members of each Shape<l> that narrow.cu lists
    shared: int  # bytes

    @property
    def rows(self) -> int:
        return BLOCK * self.warps * self.stack


def narrow_tiling(architecture: Architecture, work: Work, limits: Limits) -> NarrowTiling | None:
    """The tallest tile, unless stacking its rows would leave multiprocessors idle."""
    tilings = narrow_tilings(architecture, work, limits)
    return next((t for t in tilings if t.stack == 1 or work.capacity >= t.rows * limits.multiprocessors), None)


def narrow_tilings(architecture: Architecture, work: Work, limits: Limits) -> list[NarrowTiling]:
    """For narrow.cu: the tiles whose values fit in shared memory, and whose gradients fit in registers."""
    sizes = architecture.sizes
    if not architecture.is_plain or work.goal.inputs:
        return []
    if architecture.precision != "bf16" or max(sizes) > _NARROW_WIDTH or len(sizes) - 1 > FUSED_LAYERS:
        return []
    tilings = (_narrow_places(architecture, work, warps, stack) for warps, stack in ((8, 2), (8, 1), (4, 1)))
    return [
        tiling
        for tiling in tilings
        if tiling.shared + _STATIC_SHARED <= limits.shared and _narrow_registers(tiling, work) <= _NARROW_REGISTERS
    ]


def _narrow_places(architecture: Architecture, work: Work, warps: int, stack: int) -> NarrowTiling:
    layout, words = PaddedLayout(architecture), 0
    widths, last = layout.widths, len(layout.widths) - 1

    def take(n_bf16: int) -> int:
        nonlocal words
        start, words = words, words + ceil_div(n_bf16, 64) * 32  # whole rows of banks
        return start

    shapes = [{"N": n, "LD": ld} for n, ld in zip(architecture.sizes, widths, strict=True)]
    for shape, offset, (ld_in, ld) in zip(shapes[1:], layout.offsets, pairwise(widths), strict=False):
        shape |= {"OFFSET": offset, "W": take(ld_in * ld), "B": take(2 * ld), "DOWN": _warps_down(ld_in, ld, warps)}
    rows = BLOCK * warps * stack * work.goal.backward
    for layer, shape in enumerate(shapes[:-1]):
        shape["A"] = take(rows * max(widths[layer], widths[layer - 1] if layer > 1 else 0))
    for shape, unit in zip(shapes[1:], work.units(architecture), strict=False):
        shape["KEPT"] = take(rows * shape["LD"]) if unit.slope_from_value is None else shape["A"]
    for layer in range(1, last + 1):  # by the time that delta[l] is ready, every warp is done with a[l+1]
        shapes[layer]["DELTA"] = shapes[layer + 1]["A"] if layer + 1 < last else take(rows * widths[layer])
    return NarrowTiling(warps, stack, shapes, 4 * words)


def _warp_share(ld_in: int, ld: int, warps: int, down: int) -> tuple[int, int]:
    """The blocks of dW that one warp sums, high and wide."""
    return ceil_div(ld // BLOCK, down), ceil_div(ld_in // BLOCK, warps // down)


def _warps_down(ld_in: int, ld: int, warps: int) -> int:
    def cost(down: int) -> tuple[int, int, int]:
        high, wide = _warp_share(ld_in, ld, warps, down)
        return high * wide, high + wide, high  # matmuls, then reads of shared memory, then registers for the bias

    return min((down for down in (1, 2, 4, 8) if down <= warps), key=cost)


def _narrow_registers(tiling: NarrowTiling, work: Work) -> int:
    """Per thread: the gradients, the widest layer's sums beside its operand, and the next tile's inputs."""
    widths = [shape["LD"] for shape in tiling.shapes]
    gradients = 0
    for ld_in, shape in zip(widths, tiling.shapes[1:], strict=False):
        high, wide = _warp_share(ld_in, shape["LD"], tiling.warps, shape["DOWN"])
        gradients += high * (8 * wide + 4) * work.goal.backward
    layer = max(max(pair) // 2 + min(pair) // 4 for pair in pairwise(widths))
    return gradients + tiling.stack * (max(layer, widths[-1]) + widths[0] // 2)
