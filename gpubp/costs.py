"""Costs. To add one, add its entry to COSTS: every engine takes it from there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpubp import ops
from gpubp.activations import ACTIVATIONS, Activation, as_activation, restore_activation
from gpubp.arguments import one_of
from gpubp.formula import restore, trace
from gpubp_kernels.formulas import A, Y
from gpubp_kernels.symbolic.expr import depends_on, varies_along_row
from gpubp_kernels.symbolic.listing import to_listing

# For each kind of target: what it asks of the output activation, and the test of that.
TARGETS: dict[str, tuple[str, Callable[[Activation], bool]]] = {
    "any": ("anything", lambda f: True),
    "probability": ("outputs between 0 and 1, as sigmoid gives", lambda f: f.reach[0] > 0 and f.reach[1] < 1),
    "distribution": ("the softmax output", lambda f: f.expression is ACTIVATIONS["softmax"].expression),
    "sign": ("outputs of both signs, as identity and tanh give", lambda f: f.reach[0] < 0 < f.reach[1]),
    "count": ("outputs above 0, as exp and softplus give", lambda f: f.reach[0] > 0),
}


class Cost:
    """A cost `f(a, y)` of one row's outputs and targets, written with `gpubp.ops`.

    A result with a value per output is summed. `output` is the default output activation, and `targets` what y must
    be: "any", "probability" (0 to 1), "distribution" (rows that sum to 1), "sign" (-1 or +1) or "count" (0 or more).
    """

    def __init__(
        self,
        f: Callable[[Any, Any], Any],
        *,
        output: str | Activation = "identity",
        targets: str = "any",
        name: str = "custom",
    ) -> None:
        expression = trace(f, A, Y)
        if not depends_on(expression, {A}):
            raise ValueError("a cost must depend on its first argument, the network's output")
        self.expression = trace(lambda: ops.sum(expression)) if varies_along_row(expression) else expression
        self.output = as_activation(output)
        self.targets = one_of("targets", targets, TARGETS)
        self.name = str(name)

    def check_output(self, output: Activation, n_out: int) -> None:
        need, suits = TARGETS[self.targets]
        if not suits(output):
            raise ValueError(f"the cost {self!r} does not suit the output {output!r}: it needs {need}")
        if n_out == 1 and output.expression is ACTIVATIONS["softmax"].expression:
            raise ValueError(
                "softmax needs two outputs or more; for one output use cost='cross_entropy' (two classes) "
                "or cost='quadratic' (regression)"
            )

    def describe(self) -> Any:
        """Plain data from which `restore_cost` makes this again."""
        if COSTS.get(self.name) is self:
            return self.name
        formula = to_listing(self.expression)
        return {"name": self.name, "output": self.output.describe(), "targets": self.targets, "formula": formula}

    def __repr__(self) -> str:
        return repr(self.name) if COSTS.get(self.name) is self else f"Cost({self.name})"


COSTS = {
    name: Cost(f, output=output, targets=targets, name=name)
    for name, output, targets, f in [
        ("quadratic", "identity", "any", lambda a, y: 0.5 * ops.sum((a - y) ** 2)),
        ("cross_entropy", "sigmoid", "probability", lambda a, y: -(y * ops.log(a) + (1 - y) * ops.log(1 - a))),
        ("log_likelihood", "softmax", "distribution", lambda a, y: -ops.sum(y * ops.log(a))),
        ("kl_divergence", "softmax", "distribution", lambda a, y: y * (ops.where(y > 0, ops.log(y), 0) - ops.log(a))),
        ("hinge", "identity", "sign", lambda a, y: ops.maximum(1 - y * a, 0)),
        ("absolute", "identity", "any", lambda a, y: abs(a - y)),
        ("huber", "identity", "any", lambda a, y: ops.where(abs(a - y) < 1, 0.5 * (a - y) ** 2, abs(a - y) - 0.5)),
        ("poisson", "exp", "count", lambda a, y: a - y * ops.log(a)),
    ]
}


def as_cost(cost: str | Cost) -> Cost:
    if isinstance(cost, Cost):
        return cost
    if callable(cost):
        raise TypeError("wrap a function as gpubp.Cost(f) to use it as a cost")
    return COSTS[one_of("cost", cost, COSTS)]


def restore_cost(description: Any) -> Cost:
    if isinstance(description, str):
        return as_cost(description)
    f, output = restore(description["formula"], A, Y), restore_activation(description["output"])
    return Cost(f, output=output, targets=description["targets"], name=description["name"])
