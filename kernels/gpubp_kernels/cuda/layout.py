"""Where the parameters lie on the device."""

from itertools import accumulate, pairwise

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.backend import Array, namespace

BLOCK = 16  # widths are padded with zeros to a multiple of this, which tensor cores and vector accesses need
ALIGNMENT = 128  # in values: each array starts at a multiple of 256 bytes, as cuBLASLt assumes


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class PaddedLayout:
    """One flat vector with W[1], b[1], W[2], ..., as in `Architecture.split`, but padded. Layers count from 0."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.widths = [round_up(n, BLOCK) for n in architecture.sizes]
        lengths = (round_up((ld_in + 1) * ld, ALIGNMENT) for ld_in, ld in pairwise(self.widths))
        self.offsets = list(accumulate(lengths, initial=0))
        self.size = self.offsets[-1]

    def bias_offset(self, layer: int) -> int:
        return self.offsets[layer] + self.widths[layer] * self.widths[layer + 1]

    def weights(self, flat: Array, layer: int) -> Array:
        return flat[self.offsets[layer] : self.bias_offset(layer)].reshape(self.widths[layer + 1], self.widths[layer])

    def bias(self, flat: Array, layer: int) -> Array:
        return flat[self.bias_offset(layer) : self.bias_offset(layer) + self.widths[layer + 1]]

    def pad(self, flat: Array) -> Array:
        padded = namespace(flat).zeros(self.size, flat.dtype)
        for plain, spaced in self._pairs(flat, padded):
            spaced[...] = plain
        return padded

    def unpad(self, padded: Array) -> Array:
        flat = namespace(padded).empty(self._architecture.n_parameters, padded.dtype)
        for plain, spaced in self._pairs(flat, padded):
            plain[...] = spaced
        return flat

    def _pairs(self, flat: Array, padded: Array) -> list[tuple[Array, Array]]:
        pairs = []
        for layer, (w, b) in enumerate(zip(*self._architecture.split(flat), strict=True)):
            n, n_in = w.shape
            pairs += [(w, self.weights(padded, layer)[:n, :n_in]), (b, self.bias(padded, layer)[:n])]
        return pairs
