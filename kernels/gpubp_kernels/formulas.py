"""The kinds of formula that an engine runs, as lowered expressions over the variables named here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property

import numpy as np

from gpubp_kernels.backend import Array, HostArray
from gpubp_kernels.counters import KEPT
from gpubp_kernels.symbolic.calculus import partial, row_gradient
from gpubp_kernels.symbolic.expr import Expr, apply, depends_on, is_finite, substitute, variable, walk
from gpubp_kernels.symbolic.interpret import on_arrays
from gpubp_kernels.symbolic.rewrite import lower, stabilise

Z, A, Y = variable("z"), variable("a"), variable("y")
DELTA = variable("delta")  # the gradient of the cost by a row formula's value
DROPOUT_SCALE = variable("dropout_scale")  # 1 / (1 - dropout rate)
W, G = variable("w"), variable("g")  # a parameter, and the whole objective's gradient by it
_T, _RATE = variable("t"), variable("rate")


@dataclass(frozen=True, eq=False)
class Unit:
    """A hidden activation. `value` and `slope` are f and f' of Z.

    `slope_from_value` is f' of A = f(Z), where the formula allows that: then only A need be kept for the way back.
    """

    written: Expr  # f as it was given, for exporters
    value: Expr
    slope: Expr
    slope_from_value: Expr | None

    @property
    def slope_from_kept(self) -> Expr:
        """f', of what was kept for the way back as A: the value if that will do, and else the slope itself."""
        return A if self.slope_from_value is None else self.slope_from_value

    @cached_property
    def dropped(self) -> Unit:
        """This activation followed by dropout. It also reads DROPOUT_SCALE and `counters`' ROW_KEY, UNIT, THRESHOLD."""
        from_value = self.slope_from_value
        if from_value is not None and on_arrays([from_value], {A: np.zeros(())}, np.float64)[0] == 0:
            from_value = apply("where", A == 0, 0, substitute(from_value, {A: A * (1 / DROPOUT_SCALE)}) * DROPOUT_SCALE)
        else:  # a dropped unit cannot be told from one whose value is 0
            from_value = None
        value, slope = (apply("where", KEPT, f * DROPOUT_SCALE, 0) for f in (self.value, self.slope))
        return Unit(self.written, value, slope, from_value)


@cache
def unit(written: Expr) -> Unit:
    value = stabilise(written)
    slope = partial(value, Z)
    from_value = substitute(slope, {value: A})
    return Unit(written, lower(value), lower(slope), None if depends_on(from_value, {Z}) else lower(from_value))


@dataclass(frozen=True, eq=False)
class RowFormula:
    """A function of one row of Z, which may reduce along the row, and of `parameters` that are vectors like the row.

    The derivatives also read DELTA. They compute the row's reductions again, so only Z need be kept for the way back.
    """

    written: Expr
    parameters: tuple[Expr, ...]
    value: Expr
    by_input: Expr  # dC_x/dz
    by_parameters: tuple[Expr, ...]  # this row's term in each one's gradient


@cache
def row_formula(written: Expr, parameters: tuple[Expr, ...] = ()) -> RowFormula:
    pulled_back = apply("sum", DELTA * stabilise(written))
    by_input, *by_parameters = (lower(row_gradient(pulled_back, symbol)) for symbol in (Z, *parameters))
    return RowFormula(written, parameters, lower(written), by_input, tuple(by_parameters))


@dataclass(frozen=True, eq=False)
class Head:
    """The output layer's activation with the cost, on one row of Z and Y. They may hold reductions along the row."""

    written: Expr  # the activation as it was given
    output: Expr  # a[L]
    cost: Expr  # C_x, one value per row
    delta: Expr  # dC_x/dz

    @property
    def given(self) -> Head:
        """The same output, with Y as the gradient by it."""
        return head(self.written, apply("sum", A * Y))


@cache
def head(output: Expr, cost: Expr) -> Head:
    """Join an `output` of Z to a `cost` of A and Y."""
    cost = stabilise(substitute(cost, {A: output}))
    return Head(output, lower(output), lower(cost), lower(row_gradient(cost, Z)))


@dataclass(frozen=True, eq=False)
class UpdateRule:
    """An optimizer's step on one parameter, over W, G, `moments` and `coefficients`.

    Whatever is the same for all parameters (settings, learning rate, bias corrections) is a coefficient, which kernels
    take as data from `table`. So `updates` and `finite` are all that a kernel is compiled for.
    """

    moments: tuple[Expr, ...]
    coefficients: tuple[Expr, ...]
    updates: tuple[Expr, ...]  # the new W, then each new moment; the old ones unless `finite`
    finite: Expr  # whether the new values are finite
    _definitions: tuple[Expr, ...]

    def table(self, t: HostArray, rate: HostArray) -> HostArray:
        """The coefficients (steps, coefficients) in float64, for the optimizer's steps `t`, counted from 1."""
        table = np.empty((len(t), len(self.coefficients)))
        for i, column in enumerate(on_arrays(self._definitions, {_T: t.astype(np.float64), _RATE: rate}, np.float64)):
            table[:, i] = column
        return table

    def apply(self, g: Array, slots: Sequence[Array], coefficients: HostArray) -> list[Array]:
        """On arrays of gradients, parameters and moments: where the new values are `finite`, and then the `updates`."""
        known = dict(zip((G, W, *self.moments), (g, *slots), strict=True))
        known |= zip(self.coefficients, coefficients.astype(g.dtype), strict=True)
        return on_arrays([self.finite, *self.updates], known, g.dtype)


def rule(step: Callable[[Expr, Expr, Sequence[Expr], Expr, Expr], Sequence[Expr]], n_moments: int) -> UpdateRule:
    """Trace `step(w, g, moments, t, rate)`, which returns the new w and moments."""
    moments = tuple(variable(f"moment{i}") for i in range(n_moments))
    old = (W, *moments)
    new = [lower(expression) for expression in step(W, G, moments, _T, _RATE)]
    shared = {node for node in walk(new) if node.kind == "real" and not depends_on(node, {G, *old})}
    definitions = [node for node in walk(new, shared) if node in shared]
    coefficients = {node: variable(f"coefficient{i}") for i, node in enumerate(definitions)}
    new = [substitute(expression, coefficients) for expression in new]
    finite = is_finite(sum(new[1:], new[0]))
    updates = tuple(apply("where", finite, *pair) for pair in zip(new, old, strict=True))
    return UpdateRule(moments, tuple(coefficients.values()), updates, finite, tuple(definitions))


def identify(setting: object) -> str:
    """Text that stands for formulas, or for tuples and dataclasses that hold some, in the key of a cache on disk."""
    if isinstance(setting, Expr):
        return setting.digest
    if is_dataclass(setting):
        return identify(tuple(getattr(setting, field.name) for field in fields(setting) if field.name[0] != "_"))
    return f"({','.join(map(identify, setting))})" if isinstance(setting, tuple) else repr(setting)
