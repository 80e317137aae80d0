"""The records through which Python, the step and the kernels speak.

Each class only declares a layout of 64-bit fields. Addresses, offsets and strides are in bytes; a kernel is the
address of its code.
"""

import inspect
from typing import Any

import numpy as np

MASK_BITS = 64  # the terms of a sum that one mask of non-zeros covers, and so the most depth of a panel in L1
DENSE_DEPTH = 256  # the most depth of a panel in L2, for the dense tile, which loads far less for each FMA
AHEAD_ROWS = 16  # the most by which the gather's prefetching leads its copying
WINDOW_ROWS = 64  # beyond a chunk, whose order is worked out with its own

DENSE, SPARSE, LISTED = range(3)  # the kinds of tile
SCAN, FORWARD, GRADIENT, TRAIN = range(4)  # how far a job goes
EMPTY, ASLEEP, BUSY = range(3)  # a helper's mailbox


class Job:
    """One call. The fields that `contract.Data` and `contract.Steps` also have mean the same; an absent array is 0."""

    task: int
    x: int  # for sparse input, its values
    x_row: int
    x_item: int
    n_rows: int
    y: int
    y_row: int
    weight: int
    y_scale: float
    y_shift: float
    scaling: int
    outputs: int  # for a[L], or going backward for dC/dx
    indptr: int  # for sparse input
    indices: int
    index_bytes: int
    batch: int
    steps: int
    factors: int
    start: int
    coefficients: int
    coefficients_row: int
    clip: float
    key: int
    epoch: int
    order_mask: int  # 0 keeps the rows' own order
    order_shift: int
    lifetime_step: int
    batch_offset: int  # of this rank's rows in the whole batch
    stored: int  # whether the gradient is stored before the update, though nothing in the job needs that
    first_phase: int  # the part of each step to run
    end_phase: int
    objectives: (
        int  # (slices, steps) float64: each slice's part of each step's objective; at the end, the first has their sum
    )
    alone: int  # whether one thread runs every slice
    ticket: int  # phases are numbered over a workspace's life, from here
    taken_rows: int  # where slices take chunks as they come
    cancelled: int  # set from outside. Each chunk looks first, and so before its step has changed anything.
    stop: int  # no step from this one on may change anything
    taken: int  # the results: `stop`, once the job has ended
    failed: int
    total: float  # the last step's objective


class StepPlan:
    """What stays from call to call. `plan.Choice` explains `grouped` and `chunk`."""

    job: int
    stages: int
    n_stages: int
    n_blocks: int  # going backward, the last so many stages each make a block's gradient
    slices: int
    n_slices: int
    grouped: int
    chunk: int
    item: int
    lanes: int
    lane_bits: int  # its logarithm
    width: int  # of a vector
    panel_vectors: int  # these three are `host.Target`'s
    paired_vectors: int
    block_rows: int
    blocking: int  # for each kind of tile and width, `plan.blocking`
    cuts: int  # `plan.cuts`
    n_cuts: int
    parameters: int  # slot 0
    gradient: int  # the first slice's stored gradient, laid out as a slot
    slot: int  # the stride from one slot, or one slice's gradient, to the next
    entries: int  # the offset of sparse input's lists in a slice's activations
    zeros: int
    ones: int
    dense: int  # kernels
    sparse: int
    listed: int
    count: int
    transpose: int
    dots: int
    add: int
    measure: int
    shuffle: int
    update: int
    run: int  # `step.run`
    finish: int  # `stages.finish_gradient`
    set_mode: int
    relax: int
    sleep: int  # the operating system's yield


class StageEntry:
    """An entry in the table of stages, which `table.py` fills from those of `lowering`.

    A block of parameters lies in panels of `panel` columns. Each is (n_in + 1, its width), contiguous, with the biases
    last. Tensors are offsets in a slice's activations, where 0 stands for none.
    """

    run: int  # the function or kernel that does a member's part of it, if there is anything to do
    kernel: int  # the gather's, or a matmul's epilogue
    n_in: int  # the width of `left`
    n_out: int  # of the result, or of `delta` for a gradient
    panel: int  # of the result
    weights: int  # the block's offset in a slot. A row formula's vectors follow each other from here.
    weights_panel: int
    left: int  # a_in; or going back through a matrix, the delta above
    left_row: int
    listed: int  # whether `left` is where the lists of sparse input start
    row: int  # the stride of all the other tensors
    a: int
    kept: int
    skip: int
    delta: int
    above: int  # for a row formula's way back,
    terms: int  # and the address of an array of tensors
    share: (
        int  # each member's columns, if they are divided: of `left` in a forward or outer product, else of the result
    )
    partial: int  # each member's partial z, if the thread group splits this layer's inputs
    n_parts: int  # the members that have some of those
    number: int  # dropout
    threshold: int
    dropout_scale: float


class Slice:
    """One share of each phase, and the memory that it works in. Any thread may run it."""

    index: int
    plan: int
    member: int  # of `members` in its thread group
    members: int
    activations: int  # shared in a thread group
    gradient: int  # likewise
    sums: int  # (block_rows, a panel)
    packed: int  # (DENSE_DEPTH, a panel), transposed
    order: int  # the numbers of the chunk's rows, and then of the next few. They lie in `window`,
    window: int  # which holds those of this step's epoch from one position to another
    window_first: int
    window_end: int
    step: int
    epoch: int  # the step's, and its position in that epoch's order
    start: int
    position: int  # of the chunk's first row in its batch
    rows: int  # of the chunk
    following: int  # the next chunk's position in the epoch's order
    adding: int  # whether an earlier chunk has left a gradient
    update: int  # the kernel that takes this chunk's gradient, or 0 to store it
    penalty: float
    factor: float  # by which clipping multiplies the gradient
    cost: float  # this step's sums
    right: float  # the weight of the rows that are classified rightly
    squares: float
    norm: float
    not_finite: int


class ThreadPool:
    """A calling thread's helpers, and the job that they are offered."""

    slices: int
    helpers: int
    mailboxes: int
    run: int  # `step.run`
    sleep: int


def _layout(record: type, size: int = 0) -> np.dtype[Any]:
    names, kinds = zip(*inspect.get_annotations(record).items(), strict=True)
    formats = [np.float64 if kind is float else np.int64 for kind in kinds]
    return np.dtype({"names": names, "formats": formats, "itemsize": size or 8 * len(names)}, align=True)


SLICE_BYTES = 512
JOB, PLAN, STAGE, SLICE, THREAD_POOL = (
    _layout(Job),
    _layout(StepPlan),
    _layout(StageEntry),
    _layout(Slice, SLICE_BYTES),
    _layout(ThreadPool),
)
TAKEN_ROWS = 8 * list(Job.__annotations__).index("taken_rows")
# Behind a slice, the last phase of it that a thread has claimed, and the last one done. Each has a pair of cache lines,
# so that those who wait for the one do not take the other from its owner.
CLAIMED, DONE = 256, 384
