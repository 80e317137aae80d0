"""Backpropagation's four equations in plain NumPy or CuPy, as the array engine runs them. Start reading here.

Arrays hold one example per row, so the textbook's `W a` is written `a @ W.T`, and `W^T delta` is `delta @ W`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpubp_kernels import counters
from gpubp_kernels.architecture import Block
from gpubp_kernels.backend import Array, HostArray, namespace
from gpubp_kernels.contract import Data, NonFiniteInputError
from gpubp_kernels.formulas import DELTA, DROPOUT_SCALE, A, RowFormula, Y, Z
from gpubp_kernels.lowering import (
    DenseBackward,
    DenseForward,
    Hadamard,
    Hidden,
    InputGradient,
    OuterProduct,
    OutputAndCost,
    RowBackward,
    RowForward,
    Stage,
    Tensor,
)
from gpubp_kernels.symbolic.expr import Expr
from gpubp_kernels.symbolic.interpret import on_arrays


class Masks(NamedTuple):
    """What decides the dropout of some rows in one step."""

    rates: tuple[float, ...]
    key: int
    step: int
    positions: HostArray  # of the rows in their batch

    def rows(self, first: int, count: int) -> "Masks":
        return self._replace(positions=self.positions[first : first + count])


class Backpropagation:
    """A pass over some rows. `run` takes its stages one at a time, and everything that they compute is kept."""

    outputs: Array  # a[L]
    costs: Array  # C_x, (rows,)
    by_input: Array  # dC_x/dx

    def __init__(self, parameters: Array, data: Data, masks: Masks | None = None) -> None:
        self._parameters, self._data, self._masks = parameters, data, masks
        self._xp, self._dtype = namespace(parameters), parameters.dtype
        self.values = {Tensor("a", 0, data.x.shape[1]): scaled_inputs(data, self._dtype)}

    def run(self, stage: Stage, gradient: Array = None, factor: Array = 1.0) -> None:
        """An outer product is added to the flat `gradient`, if there is one, with each row multiplied by `factor`."""
        values, parameters = self.values, self._parameters
        match stage:
            case DenseForward(Block(_, weight, bias), a_in, a, hidden, slope, skip) if weight:
                z = values[a_in] @ weight.view(parameters).T + bias.view(parameters)
                values[a] = z + values[skip] if skip else z
                if hidden:
                    (values[a],) = self._compute([hidden.unit.value], known := {Z: z} | self._dropout(hidden, a.width))
                    if slope:
                        (values[slope],) = self._compute([hidden.unit.slope], known)
            case OutputAndCost(head, z_last, delta):
                (self.outputs,) = self._compute([head.output], known := {Z: values[z_last]})
                if self._data.y is not None:
                    known[Y] = self._targets(z_last.width)
                    self.costs = self._compute([head.cost], known)[0][:, 0]
                if delta:  # Equation 1: delta[L] = dC_x/da[L] * f'(z[L])
                    (values[delta],) = self._compute([head.delta], known)
            case DenseBackward(Block(_, weight, _), above, then) if weight:
                # Equation 2: delta[l] = (W[l+1]^T delta[l+1]) * f'(z[l])
                self._hadamard(values[above] @ weight.view(parameters), then)
            case OuterProduct(Block(_, weight, bias), delta, a_in) if gradient is not None:
                weighted = values[delta] * factor
                if weight and a_in:  # Equation 3: dC/dW[l] = sum_x delta[l] a[l-1]^T
                    weight.view(gradient)[...] += weighted.T @ values[a_in]
                bias.view(gradient)[...] += weighted.sum(axis=0)  # Equation 4: dC/db[l] = sum_x delta[l]

            case RowForward(formula, blocks, a_in, a):
                (values[a],) = self._compute([formula.value], self._row(formula, blocks, a_in))
            case RowBackward(formula, blocks, a_in, above, terms, then):
                known = self._row(formula, blocks, a_in) | {DELTA: values[above]}
                by_input, *by_parameters = self._compute([formula.by_input, *formula.by_parameters], known)
                values |= {tensor: term for tensor, term in zip(terms, by_parameters, strict=True) if tensor}
                self._hadamard(by_input, then)
            case InputGradient(delta):
                scaling = self._data.scaling
                factors = 1 if scaling is None else self._xp.asarray(scaling[1])
                self.by_input = (values[delta] * factors).astype(self._dtype)

    def _hadamard(self, carried: Array, then: Hadamard) -> None:
        """delta = carried * f'(z), where f'(z) was stored or else follows from a."""
        if then.skip:
            carried = carried + self.values[then.skip]
        if then.hidden and then.kept:
            known = {A: self.values[then.kept], DROPOUT_SCALE: self._dtype.type(1 / (1 - then.hidden.rate))}
            carried = carried * on_arrays([then.hidden.unit.slope_from_kept], known, self._dtype)[0]
        self.values[then.delta] = carried

    def _row(self, formula: RowFormula, blocks: Sequence[Block], a_in: Tensor) -> dict[Expr, Array]:
        vectors = (block.bias.view(self._parameters) for block in blocks)
        return {Z: self.values[a_in], **dict(zip(formula.parameters, vectors, strict=True))}

    def _targets(self, n_out: int) -> Array:
        data = self._data
        y = data.y if data.y.ndim == 2 else data.y[:, None] == self._xp.arange(n_out)
        return y.astype(self._dtype) * data.y_scale + data.y_shift

    def _dropout(self, hidden: Hidden, width: int) -> dict[Expr, Array]:
        if not (hidden.rate and (masks := self._masks)):
            return {}
        place = counters.words({counters.KEY: masks.key, counters.STEP: masks.step, counters.LAYER: hidden.number})
        place[counters.POSITION] = self._xp.asarray(masks.positions, np.uint32)[:, None]
        return {
            counters.ROW_KEY: on_arrays([counters.DROPOUT_ROW_KEY], place, self._dtype)[0],
            counters.UNIT: self._xp.arange(width, dtype=np.uint32),
            counters.THRESHOLD: np.uint32(counters.dropout_threshold(hidden.rate)),
            DROPOUT_SCALE: self._dtype.type(1 / (1 - hidden.rate)),
        }

    def _compute(self, formulas: Sequence[Expr], known: dict[Expr, Array]) -> list[Array]:
        """The formulas' values, each in the shape of z even if it is constant along a row."""
        values = on_arrays(formulas, known, self._dtype)
        return [self._xp.broadcast_to(self._xp.asarray(value), known[Z].shape) for value in values]


@np.errstate(all="ignore")
def scaled_inputs(data: Data, dtype: np.dtype[Any]) -> Array:
    """a[0]"""
    x, xp = data.x, namespace(data.x)
    if data.scaling is not None:
        centre, factor = xp.asarray(data.scaling)
        x = (x - centre) * factor
    x = x.astype(dtype, copy=False)
    if not xp.isfinite(x).all():
        raise NonFiniteInputError
    return x
