"""Aligned memory, and where a network's parameters lie in it."""

import ctypes
from typing import Any

import numpy as np

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.backend import HostArray
from gpubp_kernels.cpu.host import Target
from gpubp_kernels.cpu.plan import panel_columns, round_up
from gpubp_kernels.cpu.vector import LINE

PAGE = 4096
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


class PanelLayout:
    """A slot: each block of parameters in panels, as `records.StageEntry` describes. Padding lanes hold 0."""

    def __init__(self, architecture: Architecture, target: Target) -> None:
        self.architecture, self.target = architecture, target
        self.panels = [panel_columns(block.n_out, target) for block in architecture.blocks]
        sizes = [(block.n_in + 1) * round_up(block.n_out, target.lanes) for block in architecture.blocks]
        self.starts = [0, *np.cumsum(sizes).tolist()]
        # Transposing reads whole squares, past the last row. Slots are set apart within a page, since loads wait
        # for earlier stores whose addresses agree in the low 12 bits.
        end = self.starts[-1] * target.item + target.lanes * target.panel_vectors * target.vector_bytes
        self.slot_bytes = round_up(end, PAGE) + 20 * LINE

    def allocate(self, slots: int) -> HostArray:
        return allocate((slots, self.slot_bytes // self.target.item), self.architecture.dtype)

    def pieces(self, slot: HostArray, flat: HostArray) -> list[tuple[HostArray, HostArray]]:
        """Views of the same values in a slot and in a flat vector."""
        pairs = []
        for start, columns, block in zip(self.starts, self.panels, self.architecture.blocks, strict=False):
            n_out, n_in, b = block.n_out, block.n_in, block.bias.view(flat)
            w = block.weight.view(flat) if block.weight else np.empty((n_out, 0), flat.dtype)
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
