"""Derivatives of expressions."""

import operator
from collections.abc import Callable
from functools import reduce

from gpubp_kernels.symbolic.expr import REDUCTIONS, Expr, apply, constant, evaluate, varies_along_row, walk

# f'(x), from x and f(x). Using f(x) where possible lets a kernel keep one array per layer instead of two.
_SLOPES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "negative": lambda x, f: constant(-1),
    "abs": lambda x, f: apply("where", x > 0, 1, apply("where", x < 0, -1, 0)),
    "sqrt": lambda x, f: 0.5 / f,
    "exp": lambda x, f: f,
    "expm1": lambda x, f: f + 1,
    "log": lambda x, f: 1 / x,
    "log1p": lambda x, f: 1 / (1 + x),
    "tanh": lambda x, f: 1 - f * f,
    "sin": lambda x, f: apply("cos", x),
    "cos": lambda x, f: -apply("sin", x),
    "sigmoid": lambda x, f: f * (1 - f),
    "softplus": lambda x, f: apply("sigmoid", x),
}


def partial(expression: Expr, by: Expr) -> Expr:
    """The element-wise derivative by the node `by`, with every other reduction held fixed.

    This is forward mode, in which `where` selects between derivatives, so an overflow in the branch not taken does
    no harm. Reverse mode would multiply it by 0 and give NaN.
    """
    return evaluate([expression], {by: constant(1)}, _chain_rule)[0]


def _chain_rule(node: Expr, d: list[Expr]) -> Expr:
    if node.kind != "real" or node.op in (*REDUCTIONS, "detach") or all(dx.is_constant(0) for dx in d):
        return constant(0)
    x, y = node.args[0], node.args[-1]
    match node.op:
        case "add" | "subtract":
            return apply(node.op, *d)
        case "multiply":
            return d[0] * y + x * d[1]
        case "divide":
            return _unless_flat((d[0] - node * d[1]) / y, *d)
        case "power":
            return _unless_flat(y * x ** (y - 1) * d[0] + node * apply("log", x) * d[1], *d)
        case "maximum":
            return apply("where", node > y, *d)
        case "minimum":
            return apply("where", node < y, *d)
        case "where":
            return apply("where", x, d[1], d[2])
    return _unless_flat(_SLOPES[node.op](x, node) * d[0], d[0])


def _unless_flat(derivative: Expr, *inner: Expr) -> Expr:
    """0 on a branch where the arguments are constant, though the function's own slope there be infinite."""
    moving = [d for d in inner if not d.is_constant(0)]
    if not any(node.op == "where" for node in walk(moving)):
        return derivative
    return apply("where", reduce(operator.and_, (d == 0 for d in moving)), 0, derivative)


def row_gradient(cost: Expr, z: Expr) -> Expr:
    """d cost / d z[j] for a stabilised cost with one value per row: reverse mode from reduction to reduction."""
    reductions = [node for node in walk([cost]) if node.op in REDUCTIONS]
    adjoint = {reduction: partial(cost, reduction) for reduction in reductions}
    gradient = constant(0)
    while reductions:
        reduction = reductions.pop()
        (term,) = reduction.args
        share = adjoint[reduction]
        if reduction.op == "max":
            share = share * (term == reduction) / apply("sum", term == reduction)
        gradient = gradient + share * partial(term, z)
        for earlier in reductions:
            adjoint[earlier] = adjoint[earlier] + _row_sum(share * partial(term, earlier))
    return gradient


def _row_sum(term: Expr) -> Expr:
    """sum(term), with factors that are constant along the row taken outside, which saves kernels a sweep."""
    if term.is_constant(0):
        return term
    outside, inside = _factors(term)
    return outside * apply("sum", inside)


def _factors(term: Expr) -> tuple[Expr, Expr]:
    """Two whose product is `term`, of which the first is constant along the row."""
    if not varies_along_row(term):
        return term, constant(1)
    if term.op == "negative":
        outside, inside = _factors(term.args[0])
        return -outside, inside
    if term.op == "multiply":
        left, right = map(_factors, term.args)
        return left[0] * right[0], left[1] * right[1]
    return constant(1), term
