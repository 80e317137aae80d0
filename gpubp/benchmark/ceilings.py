"""The fastest that a device was seen to compute: the limit against which a step's speed is a share."""

from typing import Any

import numpy as np

from gpubp.benchmark.timing import Effort, race, repeated

_EFFORT = Effort(turns=5, turn_seconds=0.04, patience=0.5)


def cpu_flops(dtype: np.dtype[Any], size: int = 1536) -> dict[str, float]:
    """Flop per second of a large BLAS product."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size), dtype)
    out = np.empty_like(a)
    return {"blas": 2 * size**3 / race({"blas": repeated(lambda: np.matmul(a, b, out=out))}, _EFFORT)["blas"].low}
