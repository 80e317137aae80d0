"""Explicit vectors for Numba.

A kernel is a Python function that runs once, inside a Numba intrinsic, on a `Writer`. Arithmetic on `Value`s writes
instructions; a plain Python loop or `if` is unrolled or decided then and there; and `with k.loop(...)` or
`with k.when(...)` writes one that runs with the kernel. Addresses and strides are 64-bit counts of bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from gpubp_kernels.cpu.host import Target

T = TypeVar("T")
BIT, BYTE, WORD, LONG = ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.IntType(64)
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
LINE = 64  # bytes in a cache line


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _bits(kind: ir.Type) -> int:
    element = _element(kind)
    return 32 if element == FLOAT else 64 if element == DOUBLE else int(element.width)


def _like(kind: ir.Type, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


def _suffix(kind: ir.Type) -> str:
    """How LLVM spells a type in an intrinsic's name."""
    count = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return f"{count}{'i' if isinstance(_element(kind), ir.IntType) else 'f'}{_bits(kind)}"


def _arithmetic(whole: str, real: str = "", *, swap: bool = False) -> Callable[[Value, Value | float], Value]:
    def operate(self: Value, other: Value | float) -> Value:
        operands = (self.raw, self.like(other).raw)[:: -1 if swap else 1]
        if self.is_real:
            return Value(self.k, getattr(self.k.builder, real)(*operands, flags=["contract"]))
        return Value(self.k, getattr(self.k.builder, whole)(*operands))

    return operate


def _comparison(sign: str) -> Callable[[Value, Value | float], Value]:
    def compare(self: Value, other: Value | float) -> Value:
        builder = self.k.builder
        if self.is_real:
            method = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        else:
            method = builder.icmp_unsigned if _bits(self.raw.type) == 32 else builder.icmp_signed
        return Value(self.k, method(sign, self.raw, self.like(other).raw))

    return compare


class Value:
    """A scalar or a vector, of reals, of truths, of unsigned 32-bit words or of signed 64-bit integers."""

    def __init__(self, k: Writer, raw: ir.Value) -> None:
        self.k, self.raw = k, raw
        self.is_real = not isinstance(_element(raw.type), ir.IntType)

    __add__, __radd__ = _arithmetic("add", "fadd"), _arithmetic("add", "fadd", swap=True)
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __mul__, __rmul__ = _arithmetic("mul", "fmul"), _arithmetic("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, __floordiv__ = _arithmetic("shl"), _arithmetic("lshr"), _arithmetic("udiv")
    shift_signed = _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return Value(self.k, self.k.builder.fneg(self.raw)) if self.is_real else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.call("fabs")

    def like(self, other: Value | float) -> Value:
        """`other` in this value's shape: a number becomes a constant, and a scalar is broadcast."""
        if not isinstance(other, Value):
            return self.k.constant(other, self.raw.type)
        is_scalar = isinstance(self.raw.type, ir.VectorType) and not isinstance(other.raw.type, ir.VectorType)
        return other.broadcast() if is_scalar else other

    def call(self, name: str, *others: Value | float) -> Value:
        """An LLVM intrinsic whose operands and result have one type."""
        return self.k.intrinsic(f"{name}.{_suffix(self.raw.type)}", self.raw.type, self, *map(self.like, others))

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        return self.call("fmuladd", factor, addend)

    def where(self, then: Value | float, otherwise: Value | float) -> Value:
        model = then if isinstance(then, Value) else otherwise
        assert isinstance(model, Value)
        return Value(self.k, self.k.builder.select(self.raw, model.like(then).raw, model.like(otherwise).raw))

    def maximum(self, other: Value | float) -> Value:
        """A NaN in `self` stays."""
        return (self < other).where(other, self)

    def minimum(self, other: Value | float) -> Value:
        return (self > other).where(other, self)

    def to(self, element: ir.Type) -> Value:
        """Convert each element. Integers become reals as signed, except bytes, and widen as unsigned."""
        builder, narrows = self.k.builder, _bits(element) < _bits(self.raw.type)
        if self.is_real:
            method = builder.fptrunc if narrows else builder.fpext
        elif isinstance(element, ir.IntType):
            method = builder.trunc if narrows else builder.zext
        else:
            method = builder.uitofp if _bits(self.raw.type) == 8 else builder.sitofp
        return Value(self.k, method(self.raw, _like(self.raw.type, element)))

    def view(self, element: ir.Type) -> Value:
        """The same bits as another element type."""
        return Value(self.k, self.k.builder.bitcast(self.raw, _like(self.raw.type, element)))

    def pack(self) -> Value:
        """A vector of truths as the low bits of an integer."""
        return Value(self.k, self.k.builder.bitcast(self.raw, ir.IntType(self.raw.type.count))).to(LONG)

    def lowest_bit(self) -> Value:
        """The position of the lowest 1 in an integer that is not 0."""
        return self.k.intrinsic("cttz.i64", LONG, self, self.k.constant(1, BIT))

    def broadcast(self) -> Value:
        return self.k.assemble([self]).shuffle([0] * self.k.lanes)

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """Lanes of `self`, followed by those of `other`, picked by position."""
        second = self if other is None else other
        positions = ir.Constant(ir.VectorType(WORD, len(order)), list(order))
        return Value(self.k, self.k.builder.shuffle_vector(self.raw, second.raw, positions))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes in a fixed order, leaving the result in each."""
        result = self
        for bit in reversed(range(self.k.lanes.bit_length() - 1)):
            result = combine(result, result.shuffle([lane ^ (1 << bit) for lane in range(self.k.lanes)]))
        return result

    def first(self) -> Value:
        return Value(self.k, self.k.builder.extract_element(self.raw, WORD(0)))

    def total(self) -> Value:
        """The sum of the lanes, as a float64 scalar."""
        return self.reduce(Value.__add__).first().to(DOUBLE)


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._k, self._cell = initial.k, cgutils.alloca_once(initial.k.builder, initial.raw.type, zfill=False)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._k, self._k.builder.load(self._cell))

    @value.setter
    def value(self, new: Value) -> None:
        self._k.builder.store(new.raw, self._cell)


class Record:
    """The fields of one of the records in `records`, read and written as attributes."""

    def __init__(self, layout: np.dtype[Any], address: Value) -> None:
        vars(self).update(_fields=layout.fields, _address=address)

    def _find(self, name: str) -> tuple[Value, ir.Type]:
        kind, offset = vars(self)["_fields"][name]
        return vars(self)["_address"] + offset, DOUBLE if kind == np.float64 else LONG

    def __getattr__(self, name: str) -> Value:
        address, kind = self._find(name)
        return address.k.read(address, kind)

    def __setattr__(self, name: str, value: Value) -> None:
        value.k.store(self._find(name)[0], value)


class Writer:
    def __init__(self, builder: ir.IRBuilder, target: Target) -> None:
        self.builder, self.target = builder, target
        self.lanes, self.item, self.width = target.lanes, target.item, target.vector_bytes
        self.real = FLOAT if target.item == 4 else DOUBLE

    def vector_of(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes)

    def constant(self, number: float, kind: ir.Type = LONG) -> Value:
        element = _element(kind)
        if element == FLOAT:
            with np.errstate(over="ignore"):
                number = float(np.float32(number))
        scalar = ir.Constant(element, int(number) if isinstance(element, ir.IntType) else float(number))
        return Value(self, ir.Constant(kind, [scalar] * kind.count) if isinstance(kind, ir.VectorType) else scalar)

    def full(self, number: float, element: ir.Type | None = None) -> Value:
        return self.constant(number, self.vector_of(element or self.real))

    def positions(self, first: Value | int = 0) -> Value:
        """The words `first`, `first + 1`, ..."""
        lanes = Value(self, ir.Constant(self.vector_of(WORD), list(range(self.lanes))))
        return lanes + (first.to(WORD) if isinstance(first, Value) else first)

    def assemble(self, scalars: Sequence[Value]) -> Value:
        vector = ir.Constant(self.vector_of(scalars[0].raw.type), None)
        for lane, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar.raw, WORD(lane))
        return Value(self, vector)

    def below(self, count: Value) -> Value:
        """Whether each lane is among the first `count`."""
        return self.positions() < count.to(WORD)

    def intrinsic(self, name: str, result: ir.Type, *operands: Value) -> Value:
        signature = ir.FunctionType(result, [operand.raw.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return Value(self, self.builder.call(function, [operand.raw for operand in operands]))

    # Memory

    def pointer(self, address: Value, kind: ir.Type = BYTE) -> Value:
        return Value(self, self.builder.inttoptr(address.raw, kind.as_pointer()))

    def read(self, address: Value, kind: ir.Type | None = None) -> Value:
        """A scalar: by default, a real."""
        kind = kind or self.real
        return Value(self, self.builder.load(self.pointer(address, kind).raw, align=_bits(kind) // 8))

    def load(self, address: Value, element: ir.Type | None = None, mask: Value | None = None) -> Value:
        """A vector. Lanes outside `mask` are 0, and their memory is not touched."""
        kind = self.vector_of(element or self.real)
        if mask is None:
            return self.read(address, kind)
        operands = self.pointer(address, kind), self.constant(1, WORD), mask, self.constant(0, kind)
        return self.intrinsic(f"masked.load.{_suffix(kind)}.p0", kind, *operands)

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        kind = value.raw.type
        pointer = self.pointer(address, kind)
        if mask is None:
            self.builder.store(value.raw, pointer.raw, align=_bits(kind) // 8)
        else:
            self.intrinsic(
                f"masked.store.{_suffix(kind)}.p0", ir.VoidType(), value, pointer, self.constant(1, WORD), mask
            )

    def prefetch(self, address: Value) -> None:
        """Start to bring a line into L1. Any address is harmless."""
        settings = (self.constant(setting, WORD) for setting in (0, 3, 1))  # to read, to keep close, as data
        self.intrinsic("prefetch.p0", ir.VoidType(), self.pointer(address), *settings)

    def stack(self, size: int) -> Value:
        """The address of `size` bytes that last until the kernel returns."""
        cell = cgutils.alloca_once(self.builder, ir.ArrayType(BYTE, size), zfill=False)
        cell.align = LINE
        return Value(self, self.builder.ptrtoint(cell, LONG))

    # Control

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop. LLVM may not unroll it: kernels do that themselves, where it pays."""
        builder = self.builder
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().raw, body, end)
        builder.position_at_end(body)
        yield
        hint = builder.module.add_metadata([ir.MetaDataString(builder.module, "llvm.loop.unroll.disable")])
        loop = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
        loop.operands = loop, hint  # LLVM wants a loop's description to begin with itself
        builder.branch(test).set_metadata("llvm.loop", loop)
        builder.position_at_end(end)

    @contextmanager
    def loop(self, stop: Value, step: Value | int = 1) -> Iterator[Value]:
        """for i in range(0, stop, step)"""
        counter = Variable(self.constant(0))
        with self.repeat(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def cases(self, selector: Value, options: dict[int, T]) -> Iterator[T]:
        """Write the body of a Python loop once for each option, to run when `selector` equals its key."""
        end = self.builder.append_basic_block()
        switch = self.builder.switch(selector.raw, end)
        for key, option in options.items():
            block = self.builder.append_basic_block()
            switch.add_case(self.constant(key, selector.raw.type).raw, block)
            self.builder.position_at_end(block)
            yield option
            self.builder.branch(end)
        self.builder.position_at_end(end)

    def either(self, condition: Value) -> Iterator[bool]:
        """`cases` for True and False."""
        return self.cases(condition.to(LONG), {1: True, 0: False})
