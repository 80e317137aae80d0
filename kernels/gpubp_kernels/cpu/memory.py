"""Where a network's parameters and a plan's work buffers lie."""

import ctypes
from itertools import pairwise
from typing import Any

import numpy as np

from gpubp_kernels.backend import HostArray
from gpubp_kernels.contract import Architecture
from gpubp_kernels.cpu.host import Target
from gpubp_kernels.cpu.plan import Choice, panel_columns, round_up
from gpubp_kernels.cpu.records import BLOCK_ROWS, JOB, LAYER, MASK_BITS, PANEL_VECTORS, PLAN, SLICE
from gpubp_kernels.cpu.vector import LINE

_PAGE = 4096


def address(array: HostArray | None) -> int:
    if array is None or not array.size:
        return 0
    if array.flags.writeable:  # three times as fast as the general way
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return array.ctypes.data


def allocate(shape: int | tuple[int, ...], dtype: Any = np.uint8) -> HostArray:
    """Zeros that begin on a pair of cache lines. Pages that nothing touches take no memory."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 2 * LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address(raw) % (2 * LINE))


def _odd_lines(size: int) -> int:
    """Rows an odd number of lines apart fall evenly on a cache's sets."""
    return (round_up(size, LINE) // LINE | 1) * LINE


class Layout:
    """A slot: each layer's weights in panels, as `records.LAYER` describes. Padding lanes hold 0."""

    def __init__(self, architecture: Architecture, target: Target) -> None:
        self.architecture, self.target = architecture, target
        self.panels = [panel_columns(n_out, target.lanes) for n_out in architecture.sizes[1:]]
        sizes = [(n_in + 1) * round_up(n_out, target.lanes) for n_in, n_out in pairwise(architecture.sizes)]
        self.starts = [0, *np.cumsum(sizes).tolist()]
        # Transposing reads whole squares, past the last row. Slots are set apart within a page, since loads wait
        # for earlier stores whose addresses agree in the low 12 bits.
        end = self.starts[-1] * target.item + target.lanes * PANEL_VECTORS * target.vector_bytes
        self.slot_bytes = round_up(end, _PAGE) + 20 * LINE

    def allocate(self, slots: int) -> HostArray:
        return allocate((slots, self.slot_bytes // self.target.item), self.architecture.dtype)

    def pieces(self, slot: HostArray, flat: HostArray) -> list[tuple[HostArray, HostArray]]:
        """Views of the same values in a slot and in a flat vector."""
        pairs = []
        for start, columns, w, b in zip(self.starts, self.panels, *self.architecture.split(flat), strict=False):
            n_out, n_in = w.shape
            for column in range(0, n_out, columns):
                width = min(columns, n_out - column)
                panel = slot[start + column * (n_in + 1) :][: (n_in + 1) * round_up(width, self.target.lanes)]
                panel = panel.reshape(n_in + 1, -1)[:, :width]
                pairs += [(panel[:-1].T, w[column : column + width]), (panel[-1], b[column : column + width])]
        return pairs

    def read(self, slot: HostArray) -> HostArray:
        flat = np.empty(self.architecture.n_parameters, slot.dtype)
        for stored, plain in self.pieces(slot, flat):
            plain[...] = stored
        return flat

    def write(self, slot: HostArray, flat: HostArray) -> None:
        for stored, plain in self.pieces(slot, flat):
            stored[...] = plain


class Workspace:
    """The records and buffers for one plan. `entries` is the most non-zeros in a chunk, or None for dense input."""

    def __init__(self, layout: Layout, plan: Choice, backward: bool, entries: int | None) -> None:
        target, sizes = layout.target, layout.architecture.sizes
        self.slices, self.ticket, self._used = plan.slices, 0, 0
        self.job, self.plan = allocate(JOB.itemsize).data, allocate(1, PLAN)
        self.layers, self._slices = allocate(len(sizes) - 1, LAYER), allocate(plan.slices, SLICE)
        strides = [_odd_lines(size * target.item) for size in sizes]
        order = self._reserve(8 * plan.chunk)
        if entries is None:
            inputs, lists = self._reserve(plan.chunk * strides[0]), 0
        else:
            inputs, lists = self._reserve(8 * (plan.chunk + sizes[0] + 2)), self._reserve(32 * entries)
        self._lay_out_layers(layout, inputs, strides, plan.chunk, backward)
        activations = allocate((1 if plan.team else plan.slices, self._reserve(MASK_BITS * target.item) + _PAGE))
        panel_row = PANEL_VECTORS * target.vector_bytes
        scratch = allocate((plan.slices, (BLOCK_ROWS + MASK_BITS) * panel_row))
        constants = allocate((2, max(plan.chunk + MASK_BITS, panel_row)), layout.architecture.dtype)
        constants[1] = 1
        self.gradient = layout.allocate(len(activations)) if backward else None
        self._buffers = activations, scratch, constants
        _fill(
            self.plan, job=address(np.asarray(self.job)), n_layers=len(self.layers), layers=address(self.layers),
            slices=address(self._slices), n_slices=plan.slices, team=plan.team, chunk=plan.chunk,
            item=target.item, lanes=target.lanes, slot=layout.slot_bytes, gradient=address(self.gradient),
            order=order, inputs=inputs, entries=lists,
            zeros=address(constants[0]), ones=address(constants[1]),
        )  # fmt: skip
        _fill(
            self._slices, index=range(plan.slices), plan=address(self.plan),
            activations=list(map(address, activations)),
            packed=list(map(address, scratch)), sums=[address(own) + MASK_BITS * panel_row for own in scratch],
        )  # fmt: skip
        self.threads = [address(self._slices) + i * SLICE.itemsize for i in range(plan.slices)]

    def _reserve(self, size: int) -> int:
        start, self._used = self._used, self._used + round_up(size, LINE)
        return start

    def _lay_out_layers(self, layout: Layout, inputs: int, strides: list[int], chunk: int, backward: bool) -> None:
        sizes, n_layers = layout.architecture.sizes, len(self.layers)
        if backward:
            a, saved, delta = ([self._reserve(chunk * stride) for stride in strides[1:]] for _ in range(3))
        else:  # two buffers in turn
            pair = [self._reserve(chunk * max(strides[1:])) for _ in range(2)]
            a = saved = delta = [pair[layer % 2] for layer in range(n_layers)]
        _fill(
            self.layers, index=range(n_layers), n_in=sizes[:-1], n_out=sizes[1:], panel=layout.panels,
            weights=[start * layout.target.item for start in layout.starts[:-1]],
            a_in=[inputs, *a[:-1]], a_in_row=strides[:-1], a=a, saved=saved, delta=delta, a_row=strides[1:],
        )  # fmt: skip


def _fill(records: HostArray, **columns: Any) -> None:
    for name, values in columns.items():
        records[name] = values
