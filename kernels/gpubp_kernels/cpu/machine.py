"""What Numba lacks for the step: records and calls by address, and atomics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from gpubp_kernels.cpu.compiler import OPTIONS
from gpubp_kernels.cpu.records import JOB, PLAN, SLICE, STAGE, THREAD_POOL, Job, Slice, StageEntry, StepPlan, ThreadPool
from gpubp_kernels.cpu.vector import DOUBLE, LONG, WORD

F = TypeVar("F", bound=Callable[..., Any])
INT = numba.int64
_STAGE_BYTES = STAGE.itemsize
_ENTRY = ir.FunctionType(LONG, [LONG])


def jit(function: F) -> F:
    """Compile now, for the annotated types. Left to itself, Numba would compile again for each constant argument."""
    types = {"int": INT, "bool": numba.boolean, "float": numba.float64}
    types |= {name: numba.from_dtype(layout) for name, layout in _RECORDS.items()}

    def type_of(kind: Any) -> Any:
        name = getattr(kind, "__forward_arg__", kind)
        if name in types:
            return types[name]
        fields = function.__globals__[name]  # a NamedTuple
        return numba.types.BaseTuple.from_types([*map(type_of, fields.__annotations__.values())], fields)

    signature = tuple(type_of(kind) for name, kind in function.__annotations__.items() if name != "return")
    return numba.njit(signature, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function)  # type: ignore[no-any-return]


def inlined(function: F) -> F:
    """For a function with one caller, or a tiny one. Numba optimises all that a function calls again with it.

    So each level of calls costs compile time, which is also why the step calls its stages by address.
    """
    return numba.njit(inline="always", **OPTIONS)(function)  # type: ignore[no-any-return]


def _primitive(result: Any, n_arguments: int, write: Callable[..., Any], last: Any = INT) -> Callable[..., Any]:
    """A function of int64s, which `write(builder, *arguments)` turns into instructions."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        value = write(builder, *values)
        return context.get_dummy_value() if result is numba.void else value

    signature = result(*[INT] * (n_arguments - 1), last)
    typed = signature, generate
    typers = lambda context, a: typed, lambda context, a, b: typed, lambda context, a, b, c: typed
    return intrinsic(typers[n_arguments - 1])  # type: ignore[no-any-return]


def _at(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type = LONG) -> ir.Value:
    return builder.inttoptr(address, kind.as_pointer())


def _record_at(layout: np.dtype[Any]) -> Any:
    bytes_ = ir.ArrayType(ir.IntType(8), layout.itemsize)
    return _primitive(numba.from_dtype(layout), 1, lambda builder, address: _at(builder, address, bytes_))


_RECORDS = {"Job": JOB, "StepPlan": PLAN, "StageEntry": STAGE, "Slice": SLICE}
job_at: Callable[[int], Job] = _record_at(JOB)
plan_at: Callable[[int], StepPlan] = _record_at(PLAN)
stage_at: Callable[[int], StageEntry] = _record_at(STAGE)
slice_at: Callable[[int], Slice] = _record_at(SLICE)
pool_at: Callable[[int], ThreadPool] = _record_at(THREAD_POOL)
read = _primitive(INT, 1, lambda b, address: b.load(_at(b, address)))
read_word = _primitive(INT, 1, lambda b, address: b.sext(b.load(_at(b, address, WORD)), LONG))
read_real = _primitive(numba.float64, 1, lambda b, address: b.load(_at(b, address, DOUBLE)))
write = _primitive(numba.void, 2, lambda b, address, value: b.store(value, _at(b, address)))
write_word = _primitive(numba.void, 2, lambda b, address, value: b.store(b.trunc(value, WORD), _at(b, address, WORD)))
write_real = _primitive(numba.void, 2, lambda b, address, value: b.store(value, _at(b, address, DOUBLE)), numba.float64)
acquire = _primitive(INT, 1, lambda b, address: b.load_atomic(_at(b, address), "acquire", 8))
release = _primitive(numba.void, 2, lambda b, address, value: b.store_atomic(value, _at(b, address), "release", 8))
advance = _primitive(INT, 2, lambda b, address, amount: b.atomic_rmw("add", _at(b, address), amount, "monotonic"))
exchange = _primitive(INT, 2, lambda b, address, value: b.atomic_rmw("xchg", _at(b, address), value, "acq_rel"))
replace = _primitive(  # compare and swap, which returns the value found
    INT, 3, lambda b, address, old, new: b.extract_value(b.cmpxchg(_at(b, address), old, new, "acq_rel", "acquire"), 0)
)
call_with = _primitive(INT, 2, lambda b, function, argument: b.call(_at(b, function, _ENTRY), [argument]))


@intrinsic  # type: ignore[untyped-decorator]
def call(typing_context: Any, kernel: Any, arguments: Any) -> Any:
    """Call a kernel on a tuple of integers and records."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        block = cgutils.alloca_once(builder, LONG, max(1, len(arguments)), zfill=False)
        for i, (value, kind) in enumerate(zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)):
            is_record = isinstance(kind, numba.types.Record)
            value = builder.ptrtoint(value, LONG) if is_record else context.cast(builder, value, kind, INT)
            builder.store(value, builder.gep(block, [LONG(i)]))
        return builder.call(_at(builder, values[0], _ENTRY), [builder.ptrtoint(block, LONG)])

    return INT(INT, arguments), generate


@jit
def stage_of(plan: StepPlan, index: int) -> StageEntry:
    return stage_at(plan.stages + index * _STAGE_BYTES)


@inlined
def stage_call(arguments: int) -> tuple[Slice, StageEntry, int, int]:
    """What `StageEntry.run` is called with: the slice, the stage, and the first and last of this member's rows."""
    return slice_at(read(arguments)), stage_at(read(arguments + 8)), read(arguments + 16), read(arguments + 24)
