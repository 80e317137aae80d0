"""Inputs that are a matrix already, such as images. The network's input stage scales them."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from gpubp.arguments import whole
from gpubp.data import inputs
from gpubp.network import Network
from gpubp.tabular.columns.numbers import describe_strays, read_numbers
from gpubp.tabular.columns.table import Cells, Table, counted, quoted
from gpubp.tabular.examples import Examples
from gpubp.tabular.readers import Arrays, TableOrArrays
from gpubp_kernels.backend import is_sparse

_IMAGE_WIDTH = 64  # the fewest columns that are taken for a flattened image


@dataclass(frozen=True)
class MatrixEncoder:
    width: int  # of the network's inputs
    first_index: int = 1  # of a libsvm file
    target_column: int = -1  # 0 or -1: where the target is, in a matrix with one column more than the inputs
    libsvm: bool = False
    in_use: tuple[int, ...] = field(default=(), repr=False)  # the columns with values, if sparse data had empty ones
    empty: int = 0  # the number of columns that are not in `in_use`
    names: tuple[str, ...] = field(default=(), repr=False)  # of the columns, if an estimator was fitted on a frame

    @staticmethod
    def of(data: Arrays, target_column: int) -> MatrixEncoder:
        first = int(data.x.indices.min(initial=1)) if data.libsvm else 1
        offset = first if data.libsvm else 0
        width = max(1, math.prod(data.x.shape[1:]) - offset)
        if is_sparse(data.x):
            in_use = tuple((np.unique(data.x.indices[data.x.data != 0]) - offset).tolist()) or (0,)
            if empty := width - len(in_use):
                return MatrixEncoder(len(in_use), first, target_column, data.libsvm, in_use, empty)
        return MatrixEncoder(width, first, target_column, data.libsvm)

    @property
    def data_width(self) -> int:
        return self.width + self.empty

    def aligned(self, data: TableOrArrays, target: str) -> Arrays:
        """Convert to `Arrays`. A table or a matrix may hold the targets too."""
        if isinstance(data, Arrays):
            return data.split(self.target_column) if data.alone and data.x.shape[1] == self.data_width + 1 else data
        columns, y = self._matched(data, target)
        x = np.empty((len(data), len(columns)))
        for j, (name, cells) in enumerate(columns.items()):
            x[:, j] = read_numbers(name, cells).values
            if len(gaps := np.flatnonzero(np.isnan(x[:, j]))):
                raise ValueError(f"column {quoted(name)} must hold numbers, but has {describe_strays(cells, gaps)}")
        return Arrays(x, y=y if data.y is None else data.y)

    def _matched(self, table: Table, target: str) -> tuple[dict[str, Cells], Cells | None]:
        """The input columns in order, and the target's. With a header, the target is found only by name."""
        columns, extra = dict(table.columns), len(table.columns) - self.data_width
        if not table.has_header:
            return columns, columns.pop(list(columns)[self.target_column]) if extra == 1 else None
        if self.names:
            columns = table.select(self.names)
            for name in filter(table.namesakes, self.names):
                raise ValueError(
                    f"the table has more than one column named {quoted(name)}; rename or remove the others"
                )
            return columns, table.columns.get(target)
        y = columns.pop(target, None) if extra else None
        if len(columns) != self.data_width:
            raise ValueError(
                f"the model takes {counted(self.data_width, 'unnamed column')} in order, and the target as "
                f"{quoted(target)}; the table has {len(columns):,} besides that"
            )
        return columns, y

    def encode(self, data: Arrays) -> Any:
        x = self._libsvm(data.x) if data.libsvm else data.x.reshape(len(data), math.prod(data.x.shape[1:]))
        if x.shape[1] != self.data_width and not data.libsvm:
            raise ValueError(f"the model takes {self.data_width:,} numbers a row, but the data has {x.shape[1]:,}")
        if self.in_use or data.libsvm:
            x = self._columns_in_use(x)
        if inputs.is_mapped(x):  # the network checks it as it reads it
            return x
        check_finite(x)
        if x.dtype.kind != "f" and x.dtype != np.uint8 and x.size and 0 <= x.min() <= x.max() <= 255:
            return x.astype(np.uint8)
        return x

    def _libsvm(self, x: Any) -> Any:
        if self.first_index and not x.indices.all():
            raise ValueError("the file has the index 0, but the model was trained on indices that start at 1")
        return x[:, self.first_index :]

    def _columns_in_use(self, x: Any) -> Any:
        """Select the columns in use. Time and memory grow with the number of non-zeros, not with the width."""
        from scipy.sparse import csr_array

        x = x if is_sparse(x) else csr_array(x.astype(np.float64))
        check_finite(x)
        in_use = np.array(self.in_use) if self.in_use else np.arange(self.width)
        places = np.searchsorted(in_use, x.indices).clip(max=self.width - 1).astype(x.indices.dtype)
        kept = in_use[places] == x.indices
        if others := int(np.count_nonzero(x.data[~kept])):
            warnings.warn(f"left out {counted(others, 'value')} at indices that training did not have", stacklevel=2)
        starts = np.append(0, kept.cumsum())[x.indptr].astype(x.indptr.dtype)
        return csr_array((x.data[kept], places[kept], starts), (x.shape[0], self.width))

    def describe(self) -> dict[str, Any]:
        return {"kind": "matrix"} | vars(self)

    @staticmethod
    def restore(description: dict[str, Any]) -> MatrixEncoder:
        width, first = whole("width", description["width"]), whole("first_index", description["first_index"], 0)
        in_use = tuple(whole("a column in use", column, 0) for column in description.get("in_use", ()))
        empty = whole("empty", description.get("empty", 0), 0)
        if len(in_use) != (width if empty else 0) or not all(a < b for a, b in pairwise([*in_use, width + empty])):
            raise ValueError("its list of the columns in use is impossible")
        column = -1 if description["target_column"] else 0
        if len(names := tuple(map(str, description.get("names", ())))) not in (0, width + empty):
            raise ValueError("its columns' names do not fit its inputs")
        return MatrixEncoder(width, first, column, bool(description.get("libsvm")), in_use, empty, names)


def check_finite(x: Any) -> None:
    """Raise a ValueError that names the first row with NaN or infinity."""
    for span in inputs.spans(range(x.shape[0]), inputs.rows_per_piece(x)) if x.dtype.kind == "f" else ():
        piece = x[span]
        if not (finite := np.isfinite(piece.data if is_sparse(x) else piece)).all():
            place = inputs.first_row(~finite)
            row = span.start + (int(np.searchsorted(piece.indptr, place, "right")) - 1 if is_sparse(x) else place)
            raise ValueError(f"the inputs have NaN or infinity in row {row}, counting from 0")


def is_image(data: Arrays, x: Any) -> bool:
    """Whether rows have several axes or many columns, and these share the range of pixels.

    `x` is an encoded sample of `data`.
    """
    if is_sparse(x) or (data.x.ndim < 3 and x.shape[1] < _IMAGE_WIDTH):
        return False
    brightest = x.max(axis=0)
    return bool(0 <= x.min() < brightest.max() <= 255 and np.median(brightest) >= brightest.max() / 2)


def set_scaling(net: Network, training: Examples, image: bool) -> None:
    """Pixels share one factor and are not centred, so that the kernels can skip the zeros."""
    x = training.in_memory().x
    if image:
        net.scaling = np.stack([np.zeros(x.shape[1]), np.full(x.shape[1], 1 / (float(x.max()) or 1))])
        return
    try:
        net.standardize(x)
    except ValueError:
        check_finite(training.x)
        raise
