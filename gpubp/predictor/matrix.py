"""Inputs that are a matrix already, such as images. Their scaling is the network's own."""

from __future__ import annotations

import math
import warnings
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gpubp import inputs, scaling
from gpubp.arguments import whole
from gpubp.readers import Arrays
from gpubp.readers.arrays import from_arrays
from gpubp.tables.numbers import describe_strays, read_numbers
from gpubp.tables.table import Table, counted, quoted
from gpubp_kernels.backend import HostArray, is_sparse

_IMAGE_WIDTH = 64  # the fewest columns that are taken for a flattened image


@dataclass(frozen=True)
class MatrixEncoder:
    width: int
    first_index: int = 1  # of a libsvm file

    @staticmethod
    def of(data: Arrays) -> MatrixEncoder:
        if not is_sparse(data.x):
            return MatrixEncoder(math.prod(data.x.shape[1:]))
        first = int(data.x.indices.min(initial=1))
        return MatrixEncoder(max(1, data.x.shape[1] - first), first)

    def aligned(self, table: Table) -> Arrays:
        """A table of numbers in the inputs' order. One more column is the target."""
        if len(table.columns) not in (self.width, self.width + 1):
            raise ValueError(f"the model takes {self.width:,} numbers a row, but the table has {len(table.columns):,}")
        columns = list(table.columns.items())
        x = np.empty((len(table), self.width))
        for j, (name, cells) in enumerate(columns[: self.width]):
            reading = read_numbers(name, cells)
            if len(gaps := np.flatnonzero(np.isnan(reading.values))):
                raise ValueError(f"column {quoted(name)} must hold numbers, but has {describe_strays(cells, gaps)}")
            x[:, j] = reading.values
        return Arrays(x, columns[-1][1]) if len(columns) > self.width else from_arrays(x, None, "the table")

    def encode(self, data: Arrays) -> Any:
        x = self._libsvm(data.x) if is_sparse(data.x) else data.x.reshape(len(data), -1)
        if x.shape[1] != self.width:
            raise ValueError(f"the model takes {self.width:,} numbers a row, but the data has {x.shape[1]:,}")
        values = x.data if is_sparse(x) else x
        if x.dtype.kind == "f" and not np.isfinite(values).all():
            place = inputs.first_row(~np.isfinite(values))
            row = int(np.searchsorted(x.indptr, place, "right")) - 1 if is_sparse(x) else place
            raise ValueError(f"the inputs have NaN or infinity in row {row}, counting from 0")
        if x.dtype.kind != "f" and x.dtype != np.uint8 and 0 <= x.min() <= x.max() <= 255:
            return x.astype(np.uint8)
        return x

    def _libsvm(self, x: Any) -> Any:
        if self.first_index and not x.indices.all():
            raise ValueError("the file has the index 0, but the model was trained on indices that start at 1")
        x = x[:, self.first_index :]
        if beyond := int((x.indices >= self.width).sum()):
            warnings.warn(f"left out {counted(beyond, 'value')} at indices that training did not have", stacklevel=2)
        x.resize((x.shape[0], self.width))
        return x

    def describe(self) -> dict[str, Any]:
        return {"kind": "matrix"} | asdict(self)

    @staticmethod
    def restore(description: dict[str, Any]) -> MatrixEncoder:
        return MatrixEncoder(whole("width", description["width"]), whole("first_index", description["first_index"], 0))


def is_image(data: Arrays, x: Any) -> bool:
    """Rows with more than one axis, or many columns that share the range of pixels. `x` is `data` encoded."""
    if is_sparse(x) or (data.x.ndim < 3 and x.shape[1] < _IMAGE_WIDTH):
        return False
    brightest = x.max(axis=0)
    return bool(0 <= x.min() < brightest.max() <= 255 and np.median(brightest) >= brightest.max() / 2)


def input_scaling(x: Any, image: bool) -> HostArray:
    """Pixels share one factor and are not centred, so that the kernels can skip the zeros."""
    if image:
        return np.stack([np.zeros(x.shape[1]), np.full(x.shape[1], 1 / (float(x.max()) or 1))])
    return scaling.standardizing(x)
