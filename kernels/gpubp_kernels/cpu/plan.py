"""How a job is shared among threads and cut into chunks. These are pure functions of sizes."""

from itertools import pairwise
from typing import Literal, NamedTuple

from gpubp_kernels.cpu.host import Target
from gpubp_kernels.cpu.records import BLOCK_ROWS, FORWARD, PANEL_VECTORS, SCAN

_CACHE_BYTES = 1 << 19  # of L2 for a chunk's activations
_SLICE_WORK = 16_000  # vector FMAs, about 2 us: a smaller share of a step is not worth a thread
_BARRIER_VALUES = 2000  # a barrier takes about as long as moving this many values between cores

Split = Literal["rows", "panels", "inputs"]


class Choice(NamedTuple):
    """With "rows", each slice takes rows of its own through the whole network. Otherwise the slices are a team that
    shares each product: by "panels" of its result, or for the first layer by its "inputs"."""

    slices: int
    split: Split
    chunk: int  # the most rows in the work buffers


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def panel_columns(n_out: int, lanes: int) -> int:
    """The width of the fewest, most nearly equal panels."""
    vectors = -(-n_out // lanes)
    return lanes * -(-vectors // -(-vectors // PANEL_VECTORS))


def row_work(sizes: tuple[int, ...], lanes: int) -> int:
    """Vector FMAs in one row's forward pass."""
    return sum(n_in * -(-n_out // lanes) for n_in, n_out in pairwise(sizes))


def step_work(sizes: tuple[int, ...], rows: int, task: int, lanes: int) -> int:
    """A step's time, in vector FMAs. A row's every value costs about one too, and an update about 16 rows."""
    if task == SCAN:
        return rows * sizes[0]
    weights = row_work(sizes, lanes)
    return rows * (weights + sum(sizes)) + 2 * weights if task == FORWARD else (3 * rows + 16) * weights


def cuts(sizes: tuple[int, ...], split: Split, task: int, lanes: int, sparse: bool) -> list[int]:
    """The stages at which a chunk's phases begin, and the end of the last.

    A team needs no barrier between two stages in which each member keeps to the same rows.
    """
    by_rows = [n_out <= PANEL_VECTORS * lanes for n_out in sizes[1:]]
    first = "inputs" if split == "inputs" else by_rows[0]
    stages = ["inputs" if split == "inputs" else not sparse, first, split == "inputs" or None, *by_rows[1:], True]
    stages = stages[:1] if task == SCAN else stages if task == FORWARD else [*stages, *by_rows[-2::-1], False]
    busy = [(stage, kind) for stage, kind in enumerate(stages) if kind is not None]
    barriers = [stage for (_, before), (stage, kind) in pairwise(busy) if not kind or kind != before]
    return [0, *(barriers if split != "rows" else []), len(stages)]


def choose(sizes: tuple[int, ...], rows: int, task: int, threads: int, target: Target, sparse: bool) -> Choice:
    """The plan for steps of `rows` rows: the split that moves the fewest values between cores."""
    lanes, backward = target.lanes, task > FORWARD
    slices = max(1, min(threads, step_work(sizes, rows, task, lanes) // _SLICE_WORK))
    weights = [n_in * round_up(n_out, lanes) for n_in, n_out in pairwise(sizes)]
    large = sum(weights) * target.item > _CACHE_BYTES  # then many rows should share each pass over the weights
    fitting = _CACHE_BYTES // (sum(sizes) * target.item * (2 if backward else 1))
    chunk = BLOCK_ROWS if large else min(max(fitting // 64, 2) * 64, 256)

    def traffic(split: Split) -> float:
        if split == "rows":  # weights out and gradients back; or, going forward only, the weights from a far cache
            idle = max(slices / rows - 1, 0) * sum(weights)
            return idle + (2 * sum(weights) + 2 * _BARRIER_VALUES if backward else large * sum(weights) / 4)
        barriers = (len(cuts(sizes, split, task, lanes, sparse)) - 1) * -(-rows // chunk) * _BARRIER_VALUES
        moved = [
            w * backward + rows * (n_in + n_out) * backward if n_out <= PANEL_VECTORS * lanes else rows * (n_in + backward * n_out) + w * backward / 2
            for w, (n_in, n_out) in zip(weights, pairwise(sizes), strict=True)
        ]  # fmt: skip
        if split == "inputs":
            moved[0] = rows * sizes[1] * (1 + backward)
        return barriers + sum(moved)

    splits: list[Split] = ["rows"]
    if slices > 1 and task != SCAN:
        splits += ["panels", "inputs"] if not sparse and sizes[0] >= 64 * slices else ["panels"]
    split = min(splits, key=traffic)
    if split == "rows":
        return Choice(min(slices, rows), split, min(chunk, -(-rows // min(slices, rows))))
    return Choice(slices, split, min(chunk * max(1, slices // 4), rows))
