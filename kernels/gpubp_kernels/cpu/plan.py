"""How a job is shared among threads and cut into chunks. These are pure functions of the shapes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.cpu.host import Target
from gpubp_kernels.cpu.records import DENSE_DEPTH, FORWARD, MASK_BITS, SCAN, TRAIN
from gpubp_kernels.cpu.vector import LINE
from gpubp_kernels.lowering import (
    DenseBackward,
    DenseForward,
    Goal,
    OuterProduct,
    OutputAndCost,
    Stage,
    Tensor,
    lower,
    result_of,
)

MAX_THREADS = 256
_BUFFER_BYTES = 1 << 26  # for a chunk's activations at most, unless the layers are enormously wide
_SLICE_WORK = 16_000  # vector FMAs, about 2 us: a smaller share of a step is not worth a thread
_BARRIER_VALUES = 2000  # a barrier takes about as long as moving this many values between cores

Split = Literal["rows", "panels", "inputs", "all inputs", "stages"]
Kind = Literal["gather", "forward", "join", "rows", "cost", "output", "backward", "outer"]  # of stage
_KINDS: dict[type, Kind] = {
    DenseForward: "forward",
    OutputAndCost: "cost",
    DenseBackward: "backward",
    OuterProduct: "outer",
}


class Choice(NamedTuple):
    """With "rows", each slice takes rows of its own through the whole network. Otherwise the slices are a thread group
    that shares each matmul: by "panels" of its result, or else by its "inputs": for the first layer, or for "all
    inputs". A member then keeps its weights to itself, and sends partial sums instead, which suits few rows. "stages"
    is "panels" with each stage a phase of its own, so that Python can run a step piece by piece."""

    slices: int
    split: Split
    chunk: int  # the most rows in the work buffers


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def panel_columns(n_out: int, target: Target) -> int:
    """The width of the fewest, most nearly equal panels."""
    vectors = -(-n_out // target.lanes)
    return target.lanes * -(-vectors // -(-vectors // target.panel_vectors))


def blocking(target: Target, dense: bool, vectors: int) -> tuple[int, int]:
    """For a panel so wide: how many of its rows stay in the cache, and how many rows of sums in L1 beside them."""
    row = vectors * target.vector_bytes
    room, most, rows = (target.l2 // 4, DENSE_DEPTH, 24) if dense else (target.l1 * 7 // 8, MASK_BITS, 16)
    return min(max(room // row & -16, 16), most), rows * max(target.l1 // (96 * row), 1)


def _matrices(architecture: Architecture) -> list[tuple[int, int]]:
    return [(block.n_in, block.n_out) for block in architecture.blocks if block.weight]


def step_work(architecture: Architecture, rows: int, task: int, lanes: int) -> int:
    """A step's time, in vector FMAs. A row's every value costs about one too, and an update about 16 rows."""
    if task == SCAN:
        return rows * architecture.n_in
    weights = sum(_weights(architecture, lanes)) // lanes
    return rows * (weights + sum(architecture.sizes)) if task == FORWARD else (3 * rows + 16) * weights


def useful_threads(architecture: Architecture, rows: int, task: int, lanes: int) -> int:
    return min(max(step_work(architecture, rows, task, lanes) // _SLICE_WORK, 1), MAX_THREADS)


def divided(split: Split, kind: Kind, stage: Stage) -> Tensor | None:
    """The tensor by whose columns the members share a stage, if they do."""
    match stage:
        case DenseForward() if kind == "join":
            tensor = stage.a if stage.hidden else None
        case DenseForward() | OuterProduct():
            tensor = stage.a_in
        case DenseBackward():
            tensor = stage.then.delta
        case _:
            return None
    return tensor if tensor and (split == "all inputs" or (split == "inputs" and tensor.layer == 0)) else None


def columns_each(width: int, slices: int, target: Target) -> int:
    """In whole cache lines, so that no two members write to one."""
    return round_up(-(-width // slices), LINE // target.item)


def stages_of(architecture: Architecture, goal: Goal, split: Split) -> list[tuple[Kind, Stage]]:
    """A chunk's stages with their kinds. The gather, a join and the outputs repeat the lowered stage beside them."""
    lowered = lower(architecture, goal)
    stages: list[tuple[Kind, Stage]] = []
    for stage in lowered:
        stages.append((kind := _KINDS.get(type(stage), "rows"), stage))
        if kind == "forward" and divided(split, kind, stage):
            stages.append(("join", stage))
    if not goal.backward:
        stages.append(("output", lowered[-1]))
    return [("gather", lowered[0]), *stages]


def cuts(stages: Sequence[tuple[Kind, Stage]], split: Split, target: Target, sparse: bool) -> list[int]:
    """The stages at which a chunk's phases begin, and the end of the last.

    A thread group needs no barrier between two stages in which each member keeps to the same rows, or to the same
    columns, or to its own part of the gradient. None stands for a stage shared in any other way.
    """

    def sharing(kind: Kind, stage: Stage) -> object:
        if kind != "outer" and (tensor := divided(split, kind, stage)):
            return tensor
        if kind in ("forward", "backward"):
            return "rows" if result_of(stage).width <= target.panel_vectors * target.lanes else None
        return "gradient" if kind == "outer" else None if kind == "gather" and sparse else "rows"

    if split in ("rows", "stages"):
        return [0, len(stages)] if split == "rows" else list(range(len(stages) + 1))
    ways = [sharing(*entry) for entry in stages]
    return [0, *(i for i, (before, way) in enumerate(pairwise(ways), 1) if not way or way != before), len(stages)]


def _weights(architecture: Architecture, lanes: int) -> list[int]:
    return [n_in * round_up(n_out, lanes) for n_in, n_out in _matrices(architecture)]


def _is_large(architecture: Architecture, target: Target) -> bool:
    return sum(_weights(architecture, target.lanes)) * target.item > target.l2 // 2


def _chunk(architecture: Architecture, task: int, target: Target) -> int:
    """Rows whose activations stay in L2; or, if the weights do not, many rows to share each pass over them."""
    row = sum(architecture.sizes) * target.item * (2 if task > FORWARD else 1)
    if _is_large(architecture, target):
        return min(max(_BUFFER_BYTES // row, 16), target.block_rows)
    return min(max(target.l2 // 2 // row // 64, 2) * 64, 256 if task > FORWARD else target.block_rows)


def _room(rows: int, most: int) -> int:
    """A power of 4, so that calls of about one size share their buffers."""
    return min(1 << round_up((rows - 1).bit_length(), 2), most)


def _traffic(architecture: Architecture, rows: int, task: int, slices: int, split: Split, target: Target) -> float:
    """The values that a step moves between cores."""
    weights, backward = _weights(architecture, target.lanes), task > FORWARD
    if split == "rows":  # weights out and gradients back; and for each chunk, what does not stay in L2
        idle = max(slices / rows - 1, 0) * sum(weights)
        far = _is_large(architecture, target) * sum(weights) * -(-rows // (slices * target.block_rows))
        return idle + (4 * far + 2 * sum(weights) + 2 * _BARRIER_VALUES if backward else far / 4)
    moved = [
        (w + rows * (n_in + n_out)) * backward
        if n_out <= target.panel_vectors * target.lanes
        else rows * n_in + (rows * n_out + w / 2) * backward
        for w, (n_in, n_out) in zip(weights, _matrices(architecture), strict=True)
    ]
    n_in, n_out = _matrices(architecture)[0]
    if n_out > target.panel_vectors * target.lanes:  # no delta passes through the first layer
        moved[0] = rows * n_in
    for layer, (n_in, n_out) in enumerate(_matrices(architecture)[: {"inputs": 1, "all inputs": None}.get(split, 0)]):
        # Partial sums are written, sent and added, and deltas come back. Waiting for one FMA is like moving a value.
        uneven = min(columns_each(n_in, slices, target) / n_in, 1) - 1 / slices
        waiting = uneven * weights[layer] / target.lanes * (3 * rows + 16 if backward else rows)
        moved[layer] = rows * round_up(n_out, target.lanes) * (1 + slices + backward) + waiting * (split != "inputs")
    phases = len(cuts(stages_of(architecture, Goal(backward), split), split, target, False)) - 1
    barriers = phases * -(-rows // _chunk(architecture, task, target))
    return barriers * _BARRIER_VALUES + sum(moved)


def choose(architecture: Architecture, rows: int, task: int, slices: int, target: Target, sparse: bool) -> Choice:
    """The plan for steps of `rows` rows: the split that moves the fewest values between cores."""
    splits: list[Split] = ["rows"]
    if slices > 1 and task != SCAN:
        by_inputs = architecture.multiplies_input and not sparse and architecture.n_in >= 64 * slices
        splits += ["panels", "inputs"] if by_inputs else ["panels"]
        if architecture.is_plain and not sparse:
            splits.append("all inputs")
    split = min(splits, key=lambda split: _traffic(architecture, rows, task, slices, split, target))
    chunk = _chunk(architecture, task, target)
    if split == "rows":
        return Choice(min(slices, rows), split, _room(-(-rows // min(slices, rows)), chunk))
    return Choice(slices, split, _room(rows, min(2 * chunk, target.block_rows) * max(1, slices // 4)))  # caches add up


def in_stages(architecture: Architecture, rows: int, slices: int, target: Target) -> Choice:
    """The plan for steps that pause after each layer's gradient."""
    return Choice(slices, "stages", _room(rows, _chunk(architecture, TRAIN, target) * max(1, slices // 4)))
