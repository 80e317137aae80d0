"""How a job is shared among threads and cut into chunks. These are pure functions of sizes."""

from itertools import pairwise
from typing import NamedTuple

from gpubp_kernels.cpu.host import Target
from gpubp_kernels.cpu.records import BLOCK_ROWS, PANEL_VECTORS

_CACHE_BYTES = 1 << 19  # of L2 for a chunk's activations
_SLICE_WORK = 40_000  # vector FMAs, about 5 us: a smaller share of a step is not worth a thread


class Choice(NamedTuple):
    slices: int
    team: bool  # whether the slices share each product, or each takes rows of its own
    chunk: int  # the most rows in the work buffers


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def panel_columns(n_out: int, lanes: int) -> int:
    """The width of the fewest, most nearly equal panels."""
    vectors = -(-n_out // lanes)
    return lanes * -(-vectors // -(-vectors // PANEL_VECTORS))


def row_work(sizes: tuple[int, ...], lanes: int) -> int:
    """Vector FMAs in one row's forward pass."""
    return sum((n_in + 4) * -(-n_out // lanes) for n_in, n_out in pairwise(sizes))


def choose(sizes: tuple[int, ...], rows: int, backward: bool, threads: int, target: Target) -> Choice:
    """The plan for steps of `rows` rows."""
    weights, values = row_work(sizes, target.lanes), sum(sizes)
    work = weights * (3 * rows + 16 if backward else rows + 2)
    slices = max(1, min(threads, work // _SLICE_WORK))
    # Slices with rows of their own exchange weights and gradients; a team exchanges activations.
    if backward:
        team = slices > 1 and weights * target.lanes * slices > 2 * rows * values
    else:
        team = slices > 1 and rows < 32 * slices
    if team:
        slices = max(1, min(slices, 4 * work // (_SLICE_WORK * len(sizes))))
        team = slices > 1
    fitting = _CACHE_BYTES // (values * target.item * (2 if backward else 1))
    large = weights * target.vector_bytes > _CACHE_BYTES  # then many rows should share each pass over the weights
    chunk = BLOCK_ROWS * (max(1, slices // 4) if team else 1) if large else min(max(fitting // 64, 2) * 64, 256)
    return Choice(slices, team, min(chunk, rows if team else -(-rows // slices)))
