"""The records and buffers in which jobs of one kind run."""

from typing import Any

import numpy as np

from gpubp_kernels.backend import HostArray
from gpubp_kernels.cpu import memory
from gpubp_kernels.cpu.memory import PAGE, PanelLayout, address
from gpubp_kernels.cpu.plan import blocking, cuts, round_up
from gpubp_kernels.cpu.records import DENSE_DEPTH, JOB, MASK_BITS, PLAN, SLICE, WINDOW_ROWS
from gpubp_kernels.cpu.table import JobKind, StageTable
from gpubp_kernels.cpu.vector import LINE


class Workspace:
    def __init__(self, layout: PanelLayout, kind: JobKind) -> None:
        target, sizes, (slices, split, chunk) = layout.target, layout.architecture.sizes, kind.choice
        allocate, grouped = memory.allocate, split != "rows"
        self.job, self.plan, self.slices = allocate(JOB.itemsize).data, allocate(1, PLAN), allocate(slices, SLICE)
        self.table = table = StageTable(layout, kind)
        panel_row, copies = target.panel_vectors * target.vector_bytes, 1 if grouped else slices
        activations = allocate((copies, table.size + PAGE))  # tiles read a little past an array's end
        gradient = self.gradient = layout.allocate(copies if kind.goal.backward else 0)
        packed = allocate((slices, DENSE_DEPTH * panel_row))
        sums = allocate((slices, min(target.block_rows, max(chunk, *sizes, 128)) * panel_row))
        order = allocate((slices, round_up(chunk + WINDOW_ROWS, 16) + 16), np.int64)
        zeros, ones = allocate((2, round_up(max(chunk + MASK_BITS, panel_row), LINE)), layout.architecture.dtype)
        ones[:] = 1
        phases = np.array(cuts(table.stages, split, target, kind.entries is not None), np.int64)
        widths = range(1, target.panel_vectors + 1)
        blocks = np.array([[blocking(target, dense, n) for dense in (False, True)] for n in widths], np.int64)
        self._buffers = activations, packed, sums, order, zeros, phases, blocks
        _fill(
            self.plan, job=np.asarray(self.job), stages=table.entries, n_stages=len(table.entries),
            n_blocks=len(layout.architecture.blocks), slices=self.slices, n_slices=slices, grouped=grouped, chunk=chunk,
            cuts=phases, n_cuts=len(phases) - 1, slot=layout.slot_bytes, gradient=gradient, entries=table.lists,
            zeros=zeros, ones=ones, item=target.item, lanes=target.lanes, lane_bits=target.lanes.bit_length() - 1,
            width=target.vector_bytes, panel_vectors=target.panel_vectors, paired_vectors=target.paired_vectors,
            block_rows=target.block_rows, blocking=blocks,
        )  # fmt: skip
        _fill(
            self.slices, index=range(slices), plan=self.plan, member=range(slices) if grouped else 0,
            members=slices if grouped else 1,
            activations=list(activations), gradient=list(gradient) or 0, packed=list(packed), sums=list(sums),
            window=list(order),
        )  # fmt: skip


def _fill(records: HostArray, **fields: Any) -> None:
    """Set each field to a value, or to one for each record. An array stands for its address."""
    for name, values in fields.items():
        listed = values if isinstance(values, list | tuple | range) else [values]
        records[name] = [address(value) if isinstance(value, np.ndarray) else value for value in listed]
