"""Matmuls by cuBLASLt, called through ctypes: CuPy's own wrappers refuse to be captured in a graph."""

import ctypes
import weakref
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from gpubp_kernels.backend import Array
from gpubp_kernels.cuda.layout import round_up
from gpubp_kernels.cuda.records import address
from gpubp_kernels.cuda.source import BF16

# From cublasLt.h, cublas_api.h and library_types.h.
_DATA_TYPES: dict[np.dtype[Any], int] = {np.dtype(np.float32): 0, np.dtype(np.float64): 1, BF16: 14}
_COMPUTE_TYPES = {"float32": 68, "bf16": 68, "float64": 70, "tf32": 77}
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER, _AUX_POINTER, _AUX_LD = 3, 4, 7, 8, 11, 12
_RELU_BIAS, _RELU_AUX_BIAS, _DRELU, _DRELU_BGRAD, _BGRADB = 6, 134, 136, 152, 512
_MASK_BITS = 128  # a mask's rows are a multiple of this long
_MAX_WORKSPACE_BYTES, _REDUCTION_SCHEME_MASK = 1, 3
_REDUCE_IN_COMPUTE_TYPE = 2  # the other schemes would add a split matmul's parts in bf16
_NOT_SUPPORTED = 15

SIGNATURES = {
    "Create": [c_void_p],
    "MatmulDescCreate": [c_void_p, c_int, c_int],
    "MatmulDescSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatmulDescDestroy": [c_void_p],
    "MatrixLayoutCreate": [c_void_p, c_int, c_uint64, c_uint64, c_int64],
    "MatrixLayoutDestroy": [c_void_p],
    "MatmulPreferenceCreate": [c_void_p],
    "MatmulPreferenceSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatmulPreferenceDestroy": [c_void_p],
    "MatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, c_void_p, c_void_p],
    "Matmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}


class NoAlgorithmError(RuntimeError):
    """cuBLASLt cannot compute a matmul of this shape and type on this card."""


class Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("status", c_int),
        ("waves", ctypes.c_float),
        ("reserved", c_int * 4),
    )


def load() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib  # comes with CuPy, which finds its libraries the same way

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


def workspace_bytes(capability: int) -> int:
    """As the cuBLAS manual recommends."""
    return 32 << 20 if capability >= 90 else 4 << 20


class Library:
    """The library, with a handle for the current device."""

    def __init__(self) -> None:
        library = load()
        self._functions = {name: getattr(library, f"cublasLt{name}") for name in SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes, function.restype = SIGNATURES[name], c_int
        library.cublasLtGetVersion.restype = c_size_t
        self.version: int = library.cublasLtGetVersion()
        self.handle = c_void_p()
        self.call("Create", ctypes.byref(self.handle))

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            error = NoAlgorithmError if status == _NOT_SUPPORTED else RuntimeError
            raise error(f"cublasLt{name} failed with status {status}")

    def algorithms(self, most: int, *problem: c_void_p) -> list[Heuristic]:
        """Its suggestions, the best first. When it has none, it may say so by a status, a count or a result's state."""
        results, found = (Heuristic * most)(), c_int()
        try:
            self.call("MatmulAlgoGetHeuristic", self.handle, *problem, most, results, ctypes.byref(found))
        except NoAlgorithmError:
            return []
        return [result for result in results[: found.value] if not result.status]

    def create(self, owner: object, kind: str, *arguments: int) -> c_void_p:
        """A descriptor that lives as long as `owner`."""
        descriptor = c_void_p()
        self.call(f"{kind}Create", ctypes.byref(descriptor), *arguments)
        weakref.finalize(owner, self._functions[f"{kind}Destroy"], descriptor).atexit = False
        return descriptor

    def configure(self, kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", descriptor, attribute, ctypes.byref(value), ctypes.sizeof(value))


class Fusion(NamedTuple):
    """One of cuBLASLt's epilogues. Its vector has the result's type. Only cuBLASLt knows a mask's order of bits."""

    epilogue: int
    vector: Array = None
    mask: Array = None  # (rows, mask_bytes(columns))


def mask_bytes(columns: int) -> int:
    return round_up(columns, _MASK_BITS) // 8


def relu(bias: Array, mask: Array = None) -> Fusion:
    """`result = max(result + bias, 0)`. A `mask` gets a bit for each value: whether it passed."""
    return Fusion(_RELU_BIAS if mask is None else _RELU_AUX_BIAS, bias, mask)


def relu_slope(mask: Array, sums: Array = None) -> Fusion:
    """`result *= mask`. `sums` gets the sum of its rows."""
    return Fusion(_DRELU if sums is None else _DRELU_BGRAD, sums, mask)


def left_sums(sums: Array) -> Fusion:
    """`sums` gets the sum of the rows of a `left` that is to be transposed. It never accumulates."""
    return Fusion(_BGRADB, sums)


class LibraryMatmul:
    """The command `result = left @ right`, or `+=`, on C-contiguous device arrays at multiples of 256 bytes.

    cuBLASLt is column-major, and so sees each array as its transpose: it is asked for result^T = right^T left^T.
    The algorithm is its suggestion number `rank`, or its last.
    """

    def __init__(
        self,
        library: Library,
        precision: str,
        workspace: Array,
        left: Array,
        right: Array,
        result: Array,
        *,
        transpose_left: bool = False,
        transpose_right: bool = False,
        accumulate: bool = False,
        fusion: Fusion | None = None,
        rank: int = 0,
    ) -> None:
        scalar = ctypes.c_double if precision == "float64" else ctypes.c_float
        description = library.create(self, "MatmulDesc", _COMPUTE_TYPES[precision], _DATA_TYPES[np.dtype(scalar)])
        library.configure("MatmulDesc", description, _TRANSA, c_int(transpose_right))
        library.configure("MatmulDesc", description, _TRANSB, c_int(transpose_left))
        if fusion:  # before asking for an algorithm, which depends on the pointers' alignment
            library.configure("MatmulDesc", description, _EPILOGUE, c_uint32(fusion.epilogue))
            if fusion.vector is not None:
                library.configure("MatmulDesc", description, _BIAS_POINTER, c_void_p(address(fusion.vector)))
            if fusion.mask is not None:
                library.configure("MatmulDesc", description, _AUX_POINTER, c_void_p(address(fusion.mask)))
                library.configure("MatmulDesc", description, _AUX_LD, c_int64(8 * fusion.mask.shape[1]))
        a, b, d = (
            library.create(self, "MatrixLayout", _DATA_TYPES[x.dtype], x.shape[1], x.shape[0], x.shape[1])
            for x in (right, left, result)
        )
        preference = library.create(self, "MatmulPreference")
        library.configure("MatmulPreference", preference, _MAX_WORKSPACE_BYTES, c_uint64(workspace.nbytes))
        library.configure("MatmulPreference", preference, _REDUCTION_SCHEME_MASK, c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        if not (algorithms := library.algorithms(rank + 1, description, a, b, d, d, preference)):
            raise NoAlgorithmError(f"cuBLASLt has no {precision} matmul of {left.shape} and {right.shape}")
        self._library = library
        self._arguments = (
            library.handle, description,
            ctypes.byref(scalar(1)), address(right), a, address(left), b,
            ctypes.byref(scalar(accumulate)), address(result), d, address(result), d,
            ctypes.byref(algorithms[-1]), address(workspace), workspace.nbytes,
        )  # fmt: skip

    def __call__(self, stream: Any) -> None:
        self._library.call("Matmul", *self._arguments, stream.ptr)
