"""A network's cost and scores on some rows, in chunks of bounded memory."""

from typing import Any

import numpy as np

from gpubp import targets
from gpubp.costs import Cost
from gpubp.results import Evaluation
from gpubp_kernels.backend import Array, namespace, on_gpu, to_host
from gpubp_kernels.contract import Data, Engine

_CHUNK_OUTPUTS = 1 << 24


def total_weight(data: Data) -> float:
    """The number of rows, or the sum of their weights."""
    return float(data.x.shape[0] if data.weight is None else data.weight.sum(dtype=np.float64))


class Scorer:
    """Scores an engine on `data`, as often as asked. What depends on the targets alone is worked out once."""

    def __init__(self, data: Data, cost: Cost) -> None:
        self._data, self._threshold, self._total = data, targets.threshold(cost), total_weight(data)
        self._classes = targets.class_indices(data, cost)
        self.metrics = ["cost"]
        if self._classes is not None or targets.is_multilabel(data, cost):
            self.metrics.append("accuracy")
        # A regression's targets may happen to be 0 and 1, and then have both scores.
        if data.y.ndim == 2 and (cost.targets in ("any", "count") or "accuracy" not in self.metrics):
            self.metrics.append("r2")
            y = data.y.astype(np.float64)
            y -= y[:1].copy()  # so that a constant's spread is exactly 0
            y -= _beside(y, _weighted_sum(y, data.weight) / self._total)
            self._spread = _weighted_sum(y * y, data.weight)

    @np.errstate(all="ignore")
    def __call__(self, engine: Engine) -> Evaluation:
        """The cost here has no penalty."""
        data, size = self._data, max(1, _CHUNK_OUTPUTS // engine.architecture.sizes[-1])
        rows, cost, right, error = data.x.shape[0], 0.0, 0.0, np.zeros(())
        for first in range(0, rows, size):
            span = slice(first, first + size)
            chunk = data if rows <= size else data.rows(span)
            chunk_cost, a = engine.forward(chunk)
            cost += chunk_cost
            if "accuracy" in self.metrics:
                right += float(_weighted_sum(self._is_right(a, span), chunk.weight))
            if "r2" in self.metrics:
                squares = namespace(a).square(a - _beside(a, chunk.y), dtype=np.float64)
                error = error + _weighted_sum(squares, chunk.weight)
        accuracy, r2 = right / self._total if "accuracy" in self.metrics else None, None
        if "r2" in self.metrics:  # as in scikit-learn, a constant target scores 1 if it is met and else 0
            r2 = float(np.where(self._spread > 0, 1 - error / self._spread, error == 0).mean())
        return Evaluation(cost / self._total, accuracy, r2)

    def _is_right(self, a: Array, span: slice) -> Array:
        if self._classes is None:
            return ((a > self._threshold) == (_beside(a, self._data.y[span]) > 0)).all(axis=1)
        return (a.argmax(axis=1) if a.shape[1] > 1 else a[:, 0] > self._threshold) == _beside(a, self._classes[span])


def _weighted_sum(values: Array, weight: Array | None) -> Any:
    """The sum over rows, on the host."""
    if weight is not None:
        values = (values.T * _beside(values, weight)).T
    return to_host(values.sum(axis=0, dtype=np.float64))


def _beside(anchor: Array, array: Array) -> Array:
    """`array` on the device of `anchor`."""
    return namespace(anchor).asarray(array) if on_gpu(anchor) else to_host(array)
