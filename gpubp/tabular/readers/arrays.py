"""Data that is already numeric, in the form that all array readers return."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from gpubp.tabular.columns.table import Cells, Data, Table
from gpubp.tabular.readers.frames import column_cells, is_categorical, named_columns


@dataclass
class Arrays(Data):
    x: Any  # (rows, ...) real numbers, or SciPy CSR
    libsvm: bool = False  # column j is the file's index j
    named: bool = False  # the targets can be chosen by name
    alone: bool = False  # a matrix with no targets beside it, which may hold them in a column

    def __len__(self) -> int:
        return int(self.x.shape[0])

    def split(self, column: int) -> Arrays:
        """Take the first column (0) or the last (-1) as the targets. The inputs are not copied."""
        return from_arrays(self.x[:, :-1] if column else self.x[:, 1:], self.x[:, column], "the data")


AnyData = TypeVar("AnyData", Table, Arrays)


def from_arrays(x: Any, y: Any, source: object) -> Arrays:
    if x.dtype.kind not in "fiub" or not x.ndim or not all(x.shape[1:]):
        raise ValueError(f"{source}: the inputs must be rows of real numbers, not {x.dtype} of shape {x.shape}")
    return with_targets(Arrays(x), y, source)


def with_targets(data: AnyData, y: Any, source: object) -> AnyData:
    """`data` with `y` as its targets. One-hot rows become class indices."""
    if y is None:
        return data
    if hasattr(y, "columns") and len(y.columns) == 1:  # the column has the type, and its frame has none
        y = named_columns(y)[0][1]
    given, y = y, np.asarray(y)
    if y.dtype.kind == "U" and isinstance(given, list | tuple):  # NumPy has made text of every NaN
        y = np.asarray(given, object)
    if y.ndim not in (1, 2) or len(y) != len(data) or not all(y.shape[1:]):
        raise ValueError(f"{source}: there are {len(data):,} rows of inputs, but targets of shape {y.shape}")
    if is_categorical(given) or (y.ndim == 1 and y.dtype.kind == "m"):
        return replace(data, y=column_cells("y", given))
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.ndim == 1 and y.dtype.kind in "USO":
        return replace(data, y=column_cells("y", y.astype(str) if y.dtype.kind == "S" else y))
    if y.dtype.kind not in "fiub":
        raise ValueError(f"{source}: the targets must be numbers or text, not {y.dtype}")
    if y.ndim == 2 and ((y == 0) | (y == 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.ndim == 2:
        return replace(data, y=y.astype(np.float64))
    return replace(data, y=Cells.of_numbers(y), labelled=y.dtype.kind != "f" and len(y) > 0 and y.min() in (0, 1))


def read_digits() -> Arrays:
    """scikit-learn's 1,797 handwritten digits, 8 by 8."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return from_arrays(digits.images.astype(np.uint8), digits.target.astype(np.uint8), "digits")
