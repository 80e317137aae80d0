"""Activations. To add one, add its line to ACTIVATIONS: every engine takes it from there."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gpubp import ops
from gpubp.arguments import one_of
from gpubp.formula import restore, trace
from gpubp_kernels.formulas import Z
from gpubp_kernels.symbolic.expr import passes
from gpubp_kernels.symbolic.interpret import on_arrays
from gpubp_kernels.symbolic.listing import to_listing
from gpubp_kernels.symbolic.rewrite import lower

# Initial weights are uniform between minus and plus this bound, of (n_in, n_out, whether the layer is the first).
INITIALISERS: dict[str, Callable[[int, int, bool], float]] = {
    "glorot": lambda n_in, n_out, first: math.sqrt(6 / (n_in + n_out)),
    "he": lambda n_in, n_out, first: math.sqrt(6 / n_in),
    "lecun": lambda n_in, n_out, first: math.sqrt(3 / n_in),
    "siren": lambda n_in, n_out, first: 30 / n_in if first else math.sqrt(6 / n_in),
}


class Activation:
    """An activation `f(z)` written with `gpubp.ops`. Its derivative comes from the expression.

    `init` names the initial weights that suit it: "glorot", "he", "lecun" or "siren".
    """

    def __init__(self, f: Callable[[Any], Any], *, init: str = "glorot", name: str = "custom") -> None:
        self.expression = trace(f, Z)
        self.init = one_of("init", init, INITIALISERS)
        self.name = str(name)

    @cached_property
    def element_wise(self) -> bool:
        return not passes([lower(self.expression)])

    @cached_property
    def reach(self) -> tuple[float, float]:
        """The least and greatest value over moderate z, where nothing has yet rounded to its limit."""
        z = np.linspace(-15, 15, 601)
        (a,) = on_arrays([lower(self.expression)], {Z: np.stack([z, np.zeros_like(z)], axis=1)}, np.float64)
        return float(a.min()), float(a.max())

    def describe(self) -> Any:
        """Plain data from which `restore_activation` makes this again."""
        if ACTIVATIONS.get(self.name) is self:
            return self.name
        return {"name": self.name, "init": self.init, "formula": to_listing(self.expression)}

    def __repr__(self) -> str:
        return repr(self.name) if ACTIVATIONS.get(self.name) is self else f"Activation({self.name})"


_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

ACTIVATIONS = {
    name: Activation(f, init=init, name=name)
    for name, init, f in [
        ("identity", "glorot", lambda z: z),
        ("sigmoid", "glorot", ops.sigmoid),
        ("tanh", "glorot", ops.tanh),
        ("relu", "he", lambda z: ops.maximum(z, 0)),
        ("leaky_relu", "he", lambda z: ops.where(z > 0, z, 0.01 * z)),
        ("elu", "he", lambda z: ops.where(z > 0, z, ops.expm1(z))),
        ("selu", "lecun", lambda z: _SELU_SCALE * ops.where(z > 0, z, _SELU_ALPHA * ops.expm1(z))),
        # The tanh form, as (1 + tanh(u)) / 2 = sigmoid(2 u).
        ("gelu", "he", lambda z: z * ops.sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3))),
        ("silu", "he", lambda z: z * ops.sigmoid(z)),
        ("softplus", "he", ops.softplus),
        ("sine", "siren", ops.sin),
        ("exp", "glorot", ops.exp),
        ("softmax", "glorot", ops.softmax),
    ]
}


def as_activation(activation: str | Activation) -> Activation:
    if isinstance(activation, Activation):
        return activation
    if callable(activation):
        raise TypeError("wrap a function as gpubp.Activation(f) to use it as an activation")
    return ACTIVATIONS[one_of("activation", activation, ACTIVATIONS)]


def restore_activation(description: Any) -> Activation:
    if isinstance(description, str):
        return as_activation(description)
    return Activation(restore(description["formula"], Z), init=description["init"], name=description["name"])
