"""The narrow plan's tiles and their places in shared memory, as pure functions of the shapes and the card's limits."""

from itertools import pairwise
from typing import NamedTuple

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.cuda.layout import BLOCK, PaddedLayout, ceil_div
from gpubp_kernels.cuda.work import FUSED_LAYERS, STATIC_SHARED, Limits, Work

_NARROW_WIDTH = 128
_NARROW_REGISTERS = 220  # of 255; the rest hold addresses and the head's values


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
        if tiling.shared + STATIC_SHARED <= limits.shared and _narrow_registers(tiling, work) <= _NARROW_REGISTERS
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
