"""How the narrow plan runs a network that does not fit on chip: pure functions of the shapes and the card's limits."""

from itertools import accumulate, pairwise
from typing import NamedTuple

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.cuda.layout import BLOCK, PaddedLayout, ceil_div
from gpubp_kernels.cuda.work import STATIC_SHARED, Limits, Work

WARPS = 8
TILE_ROWS = MOST_UNITS = BLOCK * WARPS
_MOST_LAYERS = 16  # see ManyLayers in records.cuh
_PAGE_COLUMNS, _PITCH = 64, 36  # see page.cuh
_FEW_PAGES = 16  # of inputs, which one block gets through in about the time of the launches that it saves


class OffChipTiling(NamedTuple):
    resident: bool  # whether all weights stay in shared memory
    side_words: int
    shapes: list[dict[str, int]]  # the members of each Shape<l> that narrow_off_chip.cu lists
    shared: int  # bytes


def off_chip_tilings(architecture: Architecture, limits: Limits) -> list[OffChipTiling]:
    """For narrow_off_chip.cu: those that fit in shared memory, the better first."""
    widths = architecture.sizes[1:]
    if architecture.precision != "bf16" or not architecture.is_plain:
        return []
    if max(widths) > MOST_UNITS or len(widths) > _MOST_LAYERS or PaddedLayout(architecture).size >= 1 << 31:
        return []
    tilings = (_places(architecture, resident) for resident in (True, False))
    return [tiling for tiling in tilings if tiling.shared + STATIC_SHARED <= limits.shared]


def _places(architecture: Architecture, resident: bool) -> OffChipTiling:
    """Two sides, each with the warps' pages and then any page of weights; the biases; and any resident weights."""
    layout, own_pages = PaddedLayout(architecture), TILE_ROWS * _PITCH
    widths = layout.widths
    side_words = own_pages + (0 if resident else max(widths[1:]) * _PITCH)
    *biases, end = accumulate(widths[1:], initial=2 * side_words)
    if resident:
        sizes = (ceil_div(ld_in, _PAGE_COLUMNS) * ld * _PITCH for ld_in, ld in pairwise(widths))
        *weights, end = accumulate(sizes, initial=end)
    else:
        weights = [own_pages] * len(biases)
    shapes = [{"N": n, "LD": ld} for n, ld in zip(architecture.sizes, widths, strict=True)]
    for shape, offset, w, b in zip(shapes[1:], layout.offsets, weights, biases, strict=True):
        shape |= {"OFFSET": offset, "W": w, "B": b}
    return OffChipTiling(resident, side_words, shapes, 4 * end)


def spreads_enough(architecture: Architecture, work: Work, limits: Limits) -> bool:
    """A block goes through its rows' inputs alone. With many inputs, few blocks lose to a library that splits them."""
    few_inputs = architecture.sizes[0] <= _FEW_PAGES * _PAGE_COLUMNS
    return few_inputs or 2 * work.capacity >= TILE_ROWS * limits.multiprocessors


def rows_per_launch(architecture: Architecture, work: Work, limits: Limits) -> int:
    """Whole waves of tiles, whose arrays take no more memory than autograd's would for the batch; or else one wave.

    A launch leaves all of its deltas in memory at once, each in the place of its layer's slope if that was kept.
    Autograd holds each layer's activations, any slopes, and at the top hidden layer three arrays in all.
    """
    *hidden, ld_out = PaddedLayout(architecture).widths[1:]
    if not (work.goal.backward and hidden):
        return work.capacity
    arrays = [1 + (unit.slope_from_value is None) for unit in work.units(architecture)]
    by_autograd = sum(count * ld for count, ld in zip([*arrays[:-1], 3], hidden, strict=True)) + ld_out
    rows, wave = work.capacity * by_autograd // (2 * sum(hidden) + ld_out), TILE_ROWS * limits.multiprocessors
    return work.capacity if rows >= work.capacity else min(work.capacity, max(rows // wave, 1) * wave)
