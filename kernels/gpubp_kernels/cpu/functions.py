"""Formulas as vector code, with the elementary functions as polynomials.

Each function reduces its argument to a small interval and sums a Taylor series there, with enough terms that the
first one left out is below a tenth of a unit in the last place.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import numpy as np
from llvmlite import ir

from gpubp_kernels.cpu.vector import WORD, Value, Variable, Writer
from gpubp_kernels.symbolic.expr import Expr, evaluate

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068001")


class _Format:
    """The facts of float32 or float64 that the functions need."""

    def __init__(self, k: Writer) -> None:
        self.single = k.item == 4
        self.scalar = np.float32 if self.single else np.float64
        self.integer = ir.IntType(8 * k.item)
        self.mantissa, self.bias = (23, 127) if self.single else (52, 1023)
        self.magic = 1.5 * 2.0**self.mantissa  # adding this rounds to a whole number, and leaves it in the low bits

    def bits(self, number: float) -> int:
        return int.from_bytes(self.scalar(number).tobytes(), "little")

    def parts(self, number: Fraction, count: int) -> list[float]:
        """Floats of falling size that sum to `number`."""
        head = float(self.scalar(float(number)))
        return [head, *self.parts(number - Fraction(head), count - 1)] if count > 1 else [head]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """From the constant term up. Even and odd terms form two chains, which halves the latency."""
    square, chains = x * x, []
    for terms in (coefficients[0::2], coefficients[1::2]):
        chains.append(x.like(terms[-1]))
        for term in terms[-2::-1]:
            chains[-1] = chains[-1].fma(square, term)
    return chains[1].fma(x, chains[0])


def _less_multiple(x: Value, n: Value, parts: Sequence[float]) -> Value:
    for part in parts:
        x = n.call("fma", -part, x)
    return x


def _split_exp(x: Value, f: _Format) -> tuple[Value, Value]:
    """Whole n and p with e^x = 2^n (1 + p)."""
    rounded = x.fma(1 / math.log(2), f.magic)
    r = _less_multiple(x, rounded - f.magic, f.parts(_LN2, 2))
    series = _polynomial(r, [1 / math.factorial(i) for i in range(2, 8 if f.single else 14)])
    return rounded.view(f.integer) - f.bits(f.magic), (r * r).fma(series, r)


def _two_to(n: Value, f: _Format) -> Value:
    return ((n + f.bias) << f.mantissa).view(n.k.real)


def exp(x: Value) -> Value:
    f = _Format(x.k)
    n, p = _split_exp(x.maximum(-1.2 * f.bias).minimum(f.bias), f)
    half = n.shift_signed(1)  # two factors, so that the product overflows and underflows where e^x does
    first = _two_to(half, f)
    return p.fma(first, first) * _two_to(n - half, f)


def expm1(x: Value) -> Value:
    f = _Format(x.k)
    n, p = _split_exp(x.maximum(-50).minimum(f.bias), f)
    half = n.shift_signed(1)
    first = _two_to(half, f)
    return p.fma(first, first - _two_to(half - n, f)) * _two_to(n - half, f)


def tanh(x: Value) -> Value:
    f = _Format(x.k)
    n, p = _split_exp(2 * abs(x).minimum(20), f)
    scale = _two_to(n, f)
    e = p.fma(scale, scale - 1)
    return (e / (e + 2)).call("copysign", x)


def log(x: Value, correction: Value | None = None) -> Value:
    """x = 2^n m with m near 1, and ln m = 2 artanh((m - 1) / (m + 1))."""
    f = _Format(x.k)
    bits = x.view(f.integer)
    exponent = (bits - f.bits(math.sqrt(0.5))).shift_signed(f.mantissa)
    m, n = (bits - (exponent << f.mantissa)).view(x.k.real), exponent.to(WORD).to(x.k.real)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (2 * i + 1) for i in range(1, 5 if f.single else 11)])
    high, low = f.parts(_LN2, 2)
    small = (s * s * s).fma(series, n * low if correction is None else n.fma(low, correction))
    special = (x == 0).where(-math.inf, (x < 0).where(math.nan, x))
    return ((x > 0) & (x < math.inf)).where(n.fma(high, s.fma(2, small)), special)


def log1p(x: Value) -> Value:
    u = x + 1
    return log(u, (x - (u - 1)) / u)  # what rounding took from 1 + x, times the slope there


def _sine(x: Value, name: str) -> Value:
    """sin(r + n pi) = (-1)^n sin r, where for the cosine x is r + (n - 1/2) pi."""
    k, f, offset = x.k, _Format(x.k), 0.5 if name == "cos" else 0.0
    rounded = x.fma(1 / math.pi, offset) + f.magic
    r = _less_multiple(x, rounded - f.magic - offset, f.parts(_PI, 3))
    series = _polynomial(r * r, [(-1) ** i / math.factorial(2 * i + 1) for i in range(1, 8 if f.single else 12)])
    sign = rounded.view(f.integer) << (8 * k.item - 1)
    result = Variable(((r * r * r).fma(series, r).view(f.integer) ^ sign).view(k.real))
    far = abs(x) > (1e5 if f.single else 1e12)  # there n itself is in doubt: ask the C library
    with k.when(far.pack() != 0):
        result.value = far.where(x.call(name), result.value)
    return result.value


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "negative": operator.neg,
    "abs": operator.abs,
    "sqrt": lambda x: x.call("sqrt"),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "sin": lambda x: _sine(x, "sin"),
    "cos": lambda x: _sine(x, "cos"),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": Value.maximum,
    "minimum": Value.minimum,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "right_shift": operator.rshift,
    "where": Value.where,
}


def on_vectors(k: Writer, outputs: Sequence[Expr], known: Mapping[Expr, Value]) -> list[Value]:
    """Write the code for `outputs`, given a vector for each of their variables and reductions."""

    def compute(node: Expr, operands: list[Value]) -> Value:
        if node.op == "constant":
            return k.full(node.label, WORD if node.kind == "word" else k.real)
        return _OPERATIONS[node.op](*operands)

    return evaluate(outputs, known, compute)
