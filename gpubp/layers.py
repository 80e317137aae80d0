"""Layers other than the dense ones. To add a row operation, add its class here: every engine takes it from there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from gpubp import ops
from gpubp.arguments import one_of, whole
from gpubp_kernels.architecture import Dense, Operation, Rowwise
from gpubp_kernels.formulas import RowFormula, Unit, Z, row_formula
from gpubp_kernels.symbolic.expr import variable

KINDS: dict[str, type[Layer]] = {}  # by the name under which a model file has them


@dataclass(frozen=True)
class Layer(ABC):
    """An entry of a network's `layers` that is not a width. Its fields are its settings, and are saved with it."""

    n_activations: ClassVar[int] = 0  # its entries in the lists of activations and of dropout rates

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__] = cls

    @abstractmethod
    def operations(self, position: int, width: int, units: Iterator[Unit]) -> list[Operation]:
        """What it does to a[`position`], which is so wide. It takes its activations from `units`."""

    def describe(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **asdict(self)}


@dataclass(frozen=True)
class RowLayer(Layer):
    """A formula on each row, written with `gpubp.ops`. Its derivatives come from the expression."""

    group: ClassVar[str] = ""  # its parameters are named `group.N.parameter`; by default, after the class
    initial: ClassVar[dict[str, float]] = {}  # each parameter is a vector like the row, and starts at this value

    @abstractmethod
    def formula(self, *a_and_parameters: Any) -> Any: ...

    def row_formula(self) -> RowFormula:
        parameters = tuple(variable(f"parameter{i}") for i in range(len(self.initial)))
        return row_formula(self.formula(Z, *parameters), parameters)

    def operations(self, position: int, width: int, units: Iterator[Unit]) -> list[Operation]:
        return [Rowwise(self.row_formula(), self.group or type(self).__name__.lower(), tuple(self.initial.items()))]


@dataclass(frozen=True)
class LayerNorm(RowLayer):
    """`scale * (a - mean) / sqrt(variance + 1e-5) + shift` along each row."""

    EPSILON = 1e-5
    group = "norms"
    initial: ClassVar[dict[str, float]] = {"scale": 1.0, "shift": 0.0}

    def formula(self, *a_and_parameters: Any) -> Any:
        a, scale, shift = a_and_parameters
        centred = a - ops.mean(a)
        variance = ops.mean(centred * centred) + self.EPSILON
        return centred * (ops.sqrt(variance) / variance) * scale + shift  # NaN if it overflows, where 1 / sqrt gives 0


@dataclass(frozen=True)
class Residual(Layer):
    """`a + W2 f(W1 LayerNorm(a) + b1) + b2`, with so many `hidden` units. Dropout follows f."""

    hidden: int
    n_activations = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", whole("a residual block's width", self.hidden))

    def operations(self, position: int, width: int, units: Iterator[Unit]) -> list[Operation]:
        norm = LayerNorm().operations(position, width, units)
        return [*norm, Dense(self.hidden, next(units)), Dense(width, skip=position)]


def restore_layer(description: Any) -> Any:
    """A width, or the layer that `describe` recorded."""
    if not isinstance(description, dict):
        return description
    settings = dict(description)
    return KINDS[one_of("kind of layer", settings.pop("kind"), KINDS)](**settings)
