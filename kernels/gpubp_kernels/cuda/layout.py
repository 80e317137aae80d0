"""Where the parameters lie on the device."""

from collections.abc import Iterator
from itertools import accumulate

from gpubp_kernels.architecture import Architecture, Block
from gpubp_kernels.backend import Array, namespace

BLOCK = 16  # widths are padded with zeros to a multiple of this, which tensor cores and vector accesses need
ALIGNMENT = 128  # in values: each array starts at a multiple of 256 bytes, as cuBLASLt assumes


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def padded(width: int) -> int:
    return round_up(width, BLOCK)


class PaddedLayout:
    """One flat vector with `Architecture.blocks` in their order, each a matrix and then its biases, but padded."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.widths = [padded(n) for n in architecture.sizes]
        *self.offsets, self.size = accumulate(map(self.length, architecture.blocks), initial=0)

    @staticmethod
    def length(block: Block) -> int:
        return round_up((padded(block.n_in) + 1) * padded(block.n_out), ALIGNMENT)

    def bias_offset(self, block: Block) -> int:
        return self.offsets[block.number] + padded(block.n_in) * padded(block.n_out)

    def whole(self, flat: Array, block: Block) -> Array:
        return flat[self.offsets[block.number] :][: self.length(block)]

    def weights(self, flat: Array, block: Block) -> Array:
        return flat[self.offsets[block.number] : self.bias_offset(block)].reshape(padded(block.n_out), -1)

    def bias(self, flat: Array, block: Block) -> Array:
        return flat[self.bias_offset(block) :][: padded(block.n_out)]

    def pad(self, flat: Array) -> Array:
        spaced = namespace(flat).zeros(self.size, flat.dtype)
        for plain, within in self._pairs(flat, spaced):
            within[...] = plain
        return spaced

    def unpad(self, spaced: Array) -> Array:
        flat = namespace(spaced).empty(self._architecture.n_parameters, spaced.dtype)
        for plain, within in self._pairs(flat, spaced):
            plain[...] = within
        return flat

    def _pairs(self, flat: Array, spaced: Array) -> Iterator[tuple[Array, Array]]:
        for block in self._architecture.blocks:
            if block.weight:
                yield block.weight.view(flat), self.weights(spaced, block)[: block.n_out, : block.n_in]
            yield block.bias.view(flat), self.bias(spaced, block)[: block.n_out]
