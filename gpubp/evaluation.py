"""A network's cost and score on some rows, in chunks of bounded memory."""

from typing import Any

import numpy as np

from gpubp import targets
from gpubp.costs import Cost
from gpubp.results import Evaluation
from gpubp_kernels.backend import Array, namespace, on_gpu, to_host
from gpubp_kernels.contract import Data, Engine

_CHUNK_OUTPUTS = 1 << 24


def total_weight(data: Data) -> float:
    """M: the number of rows, or the sum of their weights."""
    return float(data.x.shape[0] if data.weight is None else data.weight.sum(dtype=np.float64))


def evaluate(engine: Engine, data: Data, cost: Cost) -> Evaluation:
    """The cost here has no penalty."""
    rows, n_out = data.x.shape[0], engine.architecture.sizes[-1]
    classes = targets.class_indices(data, cost)
    regression = classes is None and not targets.is_multilabel(data, cost)
    total, tally, size = 0.0, np.zeros(()), max(1, _CHUNK_OUTPUTS // n_out)
    for first in range(0, rows, size):
        span = slice(first, first + size)
        chunk = data if rows <= size else data.rows(span)
        chunk_cost, a = engine.forward(chunk)
        y = _beside(a, chunk.y if classes is None else classes[span])
        if regression:
            with np.errstate(all="ignore"):
                scores = namespace(a).square(a - y, dtype=np.float64)
        elif classes is None:
            scores = ((a > targets.threshold(cost)) == (y > 0)).all(axis=1)
        else:
            scores = (a.argmax(axis=1) if n_out > 1 else a[:, 0] > targets.threshold(cost)) == y
        total, tally = total + chunk_cost, tally + _weighted_sum(scores, chunk.weight)
    m = total_weight(data)
    if not regression:
        return Evaluation(total / m, accuracy=float(tally / m))
    y = data.y.astype(np.float64)
    spread = _weighted_sum((y - _beside(y, _weighted_sum(y, data.weight) / m)) ** 2, data.weight)
    with np.errstate(all="ignore"):  # as in scikit-learn, a constant target scores 1 if it is met and else 0
        return Evaluation(total / m, r2=float(np.where(spread > 0, 1 - tally / spread, tally == 0).mean()))


def _weighted_sum(values: Array, weight: Array | None) -> Any:
    """The sum over rows, on the host."""
    if weight is not None:
        values = (values.T * _beside(values, weight)).T
    return to_host(values.sum(axis=0, dtype=np.float64))


def _beside(anchor: Array, array: Array) -> Array:
    """`array` on the device of `anchor`."""
    return namespace(anchor).asarray(array) if on_gpu(anchor) else to_host(array)
