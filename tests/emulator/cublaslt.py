"""A stand-in for libcublasLt. Its functions have the prototypes of cublasLt.h, so ctypes converts for real."""

import ctypes
import itertools
from ctypes import POINTER, c_int, c_int64, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from .machine import EmulatorError, view
from .streams import lane_of, machine

_F32, _F64, _BF16 = 0, 1, 14
_DTYPES = {_F32: np.dtype(np.float32), _F64: np.dtype(np.float64), _BF16: np.dtype(ml_dtypes.bfloat16)}
_TF32 = 77
_DEFAULT, _RELU_BIAS, _RELU_AUX_BIAS, _DRELU, _DRELU_BGRAD, _BGRADB = 1, 6, 134, 136, 152, 512
# Whether an epilogue writes its bias vector and its auxiliary matrix, or reads them, or has none.
_WRITES = {
    _DEFAULT: (None, None), _RELU_BIAS: (False, None), _RELU_AUX_BIAS: (False, True), _DRELU: (None, False),
    _DRELU_BGRAD: (True, False), _BGRADB: (True, None),
}  # fmt: skip
# Compute type, scale type, the type of A and B, and that of C and D.
_SUPPORTED = {(68, _F32, _F32, _F32), (68, _F32, _BF16, _BF16), (68, _F32, _BF16, _F32), (_TF32, _F32, _F32, _F32)}
_SUPPORTED.add((70, _F64, _F64, _F64))
_ATTRIBUTES = {
    "description": {
        3: ("transa", 4), 4: ("transb", 4), 7: ("epilogue", 4), 8: ("bias", 8), 11: ("aux", 8), 12: ("aux_ld", 8),
    },
    "preference": {1: ("workspace", 8), 3: ("schemes", 4)},
}  # fmt: skip
_OUT = POINTER(c_void_p)
_INVALID_VALUE, _NOT_SUPPORTED = 7, 15
_ALGORITHMS = 3  # for each problem


class Problem(NamedTuple):
    """In cuBLASLt's own terms: D is m by n, and the inner dimension is k."""

    m: int
    n: int
    k: int
    epilogue: int  # 0 for the default
    bf16_result: bool

    @staticmethod
    def of(description, a, b, d):
        k, epilogue = a.rows if description.transa else a.columns, description.epilogue
        return Problem(d.rows, d.columns, k, 0 if epilogue == _DEFAULT else epilogue, d.type == _BF16)


def _require(condition, message):
    if not condition:
        raise EmulatorError(f"cuBLASLt: {message}")


def round_tf32(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)


def _after_epilogue(description, product, right, dtype, spans):
    """D, in the compute type, from the product with op(B), which is `right`. What it touches is added to `spans`."""
    epilogue, (m, n) = description.epilogue, product.shape
    (writes_bias, writes_aux), length = _WRITES[epilogue], n if epilogue == _BGRADB else m
    if description.bias:  # it has D's type
        spans.append(machine().span(description.bias, length * dtype.itemsize, writes_bias))
        bias = view(description.bias, dtype, length)
    if description.aux:  # a bit for each of D's values, with columns `aux_ld` bits apart
        spans.append(machine().span(description.aux, n * description.aux_ld // 8, writes_aux))
        mask = view(description.aux, np.uint8, n * description.aux_ld // 8).reshape(n, -1)[:, : -(-m // 8)]
    if epilogue in (_RELU_BIAS, _RELU_AUX_BIAS):
        product = np.fmax(product + bias.astype(product.dtype)[:, None], 0)  # NaN becomes 0
    if epilogue == _RELU_AUX_BIAS:
        mask[...] = np.packbits(product.T > 0, axis=1)
    if epilogue in (_DRELU, _DRELU_BGRAD):
        product = np.where(np.unpackbits(mask, axis=1, count=m).T, product, 0)
    if writes_bias:  # whatever beta is
        bias[...] = right.sum(axis=0) if epilogue == _BGRADB else product.sum(axis=1)
    return product


class Library:
    def __init__(self):
        self.objects, self._addresses, self._error = {}, itertools.count(0x6000_0000_0000, 64), None
        self.refuses = lambda problem: False  # of a Problem: whether there is no algorithm for it
        self.used = set()  # each Problem that was computed, with the rank of its algorithm
        self.cublasLtGetVersion = ctypes.CFUNCTYPE(c_size_t)(lambda: 130_100)
        setter = c_void_p, c_int, c_void_p, c_size_t
        self._export("Create", lambda out: self._new(out, "handle", device=machine().device), _OUT)
        self._export("MatmulDescCreate", self._new_description, _OUT, c_int, c_int)
        self._export("MatrixLayoutCreate", self._new_layout, _OUT, c_int, c_uint64, c_uint64, c_int64)
        self._export("MatmulPreferenceCreate", lambda out: self._new(out, "preference", workspace=0, schemes=7), _OUT)
        self._export("MatmulDescSetAttribute", lambda *values: self._set("description", *values), *setter)
        self._export("MatmulPreferenceSetAttribute", lambda *values: self._set("preference", *values), *setter)
        for kind in ("MatmulDesc", "MatrixLayout", "MatmulPreference"):
            self._export(f"{kind}Destroy", self.objects.pop, c_void_p)
        self._export("MatmulAlgoGetHeuristic", self._suggest, *[c_void_p] * 7, c_int, c_void_p, POINTER(c_int))
        self._export("Matmul", self._matmul, *[c_void_p] * 14, c_size_t, c_void_p)

    def _export(self, name, function, *prototype):
        def guarded(*arguments):  # an exception cannot pass through C
            try:
                return _NOT_SUPPORTED if function(*arguments) is NotImplemented else 0
            except BaseException as error:
                self._error = error
                return _INVALID_VALUE

        def check(status, *_):
            if status == _INVALID_VALUE:
                error, self._error = self._error, None
                raise error
            return status

        callback = ctypes.CFUNCTYPE(c_int, *prototype)(guarded)
        bare = ctypes.cast(callback, type(ctypes.CDLL(None).abs))  # as from a real library: no argtypes
        bare.errcheck = check
        setattr(self, f"cublasLt{name}", bare)

    def _new(self, out, kind, **fields):
        out[0] = address = next(self._addresses)
        self.objects[address] = SimpleNamespace(kind=kind, **fields)

    def _get(self, kind, address):
        _require(address in self.objects and self.objects[address].kind == kind, f"{address} is not a live {kind}")
        return self.objects[address]

    def _new_description(self, out, compute, scale):
        unset = dict.fromkeys(["transa", "transb", "bias", "aux", "aux_ld"], 0)
        self._new(out, "description", compute=compute, scale=scale, epilogue=_DEFAULT, **unset)

    def _new_layout(self, out, dtype, rows, columns, ld):
        _require(0 < rows <= ld and columns > 0, f"a layout cannot be {rows} x {columns} with ld {ld}")
        self._new(out, "layout", type=dtype, rows=rows, columns=columns, ld=ld)

    def _set(self, kind, address, attribute, value, size):
        name, width = _ATTRIBUTES[kind][attribute]
        _require(size == width, f"{name} has {width} bytes, not {size}")
        setattr(self._get(kind, address), name, int.from_bytes(ctypes.string_at(value, size), "little"))

    def _problem(self, handle, description, layouts):
        _require(self._get("handle", handle).device == machine().device, "the handle is another device's")
        description, (a, b, c, d) = self._get("description", description), [self._get("layout", at) for at in layouts]
        m, k = (a.columns, a.rows) if description.transa else (a.rows, a.columns)
        inner, n = (b.columns, b.rows) if description.transb else (b.rows, b.columns)
        _require(inner == k and (d.rows, d.columns) == (m, n) and vars(c) == vars(d), "the shapes do not agree")
        types = description.compute, description.scale, a.type, d.type
        _require(a.type == b.type and types in _SUPPORTED, f"the types {types} are not supported")
        _require(description.epilogue in _WRITES, "this epilogue is not emulated")
        for name, written in zip(("bias", "aux"), _WRITES[description.epilogue], strict=True):
            _require(bool(vars(description)[name]) == (written is not None), f"the {name} does not suit the epilogue")
        if description.aux:
            _require(description.aux_ld % 128 == 0 and description.aux_ld >= m, "the mask's ld does not suit D")
        _require(description.epilogue != _BGRADB or description.transb, "BGRADB is emulated only for a transposed B")
        tensor_cores = a.type == _BF16 or description.compute == _TF32
        _require(machine().cards[machine().device].capability >= 80 or not tensor_cores, "this card lacks the format")
        for layout in (a, b, d):
            _require(layout.ld * _DTYPES[layout.type].itemsize % 16 == 0, "this ld would miss the fast kernels")
        return description, a, b, d

    def _suggest(self, handle, description, a, b, c, d, preference, requested, results, found):
        problem = Problem.of(*self._problem(handle, description, (a, b, c, d)))
        preference = self._get("preference", preference)
        _require(not preference.schemes & 0b101, "a split product's parts could be added in the output's type")
        _require(requested >= 1, "no algorithm is asked for")
        if self.refuses(problem):
            return NotImplemented
        found[0], needed = min(requested, _ALGORITHMS), preference.workspace // 2
        for rank, result in enumerate(view(results, np.uint64, 12 * found[0]).reshape(-1, 12)):
            result[:] = description, needed, rank, *[0] * 5, needed, *[0] * 3

    def _matmul(self, handle, description, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
        algorithm, workspace, workspace_size, stream = rest
        chosen_for, needed, rank = map(int, view(algorithm, np.uint64, 3))
        _require(chosen_for == description and needed <= workspace_size, "the algorithm does not suit this call")
        extra = self._get("description", description)
        pointers = a, b, d, workspace, extra.bias, extra.aux
        _require(not any((pointer or 0) % 256 for pointer in pointers), "a pointer is not 256-byte aligned")
        _require(c == d, "only products in place are emulated")
        description, *layouts = self._problem(handle, description, (a_layout, b_layout, c_layout, d_layout))
        self.used.add((Problem.of(description, *layouts), rank))
        alpha, beta = (view(scalar, _DTYPES[description.scale], 1)[0] for scalar in (alpha, beta))  # frozen in a graph

        def multiply():
            spans, matrices = [machine().span(workspace, needed, True)], []
            for pointer, layout, written in zip((a, b, d), layouts, (False, False, True), strict=True):
                dtype, count = _DTYPES[layout.type], layout.ld * layout.columns
                spans.append(machine().span(pointer, count * dtype.itemsize, written))
                matrices.append(view(pointer, dtype, count).reshape(layout.columns, layout.ld).T[: layout.rows])
            _require(all(s.end <= spans[3].start or spans[3].end <= s.start for s in spans[:3]), "D overlaps an input")
            left, right, result = matrices
            left, right = (
                round_tf32(x) if description.compute == _TF32 else x.astype(alpha.dtype) for x in (left, right)
            )
            left, right = left.T if description.transa else left, right.T if description.transb else right
            with np.errstate(all="ignore"):
                product = alpha * (left @ right)
                product = product + beta * result.astype(alpha.dtype) if beta else product
                result[...] = _after_epilogue(description, product, right, result.dtype, spans)
            machine().launches["cublasLtMatmul"] += 1
            return spans

        machine().submit(lane_of(stream), "cublasLtMatmul", multiply)
