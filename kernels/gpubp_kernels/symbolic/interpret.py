"""Evaluate expressions on NumPy or CuPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpubp_kernels.backend import Array, namespace
from gpubp_kernels.symbolic.expr import REDUCTIONS, Expr, evaluate


def on_arrays(outputs: Sequence[Expr], arrays: Mapping[Expr, Array], dtype: DTypeLike) -> list[Array]:
    """The values of lowered `outputs`, given each variable's. A row is the last axis; constants take `dtype`."""
    xp = namespace(*arrays.values())

    def compute(node: Expr, operands: list[Any]) -> Any:
        if node.op == "constant":
            return np.uint32(node.label) if node.kind == "word" else np.dtype(dtype).type(node.label)
        if node.op in REDUCTIONS:
            row, *_ = xp.broadcast_arrays(xp.asarray(operands[0]), next(iter(arrays.values())))
            return getattr(row, node.op)(axis=-1, keepdims=True)
        return getattr(xp, node.op)(*operands)

    with np.errstate(all="ignore"):  # both branches of a `where` are computed, and words wrap
        return evaluate(outputs, arrays, compute)
