"""What activations and costs share: a Python function, traced once into an expression."""

from collections.abc import Callable
from typing import Any

from gpubp_kernels.symbolic.expr import Expr, apply, substitute
from gpubp_kernels.symbolic.listing import from_listing, to_listing


def trace(function: Callable[..., Any], *variables: Expr) -> Expr:
    if not callable(function):
        raise TypeError(f"a formula is a function written with gpubp.ops, not {function!r}")
    result = function(*variables)
    if not isinstance(result, Expr) or result.op == "constant":
        raise TypeError(f"a formula must return an expression of its arguments, not {result!r}")
    result = apply("multiply", result, 1)  # a comparison becomes 0 or 1
    to_listing(result)  # refuse now what could not be saved later
    return result


def restore(listing: Any, *variables: Expr) -> Callable[..., Expr]:
    """The function that `to_listing` recorded."""
    expression = from_listing(listing, [symbol.label for symbol in variables])
    return lambda *arguments: substitute(expression, dict(zip(variables, arguments, strict=True)))
