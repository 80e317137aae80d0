"""Formulas as CUDA C++."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import compress
from textwrap import indent
from typing import Any

import numpy as np

from gpubp_kernels import counters
from gpubp_kernels.contract import CLIP_EPSILON
from gpubp_kernels.formulas import DELTA, DROPOUT_SCALE, A, G, Head, RowFormula, Unit, UpdateRule, W, Y, Z
from gpubp_kernels.symbolic.expr import Expr, passes, substitute, varies_along_row, walk

_TYPES = {"real": "real", "truth": "bool", "word": "unsigned"}
_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/",
    "less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "right_shift": ">>",
}  # fmt: skip
# Every other operation is a function of its own name.
_SPELLINGS = {"negative": "-{}", "abs": "fabs({})", "where": "{} ? {} : {}"} | {
    op: f"{{}} {sign} {{}}" for op, sign in _OPERATORS.items()
}
# The derivative of a row's maximum looks for the value that equals it, so each sweep must compute the same bits.
_UNFUSED = _SPELLINGS | {"multiply": "rounded_product({}, {})"}
_REDUCTIONS = {"sum": ("0", "{0} += {1};"), "max": ("-infinity()", "{0} = maximum({0}, {1});")}
_OF_A_ROW = "template <class Swept, class Emit>\nDEVICE {}(const Swept& row, Emit emit)"


class _Scope:
    """Statements that compute expressions, each node once."""

    def __init__(self, names: Mapping[Expr, str], real: np.dtype[Any], spellings: Mapping[str, str] = _SPELLINGS):
        self.names, self.lines = dict(names), list[str]()
        self._real, self._spellings = real, spellings

    def inner(self, names: Mapping[Expr, str]) -> "_Scope":
        return _Scope({**self.names, **names}, self._real, self._spellings)

    def declare(self, node: Expr) -> str:
        self.names[node] = f"v{len(self.names)}"
        return self.names[node]

    def compute(self, outputs: Sequence[Expr]) -> list[str]:
        for node in walk(outputs, self.names):
            if node not in self.names:
                value = self._spell(node)
                self.lines.append(f"const {_TYPES[node.kind]} {self.declare(node)} = {value};")
        return [self.names[node] for node in outputs]

    def _spell(self, node: Expr) -> str:
        if node.op == "constant":
            return f"{node.label}u" if node.kind == "word" else _literal(node.label, self._real)
        operands = [self.names[arg] for arg in node.args]
        spelling = self._spellings.get(node.op)
        return spelling.format(*operands) if spelling else f"{node.op}({', '.join(operands)})"


def _literal(number: float, real: np.dtype[Any]) -> str:
    with np.errstate(over="ignore"):
        number = float(real.type(number))
    if math.isfinite(number):
        return repr(number)
    return "not_a_number()" if math.isnan(number) else "infinity()" if number > 0 else "-infinity()"


def _block(opening: str, lines: Iterable[str], closing: str = "") -> str:
    body = indent("\n".join(lines), "    ")
    return f"{opening} {{\n{body}\n}}{closing}"


def constants(**values: int | str) -> str:
    return "\n".join(f"constexpr auto {name} = {_constant(value)};" for name, value in values.items())


def _constant(value: int | str) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def epilogue(mode: str) -> str:
    return constants(MODE=mode, CLIP_EPSILON=repr(CLIP_EPSILON))


@cache
def randomness() -> str:
    def function(name: str, result: Expr, *parameters: Expr) -> str:
        scope = _Scope({symbol: symbol.label for symbol in parameters}, np.dtype(np.float32))
        (value,) = scope.compute([result])
        declared = ", ".join(f"unsigned {symbol.label}" for symbol in parameters)
        return _block(f"DEVICE unsigned {name}({declared})", [*scope.lines, f"return {value};"])

    key, step, position = counters.KEY, counters.STEP, counters.POSITION
    order = function("scrambled", counters.SCRAMBLED, position, key, step, counters.MASK, counters.SHIFT)
    dropout = function("dropout_row_key", counters.DROPOUT_ROW_KEY, key, step, counters.LAYER, position)
    return f"{order}\n{dropout}"


@lru_cache(maxsize=256)
def unit(formulas: Unit, real: np.dtype[Any], name: str = "Unit") -> str:
    """A struct whose `forward` gives f(z) and what to keep, and whose `slope` gives f'(z) from that."""
    from_value = formulas.slope_from_value
    mask = {counters.ROW_KEY: "mask.row_key", counters.THRESHOLD: "mask.threshold", DROPOUT_SCALE: "mask.dropout_scale"}
    forward = _Scope({Z: "z", counters.UNIT: "unit", **mask}, real)
    value, kept = forward.compute([formulas.value, formulas.slope if from_value is None else formulas.value])
    backward = _Scope({A: "kept", DROPOUT_SCALE: "dropout_scale"}, real)
    (slope,) = backward.compute([formulas.slope_from_kept])
    drops = counters.ROW_KEY in dict.fromkeys(walk([formulas.value]))
    members = [
        f"static constexpr bool DROPS = {_constant(drops)}, FROM_VALUE = {_constant(from_value is not None)};",
        _block(
            "static DEVICE real forward(real z, const Mask& mask, unsigned unit, real& kept)",
            [*forward.lines, f"kept = {kept};", f"return {value};"],
        ),
        _block("static DEVICE real slope(real kept, real dropout_scale)", [*backward.lines, f"return {slope};"]),
    ]
    return _block(f"struct {name}", members, ";")


class _Sweeps:
    """The body of a function of a `row`: a sweep along it for each level of reductions in some formulas.

    `row.each` calls a lambda for each of this lane's values. That has the `declared` parameters, in terms of which
    `variables` spells the formulas' variables.
    """

    def __init__(self, scope: _Scope, formulas: Sequence[Expr], variables: Mapping[Expr, str], declared: str) -> None:
        self.scope, self._variables, self._declared = scope, variables, declared
        for group in passes(formulas):
            terms = [reduction.args[0] for reduction in group]
            self._hoist(terms)
            scope.lines += [f"real {scope.declare(node)} = {_REDUCTIONS[node.op][0]};" for node in group]
            totals = {scope.names[node]: node.op for node in group}
            self.sweep(terms, [_REDUCTIONS[op][1].format(total, "{}") for total, op in totals.items()])
            scope.lines += [f"{total} = lane_{op}({total}, row.lanes);" for total, op in totals.items()]

    def sweep(self, terms: Sequence[Expr], uses: Sequence[str], call: str = "each", closing: str = ");") -> None:
        """For each value, compute `terms`, and put them in turn into the braces of the statements `uses`."""
        self._hoist(terms)
        inner = self.scope.inner(self._variables)
        used = "\n".join(uses).format(*inner.compute(terms))
        self.scope.lines.append(_block(f"row.{call}([&]({self._declared})", [*inner.lines, used], closing))

    def _hoist(self, terms: Sequence[Expr]) -> None:
        self.scope.compute([node for node in walk(terms, self.scope.names) if not varies_along_row(node)])


@lru_cache(maxsize=256)
def head(formulas: Head, real: np.dtype[Any]) -> str:
    """`run_head(row, emit)`, which calls `emit(j, output, delta)` for each of this lane's outputs and returns C_x."""
    scope, wanted = _Scope({}, real, _UNFUSED), [formulas.output, formulas.cost, formulas.delta]
    sweeps = _Sweeps(scope, wanted, {Z: "z", Y: "y"}, "real z, real y, int j")
    (cost,) = scope.compute([formulas.cost])
    sweeps.sweep([formulas.output, formulas.delta], ["emit(j, {}, {});"])
    return _block(_OF_A_ROW.format("real run_head"), [*scope.lines, f"return {cost};"])


def row_forward(formula: RowFormula, width: int, real: np.dtype[Any]) -> str:
    return _row((Z,), formula.parameters, (formula.value,), width, real)


def row_backward(formula: RowFormula, stored: Sequence[bool], width: int, real: np.dtype[Any]) -> str:
    """Its results are the gradient by the input, and then the terms of each parameter for which they are `stored`."""
    results = formula.by_input, *compress(formula.by_parameters, stored)
    return _row((Z, DELTA), formula.parameters, results, width, real)


@lru_cache(maxsize=256)
def _row(
    inputs: tuple[Expr, ...], parameters: tuple[Expr, ...], formulas: tuple[Expr, ...], width: int, real: np.dtype[Any]
) -> str:
    """`run_row(row, emit)`, for rowwise.cuh."""
    nodes = walk(formulas)
    counts = {node: node.args[0] * width for node in nodes if node.op == "sum" and node.args[0].op == "constant"}
    results = [substitute(formula, counts) for formula in formulas]  # so a mean costs one reduction, not two
    scope = _Scope({}, real, _UNFUSED if any(node.op == "max" for node in nodes) else _SPELLINGS)
    variables = {symbol: f"variables[{k}]" for k, symbol in enumerate((*inputs, *parameters))}
    sweeps = _Sweeps(scope, results, variables, "const real* variables, real* results")
    sweeps.sweep(results, [f"results[{k}] = {{}};" for k in range(len(results))], "map", ", emit);")
    sizes = constants(PARAMETERS=len(parameters), RESULTS=len(results))
    return f"{sizes}\n{_block(_OF_A_ROW.format('void run_row'), scope.lines)}"


@lru_cache(maxsize=256)
def rule(formulas: UpdateRule | None, real: np.dtype[Any]) -> str:
    """`run_rule`, which steps a parameter and its moments, and returns whether they stay finite. None does nothing."""
    moments, coefficients = (formulas.moments, formulas.coefficients) if formulas else ((), ())
    names = {slot: f"values[{i}]" for i, slot in enumerate((W, *moments))}
    names |= {coefficient: f"coefficients[{i}]" for i, coefficient in enumerate(coefficients)}
    scope = _Scope(names | {G: "g"}, real)
    finite, *updates = scope.compute([formulas.finite, *formulas.updates]) if formulas else ["true"]
    scope.lines += [f"const real new{i} = {update};" for i, update in enumerate(updates)]
    scope.lines += [f"values[{i}] = new{i};" for i in range(len(updates))]
    opening = "DEVICE bool run_rule(real* values, real g, const real* coefficients)"
    sizes = constants(MOMENTS=len(moments), COEFFICIENTS=len(coefficients))
    return f"{sizes}\n{_block(opening, [*scope.lines, f'return {finite};'])}"


def shapes(units: Sequence[Unit], real: np.dtype[Any], members: Sequence[Mapping[str, int]]) -> str:
    """`Shape<l>` for layers 0 (the input) to LAYERS, each with its `members`, and its Unit if it is hidden."""
    names = {formulas: f"Unit{i}" for i, formulas in enumerate(dict.fromkeys(units))}
    parts = [constants(LAYERS=len(members) - 1), "template <int l> struct Shape;"]
    parts += [unit(formulas, real, name) for formulas, name in names.items()]
    for layer, own in enumerate(members):
        lines = [f"static constexpr int {name} = {value};" for name, value in own.items()]
        if 0 < layer <= len(units):
            lines.append(f"using Unit = {names[units[layer - 1]]};")
        parts.append(_block(f"template <> struct Shape<{layer}>", lines, ";"))
    return "\n".join(parts)
