"""Rewrite expressions into forms that cannot overflow, and then into what back ends implement."""

import math
from collections.abc import Callable
from functools import partial, reduce

from gpubp_kernels.symbolic.expr import Expr, apply, constant, evaluate, rebuild

_exp, _log, _log1p = (partial(apply, op) for op in ("exp", "log", "log1p"))
_where, _softplus = partial(apply, "where"), partial(apply, "softplus")


def stabilise(expression: Expr) -> Expr:
    """Compute the log of a probability from z, where it is finite and exact, and spell softmax out."""
    return reduce(_rewrite, (_recognise, _log_from_argument, _spell_softmax), expression)


def lower(expression: Expr) -> Expr:
    """Replace the composite operations, which exist for their derivatives' sake, by primitive ones."""
    return _rewrite(stabilise(expression), _spell_composite)


def _rewrite(expression: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    return evaluate([expression], {}, lambda node, args: rule(rebuild(node, args)))[0]


def _shifted(z: Expr) -> Expr:
    """z less its row's maximum. Softmax does not change with the shift, so no derivative goes through it."""
    return z - apply("detach", apply("max", z))


def _log_sum(z: Expr) -> Expr:
    return _log(apply("sum", _exp(_shifted(z))))


def _recognise(node: Expr) -> Expr:
    """The sigmoid and the softplus, written out as in a textbook."""
    if node.op == "log1p" and node.args[0].op == "exp":
        return _softplus(node.args[0].args[0])
    if node.op not in ("log", "divide"):
        return node
    total = node.args[-1]
    if not (total.op == "add" and total.args[0].op == "exp" and total.args[1].is_constant(1)):
        return node
    (x,) = total.args[0].args
    if node.op == "log":
        return _softplus(x)
    return apply("sigmoid", x) if node.args[0] is total.args[0] else node.args[0] * apply("sigmoid", -x)


def _log_from_argument(node: Expr) -> Expr:
    if node.op not in ("log", "log1p"):
        return node
    (x,) = node.args
    if node.op == "log1p":
        return _log_complement(x.args[0], node) if x.op == "negative" else node
    if x.op == "subtract" and x.args[0].is_constant(1):
        return _log_complement(x.args[1], node)
    if x.op == "exp":
        return x.args[0]
    if x.op == "sigmoid":
        return -_softplus(-x.args[0])
    if x.op == "softmax":
        return _shifted(x.args[0]) - _log_sum(x.args[0])
    if x.op == "softplus":
        return _where(x.args[0] < -37, x.args[0], node)  # below, softplus(z) is e^z to the last float64 bit
    return node


def _log_complement(p: Expr, otherwise: Expr) -> Expr:
    """ln(1 - p)"""
    if p.op == "sigmoid":
        return -_softplus(p.args[0])
    if p.op == "softmax":  # 1 - p cancels for the one output near 1: take the others' share instead
        z, near_one = p.args[0], p > 0.75
        others = _where(near_one, -math.inf, z)
        gap = apply("detach", apply("max", others) - apply("max", z))
        return _where(near_one, gap + _log_sum(others) - _log_sum(z), _log1p(-p))
    return otherwise


def _spell_softmax(node: Expr) -> Expr:
    if node.op != "softmax":
        return node
    e = _exp(_shifted(node.args[0]))
    return e * (1 / apply("sum", e))


def _spell_composite(node: Expr) -> Expr:
    if node.op == "detach":
        return node.args[0]
    if node.op == "power":
        return _power(*node.args)
    if node.op in ("sigmoid", "softplus"):
        x = node.args[0]
        e = _exp(-abs(x))  # at most 1, and shared by f(x) and f(-x)
        return _where(x > 0, 1, e) / (1 + e) if node.op == "sigmoid" else apply("maximum", x, 0) + _log1p(e)
    return node


def _power(x: Expr, p: Expr) -> Expr:
    if p.is_constant(0.5):
        return apply("sqrt", x)
    if p.op != "constant" or not p.label.is_integer() or abs(p.label) > 1024:
        return _exp(p * _log(x))
    result = constant(1)
    for bit in f"{int(abs(p.label)):b}":
        result = result * result * (x if bit == "1" else 1)
    return result if p.label >= 0 else 1 / result
