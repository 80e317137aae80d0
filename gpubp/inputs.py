"""Users' arrays, checked and brought into the form that engines take."""

import sys
from typing import Any, NoReturn

import numpy as np

from gpubp_kernels.backend import Array, is_sparse, namespace, on_gpu, to_host
from gpubp_kernels.contract import INPUT_DTYPES, Data

MAX_ROWS = 2**31 - 1
_DLPACK_CUDA = 2


def as_array(name: str, value: Any, gpu: bool = False) -> Array:
    """A NumPy array of real numbers, or a CuPy one if `value` is on a GPU and `gpu` lets it stay there."""
    array = value if type(value) is np.ndarray else _convert(name, value, gpu)
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind in "OV":  # a frame with columns of several types, or bfloat16
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold real numbers only: {error}") from None
    raise TypeError(f"{name} must hold real numbers, not {'text' if array.dtype.kind in 'US' else array.dtype}")


def _convert(name: str, value: Any, gpu: bool) -> Array:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach()
        value = value.float() if value.dtype == torch.bfloat16 else value
        value = value if gpu else value.cpu()
    if on_gpu(value):
        return value if gpu else value.get()
    if hasattr(value, "__dlpack_device__"):
        if gpu and value.__dlpack_device__()[0] == _DLPACK_CUDA:
            return sys.modules["cupy"].from_dlpack(value)
        if not hasattr(value, "__array__"):
            return np.from_dlpack(value)
    if is_sparse(value):
        return value.toarray()
    if value is None:
        raise TypeError(f"{name} must be an array, not None")
    if isinstance(value, np.ma.MaskedArray) and np.ma.getmaskarray(value).any():
        raise ValueError(f"{name} has masked values; fill them or drop their rows")
    if hasattr(value, "to_numpy") and hasattr(value, "isna") and np.asarray(value.isna()).any():
        value = value.astype(np.float64)  # pandas's NA becomes NaN, and is then reported with its row
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must have the same number of values in every row") from error


def features(value: Any, n_in: int, dtype: np.dtype[Any], gpu: bool, name: str = "X") -> Array:
    """`Data.x`, copied only if it must be. Engines check the values as they read them."""
    sparse = type(value) is not np.ndarray and is_sparse(value)
    x = value if sparse else as_array(name, value, gpu)
    if x.ndim != 2 or x.shape[1] != n_in:
        hint = "; for a single row pass [row]" if x.shape == (n_in,) else ""
        raise ValueError(f"{name} must have shape (rows, {n_in}), not {x.shape}{hint}")
    if x.shape[0] > MAX_ROWS:
        raise ValueError(f"{name} has {x.shape[0]:,} rows; the limit is {MAX_ROWS:,}")
    if sparse:
        return _canonical_csr(x, dtype, name)
    if x.dtype in INPUT_DTYPES and (flags := x.flags).c_contiguous and (type(x) is not np.ndarray or flags.aligned):
        return x
    exact = np.float32 if np.can_cast(x.dtype, np.float32) else np.float64  # scaling may need every digit
    return namespace(x).array(x, dtype=exact, order="C")


def _canonical_csr(x: Any, dtype: np.dtype[Any], name: str) -> Any:
    if x.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {x.dtype}")
    x = sys.modules["scipy.sparse"].csr_array(x)  # a new object over the same arrays, whose flags we may set
    x.check_format(full_check=True)
    with np.errstate(over="ignore"):
        x = x.astype(dtype, copy=not x.has_canonical_format)
    x.sum_duplicates()
    return x


def refuse_non_finite(data: Data, dtype: np.dtype[Any], name: str = "X") -> NoReturn:
    """Name the first element of `data.x` that an engine found not to be finite."""
    rows = max(1, 2**20 // data.x.shape[1])
    for first in range(0, data.x.shape[0], rows):
        chunk = data.x[first : first + rows]
        raw = chunk.toarray() if is_sparse(chunk) else to_host(chunk)
        with np.errstate(all="ignore"):
            seen = (raw if data.scaling is None else (raw - data.scaling[0]) * data.scaling[1]).astype(dtype)
        for row, column in np.argwhere(~np.isfinite(seen))[:1]:
            raise ValueError(
                f"{name} has {describe_value(raw[row, column], dtype)} in row {first + row}, column {column}"
            )
    raise ValueError(f"{name} has a value that is not finite")


def describe_value(value: float, dtype: np.dtype[Any]) -> str:
    return "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}, too large for {dtype},"


def first_row(wrong: Array) -> int:
    """The first row in which `wrong` is true anywhere."""
    return int(to_host(wrong.reshape(len(wrong), -1).any(axis=1)).argmax())


def finite_as(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """`array` as a C-contiguous one of `dtype`, in which every value must be finite."""
    xp = namespace(array)
    if array.dtype == dtype and array.flags.c_contiguous and (xp is not np or array.flags.aligned):
        converted = array
    else:
        with np.errstate(over="ignore"):
            converted = xp.array(array, dtype=dtype, order="C")
    if not xp.isfinite(converted).all():
        row = first_row(~xp.isfinite(converted))
        value = to_host(array[row : row + 1])[~np.isfinite(to_host(converted[row : row + 1]))][0]
        raise ValueError(f"{name} has {describe_value(value, dtype)} in row {row}")
    return converted


def row_weights(value: Any, rows: int, dtype: np.dtype[Any]) -> Array:
    weight = as_array("sample_weight", value)
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight must have one value for each of the {rows} rows, not shape {weight.shape}")
    weight = finite_as("sample_weight", weight, dtype)
    if (weight < 0).any():
        raise ValueError(f"sample_weight is negative in row {first_row(weight < 0)}")
    return weight
