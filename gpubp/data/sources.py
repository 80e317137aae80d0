"""Where rows come from: arrays, which may be larger than memory, or a source of chunks. Both are read in pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from gpubp.blueprint import Blueprint
from gpubp.data import inputs, targets, weighting
from gpubp.data.scaling import scale_sparse
from gpubp_kernels.backend import Array, HostArray, is_sparse, on_gpu, to_host
from gpubp_kernels.contract import Data, ProcessGroup, share

_FLOAT64 = np.dtype(np.float64)
_PIECE_WORK = 2 * 10**10  # multiply-adds: a fraction of a second on a CPU, after which Ctrl-C is noticed


def piece_rows(x: Array, blueprint: Blueprint, gpu: bool) -> int:
    """How many rows of `x` to give an engine at once, so that copies and outputs are small and the work is short."""
    layers, work = blueprint.architecture.sizes, blueprint.architecture.n_parameters
    rows = inputs.PIECE_BYTES * (16 if on_gpu(x) else 1) // (8 * layers[-1])
    if is_sparse(x) and blueprint.architecture.multiplies_input:
        work -= (layers[0] - inputs.row_values(x)) * layers[1]
    if not on_gpu(x) and (is_sparse(x) or not inputs.is_ready(x)):
        rows = min(rows, inputs.rows_per_piece(x))
    return max(1, rows if gpu else min(rows, _PIECE_WORK // work))


class ArraySource:
    """X and, after `with_targets`, y and the sample weights. Nothing is copied until `read` converts some rows.

    Messages put `prefix` before an array's name, and number the rows from `first`.
    """

    __slots__ = ("blueprint", "count", "first", "gpu", "prefix", "scaling", "weight", "x", "y")

    def __init__(
        self, X: Any, blueprint: Blueprint, scaling: HostArray | None, gpu: bool, prefix: str = "", first: int = 0
    ) -> None:
        dtype, n_in = blueprint.architecture.dtype, blueprint.layers[0]
        if scaling is not None and type(X) is not np.ndarray and is_sparse(X):  # engines scale only dense rows
            self.x = scale_sparse(inputs.matrix(prefix + "X", X, n_in, _FLOAT64, gpu), scaling, dtype)
            scaling = None
        else:
            self.x = inputs.matrix(prefix + "X", X, n_in, dtype, gpu)
        self.y: Array = None
        self.weight: HostArray | None = None
        self.count: int = self.x.shape[0]
        self.blueprint, self.scaling, self.gpu, self.prefix, self.first = blueprint, scaling, gpu, prefix, first

    def with_targets(self, y: Any, sample_weight: Any = None) -> ArraySource:
        """Check and store the targets and sample weights. Return self."""
        blueprint, name = self.blueprint, self.prefix + "y"
        n_out, dtype = blueprint.layers[-1], blueprint.architecture.dtype
        y = inputs.as_array(name, y, self.gpu)
        if not self.count:
            raise ValueError(f"{self.prefix}X has no rows")
        self.y = targets.checked(name, y, self.count, n_out, blueprint.cost, dtype, self.first)
        if sample_weight is not None:
            self.weight = weighting.sample_weights(sample_weight, self.count, self.prefix + "sample_weight", self.first)
        return self

    def read(self, index: slice | HostArray | None = None, x_index: HostArray | None = None) -> Data:
        """Some of the rows, or all, in the engines' form. Their weights are still the user's own, in float64.

        `x_index` takes the place of `index` for X alone.
        """
        x = self.x if index is None else self.x[index if x_index is None else x_index]
        x = x if inputs.is_ready(x) else inputs.widened(x)
        if self.y is None:
            return Data(x, None, None, 1.0, 0.0, self.scaling)
        y, weight = self._read_targets(index)
        return Data(x, y, weight, 1.0, 0.0, self.scaling)

    def _read_targets(self, index: slice | HostArray | None) -> tuple[Array, HostArray | None]:
        y, weight = self.y if index is None else self.y[index], self.weight
        if weight is not None:
            weight = inputs.contiguous(weight if index is None else weight[index], _FLOAT64)
        return targets.converted(y, self.blueprint.cost, self.blueprint.architecture.dtype), weight

    def target_pieces(self) -> Iterator[tuple[Array, HostArray | None]]:
        """The targets and weights alone, in pieces."""
        return map(self._read_targets, inputs.spans(range(self.count), inputs.rows_per_piece(self.y)))

    def pieces(self, group: ProcessGroup | None = None) -> Iterator[Data]:
        """This rank's share of the rows."""
        return map(self.read, inputs.spans(share(self.count, group), piece_rows(self.x, self.blueprint, self.gpu)))

    def whole(self, by_class: bool, dropping: bool) -> Data | None:
        """All rows; or None if they are memory-mapped and the copies needed, with the weights, would be large."""
        if 8 * (self.x.size + self.y.size) > inputs.PIECE_BYTES and any(map(inputs.is_mapped, (self.x, self.y))):
            row_bytes = 16 if by_class or self.weight is not None else 0
            two = self.read(slice(2))
            for given, read in ((self.x, two.x), (self.y, two.y)):
                if inputs.is_mapped(given) and (dropping or not inputs.is_mapped(read)):
                    row_bytes += read[:1].nbytes
            if row_bytes * self.count > 2 * inputs.PIECE_BYTES:
                return None
        return self.read()

    def refuse(self) -> NoReturn:
        """Raise a ValueError that names the element of X which an engine found not to be finite."""
        self.check_finite()
        raise ValueError(f"{self.prefix}X has a value that is not finite")

    @np.errstate(all="ignore")
    def check_finite(self) -> None:
        dtype, scaling = self.blueprint.architecture.dtype, self.scaling
        for span in inputs.spans(range(self.count), inputs.rows_per_piece(self.x)):
            if is_sparse(self.x):
                piece = self.x[span].tocoo()
                wrong = ~np.isfinite(piece.data)
                rows, columns, values = piece.row[wrong], piece.col[wrong], piece.data[wrong]
            else:
                piece = to_host(self.x[span])
                wrong = ~np.isfinite((piece if scaling is None else (piece - scaling[0]) * scaling[1]).astype(dtype))
                (rows, columns), values = wrong.nonzero(), piece[wrong]
            if len(values):
                raise ValueError(
                    f"{self.prefix}X has {inputs.describe_value(values[0], dtype)} "
                    f"in row {self.first + span.start + rows[0]}, column {columns[0]}"
                ) from None


class ChunkSource:
    """Rows that come as (X, y) or (X, y, sample_weight), from an iterable or from a function that makes an iterator."""

    def __init__(self, chunks: Any, blueprint: Blueprint, scaling: HostArray | None, gpu: bool) -> None:
        if isinstance(chunks, Iterator):
            raise TypeError(
                "chunks are read once to count them and again in each epoch, but an iterator runs only once: pass a "
                "list, an object with __iter__, or the generator function itself"
            )
        if hasattr(chunks, "shape") or not (callable(chunks) or isinstance(chunks, Iterable)):
            raise TypeError("y must be an array, not None, unless X is a source of (X, y) chunks")
        self._chunks, self.blueprint, self._scaling, self.gpu = chunks, blueprint, scaling, gpu
        self._count: int | None = None
        self.on_first_pass: Callable[[ArraySource], object] | None = None

    def __iter__(self) -> Iterator[ArraySource]:
        seen, form = 0, None
        for chunk in self._chunks if isinstance(self._chunks, Iterable) else self._chunks():
            if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3) or np.isscalar(chunk[0]):
                raise TypeError("without y, X must be a source of chunks, each (X, y) or (X, y, sample_weight)")
            rows = ArraySource(chunk[0], self.blueprint, self._scaling, self.gpu, "the chunks' ", seen)
            if not rows.count:
                continue
            rows.with_targets(*chunk[1:])
            if (form := form or _form(rows)) != _form(rows):
                raise ValueError(f"all chunks must be alike, but from row {seen} they have {_form(rows)}, not {form}")
            if (seen := seen + rows.count) > (self._count or inputs.MAX_ROWS):
                break
            if self._count is None and self.on_first_pass:
                self.on_first_pass(rows)
            yield rows
        if not 0 < seen <= inputs.MAX_ROWS and self._count is None:
            raise ValueError(f"the chunks must have 1 to {inputs.MAX_ROWS:,} rows in all")
        if self._count not in (None, seen):
            raise ValueError(f"the chunks had {self._count:,} rows when they were counted, and must in every pass")
        self._count = seen

    def target_pieces(self) -> Iterator[tuple[Array, HostArray | None]]:
        return (piece for rows in self for piece in rows.target_pieces())

    def pieces(self, group: ProcessGroup | None = None) -> Iterator[Data]:
        return (piece for rows in self for piece in rows.pieces(group))

    def whole(self, by_class: bool, dropping: bool) -> None:
        return None

    def refuse(self) -> NoReturn:
        for rows in self:
            rows.check_finite()
        raise ValueError("the chunks' X has a value that is not finite")


def _form(rows: ArraySource) -> str:
    x = "sparse X" if is_sparse(rows.x) else "X on a GPU" if on_gpu(rows.x) else "dense X"
    y = ("class indices" if rows.y.ndim == 1 else "rows of targets") + " on a GPU" * on_gpu(rows.y)
    return f"{x}, {y} and {'no ' * (rows.weight is None)}weights"


def source_of(
    X: Any, y: Any, sample_weight: Any, blueprint: Blueprint, scaling: HostArray | None, gpu: bool
) -> ArraySource | ChunkSource:
    if y is not None:
        return ArraySource(X, blueprint, scaling, gpu).with_targets(y, sample_weight)
    chunks = ChunkSource(X, blueprint, scaling, gpu)
    if sample_weight is not None:
        raise TypeError("with a source of chunks, the weights come in the chunks, as (X, y, sample_weight)")
    return chunks
