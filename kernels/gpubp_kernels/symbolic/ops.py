"""The functions that formulas are written with. Each takes symbols, or NumPy or CuPy arrays."""

from collections.abc import Callable
from typing import Any

from gpubp_kernels.backend import namespace
from gpubp_kernels.symbolic.expr import Expr, apply, variable
from gpubp_kernels.symbolic.interpret import on_arrays
from gpubp_kernels.symbolic.rewrite import lower

__all__ = [
    "abs", "clip", "cos", "exp", "expm1", "log", "log1p", "max", "maximum", "mean", "minimum", "power", "sigmoid",
    "sin", "softmax", "softplus", "sqrt", "square", "sum", "tanh", "where",
]  # fmt: skip


def _function(op: str, meaning: str) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        if any(isinstance(x, Expr) for x in operands):
            return apply(op, *operands)
        arrays = {variable(str(i)): x for i, x in enumerate(operands)}
        xp = namespace(*operands)
        dtype = xp.result_type(*(x if isinstance(x, int | float) else xp.asarray(x) for x in operands), 1.0)
        return on_arrays([lower(apply(op, *arrays))], {v: xp.asarray(x, dtype) for v, x in arrays.items()}, dtype)[0]

    call.__name__, call.__qualname__, call.__doc__ = op, op, meaning
    return call


abs = _function("abs", "|x|")
sqrt = _function("sqrt", "The square root of x.")
exp = _function("exp", "e^x")
expm1 = _function("expm1", "e^x - 1, exact near 0.")
log = _function("log", "ln x. The log of a sigmoid, softmax, softplus or exp is computed from its argument.")
log1p = _function("log1p", "ln(1 + x), exact near 0.")
tanh = _function("tanh", "tanh x")
sin = _function("sin", "sin x")
cos = _function("cos", "cos x")
sigmoid = _function("sigmoid", "1 / (1 + e^-x)")
softplus = _function("softplus", "ln(1 + e^x)")
power = _function("power", "power(x, p) is x ** p.")
maximum = _function("maximum", "maximum(x, y), element by element.")
minimum = _function("minimum", "minimum(x, y), element by element.")
where = _function("where", "where(condition, x, y). The branch not taken affects neither value nor derivative.")
softmax = _function("softmax", "e^x over its sum along a row.")
sum = _function("sum", "The sum along a row.")
max = _function("max", "The largest value along a row.")


def square(x: Any) -> Any:
    return x * x


def clip(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


def mean(x: Any) -> Any:
    """The mean along a row."""
    return sum(x) / apply("sum", 1) if isinstance(x, Expr) else x.mean(axis=-1, keepdims=True)
