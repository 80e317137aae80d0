"""Where a network's parameters and a plan's work buffers lie."""

import ctypes
from itertools import pairwise
from typing import Any

import numpy as np

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.backend import HostArray
from gpubp_kernels.cpu.host import Target
from gpubp_kernels.cpu.plan import Choice, cuts, panel_columns, round_up
from gpubp_kernels.cpu.records import (
    AHEAD_ROWS,
    BLOCK_ROWS,
    DENSE_DEPTH,
    FORWARD,
    JOB,
    LAYER,
    MASK_BITS,
    PANEL_VECTORS,
    PLAN,
    SLICE,
)
from gpubp_kernels.cpu.vector import LINE

_PAGE = 4096
_first_byte = ctypes.c_char.from_buffer


def address(array: HostArray | None) -> int:
    if array is None:
        return 0
    try:  # four times as fast as the general way
        return ctypes.addressof(_first_byte(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only, or empty
        return array.ctypes.data if array.size else 0


def allocate(shape: int | tuple[int, ...], dtype: Any = np.uint8) -> HostArray:
    """Zeros that begin on a pair of cache lines. Pages that nothing touches take no memory."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 2 * LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address(raw) % (2 * LINE))


def _odd_lines(size: int) -> int:
    """Rows an odd number of lines apart fall evenly on a cache's sets."""
    return (round_up(size, LINE) // LINE | 1) * LINE


class PanelLayout:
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

    def __init__(self, layout: PanelLayout, choice: Choice, task: int, entries: int | None) -> None:
        target, sizes, (slices, split, chunk) = layout.target, layout.architecture.sizes, choice
        self._used, grouped = 0, split != "rows"
        self.job, self.plan = allocate(JOB.itemsize).data, allocate(1, PLAN)
        self.layers, self.slices = allocate(len(sizes) - 1, LAYER), allocate(slices, SLICE)
        strides = [_odd_lines(size * target.item) for size in sizes]
        if task <= FORWARD:  # layers share buffers, and a row must stay its member's own in all of them
            strides[1:] = [max(strides[1:])] * len(self.layers)
        if entries is None:
            inputs, lists = self._reserve(chunk * strides[0]), 0
        else:
            inputs, lists = self._reserve(8 * (chunk + sizes[0] + 2)), self._reserve(32 * entries)
        self._lay_out_layers(layout, inputs, strides, chunk, task > FORWARD)
        bounds = [0, sizes[0]]
        if split == "inputs":
            self.layers["partial"][0] = self._reserve(slices * chunk * strides[1])
            bounds = [min(round_up(sizes[0] * i // slices, LINE // target.item), sizes[0]) for i in range(slices + 1)]
        panel_row, copies = PANEL_VECTORS * target.vector_bytes, 1 if grouped else slices
        activations = allocate((copies, self._used + _PAGE))  # tiles read a little past an array's end
        gradient = self.gradient = layout.allocate(copies if task > FORWARD else 0)
        packed, sums = (
            allocate((slices, DENSE_DEPTH * panel_row)),
            allocate((slices, min(BLOCK_ROWS, max(chunk, *sizes, 128)) * panel_row)),
        )
        order = allocate((slices, round_up(chunk + AHEAD_ROWS, 16) + 16), np.int64)
        zeros, ones = allocate((2, round_up(max(chunk + MASK_BITS, panel_row), LINE)), layout.architecture.dtype)
        ones[:] = 1
        stages = np.array(cuts(sizes, split, task, target.lanes, entries is not None), np.int64)
        self.n_stages = int(stages[-1])
        self._buffers = activations, packed, sums, order, zeros, stages
        _fill(
            self.plan, job=np.asarray(self.job), layers=self.layers, n_layers=len(self.layers), slices=self.slices,
            n_slices=slices, grouped=grouped, chunk=chunk, cuts=stages, n_cuts=len(stages) - 1, item=target.item,
            lanes=target.lanes, width=target.vector_bytes,
            slot=layout.slot_bytes, gradient=gradient, inputs=inputs, entries=lists, zeros=zeros, ones=ones,
        )  # fmt: skip
        _fill(
            self.slices, index=range(slices), plan=self.plan, member=range(slices) if grouped else 0,
            members=slices if grouped else 1, first_input=bounds[:-1], last_input=bounds[1:],
            activations=list(activations), gradient=list(gradient) or 0, packed=list(packed), sums=list(sums),
            order=list(order),
        )  # fmt: skip

    def _reserve(self, size: int) -> int:
        start, self._used = self._used, self._used + round_up(size, LINE)
        return start

    def _lay_out_layers(self, layout: PanelLayout, inputs: int, strides: list[int], chunk: int, backward: bool) -> None:
        sizes, n_layers = layout.architecture.sizes, len(self.layers)
        if backward:
            a, saved, delta = ([self._reserve(chunk * stride) for stride in strides[1:]] for _ in range(3))
        else:  # two buffers in turn
            pair = [self._reserve(chunk * strides[1]) for _ in range(2)]
            a = saved = delta = [pair[layer % 2] for layer in range(n_layers)]
        _fill(
            self.layers, index=range(n_layers), n_in=sizes[:-1], n_out=sizes[1:], panel=layout.panels,
            weights=[start * layout.target.item for start in layout.starts[:-1]],
            a_in=[inputs, *a[:-1]], a_in_row=strides[:-1], a=a, saved=saved, delta=delta, a_row=strides[1:],
        )  # fmt: skip


def _fill(records: HostArray, **fields: Any) -> None:
    """Set each field to a value, or to one for each record. An array stands for its address."""
    for name, values in fields.items():
        listed = values if isinstance(values, list | tuple | range) else [values]
        records[name] = [address(value) if isinstance(value, np.ndarray) else value for value in listed]
