"""The array backend: NumPy for arrays on the host, CuPy for arrays on a GPU."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # a NumPy or a CuPy array
HostArray: TypeAlias = NDArray[Any]


def on_gpu(array: object) -> bool:
    cupy = sys.modules.get("cupy")  # if nobody has imported CuPy, nobody holds one of its arrays
    return cupy is not None and isinstance(array, cupy.ndarray)


def namespace(*arrays: object) -> Any:
    """The module whose functions work on `arrays`."""
    return sys.modules["cupy"] if any(map(on_gpu, arrays)) else np


def to_host(array: Array) -> Array:
    return array.get() if on_gpu(array) else array


def is_sparse(array: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(array))
