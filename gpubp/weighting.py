"""Row weights, from `sample_weight` and `class_weight`. They are float64 on the host until an engine needs them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpubp import inputs, targets
from gpubp.arguments import non_negative, whole
from gpubp.costs import Cost
from gpubp_kernels.backend import HostArray, to_host
from gpubp_kernels.contract import Data

_FLOAT64 = np.dtype(np.float64)


def sample_weights(value: Any, rows: int) -> HostArray:
    weight: HostArray = inputs.row_weights(value, rows, _FLOAT64)
    return weight


def with_class_weights(weight: HostArray | None, value: Any, data: Data, cost: Cost, n_out: int) -> HostArray:
    """`weight` times the weight of each row's class."""
    classes, count = targets.class_indices(data, cost), max(n_out, 2)
    if classes is None:
        raise ValueError("class_weight needs targets that give each row one class; otherwise use sample_weight")
    classes = to_host(classes)
    if isinstance(value, str):
        if value != "balanced":
            raise ValueError(f"class_weight must be 'balanced', a dict or one weight for each class, not {value!r}")
        table = balanced(classes, weight, count)
    elif isinstance(value, Mapping):
        table, minus_one_is_a_class = np.ones(count), n_out == 1 and cost.targets == "sign"
        for label, factor in value.items():
            index = 0 if minus_one_is_a_class and label == -1 else whole("a class in class_weight", label, 0)
            if index >= count:
                raise ValueError(f"class_weight names class {index}, but the classes run from 0 to {count - 1}")
            table[index] = non_negative(f"class_weight[{label}]", factor)
    else:
        table = inputs.as_array("class_weight", value)
        if table.shape != (count,):
            raise ValueError(f"class_weight must have a value for each of the {count} classes, not shape {table.shape}")
        table = np.array([non_negative("a class's weight", factor) for factor in table.astype(np.float64).tolist()])
    result: HostArray = table[classes] if weight is None else table[classes] * weight
    return result


def balanced(classes: HostArray, weight: HostArray | None, count: int) -> HostArray:
    """A weight for each of `count` classes that gives those present the same total, and leaves the sum as it is."""
    totals = np.bincount(classes, weight, count)
    return np.asarray(totals.sum() / max(int(np.count_nonzero(totals)), 1) / np.where(totals > 0, totals, 1))


def attach(data: Data, weight: HostArray, dtype: np.dtype[Any]) -> tuple[Data, float]:
    """`data` with weights of mean 1, which no dtype overflows, and M, the sum of the weights as given."""
    with np.errstate(over="ignore"):
        total = float(weight.sum())
    if not 0 < total < np.inf:
        raise ValueError("the weight is zero in every row" if total == 0 else "the sum of the weights overflows")
    return data._replace(weight=(weight / total * len(weight)).astype(dtype, copy=False)), total
