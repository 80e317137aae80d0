"""Targets: what each cost accepts, and when they are classes."""

from typing import Any

import numpy as np

from gpubp.costs import Cost
from gpubp.inputs import as_array, finite_as, first_row
from gpubp_kernels.backend import Array, namespace, to_host
from gpubp_kernels.contract import Data

_SUM_TOLERANCE = 1e-3  # lets through distributions that were rounded to four places or to float16
_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


def with_targets(
    x: Array, scaling: Array, value: Any, cost: Cost, n_out: int, dtype: np.dtype[Any], gpu: bool, name: str
) -> Data:
    y, rows = as_array(name, value, gpu), x.shape[0]
    shape = y.shape
    if shape == (rows,) and n_out > 1:
        y, zero_one = _class_indices(name, y, n_out), True
    elif shape == (rows, n_out) or shape == (rows,):
        y = finite_as(name, y.reshape(rows, n_out), dtype)
        zero_one = cost.targets == "sign" and _all_among(y, 0, 1)
        if not zero_one:
            _check_range(name, y, cost)
    else:
        indices = f", or ({rows},) for class indices" if n_out > 1 else f" or ({rows},)"
        raise ValueError(f"{name} must have shape ({rows}, {n_out}){indices}, not {y.shape}")
    if zero_one and cost.targets == "sign":
        return Data(x, y, None, 2.0, -1.0, scaling)
    return Data(x, y, None, 1.0, 0.0, scaling)


def _class_indices(name: str, y: Array, n_out: int) -> Array:
    if y.dtype.kind == "f":
        y = finite_as(name, y, np.dtype(np.float64))
        _refuse(name, y, y != namespace(y).floor(y), f"with {n_out} outputs, a 1-D target must be a whole class index")
    else:
        ready = type(y) is np.ndarray and y.dtype is _INT64 and y.flags.carray
        indices = y if ready else y.astype(_INT64, order="C")
        unsigned = indices.view(_UINT64)  # one pass: a negative index becomes a huge one
        if unsigned[unsigned.argmax()] < n_out:  # on a batch, argmax takes a fifth of the time of max
            return indices
    _refuse(name, y, (y < 0) | (y >= n_out), f"with {n_out} outputs, class labels run from 0 to {n_out - 1}")
    return y.astype(np.int64)


def _check_range(name: str, y: Array, cost: Cost) -> None:
    needs = f"the cost {cost!r} needs"
    if cost.targets in ("probability", "distribution"):
        _refuse(name, y, (y < 0) | (y > 1), f"{needs} targets from 0 to 1")
    if cost.targets == "distribution":
        sums = y.sum(axis=1)
        _refuse(f"the sum of {name}", sums, abs(sums - 1) > _SUM_TOLERANCE, f"{needs} rows that sum to 1")
    if cost.targets == "sign":
        _refuse(name, y, abs(y) != 1, f"{needs} targets that are all -1 or +1, or all 0 or 1")
    if cost.targets == "count":
        _refuse(name, y, y < 0, f"{needs} targets of 0 or more")


def _refuse(name: str, y: Array, wrong: Array, rule: str) -> None:
    if wrong.any():
        row = first_row(wrong)
        raise ValueError(
            f"{name} is {to_host(y[row : row + 1])[to_host(wrong[row : row + 1])][0]:g} in row {row}: {rule}"
        )


def smoothed(data: Data, amount: float, cost: Cost, n_out: int) -> Data:
    """Move each target towards the uniform guess: 1 / n_out among classes, and 1/2 for a yes or a no."""
    if cost.targets not in ("distribution", "probability"):
        raise ValueError(f"label_smoothing needs a cost on probabilities, such as 'log_likelihood', not {cost!r}")
    return data._replace(y_scale=1 - amount, y_shift=amount / (n_out if cost.targets == "distribution" else 2))


def _all_among(y: Array, first: float, second: float) -> bool:
    return bool(((y == first) | (y == second)).all())


def class_indices(data: Data, cost: Cost) -> Array | None:
    """Each row's one class, if the targets say that: indices, one-hot rows, or one column of two values."""
    y = data.y
    if y.ndim == 1:
        return y
    if cost.targets == "count" or not (cost.targets == "sign" or _all_among(y, 0, 1)):
        return None
    if y.shape[1] == 1:
        return (y[:, 0] > 0).astype(np.int64)
    return y.argmax(axis=1) if ((y > 0).sum(axis=1) == 1).all() else None


def is_multilabel(data: Data, cost: Cost) -> bool:
    """Whether targets that are not one class per row are a yes or a no for each output."""
    return cost.targets == "sign" or (cost.targets == "probability" and _all_among(data.y, 0, 1))


def threshold(cost: Cost) -> float:
    """The output above which the answer is yes."""
    return 0.0 if cost.targets == "sign" else 0.5
