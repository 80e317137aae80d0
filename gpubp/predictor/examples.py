"""Rows of inputs with their targets. Choosing some of them never copies a memory map."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpubp import inputs
from gpubp_kernels.backend import HostArray

_SAMPLE_BYTES = 1 << 25
_MOVED_ROWS = 1024


class Examples(NamedTuple):
    x: Any  # the network's inputs
    y: HostArray  # class indices, with -1 for a new label, or values in the target's units
    places: HostArray | None = None  # where the rows lie in a mapped `x`, if they are not all of it

    def take(self, rows: HostArray) -> Examples:
        """`rows` are in order."""
        if len(rows) == len(self.y):
            return self
        if inputs.is_mapped(self.x):
            return Examples(self.x, self.y[rows], rows if self.places is None else self.places[rows])
        return Examples(self.x[rows], self.y[rows])

    def squeeze(self, rows: HostArray) -> Examples:
        """`take` without a second dense matrix: the rows move up within this one, which is then spent."""
        for span in inputs.spans(range(len(rows)), _MOVED_ROWS):
            self.x[span] = self.x[rows[span]]
        return Examples(self.x[: len(rows)], self.y[rows])

    def in_memory(self) -> Examples:
        """All of the rows; or of a memory map, as many as take little memory, chosen by no period in them."""
        if not inputs.is_mapped(self.x):
            return self
        count = min(len(self.y), max(2, _SAMPLE_BYTES // self.x[:1].nbytes))
        rows = np.sort(np.random.default_rng(0).choice(len(self.y), count, replace=False))
        return Examples(self.x[rows if self.places is None else self.places[rows]], self.y[rows])

    def pieces(self, size: int) -> Iterator[Any]:
        """The inputs, in order, at most `size` rows at a time."""
        if self.places is None:
            return (self.x[span] for span in inputs.spans(range(len(self.y)), size))
        size = min(size, inputs.rows_per_piece(self.x))
        return (self.x[self.places[span]] for span in inputs.spans(range(len(self.y)), size))

    def weighted(self) -> tuple[Any, HostArray, HostArray | None]:
        """X, y and sample weights, which leave out the other rows of a memory map."""
        if self.places is None:
            return self.x, self.y, None
        y, weight = np.zeros((len(self.x), *self.y.shape[1:]), self.y.dtype), np.zeros(len(self.x), np.uint8)
        y[self.places], weight[self.places] = self.y, 1
        return self.x, y, weight
